"""A large launch's matrix arithmetic runs on other cores, and changes no bit and no finding."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")

SCRIPT = Path(__file__).parents[1] / "support/other_cores.py"
ARCHS = "sm_90a", "sm_100a"
IDLE = 1e-3  # CPU seconds of other threads. The arithmetic takes over 20 times as long.
UPSETS = [
    "in_a_child sm_90a",
    "after_a_fault sm_100a",
    "threads_in_a_signal_handler sm_90a",
    "after_ctrl_c sm_90a",
]
STARVED = "with_no_new_threads sm_100a"


def run(*scenarios, threads):
    """With a number of threads given, the workers run however busy the host is."""
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, SCRIPT, *scenarios]
    output = subprocess.check_output(command, env=environment, timeout=600)
    return json.loads(output.splitlines()[-1])


def test_workers_give_the_result_of_one_core_and_outlive_no_run():
    plain = [f"{name} {arch}" for name in ("on_one_core", "multiply") for arch in ARCHS]
    results = run(*plain, *UPSETS, "small sm_100a", "two_at_once sm_90a", STARVED, threads=4)
    alone = {arch: results[f"on_one_core {arch}"] for arch in ARCHS}
    for result in *alone.values(), results["small sm_100a"], results[STARVED]:
        assert result["error"] < 0.01 and result["run"][2] == []
        assert result["on other threads"] < IDLE
    for scenario in *plain[2:], *UPSETS:
        result = results[scenario]
        assert result["run"] == alone[scenario.split()[1]]["run"], scenario
        assert result["on other threads"] > IDLE, scenario
        assert result["threads left"] <= 0, scenario
    assert results["two_at_once sm_90a"] == [alone["sm_90a"]["run"]] * 2
    assert results[STARVED]["run"] == alone["sm_100a"]["run"]


def test_omp_num_threads_caps_the_workers():
    (result,) = run("multiply sm_90a", threads=1).values()
    assert result["error"] < 0.01 and result["on other threads"] < IDLE
