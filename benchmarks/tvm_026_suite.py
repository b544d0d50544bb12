"""Count how many of TVM 0.26's own tests of these intrinsics pass, unedited.

    git clone --depth 1 --branch v0.26.0 https://github.com/apache/tvm
    python benchmarks/tvm_026_suite.py tvm          # in the simulator
    python benchmarks/tvm_026_suite.py tvm --gpu

They run without TVM's conftest.py, which skips every GPU test below sm_100.
"""

import argparse
import collections
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

SUITES = {"hopper": "sm_90a", "dsmem": "sm_90a", "blackwell": "sm_100a"}


def run(file: Path, options: list[str]) -> list[ElementTree.Element]:
    """Each test's result."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(file, folder)
        command = [sys.executable, "-m", "pytest", file.name, "--junitxml=results.xml", *options]
        subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, timeout=1800, check=False)
        return list(ElementTree.parse(Path(folder, "results.xml")).iter("testcase"))


def outcome(test: ElementTree.Element) -> str:
    for problem in (each for each in test if each.tag in ("skipped", "failure", "error")):
        opening = re.split("[\n'\"]", problem.get("message", ""))[0]
        return f"{problem.tag}: {opening[:70]}"
    return "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tvm", type=Path, help="a checkout of TVM v0.26.0")
    parser.add_argument("--gpu", action="store_true", help="run on this machine's GPU")
    parser.add_argument("--jobs", type=int, default=1, help="how many files run at once")
    args = parser.parse_args()

    def count(name: str) -> collections.Counter[str]:
        file = args.tvm / "tests/python/tirx/codegen" / f"test_codegen_{name}.py"
        options = [] if args.gpu else [f"--tirx-sim={SUITES[name]}"]
        return collections.Counter(map(outcome, run(file, options)))

    with ThreadPoolExecutor(args.jobs) as pool:
        for name, counts in zip(SUITES, pool.map(count, SUITES), strict=True):
            total = counts.total()
            print(f"{name}: {counts.pop('passed', 0)} of {total} pass")
            for reason, number in counts.most_common():
                print(f"  {number:3} {reason}", flush=True)


if __name__ == "__main__":
    main()
