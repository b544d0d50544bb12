import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

from tirx_sync import Channel, GridBarrier, MBarriers, NamedBarrier, PeerGroup, TmemAllocator


def kernel_with(n):
    """A kernel in which `n` makes every integer that a protocol or an intrinsic is given."""

    @T.prim_func
    def kernel(state: T.Buffer((4096,), "uint32"), peers: T.Buffer((2,), "int64")):
        T.device_entry()
        T.cta_id([2])
        T.thread_id([128])
        x = T.alloc_local((2,), "uint32")
        named = NamedBarrier(n(64), id=n(3))
        named.sync()
        GridBarrier(state, group=(n(2), n(64))).sync()

        full = MBarriers(n(2), count=n(100), scope="cluster")
        full.init()
        full[n(1)].arrive(n(2), rank=n(1), pred=n(1))
        full[n(0)].expect(n(112))
        full[n(1)].wait(n(1), pred=n(1))

        link = Channel("uint32", lanes=n(100), depth=n(4))
        link.sender(state, n(99)).send(n(7))
        link.exchange(peers, n(1), n(99), offset=n(0)).all_gather(x, n(7))

        team = PeerGroup(peers, n(1), multicast=n(0), offset=n(0), slot=n(100))
        team.signal(n(0))
        team.wait(n(0))
        team.buffer(n(0), (n(100), n(100)), "uint32", offset=n(64))[99, 99] = 0
        team.multicast_buffer([n(4)], "uint32", offset=n(64))[0] = 0

        tmem = TmemAllocator(cta_group=n(1), warp=n(1))
        block = tmem.allocate(n(64), group=(n(2), n(64)))
        block.buffer((128, n(32)), col=n(32))
        T.ptx.tcgen05.ld(block.addr, x, shape="32x32b", num=n(2), row=n(96), col=n(8))
        tmem.free()

        T.ptx.mbarrier.arrive(full[0].ptr, count=n(2), remote=n(1), pred=n(1))
        T.ptx.red(state.ptr_to([0]), n(5), op="add")
        T.ptx.semaphore.wait(state.ptr_to([0]), n(5), group=(n(2), n(64)))

    return kernel


@pytest.mark.parametrize("number", [np.int64, np.int8, np.uint8, np.array])
def test_numpy_integers_trace_as_pythons_do(number):
    tvm.ir.assert_structural_equal(kernel_with(number), kernel_with(int))
