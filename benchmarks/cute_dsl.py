"""CUTLASS's CuTe DSL examples, unedited, each with its own check against its reference.

    pip install 'nvidia-cutlass-dsl[cu13]==4.9.1'
    python benchmarks/cute_dsl.py cutlass/examples/python/CuTeDSL [PATTERN]

It writes cute_dsl.txt: a line for each example, with the rules of its findings. The examples' own
output and the findings go to standard error. An interrupted run resumes. Each example runs as
``__main__`` in a fork of one process under ``tirx-sync run``, which spares it importing torch and
CuTe DSL.
"""

import os
import re
import resource
import runpy
import subprocess
import sys
import time
import traceback
from collections.abc import Iterable
from pathlib import Path

from results_table import Table

from tirx_sync import diagnostics

SECONDS = 300  # Of CPU, for each example.
SMALL = "--mnkl 256,256,256,1"
PAIRS = "--mma_tiler_mn 256,128 --cluster_shape_mn 2,1"
HEADS = "--q_shape 1,256,1,128 --k_shape 1,256,1,128"
MX = "--sf_dtype Float8E8M0FNU --sf_vec_size 32"
GROUPS = "--num_groups 2 --problem_sizes_mnkl (128,256,128,1),(256,128,64,1)"


def under(folder: str, examples: dict[str, str]) -> dict[str, str]:
    return {f"{folder}/{name}.py": arguments for name, arguments in examples.items()}


def plain(names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), "")


HOPPER = under(
    "cute/hopper/kernel",
    {
        "dense_gemm/dense_gemm": f"{SMALL} --cluster_shape_mn 2,1",
        "dense_gemm/dense_gemm_persistent": SMALL,
        "dense_gemm/dense_gemm_fp8_2xacc": SMALL,
        "dense_gemm/dense_gemm_fp8_gelu_persistent": SMALL,
        "grouped_gemm/grouped_gemm": GROUPS,
        "attention/fmha": HEADS,
        "cta_norm/cta_norm": "--M 16 --N 1024",
    },
)
BLACKWELL = {
    **under(
        "experimental/primitives/tma",
        plain(
            "tma_1cta_mbarrier tma_load_store tma_load_to_ldmatrix tma_multicast tma_store "
            "tma_pipeline_count2 tma_pipeline_pingpong tma_pipeline_single_warp "
            "tma_pipeline_warpspec tma_swizzle_modes tma_tensormap_replace"
        ),
    ),
    **under(
        "experimental/primitives/tcgen05",
        {
            **plain(
                "1cta_mma_basic 1cta_mma_a_from_tmem 1cta_mma_mn_major 1cta_mma_pipeline "
                "2cta_mma_basic 2cta_mma_blockscale_m128 2cta_mma_tma_store slicek_m32n8k128 "
                "cp_narrow_a_to_tmem_mma tmem_ld_st tmem_ld_to_stmatrix_transpose"
            ),
            "clusterMxN_2cta_mma": "--mnk 512,512,128",
            "mcast_clusterMxN_1cta_mma": "--mnk 512,512,128",
            "mcast_clusterMxN_2cta_mma": "--mnk 512,512,128",
        },
    ),
    **under(
        "cute/blackwell/kernel",
        {
            "dense_gemm/dense_gemm": f"{SMALL} --use_tma_store",
            "dense_gemm/dense_gemm_software_pipeline": SMALL,
            "dense_gemm/dense_gemm_persistent": f"{SMALL} {PAIRS} --use_2cta_instrs",
            "dense_gemm/dense_gemm_persistent_dynamic": SMALL,
            "dense_gemm/dense_gemm_persistent_prefetch": SMALL,
            "dense_gemm/dense_gemm_alpha_beta_persistent": SMALL,
            "blockscaled_gemm/dense_blockscaled_gemm_persistent": f"{SMALL} {PAIRS}",
            "blockscaled_gemm/dense_blockscaled_gemm_persistent_amax": SMALL,
            "blockscaled_grouped_gemm/grouped_blockscaled_gemm": "",
            "blockwise_gemm/blockwise_gemm": SMALL,
            "blockwise_gemm/contiguous_grouped_gemm": SMALL,
            "blockwise_gemm/masked_grouped_gemm": SMALL,
            "grouped_gemm/grouped_gemm": GROUPS,
            "attention/fmha/fmha": HEADS,
            "attention/fmha/fmha_bwd": "--s_q 256 --s_k 256 --h_q 1 --h_k 1",
            "attention/mla/mla_decode_fp16": "",
            "rmsnorm/rmsnorm": "--M 16 --N 4096",
        },
    ),
}


# Further runs, whose options reach forms of tcgen05 that the defaults do not.
BASIC = "experimental/primitives/tcgen05/1cta_mma_basic.py"
DENSE = "cute/blackwell/kernel/dense_gemm/dense_gemm.py"
SCALED = "cute/blackwell/kernel/blockscaled_gemm/dense_blockscaled_gemm_persistent.py"
VARIANTS = [
    (BASIC, "--scale_d 2 --wdmask"),
    (BASIC.replace("basic", "a_from_tmem"), "--ashift"),
    (DENSE, f"{SMALL} --a_major m --b_major n"),
    (DENSE, f"{SMALL} --ab_dtype Float16 --acc_dtype Float16 --c_dtype Float16"),
    (SCALED, f"{SMALL} --a_dtype Float6E3M2FN --b_dtype Float6E2M3FN {MX}"),
]


def check(path: Path, arguments: str) -> str:
    """Run one example, and say how it ended and what was found."""
    from tirx_sync.sim.emulation import process

    sys.argv, outcome = [str(path), *arguments.split()], "passes"
    sys.path.insert(0, str(path.parent))
    with diagnostics.sink.collect() as findings:
        try:
            try:
                runpy.run_path(str(path), run_name="__main__")
            except SystemExit as exit:
                if exit.code:
                    raise
            process.installed.finish()
        except BaseException:
            traceback.print_exc()
            outcome = "fails"
    print(*findings, sep="\n")
    if not process.installed.launches:
        outcome = "fails"
    found = sorted({f"{finding.severity}:{finding.rule}" for finding in findings})
    return " ".join([outcome, *found])


def labels(runs: Iterable[tuple[str, str]]) -> list[str]:
    return [f"{name} {arguments}".strip() for name, arguments in runs]


def check_each(root: str, *chosen: str) -> None:
    import cutlass.cute  # noqa: F401
    import torch  # noqa: F401

    table = Table(__file__)
    for label in chosen:
        if (child := os.fork()) == 0:
            resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
            name, _, arguments = label.partition(" ")
            stdout = os.dup(1)
            os.dup2(2, 1)
            print(f"=== {label}", flush=True)
            outcome = check(Path(root, name), arguments)
            print(f"{time.process_time():.1f} s of CPU", flush=True)
            os.dup2(stdout, 1)
            table.add(label, outcome)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            table.add(label, f"fails with wait status {status}")


def main(root: str, pattern: str = "") -> None:
    table, variants = Table(__file__), labels(VARIANTS)
    hopper, blackwell = labels(HOPPER.items()), labels(BLACKWELL.items())
    for arch, names in (("sm_90a", hopper), ("sm_100a", blackwell + variants)):
        if chosen := [n for n in names if re.search(pattern, n) and n not in table.lines()]:
            command = [Path(sys.executable).with_name("tirx-sync"), "run", f"--arch={arch}"]
            subprocess.run([*command, __file__, "--each", os.path.abspath(root), *chosen])
    table.finish({"Examples": hopper + blackwell, "Other options": variants})


if __name__ == "__main__":
    check_each(*sys.argv[2:]) if sys.argv[1] == "--each" else main(*sys.argv[1:])
