"""Gluon's layouts, which are independent of the simulator's, agree with it."""

import numpy as np
import pytest

pytest.importorskip("triton", "3.9", reason="Gluon's interface changes with each release")

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import mbarrier
from triton.experimental.gluon.language.nvidia.hopper import cluster

from tirx_sync import SyncError
from tirx_sync.sim.triton_driver import simulate

pytestmark = pytest.mark.filterwarnings("error::tirx_sync.SyncWarning")


@gluon.jit
def _offsets(ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr):
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    return rows[:, None] * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _copy_then_load(source, target, SHAPE: gl.constexpr, SWIZZLE: gl.constexpr):
    """Goes through shared memory and tcgen05.cp, and comes back through tcgen05.ld."""
    blocked: gl.constexpr = gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0])
    values = gl.load(source + _offsets(128, 64, blocked))
    tile = gl.allocate_shared_memory(gl.int32, [128, 64], gl.NVMMASharedLayout(SWIZZLE, 32), values)
    copied = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(copied, count=1)
    blackwell.fence_async_shared()
    cells = blackwell.allocate_tensor_memory(
        gl.int32, [128, 64], blackwell.TensorMemoryLayout((128, 64), 1)
    )
    blackwell.tcgen05_copy(tile, cells)
    blackwell.tcgen05_commit(copied)
    mbarrier.wait(copied, 0)
    fragment: gl.constexpr = cells.get_reg_layout(instr_variant=SHAPE)
    gl.store(target + _offsets(128, 64, fragment), cells.load(fragment))


@pytest.mark.parametrize(
    ("shape", "swizzle"), [("32x32b", 128), ("16x64b", 64), ("16x128b", 32), ("16x256b", 128)]
)
def test_a_tile_survives_tcgen05_cp_and_each_shape_of_ld(shape, swizzle):
    source = np.arange(128 * 64, dtype=np.int32).reshape(128, 64)
    target = np.zeros_like(source)
    with simulate() as gpu:
        kernel = _copy_then_load[1, 1](gpu.place(source), gpu.place(target), shape, swizzle)
    assert f"tcgen05.ld.sync.aligned.{shape}" in kernel.asm["ptx"]
    np.testing.assert_array_equal(target, source)


@gluon.jit
def _multiply_on_a_pair(a, b, c, M: gl.constexpr, N: gl.constexpr):
    """``C = A @ B`` with K = 64. The CTAs divide the rows of A and the columns of B."""
    by_rows: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0], [[1, 0]])
    by_columns: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0], [[0, 1]])
    a_layout: gl.constexpr = gl.NVMMASharedLayout(128, 16, cga_layout=[[1, 0]])
    b_layout: gl.constexpr = gl.NVMMASharedLayout(64, 16, cga_layout=[[0, 1]])
    x = gl.allocate_shared_memory(
        gl.float16, [M, 64], a_layout, gl.load(a + _offsets(M, 64, by_rows))
    )
    y = gl.allocate_shared_memory(
        gl.float16, [64, N], b_layout, gl.load(b + _offsets(64, N, by_columns))
    )
    done = mbarrier.allocate_mbarrier()
    mbarrier.init(done, count=1)
    blackwell.fence_async_shared(cluster=True)
    cluster.barrier()
    layout: gl.constexpr = blackwell.TensorMemoryLayout(
        (M // 2, N), 1, cga_layout=[[1, 0]], two_ctas=True
    )
    total = blackwell.allocate_tensor_memory(gl.float32, [M, N], layout)
    blackwell.tcgen05_mma(x, y, total, use_acc=False, mbarriers=[done])
    mbarrier.wait(done, 0)
    fragment: gl.constexpr = total.get_reg_layout()
    gl.store(c + _offsets(M, N, fragment), total.load(fragment))


@pytest.mark.parametrize(("m", "n"), [(256, 64), (128, 128)])
def test_a_pair_multiplies(m, n):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, shape).astype(np.float16) for shape in ((m, 64), (64, n)))
    c = np.zeros((m, n), np.float32)
    with simulate() as gpu:
        kernel = _multiply_on_a_pair[1, 1](*map(gpu.place, (a, b, c)), M=m, N=n, num_ctas=2)
    assert "tcgen05.mma.cta_group::2" in kernel.asm["ptx"]
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


@gluon.jit
def _fill(full, empty):
    for lap in range(3):
        mbarrier.wait(empty, lap & 1 ^ 1)
        mbarrier.arrive(full)


@gluon.jit
def _drain(full, empty):
    for lap in range(3):
        mbarrier.wait(full, lap & 1)
        mbarrier.arrive(empty)


@gluon.jit
def _pipeline(FULL: gl.constexpr, EMPTY: gl.constexpr):
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=FULL)
    mbarrier.init(empty, count=EMPTY)
    gl.warp_specialize([(_drain, (full, empty)), (_fill, (full, empty))], [1], [40])


@pytest.mark.parametrize("counts", [(2, 1), (1, 2)])
def test_a_hang_of_specialized_warps_names_its_cause(counts):
    with simulate():
        _pipeline[(1,)](1, 1)
    with pytest.raises(SyncError, match=r"since .* has a count of 2, but 1 arrive"), simulate():
        _pipeline[(1,)](*counts)
