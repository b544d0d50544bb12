"""Another project's own tests under ``tirx-sync run``: one small case of each function.

    cd Liger-Kernel
    tirx-sync run --arch sm_90a --max-configs 1 --max-steps 10000000 other_suites.py \\
        --log liger.jsonl --shrink 64 test/transformers

Other arguments go to pytest. A function's case is the one whose integers have the least product, or
the next if that one skips itself. ``--shrink`` cuts its integers down. ``--order`` seeds the order
of the functions, so ``--functions N`` takes a random sample. The log has each function's outcome
and the text of its failure. A run goes on where its log ends.

other_suites.csv has the outcomes of these runs, each with the limits above:

- Liger-Kernel at ead96b61, on Triton 3.9 and sm_90a, shrunk to 64: test/transformers, less the
  CuTe, cuTile and DTensor tests and six files that test no kernel of its own.
- flash-linear-attention at bc3b101d, on Triton 3.8.0 and sm_90a, shrunk to 64: tests/modules, and
  the first 24 functions, in order 0, of 16 files of tests/ops.
- Triton's tests at triton-windows' 8743423bf, on Triton 3.8.0 and sm_90a: seven files of
  test/unit/language, less test_dot_max_num_imprecise_acc.
- Gluon's tutorials and test/gluon/test_core.py, likewise but on sm_100a. The latter's import of
  ``float2``, which Triton 3.8.0 lacks, was removed.

``failed`` is a failure with no finding. Most use an interface that the installed Triton or
transformers lacks, or a sanitizer of Triton's, which is not emulated. Four of Liger-Kernel's fail
their own assertions at the shrunk size. Of those, the two cross entropies with label smoothing
compare with torch's gradient in bfloat16, which is 15 tolerances from the float64 one where the
simulated kernel is within 0.1. ``test_correctness_with_forward_only`` gives ``ignore_index=2`` to
the kernel and not to torch, which shows once there are only 64 classes.

``test_descriptor_shape`` passes a host tensor, which is refused.
``test_tmem_subslice_unpacked_one_column`` has wrong values, but not on Triton 3.9.
"""

import argparse
import collections
import json
import math
import random
import re
import signal
import sys
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

_RULE = re.compile(r"error: .*? \[([a-z0-9-]+)\]$", re.MULTILINE | re.DOTALL)
_OUT_OF_TIME = "out of time"
_CASES_TRIED = 8  # Of a function whose cases skip themselves.


def size(value: object) -> int:
    if isinstance(value, list | tuple):
        return math.prod(map(size, value))
    return max(value, 1) if isinstance(value, int) else 1


def shrunk(value: Any, limit: int) -> Any:
    """A multiple of ``limit`` becomes ``limit``, and any other large integer a ragged size."""
    if type(value) in (list, tuple):
        return type(value)(shrunk(each, limit) for each in value)
    if type(value) is not int or value <= limit:
        return value
    return limit - value % limit // 2


def parameters(item: pytest.Item) -> dict[str, Any]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def function_of(nodeid: str) -> str:
    return nodeid.partition("[")[0]


def outcome_of(report: pytest.TestReport) -> str:
    """``passed``, ``skipped``, ``out of time``, the rules of our errors, or ``failed``."""
    if rules := sorted(set(_RULE.findall(report.longreprtext))):
        return ", ".join(rules)
    return _OUT_OF_TIME if _OUT_OF_TIME in report.longreprtext else report.outcome


class SmallCases:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        lines = args.log.read_text().splitlines() if args.log.exists() else []
        self.outcomes = {function_of(e["case"]): e["outcome"] for e in map(json.loads, lines)}
        self.reports: list[pytest.TestReport] = []

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        cases = collections.defaultdict(list)
        for item in sorted(items, key=lambda item: size(list(parameters(item).values()))):
            cases[function_of(item.nodeid)].append(item)
        order = sorted(cases, key=lambda name: random.Random(f"{self.args.order} {name}").random())
        print(f"\n{len(order)} functions")
        items[:] = [
            item
            for name in order[: self.args.functions]
            if name not in self.outcomes
            for item in cases[name][:_CASES_TRIED]
        ]
        for given in map(parameters, items if self.args.shrink else []):
            given |= {name: shrunk(value, self.args.shrink) for name, value in given.items()}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self.outcomes.get(function_of(item.nodeid), "skipped") != "skipped":
            pytest.skip("a smaller case has run")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self.reports, start = [], time.process_time()
        signal.setitimer(signal.ITIMER_PROF, self.args.seconds)
        result = yield
        signal.setitimer(signal.ITIMER_PROF, 0)
        name = function_of(item.nodeid)
        if self.outcomes.get(name, "skipped") == "skipped":
            report = next((each for each in self.reports if not each.passed), self.reports[0])
            self.outcomes[name] = outcome_of(report)
            entry = {"case": item.nodeid, "outcome": self.outcomes[name]}
            entry |= {"seconds": f"{time.process_time() - start:.1f}", "text": report.longreprtext}
            with self.args.log.open("a") as log:
                print(json.dumps(entry), file=log)
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)


def out_of_time(*_args: object) -> None:
    pytest.fail(_OUT_OF_TIME)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--functions", type=int, help="default: all")
    parser.add_argument("--shrink", type=int, metavar="N", help="cut integers down to N")
    parser.add_argument("--order", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=10, help="of CPU, for each case")
    args, rest = parser.parse_known_args()
    sys.path[0] = ""  # As under python -m pytest.
    signal.signal(signal.SIGPROF, out_of_time)
    cases = SmallCases(args)
    options = ["-q", "--tb=short", "-olog_cli=false", "--continue-on-collection-errors"]
    pytest.main([*options, *rest], plugins=[cases])
    for outcome, count in collections.Counter(cases.outcomes.values()).most_common():
        print(f"{count:5} {outcome}")


if __name__ == "__main__":
    main()
