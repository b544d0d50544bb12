"""The simulator against Triton's interpreter, which checks nothing, on ordinary Triton kernels.

Each side runs in a process of its own on one thread, and reports the CPU time of each kernel's
second launch. Every result is checked against torch. It needs no GPU.

    python benchmarks/triton_interpreter.py [--arch sm_90] [KERNEL ...]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import sysconfig
from pathlib import Path

KERNELS = Path(__file__).with_name("triton_kernels.py")
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def seconds(command: list[str], names: list[str], **environment: str) -> dict[str, float]:
    output = subprocess.check_output(
        [*command, str(KERNELS), *names], env=os.environ | ONE_THREAD | environment
    )
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument("kernels", nargs="*")
    options = parser.parse_args()
    run = [str(Path(sysconfig.get_path("scripts"), "tirx-sync")), "run", "--arch", options.arch]
    simulated = seconds(run, options.kernels)
    interpreted = seconds([sys.executable], options.kernels, TRITON_INTERPRET="1")

    print(f"{'kernel':<14}{'interpreter':>12}{'simulator':>12}{'ratio':>8}")
    ratios = [interpreted[name] / ours for name, ours in simulated.items()]
    for (name, ours), ratio in zip(simulated.items(), ratios, strict=True):
        print(f"{name:<14}{interpreted[name]:>10.3f} s{ours:>10.3f} s{ratio:>8.1f}")
    print(f"{'geometric mean':<38}{statistics.geometric_mean(ratios):>8.1f}")


if __name__ == "__main__":
    main()
