"""A CI suite for hopper_gemm.py, which needs no GPU. Run: pytest examples/test_hopper_gemm.py

The snapshot needs syrupy. After a deliberate change, add --snapshot-update and review the diff.
"""

import pytest
import tvm
from hopper_gemm import hopper_gemm

import tirx_sync
from tirx_sync.testing import assert_ptx, assert_resources, assert_sass, skeleton

ARCH = "sm_90a"

# What the checker or ptxas warns of, such as a serialized wgmma, fails the test.
pytestmark = pytest.mark.filterwarnings("error::tirx_sync.SyncWarning")


@pytest.fixture(scope="module")
def gemm():
    return hopper_gemm(4096, 4096, 4096)


def test_it_compiles_for_hopper_on_any_host(gemm):
    target = tvm.target.Target({"kind": "cuda", "arch": ARCH})
    with tirx_sync.options(check="error"):
        module = tvm.compile(gemm, target, tir_pipeline="tirx")
    assert "wgmma.mma_async" in module.mod.imports[0].inspect_source()


def test_the_main_loop_keeps_one_group_of_mmas_in_flight(gemm):
    assert_ptx(
        gemm,
        ARCH,
        within="wgmma.mma_async",
        in_order=["mbarrier.try_wait", "wgmma.fence", "wgmma.mma_async", "wgmma.commit_group"],
        absent=["wgmma.wait_group.sync.aligned 0", "bar.sync"],
    )


def test_the_main_loop_has_no_slow_instruction(gemm):
    assert_sass(
        gemm,
        ARCH,
        within="HGMMA",
        absent=["MEMBAR.ALL.GPU", "MEMBAR.SC", "CCTL", "LDL", "STL"],
        count={"HGMMA": range(4, 33, 4)},  # The compiler may unroll it.
    )


def test_the_producer_gives_its_registers_to_the_consumers(gemm):
    assert_sass(gemm, ARCH, count={"USETMAXREG": 2})
    assert_resources(gemm, ARCH, registers=168, spill_bytes=0, shared_bytes=227 * 1024)


def test_its_synchronization_is_as_reviewed(gemm, snapshot):
    assert skeleton(gemm, ARCH) == snapshot
