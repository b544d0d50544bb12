"""`tvm.compile` on a host with a driver: under a mock that sees no GPU, and on a real GPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm

from support import driver_scenarios as scenarios
from support.advised_kernels import multiply
from tirx_sync import SyncWarning


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler, for the mock driver")
    folder, support = tmp_path_factory.mktemp("driver"), Path(scenarios.__file__).parent
    driver = folder / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, support / "mock_driver.c", "-o", driver], check=True)
    done = subprocess.run(
        [sys.executable, "-m", "support.driver_scenarios"],
        cwd=support.parent,
        env=os.environ | {"LD_PRELOAD": str(driver)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_with_a_driver_and_no_gpu(seen):
    """One test, since each of pytest-xdist's workers would run the fixture."""
    assert seen["sm_100a"] and seen["within another"], "the target decides"
    assert seen["beside emit"], "another thread's wish for source alone is its own"
    assert seen["no arch"], "with no target, the source is kept"
    assert seen["refused"].startswith("SyncError") and "T.ptx[" in seen["refused"]

    (warning,) = seen["warn"]
    assert "[wgmma-serialized]" in warning and 'printf("left over")' in warning
    assert seen["off"] == []
    (warning,) = seen["s_tir"]
    assert "[register-spill]" in warning
    for (warning,) in seen["system headers"]:
        assert "[setmaxnreg-ignored]" in warning and "setmaxnreg.dec" in warning
    assert seen["by nvcc"] and seen["nvcc"] == seen["warn"]

    # 128 rows of 1 KiB end within 128 KiB, and 129 do not.
    assert seen["by hand"] == [[85], [85], []]
    assert seen["by TVM"] == [[85], []]

    assert seen["older"] == [True, True], "a later GPU gets machine code too"
    assert "compiled for sm_100a, and cannot run on Mock H100 (sm_90a)" in seen["wrong chip"]


@pytest.mark.requires_gpu("sm_90a")
@pytest.mark.timeout(60)
def test_code_for_another_chip_compiles_and_its_launch_names_both():
    module = scenarios.compiled(scenarios.blackwell, "sm_100a")
    tvm.runtime.empty((1,), device=tvm.cuda(0))  # TVM makes no context for a kernel of no tensors.
    with pytest.raises(RuntimeError, match=r"for .*sm_100a.*cannot run on .*\(sm_90a\)"):
        module()


@pytest.mark.requires_gpu("sm_90")
@pytest.mark.timeout(60)
@pytest.mark.parametrize("arch", ["sm_70", "sm_80", "sm_90", ""])
def test_a_target_without_a_suffix_runs_on_later_chips(arch):
    out = tvm.runtime.tensor(np.zeros((1, 32), "float32"), tvm.cuda(0))
    scenarios.compiled(scenarios.portable, arch)(out)
    assert out.numpy()[0, 0] == sum(range(32))


@pytest.mark.requires_gpu
@pytest.mark.timeout(60)
def test_ptxas_is_heard_on_a_gpu_host():
    with pytest.warns(SyncWarning, match="wgmma-serialized"):
        scenarios.compiled(multiply("print"), "sm_90a")
