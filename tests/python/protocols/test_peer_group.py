import numpy as np
import pytest
from tvm.script import tirx as T

from support import team_workloads
from support.protocol_errors import refused, traced
from tirx_sync import PeerGroup, sim
from tirx_sync.testing import assert_ptx

WORLD = 4
STATE = PeerGroup.state_bytes(WORLD)


def run_on_every_gpu(kernel, seed, multicast=True):
    """Returns each rank's last 64 words, which follow the state of two groups."""
    machine = sim.Machine(gpus=WORLD, seed=seed)
    memory = [np.zeros(2 * STATE // 4 + 64, np.int32) for _ in range(WORLD)]
    peers = np.array([machine.address(array, gpu) for gpu, array in enumerate(memory)])
    address = machine.multicast(memory).address if multicast else 0
    for rank in range(WORLD):
        machine.launch(kernel, peers.copy(), address, rank, gpu=rank)
    assert machine.synchronize().findings == []
    return np.array(memory)[:, -64:]


@pytest.mark.parametrize("world", [1, 2])
def test_small_groups_work_too(world):
    assert team_workloads.peer_rounds(world, slots=2).explore(10) == []


@T.prim_func
def sum_through_multicast(peers: T.Buffer((WORLD,), "int64"), multicast: T.int64, rank: T.int32):
    T.device_entry()
    T.cta_id([1])
    tid = T.thread_id([64])
    team = PeerGroup(peers, rank, multicast=multicast)
    mine = team.buffer(rank, (64,), "int32", offset=2 * STATE)
    everyones = team.multicast_buffer((64,), "int32", offset=2 * STATE)
    mine[tid] = rank * 100 + tid
    team.barrier()
    total = T.alloc_local([1], "int32")
    T.ptx.multimem.ld_reduce(total, everyones.ptr_to([tid]))
    team.barrier()
    mine[tid] = total[0]


def test_a_barrier_orders_multimem_accesses_against_ordinary_ones():
    for seed in range(10):
        sums = run_on_every_gpu(sum_through_multicast, seed)
        np.testing.assert_array_equal(sums, np.tile(600 + WORLD * np.arange(64), (WORLD, 1)))


@T.prim_func
def broadcast(handle: T.handle, multicast: T.int64, rank: T.int32):
    """Each thread is a group with a state of its own. Rank 0 signals twice, and waits for none."""
    world = T.int64()
    peers = T.match_buffer(handle, (world,), "int64")
    T.device_entry()
    T.cta_id([1])
    tid = T.thread_id([2])
    team = PeerGroup(peers, rank, multicast=multicast, offset=tid * STATE, group="thread")
    source = team.buffer(0, (2, 2), "int32", offset=2 * STATE)
    mine = team.buffer(rank, (2, 2), "int32", offset=2 * STATE)
    for step in range(2):
        if rank == 0:
            source[step, tid] = 1 + 2 * step + tid
            team.signal()
        else:
            team.wait(0)
            mine[step, tid] = source[step, tid]


@pytest.mark.parametrize("multicast", [False, True])
def test_signals_queue_up_and_each_group_counts_its_own(multicast):
    for seed in range(10):
        assert (
            run_on_every_gpu(broadcast, seed, multicast)[:, :4].tolist() == [[1, 2, 3, 4]] * WORLD
        )


def test_a_barrier_is_one_multimem_red_with_multicast_and_stores_without():
    def barrier(multicast):
        return traced(lambda k: PeerGroup(k.peers, 1, multicast=multicast(k)).barrier())

    assert_ptx(barrier(lambda k: k.peers[0]), "sm_90", count={"multimem.red.release.sys": 1})
    assert_ptx(
        barrier(lambda _: None),
        "sm_80",
        in_order=["st.release.sys", "ld.acquire.sys"],
        absent=["red.", "atom.", "ld.global.nc"],
    )


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda k: PeerGroup(k.words, 0), "int64 buffer, got the global uint32 buffer"),
        (lambda k: PeerGroup(k.peers, 4), "rank must be from 0 to 3, got 4"),
        (lambda k: PeerGroup(k.peers, 0).signal(-1), "peer must be from 0 to 3, got -1"),
        (lambda k: PeerGroup(k.peers, 0, offset=6), "multiple of 4"),
        (lambda k: PeerGroup(k.peers, 0, multicast=k.tid), "must be an int64 address"),
        (lambda k: PeerGroup(k.peers, 0).multicast_buffer((1,), "int32", offset=0), "without"),
    ],
)
def test_misuse_is_refused_while_tracing(body, words):
    refused(body, "bad-argument", words)
