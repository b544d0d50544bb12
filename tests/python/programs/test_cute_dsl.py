"""CuTe DSL under ``tirx-sync run``."""

import importlib.util
from pathlib import Path

import pytest

from support.command import tirx_sync_run

PROGRAM = Path(__file__).with_name("cute_kernels.py")


@pytest.mark.skipif(not importlib.util.find_spec("cutlass"), reason="needs nvidia-cutlass-dsl")
def test_both_routes_and_tma_give_the_right_result_and_a_race_gets_its_python_line(tmp_path):
    result = tirx_sync_run("--arch=sm_90", PROGRAM, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "all is well so far\n"), result.stderr
    line = PROGRAM.read_text().partition("# The race")[0].count("\n") + 1
    assert f"cute_kernels.py:{line}" in result.stderr and "data-race" in result.stderr
    assert result.stderr.endswith("4 launches on a simulated sm_90a, 1 error\n")
    assert not list(tmp_path.iterdir())
