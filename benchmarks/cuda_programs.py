"""NVIDIA's CUDA C++ programs, unedited, each with its own check of its result.

    python benchmarks/cuda_programs.py samples cuda-samples [PATTERN]
    python benchmarks/cuda_programs.py cutlass cutlass [PATTERN]

It prints a line for each program, with the rules of its findings, and writes all their output to
standard error. cuda_programs.txt has the lines of the last run.

The samples are those of the folders below that have a .cu file and include no other library. Most
fix sizes that suit a GPU, so each gets a limited CPU time, after which it counts as too large.
CUTLASS's examples need cuRAND's headers, from a toolkit or through NVCC_APPEND_FLAGS=-I....
"""

import os
import re
import resource
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

FOLDERS = "0_Introduction 2_Concepts_and_Techniques 3_CUDA_Features 5_Domain_Specific 6_Performance"
OTHER_LIBRARY = re.compile(
    r"#include.*(GL/|helper_gl|nvrtc|cublas|cufft|curand|npp|ulkan|d3d|EGL|mpi\.h)"
)
LOADS_A_FATBIN = re.compile(r"FATBIN_FILE|PTX_FILE")  # That the samples' own build makes.
# What the manual lists as refused: textures, IPC, virtual memory and graphs built node by node.
NOT_EMULATED = re.compile(
    r"cuda(Texture|Surface)Object|cudaIpc|ShareableHandle|cuMemCreate|cudaGraphAdd"
)
SECONDS = int(os.environ.get("SECONDS_EACH", 10))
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
Run = tuple[str, Path, list[str], int]  # A name, a folder, the command's arguments and CPU seconds.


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
        if NOT_EMULATED.search(text):
            yield folder.name, folder, [], 0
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
        options = ["--arch=sm_90", f"--gpus={1 + (folder.name in TWO_GPUS)}"]
        arguments = ARGUMENTS.get(folder.name, "").split()
        yield (
            folder.name,
            folder,
            [*options, f"--nvcc-flags={shlex.join(flags)}", main, *arguments],
            SECONDS,
        )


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
        options = [f"--arch={arch}", f"--nvcc-flags={shlex.join(flags)}"]
        yield Path(file).stem, root / "examples", [*options, file, *shape], 600


def check(folder: Path, arguments: list[str], seconds: int) -> str:
    if not arguments:
        return "not run, for a feature that is not emulated"
    result = subprocess.run(
        [Path(sys.executable).with_name("tirx-sync"), "run", *arguments],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds)),
    )
    print(output := result.stdout, file=sys.stderr, flush=True)
    found = re.findall(r"\b(error|warning): .*?\[([\w-]+)\]$", output, re.M | re.S)
    rules = sorted({":".join(each) for each in found if each[1] != "unchecked-launch"})
    if refused := re.search(r"(\S+) is not (emulated|modelled)", output):
        return f"refused, for {refused[1]}"
    if result.returncode == 128 + 9 or "Killed" in output:  # The limit holds for nvcc too.
        return " ".join(["too large", *rules])
    # An error makes the status 1, as the program's own failure would.
    failed = result.returncode != any(rule.startswith("error") for rule in rules)
    failed |= bool(result.returncode and re.search(r"FAIL|Fail|[Tt]est failed", output))
    return " ".join([f"fails with status {result.returncode}" if failed else "passes", *rules])


def main(suite: str, root: str, pattern: str = "") -> None:
    for name, *run in {"samples": samples, "cutlass": cutlass}[suite](Path(root).resolve()):
        if re.search(pattern, name):
            print(f"=== {name}", file=sys.stderr, flush=True)
            print(f"{name}: {check(*run)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
