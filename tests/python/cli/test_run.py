"""``tirx-sync run``: its output, its exit status, and pytest under it."""

import os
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
# A finding as the checker reports it, without the seconds that importing TVM takes.
LEAKING = """
import os, subprocess, sys, warnings
from tirx_sync import SyncError, SyncWarning, rules
from tirx_sync.diagnostics import report, sink

LEAKING = [sys.executable, __file__]

def leak(rule="tmem-leak", strict=False):
    report([rules.finding(rule, "a fault")], strict=strict)

def raise_leak():  # As a Machine of the program's own does.
    raise SyncError(rules.finding("tmem-leak", "a fault"))

if __name__ == "__main__":
    leak()
"""
NEEDS_NO_PATH = pytest.mark.skipif(
    "PYTHONPATH" in os.environ, reason="the child may need PYTHONPATH to import us"
)


def test_the_tests_written_for_a_gpu_pass():
    result = tirx_sync_run(
        "--gpus=2", "-m", "pytest", "-qrs", "-p", "no:cacheprovider", "tests/python/run", cwd=ROOT
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"^\d+ passed", result.stdout, re.MULTILINE)
    skipped = re.findall(r"^SKIPPED \S+ \S+: (.*)", result.stdout, re.MULTILINE)
    assert set(skipped) <= {"needs a later torch"}


def test_the_tests_written_for_several_gpus_pass():
    result = tirx_sync_run(
        "--gpus=4", "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/python/ranks", cwd=ROOT
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"^\d+ passed(, \d+ warnings?)? in", result.stdout, re.MULTILINE)


def test_ranks_run_as_under_torchrun_and_one_that_fails_stops_those_that_wait(tmp_path):
    (tmp_path / "setup_rank.py").write_text(
        "import os, torch, torch.distributed as dist\n"
        "torch.cuda.set_device(RANK := int(os.environ['LOCAL_RANK']))\n"
        "dist.init_process_group('nccl')\n"
        "dist.barrier()\n"
    )
    (tmp_path / "program.py").write_text(
        "import sys, torch.distributed._symmetric_memory as symm_mem\n"
        "from setup_rank import *\n"
        "handle = symm_mem.rendezvous(symm_mem.empty(4, device='cuda'), dist.group.WORLD)\n"
        "print(__name__, RANK, sys.argv[1:], handle.multicast_ptr)\n"
        "sys.exit(5) if RANK else dist.barrier()\n"
    )
    result = tirx_sync_run("--nproc-per-node=2", "--no-multicast", "program.py", "-x", cwd=tmp_path)
    assert sorted(result.stdout.splitlines()) == [f"__main__ {rank} ['-x'] 0" for rank in (0, 1)]
    assert result.returncode == 5 and "rank 1 failed" in result.stderr
    assert result.stderr.endswith("on 2 simulated sm_100a GPUs, no findings\n")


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


def test_the_limits_on_configurations_memory_and_steps(tmp_path):
    (tmp_path / "program.py").write_text(
        f"""{KERNELS}
@triton.autotune([triton.Config({{"N": n}}) for n in range(9)], key=[])
@triton.jit
def count(out, N: tl.constexpr):
    tl.static_assert(N % 3 == 0)
    tl.atomic_add(out + N // 3, 1)

@triton.jit
def endless(out):
    while tl.atomic_add(out, 2) != 1:
        pass

count[(1,)](out := zeros())
print(out.count_nonzero().item(), torch.cuda.mem_get_info()[1])
endless[(1,)](zeros())
"""
    )
    limits = "--max-configs=2", "--max-steps=5000", "--max-memory=1.5GiB"
    result = tirx_sync_run(*limits, "program.py", cwd=tmp_path)
    assert result.stdout == f"2 {3 << 29}\n" and "[step-limit]" in result.stderr, result.stderr
    (left_out,) = re.findall(r"count: (\d) of 9 configurations are left out", result.stderr)
    assert re.search(rf"1 error, {left_out} configurations? left out$", result.stderr)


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


def test_no_way_of_starting_or_ending_a_process_loses_a_race(tmp_path):
    ways = "forked", "pooled", "spawned", "at_exit"
    (tmp_path / "program.py").write_text(
        "import os; os.environ['TRITON_INTERPRET'] = '1'\n"
        "import atexit, multiprocessing, torch, triton, triton.language as tl\n"
        + "".join(
            f"@triton.jit\ndef {way}(x):\n    tl.store(x, tl.program_id(0))\n" for way in ways
        )
        + """
def race(name):
    globals()[name][(2,)](torch.zeros(1, device="cuda", dtype=torch.int32))

def race_of_ops():
    x = torch.zeros(4, device="cuda")
    with torch.cuda.Stream():
        x.neg_()

if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(race_of_ops)
    for method, name in ("fork", "forked"), ("spawn", "spawned"):
        (child := multiprocessing.get_context(method).Process(target=race, args=[name])).start()
        child.join()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(race, ["pooled"])
    atexit.register(lambda: (race("at_exit"), os._exit(0)))
"""
    )
    result = tirx_sync_run("program.py", cwd=tmp_path)
    assert result.returncode == 1 and "TRITON_INTERPRET is ignored" in result.stderr
    lines = re.findall(r"program.py:(\d+): error: .*\[data-race\]", result.stderr)
    assert sorted(map(int, lines)) == [5, 8, 11, 14, 22], result.stderr
    assert result.stderr.endswith("4 launches on a simulated sm_100a, 5 errors\n")


def test_a_child_that_is_terminated_inside_the_simulator_is_checked_and_ends(tmp_path):
    (tmp_path / "program.py").write_text(
        """
import multiprocessing, os, signal, time, torch

def work(then):
    x = torch.zeros(4, device="cuda")
    with torch.cuda.Stream():
        x.neg_()
    exec("os.kill(os.getpid(), signal.SIGTERM)", globals() | {"__name__": "tirx_sync.sim"})
    then()

for then in lambda: time.sleep(60), lambda: os.execv("/bin/true", ["true"]), lambda: None:
    (child := multiprocessing.get_context("fork").Process(target=work, args=[then])).start()
    child.join()
    assert child.exitcode == -signal.SIGTERM
"""
    )
    result = tirx_sync_run("program.py", cwd=tmp_path)
    assert re.findall(r"\[([a-z-]+)\]$", result.stderr, re.MULTILINE) == ["data-race"]
    assert result.returncode == 1 and "AssertionError" not in result.stderr


@pytest.mark.parametrize(
    ("body", "status", "last_line"),
    [
        ("pass", 0, "no kernel was checked"),
        ("sys.exit(7)", 7, "no kernel was checked"),
        ("warnings.simplefilter('ignore'); leak()", 1, "no kernel was checked, 1 error"),
        ("leak(); os.execv('/bin/true', ['true'])", 1, "1 error"),
        ("subprocess.run(LEAKING, env={}, capture_output=True); leak()", 1, "1 error"),
        *(
            pytest.param(body, 1, "1 error", marks=NEEDS_NO_PATH)
            for body in (
                "os.posix_spawn(sys.executable, LEAKING, {})",
                "os.environ.clear(); os.system(' '.join(LEAKING))",
                "subprocess.run([sys.executable, '-u', '-I', LEAKING[1]])",
                "subprocess.run(iter([sys.executable, '-X', 'utf8', '-I', LEAKING[1]]))",
            )
        ),
        ("import pickle; pickle.loads(pickle.dumps(os.system))(' '.join(LEAKING))", 1, "1 error"),
        ("subprocess.Popen(LEAKING)", 1, "1 error"),
        ("subprocess.Popen(' '.join(LEAKING), shell=True)", 1, "1 error"),
        ("os.system(f'cd / && {sys.executable} {LEAKING[1]} &')", 1, "1 error"),
        ("import threading; threading.Thread(target=raise_leak).start()", 1, "1 error"),
        ("import atexit; atexit.register(raise_leak)", 1, "1 error"),
        ("with sink.collect(): leak(); os._exit(0)", 1, "1 error"),
        ("sink.queued(launches=1); os._exit(0)", 1, "1 error"),
        ("os.kill(os.getpid(), 9)", 137, "no kernel was checked"),
    ],
)
def test_the_status_outlives_the_program(tmp_path, body, status, last_line):
    (tmp_path / "leaking.py").write_text(LEAKING)
    (tmp_path / "program.py").write_text(f"from leaking import *\n{body}")
    result = tirx_sync_run("program.py", cwd=tmp_path)
    assert result.returncode == status and result.stderr.endswith(f"{last_line}\n"), result.stderr
    assert ("[tmem-leak]" in result.stderr) == ("leak" in body.lower())


def test_only_a_test_that_names_our_class_answers_for_an_error(tmp_path):
    tests = {
        "xfail": ("@pytest.mark.xfail", "leak(); assert False"),
        "skip": ("", "leak(); pytest.skip()"),
        "filter": ("@pytest.mark.filterwarnings('ignore')", "leak()"),
        "caught": ("", "with pytest.raises(Exception): leak(strict=True)"),
        "child": ("", "subprocess.run(LEAKING)"),
        "other": ("", "with pytest.warns(SyncWarning, match='trap'): leak(); leak('trap')"),
        "fine_raises": ("", "with pytest.raises(SyncError, match='leak'): leak(strict=True)"),
        "fine_warns": ("", "with pytest.warns(SyncWarning, match='leak'): leak()"),
        "fine_xfail": ("@pytest.mark.xfail(raises=SyncError)", "leak(strict=True)"),
    }
    (tmp_path / "leaking.py").write_text(LEAKING)
    (tmp_path / "test_it.py").write_text(
        "import pytest\nfrom leaking import *\n"
        + "".join(f"{mark}\ndef test_{name}():\n {body}\n" for name, (mark, body) in tests.items())
    )
    result = tirx_sync_run("-m", "pytest", "-q", "-n1", cwd=tmp_path)
    failed = re.findall(r"^FAILED test_it.py::test_(\w+)", result.stdout, re.MULTILINE)
    assert failed == [name for name in tests if "fine" not in name], result.stdout
    assert "2 passed, 1 xfailed" in result.stdout
    result = tirx_sync_run("-m", "pytest", "-q", "-kfine", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("runner", ["pytest", "unittest"])
def test_unittests_assertions_answer_for_an_error_too(tmp_path, runner):
    (tmp_path / "leaking.py").write_text(LEAKING)
    (tmp_path / "test_it.py").write_text(
        "import unittest\nfrom leaking import *\n"
        "class TestIt(unittest.TestCase):\n"
        " def test_it(self):\n"
        "  with self.assertRaises(SyncError) as raised: leak()\n"
        "  assert raised.exception.findings[0].rule == 'tmem-leak'\n"
        "  self.assertRaisesRegex(SyncError, 'leak', leak, strict=True)\n"
        "  self.assertWarns(SyncWarning, leak)\n"
        "  with self.assertWarnsRegex(SyncWarning, 'leak'): leak(); leak('trap')\n"
        "  with self.assertRaises(ValueError): leak('deadlock', strict=True)\n"
    )
    result = tirx_sync_run("-m", runner, cwd=tmp_path)
    output = result.stdout + result.stderr
    assert set(re.findall(r"a fault \[(.*)\]", output)) == {"trap", "deadlock"}, output
    assert result.returncode == 1 and result.stderr.endswith("2 errors\n")


def test_an_error_outlives_a_subtests_report_and_the_end_of_the_session(tmp_path):
    (tmp_path / "leaking.py").write_text(LEAKING)
    (tmp_path / "test_it.py").write_text(
        "import pytest, unittest\nfrom leaking import *\n"
        "class TestIt(unittest.TestCase):\n"
        " def test_parts(self):\n"
        "  with self.subTest(): pass\n"
        "  leak()\n"
        "def test_last(): leak('trap'); pytest.exit('enough', returncode=0)\n"
    )
    result = tirx_sync_run("-m", "pytest", "-q", cwd=tmp_path)
    assert result.returncode == 1 and result.stderr.endswith("2 errors\n"), result.stderr
    assert "FAILED test_it.py::TestIt::test_parts" in result.stdout


@pytest.mark.parametrize(
    ("args", "text"),
    [
        ([], "give a PROGRAM.py"),
        (["missing.py"], "no such file: missing.py"),
        (["-m", "missing"], "no module named missing"),
        (["--seed=-1", __file__], "--seed: must be in"),
        (["--gpus=2", "--nproc-per-node=4", __file__], "needs as many GPUs"),
        (["--max-memory=lots", __file__], "a size such as"),
        (["--ignore=data-rice", __file__], "choose from data-race"),
    ],
)
def test_a_faulty_command_exits_with_2(args, text, capsys):
    with pytest.raises(SystemExit) as raised:
        main(["run", *args])
    assert raised.value.code == 2 and text in capsys.readouterr().err


def test_another_packages_own_tvm_is_left_alone(tmp_path):
    (tmp_path / "tvm.py").write_text("__version__ = '0.22.dev0'\n")
    (tmp_path / "program.py").write_text("import tvm; print(tvm.__version__)\n")
    result = tirx_sync_run("program.py", cwd=tmp_path)
    assert result.stdout == "0.22.dev0\n" and "is not the supported one" in result.stderr
