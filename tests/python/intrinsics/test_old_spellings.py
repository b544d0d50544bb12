"""What TVM 0.26 had either works, or says how TVM 0.27 spells it."""

import functools

import numpy as np
import pytest
from tvm.script import tirx as T
from tvm.tirx.layout import TCol, TLane, tid_in_wg

import tirx_sync
from support import ptxas
from support.scaffold import kernel_of
from tirx_sync import SyncError, sim
from tirx_sync.compiler.registry import RENAMED


@pytest.mark.parametrize("path", RENAMED)
def test_a_call_that_is_gone_gives_its_new_spelling(path):
    call = functools.reduce(getattr, path.split("."), T.ptx)
    with pytest.raises(SyncError) as error:
        kernel_of(lambda o: call(o.u32, 1))
    (finding,) = error.value.findings
    assert finding.message.startswith(f"T.ptx.{path}: ") and RENAMED[path] in finding.message
    assert finding.location.file.endswith("scaffold.py")


def operands_of(spelling, o):
    dtype = "float64" if "f64" in spelling else "uint64" if "f32x2" in spelling else "float32"
    word, number = o.local["uint32"], o.local[dtype]
    names = dict.fromkeys(("a", "b", "c", "d", "x", "acc"), number[0])
    names |= dict.fromkeys(("mask", "base", "rank", "size", "metadata", "pred", "guard"), word[0])
    names |= dict.fromkeys(("ptr", "smem_ptr", "dst", "bar"), o.bar)
    names |= {"src": o.word, "offset": o.local["int32"][0]}
    if "mma" in spelling:
        count = 2 if ".sp." in spelling else 1
        names |= dict.fromkeys("cd", tuple(number[i] for i in range(4)))
        names |= {"a": (word[0], word[1]), "b": (word[2],) * count}
    if any(stem in spelling for stem in ("cvt", "fns", "ldmatrix", "mapa")):
        names["d"] = o.u64 if "mapa" in spelling else o.u32
    if "bf16" in spelling:
        names["x"] = o.local["int16"].view("uint16")[0]
    if "ldg32" in spelling:
        names |= {"reg": T.alloc_local((1,)).data, "addr": o.memory["float32"][0], "local_addr": 0}
    return {"T": T, **names}


def test_every_new_spelling_assembles():
    calls = [lambda o, s=s: eval(s, operands_of(s, o)) for s in dict.fromkeys(RENAMED.values())]
    assert ptxas.assemble(tirx_sync.emit(kernel_of(*calls), "sm_100a").ptx, "sm_100a")


def test_a_stock_call_under_a_name_that_is_gone_is_still_tvms():
    kernel = kernel_of(lambda o: T.ptx.mapa.u64(o.u64, o.bar, o.u32))
    assert tirx_sync.lower(kernel, "sm_90a").same_as(kernel)


@pytest.mark.filterwarnings("ignore:.*tmem-lane")
@pytest.mark.parametrize("early", [False, True], ids=["declared after alloc", "declared before"])
def test_a_tmem_buffer_may_load_its_address(early):
    def tmem_at(address):
        layout = T.TileLayout(T.S[(128, 4) : (1 @ TLane, 1 @ TCol)])
        return T.decl_buffer((128, 4), scope="tmem", allocated_addr=address, layout=layout)

    @T.prim_func
    def kernel(A: T.Buffer((128, 4)), B: T.Buffer((128, 4))):
        T.device_entry()
        T.cta_id([1])
        T.warpgroup_id([1])
        warp = T.warp_id_in_wg([4])
        tid = T.thread_id_in_wg([128])
        slots = T.alloc_shared((2,), "uint32")
        before = tmem_at(slots[1] + T.uint32(8))
        if warp == 0:
            T.ptx.tcgen05.alloc(slots.ptr_to([0]), 32)
            T.ptx.tcgen05.alloc(slots.ptr_to([1]), 32)
        T.cuda.cta_sync()
        after = tmem_at(slots[1])
        row = T.alloc_local((4,))
        rows = row.view(128, 4, layout=T.TileLayout(T.S[(128, 4) : (1 @ tid_in_wg, 1)]))
        for i in range(4):
            row[i] = A[tid, i]
        if early:
            T.wg.copy_async(before[:, :], rows[:, :])
        else:
            T.wg.copy_async(after[:, :], rows[:, :])
        T.ptx.tcgen05.wait.st()
        back = T.alloc_local((4,))
        T.ptx.tcgen05.ld(slots[1], back, shape="32x32b", num=4, row=warp * 32, col=8 * early)
        T.ptx.tcgen05.wait.ld()
        for i in range(4):
            B[tid, i] = back[i]
        T.cuda.cta_sync()
        if warp == 0:
            T.ptx.tcgen05.dealloc(slots[1], 32)
            T.ptx.tcgen05.dealloc(slots[0], 32)

    a, b = np.arange(512, dtype="f").reshape(128, 4), np.zeros((128, 4), "f")
    sim.run(kernel, a, b, arch="sm_100a")
    np.testing.assert_array_equal(b, a)
