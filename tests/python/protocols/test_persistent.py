"""FanIn and TileCounters: reuse with no reset, residency, proofs for few parties, and misuse."""

import numpy as np
import pytest
from tvm.script import tirx as T

from tirx_sync import FanIn, SyncError, TileCounters, sim

pytestmark = pytest.mark.device_arch("sm_90")


def summing(parties, group="thread", threads=1):
    """The last party adds up everyone's numbers, and counts that it did."""

    @T.prim_func
    def kernel(
        state: T.Buffer((2,), "uint32"),
        parts: T.Buffer((parties, threads), "int32"),
        total: T.Buffer((threads,), "int32"),
    ):
        T.device_entry()
        cta = T.cta_id([parties])
        tid = T.thread_id([threads])
        fan = FanIn(state, parties, group=group)
        fan.draw()
        parts[cta, tid] += cta + 1
        fan.wait()
        if fan.last:
            for party in range(parties):
                total[tid] += parts[party, tid]
        fan.signal()

    return kernel


@pytest.mark.parametrize(("group", "threads"), [("thread", 1), ("warp", 32), ("cta", 64)])
@pytest.mark.parametrize("parties", [1, 5])
def test_one_party_is_last_at_any_residency_and_the_state_ends_zero(parties, group, threads):
    kernel, state = summing(parties, group, threads), np.zeros(2, "uint32")
    for resident in (1, 2, 5):
        parts, total = np.zeros((parties, threads), "int32"), np.zeros(threads, "int32")
        sim.run(kernel, state, parts, total, resident_ctas=resident, seed=resident)
        assert (total == parties * (parties + 1) // 2).all()
        assert not state.any()


@pytest.mark.parametrize(("group", "threads"), [("warp", 32), ("cta", 64)])
def test_a_lone_party_sees_its_own_threads_shares(group, threads):
    @T.prim_func
    def kernel(
        state: T.Buffer((2,), "uint32"), rows: T.Buffer((2, threads), "int32"), parties: T.int32
    ):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([threads])
        fan = FanIn(state, parties, group=group)
        fan.draw()
        rows[0, tid] = tid
        fan.wait()
        if fan.last:
            rows[1, tid] = rows[0, threads - 1 - tid]
        fan.signal()

    sim.run(kernel, np.zeros(2, "uint32"), rows := np.zeros((2, threads), "int32"), 1)
    np.testing.assert_array_equal(rows[1], np.arange(threads)[::-1])


@pytest.mark.parametrize("parties", [2, 3])
def test_fan_in_is_right_in_every_execution(parties):
    kernel = summing(parties)

    def scenario(machine):
        state, total = np.zeros(2, "uint32"), np.zeros(1, "int32")
        machine.launch(kernel, state, np.zeros((parties, 1), "int32"), total)
        machine.synchronize()
        assert total[0] == parties * (parties + 1) // 2
        assert not state.any()

    report = sim.verify(scenario, progress=False)
    assert report.verdict == "proved", report


def gathering(ctas, tiles=3):
    """CTA 0 adds up what the others left in ``tile``. Nobody signals the other tiles."""

    @T.prim_func
    def kernel(
        state: T.Buffer((TileCounters.state_bytes(tiles),), "uint8"),
        values: T.Buffer((ctas,), "int32"),
        tile: T.int32,
    ):
        T.device_entry()
        cta = T.cta_id([ctas])
        T.thread_id([1])
        ready = TileCounters(state, tiles)
        if cta > 0:
            values[cta] = cta
            ready.signal(tile)
        else:
            ready.wait(tile, ctas - 1)
            for other in range(1, ctas):
                values[0] += values[other]

    return kernel


def test_counters_start_at_zero_whatever_the_grids_and_tiles_before(device):
    kernels = {ctas: gathering(ctas) for ctas in (2, 5)}
    state = np.zeros(TileCounters.state_bytes(3), "uint8")
    for ctas, tile in [(5, 2), (2, 0), (5, 2), (5, 2), (2, 2), (2, 0), (5, 1), (5, 0)]:
        values = np.zeros(ctas, "int32")
        device.run(kernels[ctas], state, values, tile)
        assert values[0] == ctas * (ctas - 1) // 2
        words = state.view("uint32").reshape(4, -1)
        assert not words[1:, words[0, 0] >> 31].any()


@pytest.mark.parametrize(("ctas", "launches"), [(2, 3), (3, 1)])
def test_tile_counters_are_right_in_every_execution(ctas, launches):
    kernel = gathering(ctas, tiles=1)

    def scenario(machine):
        state = np.zeros(TileCounters.state_bytes(1), "uint8")
        results = [np.zeros(ctas, "int32") for _ in range(launches)]
        for values in results:
            machine.launch(kernel, state, values, 0)
        machine.synchronize()
        assert all(values[0] == ctas * (ctas - 1) // 2 for values in results)

    report = sim.verify(scenario, progress=False)
    assert report.verdict == "proved", report


def test_tile_counters_refuse_a_grid_that_cannot_be_resident():
    state = np.zeros(TileCounters.state_bytes(3), "uint8")
    with pytest.raises((SyncError, ValueError), match="cooperative"):
        sim.run(gathering(3), state, np.zeros(3, "int32"), 0, resident_ctas=2)


def drawn(state):
    fan = FanIn(state, 2)
    fan.draw()
    return fan


MISUSES = {
    "wait must follow draw": lambda state: FanIn(state, 2).wait(),
    "last must follow wait": lambda state: drawn(state).last,
    "signal must follow wait": lambda state: drawn(state).signal(),
    "parties must be .* got 0": lambda state: FanIn(state, 0),
    "tile must be .* got 2": lambda state: FanIn(state, 2, tiles=2).draw(2),
    "state needs 800 bytes": lambda state: FanIn(state, 2, tiles=100),
    "state needs 640 bytes": lambda state: TileCounters(state, 4),
    "tile must be .* got 3": lambda state: TileCounters(state, 3).wait(3),
    "count must be .* got -1": lambda state: TileCounters(state, 3).signal(0, -1),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_refused_while_tracing(message):
    misuse = MISUSES[message]
    with pytest.raises(SyncError, match=message):

        @T.prim_func
        def kernel(state: T.Buffer((128,), "uint32")):
            T.device_entry()
            T.cta_id([2])
            T.thread_id([32])
            misuse(state)
