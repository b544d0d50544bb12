"""Data through tensor memory and back: in the simulator, and on an SM100 where there is one."""

import numpy as np
import pytest
import torch
from tvm.script import tirx as T

from tirx_sync import SyncWarning, sim

pytestmark = pytest.mark.filterwarnings("error::tirx_sync.SyncWarning")

tcgen05 = T.ptx.tcgen05


@T.inline
def meet():
    tcgen05.fence.before_thread_sync()
    T.cuda.cta_sync()
    tcgen05.fence.after_thread_sync()


@T.inline
def begin(warp, slot, bar, columns):
    if warp == 0:
        tcgen05.alloc(slot.data, n_cols=columns)
        tcgen05.relinquish_alloc_permit()
        if T.ptx.elect_sync():
            T.ptx.mbarrier.init(bar.data, 1)
    T.ptx.fence.proxy_async("shared::cta")
    meet()


@T.inline
def end(warp, tid, slot, columns, out):
    """Copy each thread's lane to its row of ``out``, then free."""
    row = T.alloc_local((out.shape[1],), out.dtype)
    tcgen05.ld(slot[0], row, shape="32x32b", num=int(out.shape[1]), row=32 * warp)
    tcgen05.wait.ld()
    for i in range(out.shape[1]):
        out[tid, i] = row[i]
    meet()
    if warp == 0:
        tcgen05.dealloc(slot[0], n_cols=columns)


@pytest.mark.parametrize(
    ("shape", "num", "packed"),
    [
        ("32x32b", 16, False),
        ("32x32b", 16, True),
        ("16x32bx2", 16, False),
        ("16x32bx2", 16, True),
        ("16x64b", 16, False),
        ("16x128b", 8, False),
        ("16x256b", 4, True),
    ],
)
def test_ld_returns_what_st_stored(device, shape, num, packed):
    @T.prim_func
    def kernel(A: T.Buffer((128, 32), "float16"), B: T.Buffer((128, 32), "float16")):
        T.device_entry()
        T.cta_id([1])
        warp = T.warp_id([4])
        tid = T.thread_id([128])
        slot = T.alloc_shared((1,), "uint32")
        bar = T.alloc_shared((1,), "uint64")
        sent = T.alloc_local((32,), "float16")
        got = T.alloc_local((32,), "float16")
        begin(warp, slot, bar, 128)
        T.ptx.ld_bypass(sent, A.ptr_to([tid, 0]))
        tcgen05.st(slot[0], sent, shape=shape, num=num, row=32 * warp, col=8, unpack=packed)
        tcgen05.wait.st()
        tcgen05.ld(slot[0], got, shape=shape, num=num, row=32 * warp, col=8, pack=packed)
        tcgen05.wait.ld()
        for i in range(32):
            B[tid, i] = got[i]
        meet()
        if warp == 0:
            tcgen05.dealloc(slot[0], n_cols=128)

    A = np.random.default_rng(0).standard_normal((128, 32)).astype("float16")
    B = np.zeros_like(A)
    device.run(kernel, A, B)
    np.testing.assert_array_equal(B, A)


@pytest.mark.parametrize("stock", [False, True])
def test_leaving_out_the_warps_quarter_is_a_warning_in_either_spelling(stock):
    @T.prim_func
    def kernel(out: T.Buffer((128, 1), "uint32")):
        T.device_entry()
        T.cta_id([1])
        warp = T.warp_id([4])
        tid = T.thread_id([128])
        slot = T.alloc_shared((1,), "uint32")
        bar = T.alloc_shared((1,), "uint64")
        begin(warp, slot, bar, 32)
        if stock:
            T.ptx["tcgen05.st.sync.aligned.32x32b.x1.b32"](slot[0], tid)
        else:
            tcgen05.st(slot[0], tid, shape="32x32b", num=1)
        tcgen05.wait.st()
        end(warp, tid, slot, 32, out)

    out = np.zeros((128, 1), "uint32")
    with pytest.warns(SyncWarning, match="tmem-lane"):
        sim.run(kernel, out)
    assert out[:, 0].tolist() == list(range(128))


def test_cp_moves_a_shared_tile_into_lanes(device):
    core_matrices = T.TileLayout(T.S[(128, 8, 4) : (4, 512, 1)])

    @T.prim_func
    def kernel(A: T.Buffer((128, 32), "float32"), B: T.Buffer((128, 32), "float32")):
        T.device_entry()
        T.cta_id([1])
        warp = T.warp_id([4])
        tid = T.thread_id([128])
        slot = T.alloc_shared((1,), "uint32")
        bar = T.alloc_shared((1,), "uint64")
        tile = T.alloc_shared((128, 32), "float32", layout=core_matrices)
        desc = T.alloc_local((1,), "uint64")
        for i in range(32):
            tile[tid, i] = A[tid, i]
        begin(warp, slot, bar, 32)
        if tid == 0:
            for i in range(4):
                tcgen05.encode_matrix_descriptor(desc.data, tile.ptr_to([0, 8 * i]), 128, 8, 0)
                tcgen05.cp(slot[0], desc[0], shape="128x256b", col=8 * i)
            tcgen05.commit(bar.data)
        T.ptx.mbarrier.wait(bar.data, 0)
        tcgen05.fence.after_thread_sync()
        end(warp, tid, slot, 32, B)

    A = np.random.default_rng(0).standard_normal((128, 32), "float32")
    B = np.zeros_like(A)
    device.run(kernel, A, B)
    np.testing.assert_array_equal(B, A)


def matmul(swizzle, **options):
    """C = A B^T, 128 x 64 x 64, from tiles whose rows are ``16 << swizzle`` bytes long."""
    span = 8 << swizzle
    types = {"d_dtype": "float32", "a_dtype": "float16", "b_dtype": "float16"}

    def layout(rows):
        tile = T.TileLayout(T.S[(rows, 64 // span, span) : (span, rows * span, 1)])
        return T.ComposeLayout(T.SwizzleLayout(3, swizzle, 3), tile) if swizzle else tile

    def describe(desc, tile, k):
        start = tile.access_ptr("r", offset=tile.elem_offset_of([0, k]))
        return tcgen05.encode_matrix_descriptor(desc, start, tile.shape[0], span, swizzle)

    @T.prim_func
    def kernel(
        A: T.Buffer((128, 64), "float16"),
        B: T.Buffer((64, 64), "float16"),
        C: T.Buffer((128, 64), "float32"),
    ):
        T.device_entry()
        T.cta_id([1])
        warp = T.warp_id([4])
        tid = T.thread_id([128])
        pool = T.alloc_shared((25 * 1024,), "uint8", align=1024)
        slot = T.decl_buffer((1,), "uint32", pool.data, scope="shared", elem_offset=0)
        bar = T.decl_buffer((1,), "uint64", pool.data, scope="shared", elem_offset=1)
        a = T.decl_buffer((128, 64), "float16", pool.data, elem_offset=512, layout=layout(128))
        b = T.decl_buffer((64, 64), "float16", pool.data, elem_offset=8704, layout=layout(64))
        descs = T.alloc_local((2,), "uint64")
        idesc = T.alloc_local((1,), "uint32")
        for k in range(64):
            a[tid, k] = A[tid, k]
            if tid < 64:
                b[tid, k] = B[tid, k]
        begin(warp, slot, bar, 64)
        if tid == 0:
            tcgen05.encode_instr_descriptor(
                idesc.data, **types, M=128, N=64, K=16, trans_a=False, trans_b=False
            )
            for k in range(4):
                describe(descs.ptr_to([0]), a, 16 * k)
                describe(descs.ptr_to([1]), b, 16 * k)
                tcgen05.mma(
                    slot[0], descs[0], descs[1], idesc[0], **types,
                    use_a_tmem=False, cta_group=1, enable_input_d=k > 0, **options,
                )  # fmt: skip
            tcgen05.commit(bar.data)
        T.ptx.mbarrier.try_wait(bar.data, 0)
        tcgen05.fence.after_thread_sync()
        end(warp, tid, slot, 64, C)

    return kernel


@pytest.mark.parametrize(
    ("swizzle", "options"),
    [
        (0, {}),
        (1, {}),
        (2, {}),
        (3, {}),
        (3, {"weight_stationary": True}),
        (3, {"scale_input_d": 1}),
    ],
)
def test_mma_matches_torch(device, swizzle, options):
    generator = torch.Generator().manual_seed(0)
    A, B = (torch.randn(rows, 64, generator=generator).half() for rows in (128, 64))
    C = np.zeros((128, 64), "float32")
    device.run(matmul(swizzle, **options), A.numpy(), B.numpy(), C)
    # Each step of 16 scales down the sum of those before it.
    weights = 0.5 ** (options.get("scale_input_d", 0) * (3 - torch.arange(64) // 16))
    np.testing.assert_allclose(C, (A.float() * weights) @ B.float().T, rtol=1e-3, atol=1e-3)
