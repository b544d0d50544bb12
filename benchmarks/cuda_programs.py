"""NVIDIA's CUDA C++ programs, unedited, each with its own check of its result.

    python benchmarks/cuda_programs.py cuda-samples cutlass [PATTERN]

It writes cuda_programs.txt: a line for each program, with the rules of its findings. All their
output goes to standard error. An interrupted run resumes, and nvcc's builds are cached.

The samples are those of the folders below that have a .cu file and include no other library. Most
fix sizes that suit a GPU, so each gets a limited CPU time, after which it counts as too large.
CUTLASS's examples need cuRAND's headers, from a toolkit or through NVCC_APPEND_FLAGS=-I....
"""

import contextlib
import os
import re
import resource
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from results_table import Table

from tirx_sync.arch import Arch
from tirx_sync.sim.emulation.cuda import nvcc

FOLDERS = "0_Introduction 2_Concepts_and_Techniques 3_CUDA_Features 5_Domain_Specific 6_Performance"
OTHER_LIBRARY = re.compile(
    r"#include.*(GL/|helper_gl|nvrtc|cublas|cufft|curand|npp|ulkan|d3d|EGL|mpi\.h)"
)
LOADS_A_FATBIN = re.compile(r"FATBIN_FILE|PTX_FILE")  # That the samples' own build makes.
STARTS_PROCESSES = re.compile(r"spawnProcess")  # Of its own binary, to share memory with.
SECONDS = 10
MATRICES = "-wA=64 -hA=64 -wB=64 -hB=64"
ARGUMENTS = {
    "matrixMul": MATRICES,
    "globalToShmemAsyncCopy": MATRICES,
    "reduction": "-n=16384",
    "reductionMultiBlockCG": "-n=16384",
    "threadFenceReduction": "-n=16384",
    "radixSortThrust": "-n=4096 -iterations=1",
    "eigenvalues": "-matrix-size=128 -iters-timing=1",
    "SobolQRNG": "-vectors=2048 -dimensions=8",
    "transpose": "-dimX=64 -dimY=64",
    "dwtHaar1D": "-signal=signal.dat -result=/dev/null -gold=regression.gold.dat",
}
TWO_GPUS = ("simpleP2P", "simpleMultiGPU", "streamOrderedAllocationP2P")
GEMMS = [
    ("48_hopper_warp_specialized_gemm/48_hopper_warp_specialized_gemm.cu", "sm_90a"),
    ("70_blackwell_gemm/70_blackwell_fp16_gemm.cu", "sm_100a"),
]


class Run(NamedTuple):
    name: str
    folder: Path
    argv: list[str]
    flags: list[str]
    arch: str = "sm_90a"
    seconds: int = SECONDS


def samples(root: Path) -> Iterator[Run]:
    for folder in sorted(
        each for name in FOLDERS.split() for each in (root / "Samples" / name).glob("*/")
    ):
        sources = sorted([*folder.glob("*.cu"), *folder.glob("*.cpp")])
        text = "".join(path.read_text(errors="replace") for path in [*sources, *folder.glob("*.h")])
        if (
            not any(folder.glob("*.cu"))
            or OTHER_LIBRARY.search(text)
            or LOADS_A_FATBIN.search(text)
        ):
            continue
        if folder.name.endswith("_nvrtc"):
            continue
        if STARTS_PROCESSES.search(text):
            yield Run(folder.name, folder, [], [])
            continue
        built = (folder / "CMakeLists.txt").read_text()
        sources = [path.name for path in sources if path.name in built]
        main = next(name for name in sources if name.endswith(".cu"))
        flags = [
            f"-I{root}/Common",
            "-I.",
            "-O2",
            "--extended-lambda",
            *(s for s in sources if s != main),
        ]
        flags += ["-Xcompiler=-fopenmp"] * ("omp.h" in text) + ["-rdc=true"] * (
            "cdp" in folder.name
        )
        flags += [f"{root}/{name}" for name in re.findall(r"Common/\w+\.cpp", built)]
        yield Run(folder.name, folder, [main, *ARGUMENTS.get(folder.name, "").split()], flags)


def cutlass(root: Path) -> Iterator[Run]:
    folders = ("include", "tools/util/include", "examples/common")
    flags = [
        "-std=c++17",
        "--expt-relaxed-constexpr",
        "-DNDEBUG",
        *(f"-I{root / f}" for f in folders),
    ]
    shape = "--m=256 --n=256 --k=128 --iterations=1".split()
    for file, arch in GEMMS:
        yield Run(Path(file).stem, root / "examples", [file, *shape], flags, arch, 600)


def check(run: Run) -> str:
    if not run.argv:
        return "not run, since it needs IPC"
    os.chdir(run.folder)
    with contextlib.suppress(nvcc.Refusal):
        nvcc.build(run.argv[0], run.flags, Arch.parse(run.arch))  # Outside the limit of CPU time.
    options = [f"--arch={run.arch}", f"--gpus={1 + (run.name in TWO_GPUS)}"]
    options.append(f"--nvcc-flags={shlex.join(run.flags)}")
    result = subprocess.run(
        [Path(sys.executable).with_name("tirx-sync"), "run", *options, *run.argv],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (run.seconds, run.seconds)),
    )
    print(output := result.stdout, file=sys.stderr, flush=True)
    found = re.findall(r"\b(error|warning): .*?\[([\w-]+)\]$", output, re.M | re.S)
    rules = sorted({":".join(each) for each in found if each[1] != "unchecked-launch"})
    if refused := re.search(r"([^:\n]+) is not (emulated|modelled)", output):
        return f"refused, for {refused[1].strip()}"
    if re.search(r"sdkFindFilePath: file .* not found", output):
        return "not run, since its data file is missing"
    if result.returncode == 128 + 9:
        return " ".join(["too large", *rules])
    if result.returncode == 2 and re.search(r"[Ww]aiv|not support", output):
        return "waives itself, for a feature that the GPU says it lacks"
    # An error makes the status 1, as the program's own failure would.
    failed = result.returncode != any(rule.startswith("error") for rule in rules)
    failed |= bool(result.returncode and re.search(r"FAIL|Fail|[Tt]est failed", output))
    return " ".join([f"fails with status {result.returncode}" if failed else "passes", *rules])


def main(samples_root: str, cutlass_root: str, pattern: str = "") -> None:
    table = Table(__file__)
    groups = {
        "cuda-samples": list(samples(Path(samples_root).resolve())),
        "CUTLASS": list(cutlass(Path(cutlass_root).resolve())),
    }
    for run in (run for runs in groups.values() for run in runs):
        if re.search(pattern, run.name) and run.name not in table.lines():
            print(f"=== {run.name}", file=sys.stderr, flush=True)
            table.add(run.name, check(run))
    table.finish({title: [run.name for run in runs] for title, runs in groups.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
