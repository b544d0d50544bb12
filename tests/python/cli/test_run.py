"""``tirx-sync run``: its output, its exit status, and pytest under it."""

import re
from pathlib import Path

import pytest

from support.command import tirx_sync_run
from tirx_sync.cli import main

ROOT = Path(__file__).parents[3]
KERNELS = """
import sys, torch, triton, triton.language as tl

@triton.jit
def everyone_writes(out):
    tl.store(out, tl.program_id(0))

@triton.jit
def overrun(out):
    tl.store(out + tl.arange(0, 32), 0)

def zeros():
    return torch.zeros(4, device="cuda", dtype=torch.int32)
"""


def test_the_tests_written_for_a_gpu_pass():
    result = tirx_sync_run(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/python/run", cwd=ROOT
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"^\d+ passed(, \d+ warnings?)? in", result.stdout, re.MULTILINE)


def test_a_race_is_printed_once_the_program_ends_and_the_status_is_1(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "program.py").write_text(
        "from kernels import *\n"
        "for blocks in 2, 3, 4:\n"
        "    everyone_writes[(blocks,)](zeros())\n"
        "print(__name__, sys.argv[1:], torch.cuda.get_device_capability())\n"
    )
    result = tirx_sync_run(
        "--arch=sm_90", "--seed", 5, tmp_path / "program.py", "-m", "--seed", cwd=ROOT
    )
    assert (result.returncode, result.stdout) == (1, "__main__ ['-m', '--seed'] (9, 0)\n")
    assert result.stderr.count("kernels.py:6: error:") == result.stderr.count("seed=5") == 1
    assert result.stderr.endswith("tirx-sync: 3 launches on a simulated sm_90a, 1 error\n")


def test_a_fault_stops_the_program_and_an_ignored_rule_is_silent(tmp_path):
    (tmp_path / "program.py").write_text(
        f"{KERNELS}\neveryone_writes[(2,)](zeros())\noverrun[(1,)](out := zeros())\nprint(out)\n"
    )
    result = tirx_sync_run("--ignore", "data-race", "program.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.findall(r"\[([a-z-]+)\]$", result.stderr, re.MULTILINE) == ["out-of-bounds"]
    assert re.search(r"The program stopped at:\n.*program.py.*\n    print\(out\)", result.stderr)


def test_under_pytest_an_error_fails_each_test_that_causes_it(tmp_path):
    tests = {
        "racy": "everyone_writes[(2,)](zeros())",
        "sound": "everyone_writes[(1,)](zeros())",
        "racy_again": "everyone_writes[(2,)](zeros()); torch.cuda.synchronize()",
        "faulty": "overrun[(1,)](zeros())",
        "sound_again": "everyone_writes[(1,)](zeros())",
    }
    source = "".join(f"\ndef test_{name}():\n    {body}\n" for name, body in tests.items())
    (tmp_path / "test_it.py").write_text(KERNELS + source)
    result = tirx_sync_run("-m", "pytest", "-q", cwd=tmp_path)
    failed = re.findall(r"^FAILED test_it.py::test_(\w+)", result.stdout, re.MULTILINE)
    assert (result.returncode, failed) == (1, ["racy", "racy_again", "faulty"]), result.stdout
    assert "2 passed" in result.stdout and "test_it.py:6: error:" in result.stdout


def test_a_pytest_xdist_worker_gets_a_gpu_of_its_own(pytester, monkeypatch):
    monkeypatch.setenv("TIRX_SYNC_RUN", '["sm_90", 0, []]')
    monkeypatch.setenv("PYTEST_XDIST_WORKER", "gw0")
    pytester.makepyfile(
        "import torch\nGPU = torch.cuda.get_device_name()\n"
        "def test_it(): assert GPU == 'simulated sm_90a'"
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("args", "text"),
    [
        ([], "give a PROGRAM.py"),
        (["missing.py"], "no such file: missing.py"),
        (["-m", "missing"], "no module named missing"),
        (["--seed=-1", __file__], "--seed must be in"),
        (["--ignore=data-rice", __file__], "choose from data-race"),
    ],
)
def test_a_faulty_command_exits_with_2(args, text, capsys):
    with pytest.raises(SystemExit) as raised:
        main(["run", *args])
    assert raised.value.code == 2 and text in capsys.readouterr().err
