"""Each call may start under the last, whose output it reads and whose input it overwrites."""

from typing import TypeVar

import ml_dtypes
import numpy as np
import pytest
import torch
import tvm
from tvm.script import tirx as T

from tirx_sync import sim
from tirx_sync.kernels import gemm_sm100_plan
from tirx_sync.kernels.gemv import kernel as gemv
from tirx_sync.kernels.gemv.tiling import Tiling

SCHEDULES = 12


def without_its_wait(func):
    text = func.script()
    lines = [
        line for line in text.splitlines() if "griddepcontrol" not in line or "wait" not in line
    ]
    assert len(lines) == len(text.splitlines()) - 1
    return tvm.script.from_source("\n".join(lines), extra_vars={"T": T, "TypeVar": TypeVar})


def split_gemv():
    return gemv.gemv_kernel(Tiling(8, 32, 1, 4, split=True), True)


def gemv_chain(func):
    """y = W x, then the head of x = W x, then y = W x again."""
    n, k = 8, 8192
    W = np.random.default_rng(0).integers(-1, 2, (n, k)).astype(ml_dtypes.bfloat16)

    def scenario(machine):
        x, y = np.zeros((2, k), W.dtype)
        x[:n] = 1
        state = np.zeros(gemv.STATE_WORDS, "int32")
        for buffer in x, y:
            machine.address(buffer)
        for source, target in (x, y), (y, x), (x, y):
            machine.launch(func, W, source, target[:n], state, 8)
        machine.synchronize()
        expected = np.linalg.matrix_power(W[:, :n].astype(float), 3).sum(1)
        assert func is not split_gemv() or (y[:n] == expected).all()

    return sim.explore(scenario, arch="sm_90a", schedules=SCHEDULES).findings


def test_gemvs_are_clean_back_to_back():
    assert gemv_chain(split_gemv()) == []


def test_the_gemvs_do_overlap():
    findings = gemv_chain(without_its_wait(split_gemv()))
    assert "error" in [finding.severity for finding in findings]


@pytest.mark.parametrize(("cta_group", "split_k"), [(2, 1), (1, 2)])
def test_gemms_are_clean_back_to_back(cta_group, split_k):
    torch.manual_seed(0)
    start = torch.randint(-4, 5, (256, 128)).to(torch.bfloat16)
    B = torch.eye(128)[torch.randperm(128)].to(torch.bfloat16)
    options = {"cta_group": cta_group, "split_k": split_k, "tile_n": 64, "sm_count": 2}

    def scenario(machine):
        func, (x, b, y, *rest) = gemm_sm100_plan(start.clone(), B, **options)
        for source, target in (x, y), (y, x), (x, y):
            machine.launch(func, source, b, target, *rest)
        machine.synchronize()
        assert torch.equal(y, start @ B.T @ B.T @ B.T)

    assert sim.explore(scenario, schedules=SCHEDULES // 2, sm_count=4).findings == []
