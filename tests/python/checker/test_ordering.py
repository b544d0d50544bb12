import pytest
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx
from tvm.tirx.layout import S, TCol, TileLayout, TLane, tid_in_wg

from support.checking import expect

SHAPE = {"shape": "32x32b", "num": 1}
TYPES = {"d_dtype": "float32", "a_dtype": "float16", "b_dtype": "float16"}


@pytest.mark.parametrize(
    "missing, rule, text, severity",
    [
        (None, None, "", ""),
        ("proxy fence", "proxy-fence", "tcgen05.mma reads shared memory", "error"),
        ("proxy fence in most threads", "proxy-fence", "after the store on line", "error"),
        ("proxy fence after the store", "proxy-fence", "", "error"),
        ("commit", "tcgen05-wait", "no tcgen05.commit", "error"),
        ("mbarrier wait", "tcgen05-wait", "no wait on the commit's mbarrier", "error"),
        ("thread fence", "tcgen05-fence", "after_thread_sync", "warning"),
        ("wait::ld", "tcgen05-wait", "orders no memory access", "warning"),
        ("wait::ld and an early use", "tcgen05-wait", "no tcgen05.wait::ld", "error"),
    ],
)
def test_an_mma_needs_each_of_its_waits_and_fences(missing, rule, text, severity):
    @T.prim_func
    def kernel(A: T.Buffer((128, 16), "float16"), out: T.Buffer((128, 128), "float32")):
        T.device_entry()
        T.cta_id([1])
        warp = T.warp_id([4])
        tx = T.thread_id([128])
        tile = T.alloc_buffer((128, 16), "float16", scope="shared")
        scratch = T.alloc_buffer((128,), "float32", scope="shared")
        slot = T.shared_scalar("uint32")
        bar = T.alloc_buffer((1,), "uint64", scope="shared")
        matrix = T.alloc_local((1,), "uint64")
        row = T.alloc_local((128,), "float32")
        if tx == 0:
            T.ptx.mbarrier.init(bar.data, 1)
        if warp == 0:
            T.ptx.tcgen05.alloc(T.address_of(slot), n_cols=128)
        if missing == "proxy fence after the store":
            T.ptx.fence.proxy_async("shared::cta")
        for k in range(16):
            tile[tx, k] = A[tx, k]
        if missing not in ["proxy fence", "proxy fence after the store"]:
            if missing != "proxy fence in most threads" or tx == 0:
                T.ptx.fence.proxy_async("shared::cta")
        scratch[tx] = 0.0
        T.cuda.cta_sync()
        if tx == 0:
            T.ptx.tcgen05.encode_matrix_descriptor(matrix.data, tile.data, 128, 8, 0)
            T.ptx.tcgen05.mma(
                slot, matrix[0], matrix[0], T.uint32(0), use_a_tmem=False, cta_group=1, **TYPES
            )
            if missing != "commit":
                T.ptx.tcgen05.commit(bar.data)
        if missing != "mbarrier wait":
            T.ptx.mbarrier.try_wait(bar.data, 0)
        if missing != "thread fence":
            T.ptx.tcgen05.fence.after_thread_sync()
        for i in range(128):
            T.ptx.tcgen05.ld(slot, row[i], row=warp * 32, col=i, **SHAPE)
        if missing not in ["wait::ld", "wait::ld and an early use"]:
            T.ptx.tcgen05.wait.ld()
        if missing == "wait::ld and an early use":
            T.cuda.cta_sync()
        for i in range(128):
            out[tx, i] = row[i]
        if missing != "wait::ld and an early use":
            T.cuda.cta_sync()
        if warp == 0:
            T.ptx.tcgen05.dealloc(slot, n_cols=128)

    expect(kernel, rule, text, severity=severity)


@pytest.mark.parametrize(
    "wait, column, text",
    [
        ("early", 0, None),
        ("late", 1, None),
        ("late", 0, "between tcgen05.st and the tcgen05.ld"),
        ("never", 1, "between tcgen05.st and the tcgen05.dealloc"),
        ("in a loop", 0, "when n is 0"),
    ],
)
def test_a_store_is_waited_for_before_its_columns_are_read(wait, column, text):
    @T.prim_func
    def kernel(n: T.int32):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        slot = T.shared_scalar("uint32")
        value: T.float32 = 1.0
        T.ptx.tcgen05.alloc(T.address_of(slot), n_cols=32)
        T.ptx.tcgen05.st(slot, value, **SHAPE)
        for _ in range({"early": 1, "in a loop": n}.get(wait, 0)):
            T.ptx.tcgen05.wait.st()
        T.ptx.tcgen05.ld(slot, value, col=column, **SHAPE)
        T.ptx.tcgen05.wait.ld()
        if wait == "late":
            T.ptx.tcgen05.wait.st()
        T.ptx.tcgen05.dealloc(slot, n_cols=32)

    expect(kernel, text and "tcgen05-wait", text, on="tcgen05.st")


@pytest.mark.parametrize("missing", [None, "before", "after"])
def test_tmem_is_handed_to_other_threads_between_two_fences(missing):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        warp = T.warp_id([8])
        T.lane_id([32])
        slot = T.shared_scalar("uint32")
        value: T.float32 = 1.0
        if warp == 0:
            T.ptx.tcgen05.alloc(T.address_of(slot), n_cols=32)
        T.cuda.cta_sync()
        if warp < 4:
            T.ptx.tcgen05.st(slot, value, row=warp * 32, **SHAPE)
            T.ptx.tcgen05.wait.st()
            if missing != "before":
                T.ptx.tcgen05.fence.before_thread_sync()
        T.cuda.cta_sync()
        if warp >= 4:
            if missing != "after":
                T.ptx.tcgen05.fence.after_thread_sync()
            T.ptx.tcgen05.ld(slot, value, row=warp % 4 * 32, **SHAPE)
            T.ptx.tcgen05.wait.ld()
        T.cuda.cta_sync()
        if warp == 0:
            T.ptx.tcgen05.dealloc(slot, n_cols=32)

    expect(kernel, missing and "tcgen05-fence", f"{missing}_thread_sync", severity="warning")


@pytest.mark.parametrize("waits", [True, False])
def test_tile_primitives_are_read_as_the_instructions_they_become(waits):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        T.warpgroup_id([1])
        warp = T.warp_id_in_wg([4])
        T.lane_id([32])
        slot = T.alloc_shared((1,), "uint32")
        if warp == 0:
            T.ptx.tcgen05.alloc(slot.data, n_cols=32)
        T.cuda.cta_sync()
        layout = T.meta_var(TileLayout(S[(128, 8) : (1 @ TLane, 1 @ TCol)]))
        tmem = T.decl_buffer(
            (128, 8), "float32", scope="tmem", allocated_addr=slot[0], layout=layout
        )
        row = T.alloc_local((8,), "float32")
        rows = row.view(128, 8, layout=TileLayout(S[(128, 8) : (1 @ tid_in_wg, 1)]))
        Tx.wg.copy_async(tmem[:, :], rows[:, :])
        if waits:
            T.ptx.tcgen05.wait.st()
        Tx.wg.copy_async(rows[:, :], tmem[:, :])
        T.ptx.tcgen05.wait.ld()
        T.cuda.cta_sync()
        if warp == 0:
            T.ptx.tcgen05.dealloc(slot[0], n_cols=32)

    expect(kernel, None if waits else "tcgen05-wait", "wait::st", on="copy_async(tmem")


@pytest.mark.parametrize(("used", "severity"), [("late", "error"), ("never", "warning")])
def test_a_warning_hides_no_error_of_its_line_but_an_unused_load(used, severity):
    @T.inline
    def load(slot, into):
        T.ptx.tcgen05.ld(slot, into, **SHAPE)

    @T.prim_func
    def kernel(out: T.Buffer((2, 32))):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([32])
        slot = T.shared_scalar("uint32")
        first = T.alloc_local((1,))
        second = T.alloc_local((1,))
        T.ptx.tcgen05.alloc(T.address_of(slot), n_cols=32)
        T.cuda.cta_sync()
        load(slot, first)
        load(slot, second)
        out[0, tid] = first[0]
        T.cuda.cta_sync()
        T.ptx.tcgen05.dealloc(slot, n_cols=32)
        if used == "late":
            out[1, tid] = second[0]

    expect(kernel, "tcgen05-wait", "no tcgen05.wait::ld", severity=severity)
