"""--tirx-sim changes TVM for the whole process, so its tests run pytest in another."""

import pytest

from tirx_sync.arch import Arch
from tirx_sync.toolchain import gpu

WRITTEN_FOR_A_GPU = """
import numpy as np, pytest, tirx_sync, tvm
from tvm.script import tirx as T
from tvm.testing import env

@T.prim_func
def double(A: T.Buffer((64,), "float32"), B: T.Buffer((64,), "float32"), last: T.int32):
    T.device_entry()
    T.cta_id([1])
    tx = T.thread_id([64])
    B[tx + last - 63] = A[tx] * 2

@T.prim_func
def early(A: T.Buffer((1,), "uint32")):
    T.device_entry()
    T.cta_id([1])
    T.thread_id([1])
    bar = T.alloc_shared((1,), "uint64")
    A[0] = T.ptx.mbarrier.try_wait_once(bar.ptr_to([0]), 1, 0)

def build(func, target="cuda"):
    with tirx_sync.options(check="off"):
        return tvm.compile(func, target=target, tir_pipeline="tirx")

def arrays():
    a = tvm.runtime.tensor(np.arange(64, dtype="float32"), tvm.cuda(0))
    return a, tvm.runtime.empty((64,), "float32", tvm.cuda(0))

@pytest.mark.skipif(not env.has_cuda_compute(10), reason="needs Blackwell")
def test_runs(tmp_path):
    assert tvm.target.Target("cuda").attrs["arch"] == "sm_100a" and not tvm.cuda(1).exist
    module = build(double)
    assert "double_kernel" in module.mod.imports[0].inspect_source()
    module.export_library(str(tmp_path / "saved.so"))
    for run in module, tvm.runtime.load_module(str(tmp_path / "saved.so"))["double"]:
        a, b = arrays()
        assert np.isnan(b.numpy()).all()
        run(a, b, 63)
        assert b.copyto(tvm.cuda(0)).numpy().tolist() == list(range(0, 128, 2))

def test_faults():
    with pytest.raises(tirx_sync.SyncError) as raised:
        build(double)(*arrays(), 64)
    assert raised.value.findings[0].location.line == 10
    with pytest.raises(RuntimeError, match="sm_90a cannot run on the simulated sm_100a"):
        build(double, {"kind": "cuda", "arch": "sm_90a"})(*arrays(), 63)

def test_hazard():
    a = tvm.runtime.tensor(np.ones(1, "uint32"), tvm.cuda(0))
    build(early)(a)
    assert a.numpy()[0] == 0

@T.prim_func
def racy(A: T.Buffer((64,), "float32")):
    T.device_entry()
    T.cta_id([1])
    tx = T.thread_id([64])
    A[tx] = A[63 - tx]

def test_race():
    build(racy)(arrays()[0])
"""


@pytest.fixture(autouse=True)
def only_our_plugin(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "tirx_sync.testing.plugin")


def test_gpu_tests_run_unedited_and_only_forgiven_hazards_are_warnings(pytester):
    pytester.makepyfile(WRITTEN_FOR_A_GPU)
    result = pytester.runpytest_subprocess("--tirx-sim=sm_100a")
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(["*error:*data-race*", "*SyncWarning*mbarrier-uninitialized*"])


def test_an_error_outside_any_test_fails_the_session(pytester):
    pytester.makepyfile(
        "from tirx_sync import diagnostics, rules\n"
        "diagnostics.report([rules.finding('tmem-leak', 'at import')], strict=False)\n"
        "def test_it(): pass"
    )
    result = pytester.runpytest_subprocess("--tirx-sim=sm_100a", "-pxdist.plugin", "-n1")
    result.assert_outcomes(passed=1)
    assert result.ret == 1 and "at import [tmem-leak]" in result.stderr.str()


@pytest.mark.parametrize(
    ("conftest", "body"),
    [
        ("atexit.register(leak)", "pass"),
        ("", "atexit.register(lambda: (leak(), os._exit(0)))"),
        ("", "leak(); os._exit(0)"),
    ],
)
def test_an_error_fails_the_session_however_late_it_comes(pytester, conftest, body):
    pytester.makeconftest(
        "import atexit, os\nfrom tirx_sync import diagnostics, rules\n"
        "def leak(): diagnostics.report([rules.finding('tmem-leak', 'late')], strict=False)\n"
        + conftest
    )
    pytester.makepyfile(f"from conftest import *\ndef test_it(): {body}")
    result = pytester.runpytest_subprocess("--tirx-sim=sm_100a")
    assert result.ret == 1 and "late [tmem-leak]" in result.stderr.str()


def test_strict_mode_fails_on_a_hazard(pytester):
    pytester.makepyfile(WRITTEN_FOR_A_GPU)
    options = "--tirx-sim=sm_100a", "--tirx-sim-strict", "--tirx-sim-seed=7", "-ktest_hazard"
    result = pytester.runpytest_subprocess(*options)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*error:*mbarrier-uninitialized*", "*replay: seed=7"])


@pytest.mark.parametrize(
    "option, text",
    [
        ("--tirx-sim=blackwell", "got 'blackwell'"),
        ("--tirx-sim-strict", "needs --tirx-sim=ARCH"),
        ("--tirx-sim-seed=-1", "must be in 0"),
    ],
)
def test_a_bad_option_is_a_usage_error(pytester, option, text):
    result = pytester.runpytest(option)
    assert result.ret == pytest.ExitCode.USAGE_ERROR and text in result.stderr.str()


@pytest.mark.parametrize(
    "marker, present, expected",
    [
        ("", None, ["sm_100a True"]),
        ("", "sm_90a", ["sm_100a True"]),
        ("", "sm_103a", ["sm_100a True", "sm_103a False"]),
        ("@pytest.mark.device_arch('sm_90')", "sm_90a", ["sm_90 True", "sm_90a False"]),
    ],
)
def test_the_device_fixture_adds_a_gpu_only_if_it_is_capable(
    pytester, monkeypatch, marker, present, expected
):
    gpus = [gpu.Gpu("GPU", Arch.parse(present))] if present else []
    monkeypatch.setattr(gpu, "visible", lambda: gpus)
    pytester.makepyfile(
        f"import pytest\n{marker}\ndef test_it(device):"
        "print('\\non', device.arch, device.simulated)"
    )
    result = pytester.runpytest("-s")
    result.assert_outcomes(passed=len(expected), skipped=2 - len(expected))
    assert [line[3:] for line in result.outlines if line.startswith("on ")] == expected
