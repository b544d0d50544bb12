"""Declared symmetric memory, and what a PeerGroup does on it."""

import ml_dtypes
import numpy as np
import pytest
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

import tirx_sync
from support.protocol_errors import refused, traced
from tirx_sync import Channel, PeerFlags, PeerGroup, SymmetricLayout, SyncError, SyncWarning, sim
from tirx_sync.kernels import SymmetricMemory
from tirx_sync.testing import assert_ptx

WORLD = 3
with_and_without_multicast = pytest.mark.parametrize("multicast", [False, True])


def findings(kernel, size, *args, check=lambda ranks: None, multicast=True, schedules=8):
    """Launch ``kernel`` twice on every rank, with ``args``, and then ``check`` the memory."""

    def scenario(machine):
        ranks = SymmetricMemory.simulate(machine, size, multicast=multicast)
        for memory in ranks * 2:
            memory.launch(kernel, *(arg(memory) if callable(arg) else arg for arg in args))
        machine.synchronize()
        check(ranks)

    return sim.explore(scenario, gpus=WORLD, schedules=schedules, progress=False).findings


def test_regions_are_aligned_and_apart_and_follow_the_groups_state():
    link = Channel("int32", lanes=3)
    layout = SymmetricLayout(
        8, slots=5, a=((3,), "uint8"), f=PeerFlags(7), c=link, b=([9], "int64")
    )
    assert [region.name for region in layout.regions] == ["a", "f", "c", "b"]
    assert [layout.a.nbytes, layout.c.nbytes, layout.b.nbytes] == [3, 8 * link.state_bytes, 72]
    end = PeerGroup.state_bytes(8, 5)
    for region in layout.regions:
        assert region.offset >= end and region.offset % 128 == 0
        end = region.offset + region.nbytes
    assert layout.nbytes >= end


@pytest.mark.parametrize(
    ("regions", "words"),
    [
        ({"nbytes": ((1,), "int32")}, "unused identifier, got 'nbytes'"),
        ({"a b": ((1,), "int32")}, "unused identifier, got 'a b'"),
        ({"a": (4, "int32")}, r"a must be \(shape, dtype\)"),
        ({"a": ((0,), "int32")}, "each length of a must be from 1"),
        ({"a": ((4,), "real")}, "dtype must name a type"),
        ({"a": PeerFlags(0)}, "the count of a"),
    ],
)
def test_a_bad_declaration_is_refused(regions, words):
    with pytest.raises(SyncError, match=words):
        SymmetricLayout(2, **regions)


def test_a_memory_must_suit_its_layout():
    layout = SymmetricLayout(2, a=((64,), "float32"))
    with pytest.raises(ValueError, match="for 2 ranks, and there are 3"):
        SymmetricMemory.simulate(sim.Machine(3), layout)
    memory = SymmetricMemory.simulate(sim.Machine(2), layout.nbytes - 1)[0]
    with pytest.raises(ValueError, match=f"a needs {layout.nbytes} bytes"):
        memory.view(layout.a)
    with pytest.raises(ValueError, match="rank must be from 0 to 1, got -1"):
        memory.view(layout.a, -1)


@with_and_without_multicast
@pytest.mark.parametrize(("dtype", "length"), [("bfloat16", 24), ("float32", 1), ("int32", 2)])
def test_a_reduce_load_and_a_broadcast_need_no_fence_and_no_multicast(dtype, length, multicast):
    shape = (WORLD, 32, length)
    layout = SymmetricLayout(WORLD, parts=(shape, dtype), sums=(shape, dtype), seen=(shape, dtype))

    @T.prim_func
    def kernel(peers: T.Buffer((WORLD,), "int64"), rank: T.int32, multicast: T.int64):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([32])
        team = PeerGroup(peers, rank, multicast=multicast, layout=layout)
        plain = PeerGroup(peers, rank, layout=layout)  # Its barriers have no alias fence.
        parts = team.view(layout.parts)
        sums = team.view(layout.sums)
        total = T.alloc_local((length,), dtype)
        for row, i in T.grid(WORLD, length):
            parts[row, tid, i] = T.cast(rank + row + tid + i, dtype)
        plain.barrier()
        team.load_reduce(total, parts[rank, tid, 0])
        team.store_broadcast(sums.ptr_to([rank, tid, 0]), total)
        plain.barrier()
        for row, i in T.grid(WORLD, length):
            team.view(layout.seen)[row, tid, i] = sums[row, tid, i]

    def check(ranks):
        expected = sum(np.indices(shape).sum(0) + rank for rank in range(WORLD))
        for rank in range(WORLD):
            assert np.array_equal(ranks[0].view(layout.seen, rank).astype("int32"), expected)

    assert findings(kernel, layout, check=check, multicast=multicast) == []
    assert_ptx(kernel, "sm_90a", in_order=["multimem.ld_reduce", "multimem.st"])


@with_and_without_multicast
def test_vectors_past_their_region_are_an_error_though_a_neighbour_lies_there(multicast):
    layout = SymmetricLayout(WORLD, data=((2, 64), "float32"), other=((64,), "float32"))

    @T.prim_func
    def kernel(
        peers: T.Buffer((WORLD,), "int64"),
        rank: T.int32,
        multicast: T.int64,
        source: T.int32,
        target: T.int32,
    ):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([8])
        team = PeerGroup(peers, rank, multicast=multicast, layout=layout)
        data = team.view(layout.data)
        total = T.alloc_local((8,), "float32")
        if rank == 0:
            team.load_reduce(total, data[1, source + 4 * tid], step=32)
            T.cuda.cta_sync()
            team.store_broadcast(data[1, target + 4 * tid], total, step=32)

    assert findings(kernel, layout, 0, 0, multicast=multicast, schedules=1) == []
    for shifts, verb in ((4, 0), "ld"), ((0, 4), "st"):
        first = findings(kernel, layout, *shifts, multicast=multicast, schedules=1)[0]
        assert first.rule == "out-of-bounds"
        assert verb in first.message.split(" by thread")[0] and "data" in first.message


def test_fp8_is_added_in_float32_even_with_a_multicast_address():
    layout = SymmetricLayout(WORLD, data=((2, 4), "float8_e5m2"))

    @T.prim_func
    def kernel(peers: T.Buffer((WORLD,), "int64"), rank: T.int32, multicast: T.int64):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        team = PeerGroup(peers, rank, multicast=multicast, layout=layout)
        total = T.alloc_local((4,), "float8_e5m2")
        team.load_reduce(total, team.view(layout.data)[0, 0])
        team.store_broadcast(team.view(layout.data)[1, 0], total)

    ranks = SymmetricMemory.simulate(machine := sim.Machine(WORLD, arch="sm_90a"), layout)
    largest = float(ml_dtypes.finfo(ml_dtypes.float8_e5m2).max)
    for memory, sign in zip(ranks, (1, 1, -1), strict=True):
        memory.view(layout.data)[0] = sign * largest
    ranks[0].launch(kernel)
    machine.synchronize()
    assert ranks[2].view(layout.data)[1].astype("float32").tolist() == [largest] * 4


CELLS = SymmetricLayout(
    WORLD, ready=PeerFlags(4), cells=((4, 32), "int32"), seen=((4, 32), "int32")
)


@T.prim_func
def across_grids(peers: T.Buffer((WORLD,), "int64"), rank: T.int32, multicast: T.int64):
    """Each rank has a grid of another size, and reads the last CTA of the next rank."""
    T.device_entry()
    cta = T.cta_id([rank + 2])
    tid = T.thread_id([32])
    team = PeerGroup(peers, rank, multicast=multicast, layout=CELLS)
    after: T.let = (rank + 1) % WORLD
    cells = team.view(CELLS.cells)
    cells[cta, tid] += 10 * rank + cta
    team.grid_barrier()
    team.view(CELLS.seen)[cta, tid] += team.view(CELLS.cells, after)[after + 1, 31 - tid]
    team.grid_barrier()


@with_and_without_multicast
def test_the_grid_barrier_meets_every_cta_of_every_gpu(multicast):
    def check(ranks):
        for memory, written in zip(ranks, (12, 23, 1), strict=True):
            assert (memory.view(CELLS.seen)[: memory.rank + 2] == written + 2 * written).all()

    assert findings(across_grids, CELLS, check=check, multicast=multicast, schedules=20) == []


@T.prim_func
def by_tiles(peers: T.Buffer((WORLD,), "int64"), rank: T.int32, multicast: T.int64, tiles: T.int32):
    """A tile is made by one CTA, and summed by another."""
    T.device_entry()
    cta = T.cta_id([tiles])
    tid = T.thread_id([32])
    team = PeerGroup(peers, rank, multicast=multicast, layout=CELLS)
    cells = team.view(CELLS.cells)
    total = T.local_scalar("int32")
    cells[cta % 4, tid] += rank + cta
    team.flag(CELLS.ready, cta).signal()
    tile: T.let = (cta + 1) % 4
    team.flag(CELLS.ready, tile).wait()
    team.load_reduce(total, cells[tile, tid], fence=False)
    team.view(CELLS.seen)[tile, tid] = total
    team.grid_barrier()


@with_and_without_multicast
def test_a_flag_hands_a_tile_from_any_cta_to_any_other(multicast):
    def check(ranks):
        assert [m.view(CELLS.seen)[:, 5].tolist() for m in ranks] == [[6, 12, 18, 24]] * WORLD

    assert findings(by_tiles, CELLS, 4, check=check, multicast=multicast) == []


def test_a_flag_beyond_the_layouts_traps_by_name():
    first = findings(by_tiles, CELLS, 5, schedules=1)[0]
    assert first.rule == "trap"
    assert "ready has 4 flags, and this CTA uses number 4" in first.message


DATA = PeerGroup.state_bytes(WORLD, 2)


@T.prim_func
def by_hand(
    peers: T.Buffer((WORLD,), "int64"),
    rank: T.int32,
    multicast: T.int64,
    ctas: T.int32,
    meeting: T.int32,
):
    T.device_entry()
    cta = T.cta_id([ctas])
    tid = T.thread_id([32])
    team = PeerGroup(peers, rank)
    if cta < meeting:
        team.barrier()
    team.buffer(rank, (ctas, 32), "int32", offset=DATA)[cta, tid] = 0


def test_state_that_runs_into_a_buffer_is_named_only_if_it_is_used():
    assert findings(by_hand, 4096, 4, 2) == []
    first = findings(by_hand, 4096, 4, 3, schedules=1)[0]
    assert "state, at bytes 256 to 384" in first.message
    assert "overlaps the buffer at bytes 256 to 768" in first.message


@pytest.mark.parametrize("declared_first", [False, True])
def test_state_that_runs_into_another_groups_is_named(declared_first):
    @T.prim_func
    def kernel(peers: T.Buffer((WORLD,), "int64"), rank: T.int32, _: T.int64, ctas: T.int32):
        T.device_entry()
        T.cta_id([ctas])
        T.thread_id([32])
        if declared_first:
            upper = PeerGroup(peers, rank, offset=DATA)
            PeerGroup(peers, rank).barrier()
            upper.barrier()
        else:
            lower = PeerGroup(peers, rank)
            lower.barrier()
            PeerGroup(peers, rank, offset=DATA).barrier()

    assert findings(kernel, 4096, 2, schedules=1) == []
    messages = [finding.message for finding in findings(kernel, 4096, 3, schedules=1)]
    assert any("overlaps another PeerGroup's state at bytes 256 to 384" in m for m in messages)


def test_offsets_that_bounds_prove_apart_cost_no_test():
    def body(k):
        team = PeerGroup(k.peers, 0)
        T.buffer_store(team.buffer(1, (128,), "int32", offset=256), 1, [k.tid])
        team.barrier()

    assert_ptx(traced(body, cluster=2), "sm_90", absent=["trap"])
    assert_ptx(traced(body, cluster=4), "sm_90", in_order=["trap"])


def test_a_buffer_over_the_whole_allocation_gets_a_warning():
    with pytest.warns(SyncWarning, match="bytes 0 to 1024 .* covers the PeerGroup state at byte 0"):
        traced(lambda k: PeerGroup(k.peers, 0).buffer(1, (256,), "int32", offset=0))


def test_a_race_with_the_state_names_it():
    with pytest.warns(SyncWarning, match="covers the PeerGroup state"):

        @T.prim_func
        def kernel(peers: T.Buffer((WORLD,), "int64"), rank: T.int32, multicast: T.int64):
            T.device_entry()
            cta = T.cta_id([2])
            tid = T.thread_id([32])
            team = PeerGroup(peers, rank)
            inbox = team.buffer((rank + 1) % WORLD, (2, 32), "int32", offset=0)
            inbox[cta, tid] = 7
            team.barrier()

    race = findings(kernel, 256, schedules=1)[0]
    assert race.rule == "data-race"
    assert "inbox[" in race.message and "peer_group_state[" in race.message


def test_a_channels_state_is_kept_apart_too():
    def body(k):
        team = PeerGroup(k.peers, 0)
        Channel("int32", lanes=1).exchange(k.peers, 0, 0, offset=128)
        team.buffer(0, (1,), "int32", offset=1024)
        team.barrier()

    with pytest.warns(SyncWarning, match="1024 to 1028 .* overlaps a Channel's state at bytes 128"):
        kernel = traced(body, cluster=2)
    assert "overlaps a Channel's state" in tirx_sync.emit(kernel, "sm_90").cuda


FOUR = SymmetricLayout(4, data=((64,), "float16"), ready=PeerFlags(2))


def on_four(call):
    return lambda k: call(PeerGroup(k.peers, 0, layout=FOUR), k)


def local(count, dtype="float16"):
    return T.alloc_local((count,), dtype)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda k: PeerGroup(k.peers, 0, layout=CELLS), "for 3 ranks, and peers has 4"),
        (lambda k: PeerGroup(k.peers, 0, layout=FOUR, offset=128), "not both"),
        (lambda k: PeerGroup(k.peers, 0, layout=FOUR, slot=1), "slot must be from 0 to 0"),
        (lambda k: PeerGroup(k.peers, 0).grid_barrier(), "made without layout="),
        (on_four(lambda t, k: t.view(CELLS.cells)), "region must be one of"),
        (on_four(lambda t, k: t.view(FOUR.ready)), "ready was not declared as data"),
        (on_four(lambda t, k: t.flag(FOUR.ready, 2)), "index must be from 0 to 1, got 2"),
        (on_four(lambda t, k: t.buffer(0, (8,), "int32", offset=128)), "the state of PeerGroup"),
        (on_four(lambda t, k: t.load_reduce(local(4, "uint32"), k.words[0])), "PeerGroup.view"),
        (on_four(lambda t, k: t.load_reduce(local(6), t.view(FOUR.data)[0])), "multiple of 16"),
        (on_four(lambda t, k: t.load_reduce(local(4, "int32"), t.view(FOUR.data)[0])), "int32"),
    ],
)
def test_misuse_is_refused_while_tracing(body, words):
    refused(body, "bad-argument", words)


def test_a_misaligned_vector_is_refused():
    body = on_four(lambda team, k: team.store_broadcast(team.view(FOUR.data)[4], local(8)))
    refused(body, "misaligned-access", "aligned to 16 bytes")


TILE = SymmetricLayout(WORLD, tile=((64, 64), "float16"))


def pushes_by_tma(as_argument, dispatch="tma_explicit"):
    @T.prim_func
    def push(
        peers: T.Buffer((WORLD,), "int64"),
        rank: T.int32,
        multicast: T.int64,
        given: T.Buffer((64, 64), "float16"),
    ):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([64])
        pool = T.SMEMPool()
        tile = pool.alloc_tcgen05_mma_AB((64, 64), "float16")
        pool.commit()
        team = PeerGroup(peers, rank, layout=TILE)
        theirs = T.meta_var([team.view(TILE.tile, (rank + 1) % WORLD), given][as_argument])
        for i in range(64):
            tile[tid, i] = T.float16(rank)
        T.ptx.fence.proxy_async("shared::cta")
        T.cuda.cta_sync()
        if tid == 0:
            Tx.copy_async(theirs[:, :], tile[:, :], dispatch=dispatch)
            T.ptx["cp.async.bulk.commit_group"]()
            T.ptx["cp.async.bulk.wait_group"](0)
        team.barrier()

    return push


@pytest.mark.parametrize("dispatch", ["tma_explicit", None])
def test_tma_through_a_loaded_address_is_refused_with_the_way_to_do_it(dispatch):
    with pytest.raises(
        SyncError, match=r"(?s)cannot name tile.*Tx.copy_async.*SymmetricMemory.view"
    ):
        _ = tirx_sync.emit(pushes_by_tma(False, dispatch), "sm_90a").cuda


def test_tma_stores_into_a_peers_view_that_is_an_argument():
    def next_ranks(memory):
        return memory.view(TILE.tile, (memory.rank + 1) % WORLD)

    def check(ranks):
        assert [np.unique(memory.view(TILE.tile)).tolist() for memory in ranks] == [[2], [0], [1]]

    assert findings(pushes_by_tma(True), TILE, next_ranks, check=check, schedules=3) == []
