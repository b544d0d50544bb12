"""Programs that break the condition on which a reduction of the search rests."""

import itertools

import numpy as np
import pytest

from support.searching import LEADER, TICKET, rules, verify
from support.snippet import only, source
from tirx_sync import sim
from tirx_sync.sim.search import verification

RACE = "faulty", ["data-race"]
DATA, READ = "st.u32 [%memory+4], 1;", "ld.u32 %result, [%memory+4];"
POLL = "{ spin: ld.relaxed.sys.u32 %r0, [%memory]; setp.eq.u32 %p0, %r0, 0; @%p0 bra spin; }"
OVERWRITE = POLL + "st.relaxed.sys.u32 [%memory], 2;"


@pytest.fixture(autouse=True)
def search_alone(monkeypatch):
    monkeypatch.setattr(verification, "_SAMPLES", 0)


def queue(*steps, seen=None, **options):
    """Each step is a stream and a kernel, or a stream alone to wait for. Stream 3 is on GPU 1."""

    def launch(machine):
        results, memory = np.zeros((len(steps), 2), "uint32"), np.zeros(4, "uint32")
        streams = [machine.stream(gpu) for gpu in (0, 0, 0, machine.gpus - 1)]
        for result, (stream, *kernel) in zip(results, steps, strict=True):
            if not kernel:
                streams[stream].synchronize()
                continue
            body, grid = (*kernel, 1)[:2]
            machine.launch_ptx(
                source(body), result, memory, grid=grid, block=1, stream=streams[stream]
            )
        machine.synchronize()
        if seen is not None:
            seen.add(int(results[0, 0]))

    return sim.verify(launch, progress=False, **options)


# Later launches, and the host


@pytest.mark.parametrize("host_waits", [[], [(1,)]], ids=["queued at once", "queued later"])
@pytest.mark.parametrize(
    ("relay", "expected"),
    [("atom.sys.add.u32 %r0, [%memory], 1;", RACE), (POLL, ("proved", []))],
    ids=["an atomic that may come first", "a poll"],
)
def test_a_kernel_without_a_fence_relays_a_release_to_a_later_ones(relay, expected, host_waits):
    send = DATA + "red.release.sys.add.u32 [%memory], 1;"
    report = queue((0, send), (1, relay), *host_waits, (1, "fence.sc.sys;" + READ))
    assert rules(report) == expected


@pytest.mark.parametrize("host_waits", [[], [(1,)]], ids=["queued at once", "queued later"])
def test_a_later_kernels_fence_makes_it_matter_which_write_ends_a_poll(host_waits):
    send = DATA + "st.release.sys.u32 [%memory], 1;"
    report = queue((0, send), (2, OVERWRITE), (1, POLL), *host_waits, (1, "fence.sc.sys;" + READ))
    assert rules(report) == RACE


def test_a_launch_that_is_queued_after_a_block_has_retired_may_start_before_that():
    first = "st.relaxed.sys.u32 [%memory], 1; ld.relaxed.sys.u32 %result, [%memory+4];"
    slow = POLL + "st.relaxed.sys.u32 [%memory+8], 1;" * 4
    late, seen = only("eq %block, 0", "st.relaxed.sys.u32 [%memory+4], 1;"), set()
    report = queue((0, first), (3, slow), (3,), (1, late, 2), seen=seen, gpus=2, resident_ctas=2)
    assert (report.verdict, seen) == ("proved", {0, 1})


@pytest.mark.parametrize(("looks_at", "verdict"), [(0, "proved"), (1, "faulty")])
def test_a_host_that_waits_for_one_stream_may_not_read_the_result_of_another(
    looks_at, verdict, monkeypatch
):
    def launch(machine):
        results, streams = np.zeros((2, 1), "uint32"), [machine.stream(), machine.stream()]
        for result, stream in zip(results, streams, strict=True):
            ptx = source("mov.u32 %result, 1;")
            machine.launch_ptx(ptx, result, None, grid=1, block=1, stream=stream)
        streams[0].synchronize()
        assert results[looks_at] == 1

    monkeypatch.setattr(verification, "_SAMPLES", 100)
    report = sim.verify(launch, progress=False)
    assert report.verdict == verdict
    assert ("launches that it has not waited for" in str(report)) == (verdict == "proved")


# Reads whose values are unused


def test_a_later_acquire_makes_it_matter_which_write_ends_a_relaxed_poll():
    roles = [DATA + "st.release.sys.u32 [%memory], 1;", OVERWRITE]
    roles.append(POLL + "ld.acquire.sys.u32 %r1, [%memory];" + READ)
    body = "".join(only(f"eq %block, {block}", role) for block, role in enumerate(roles))
    assert rules(verify(body, grid=3)) == RACE


@pytest.mark.parametrize("write", ["red.add.u32 [%memory], 1;", "st.relaxed.gpu.u32 [%memory], 1;"])
@pytest.mark.parametrize("block", [0, 1])
def test_a_compare_and_swap_that_fails_is_also_tried_after_the_write_that_it_expects(block, write):
    body = only(f"eq %block, {block}", "atom.cas.b32 %r0, [%memory], 1, 5;")
    body, seen = body + only(f"ne %block, {block}", write), set()
    assert verify(body, lambda _, memory: not seen.add(memory[0]), grid=2).verdict == "proved"
    assert seen == {1, 5}


def test_a_load_races_in_the_one_lane_that_uses_it_if_elected():
    use = """elect.sync _|%p1, -1; mad.wide.u32 %d0, %lane, 4, %memory; ld.u32 %r1, [%d0];
    add.u32 %r1, %r1, 1; @%p1 st.u32 [%memory+512], %r1;"""
    body = only("eq %block, 0", use) + only("eq %block, 1", "@%first st.u32 [%memory+76], 0;")
    assert rules(verify(body, grid=2, block=32)) == RACE


@pytest.mark.parametrize("winner", [0, 3])
def test_a_load_races_in_the_one_block_that_selects_it_by_its_ticket(winner):
    use = f"""{TICKET} setp.eq.u32 %p1, %result, {winner}; mad.wide.u32 %d0, %block, 4, %memory;
    ld.u32 %r1, [%d0+16]; selp.u32 %result, %r1, 0, %p1;"""
    body = only("lt %block, 4", use) + only("eq %block, 4", "st.u32 [%memory+20], 0;")
    assert rules(verify(body, grid=5)) == RACE


@pytest.mark.parametrize(("threads", "start"), [(2, ""), (64, LEADER)], ids=["lanes", "warps"])
def test_threads_that_store_one_value_would_store_two_with_other_tickets(threads, start):
    alone_and_last = only("gt %thread, 0", "exit;") + "red.add.u32 [%memory+8], 1;" * 3
    body = start + only("eq %block, 2", alone_and_last) + "atom.add.u32 %r0, [%memory], 1;"
    body += "shr.u32 %r0, %r0, 2; bar.warp.sync -1; st.shared.u32 [words], %r0;"
    assert rules(verify(body, grid=3, block=threads)) == RACE


@pytest.mark.parametrize(
    "look", [POLL.replace("relaxed", "acquire"), POLL + "ld.acquire.sys.u32 %r0, [%memory];"]
)
@pytest.mark.parametrize("reads_last", [False, True])
def test_a_read_of_two_equal_stores_races_only_if_they_are_in_order(look, reads_last):
    """Block 1's store follows block 0's only if it has seen the second signal."""
    done = "st.relaxed.sys.u32 [%memory+8], 1;"
    first = "st.relaxed.sys.u32 [%memory], 1;" + DATA + "red.release.sys.add.u32 [%memory], 1;"
    first += POLL.replace("[%memory]", "[%memory+8]") * reads_last + READ
    body = only("eq %block, 0", first) + only("eq %block, 1", look + DATA + done)
    assert rules(verify(body, grid=2)) == RACE


@pytest.mark.parametrize("roles", list(itertools.permutations(range(3))), ids=str)
def test_a_third_equal_store_does_not_excuse_a_read_in_every_order(roles):
    bodies = (
        DATA + "st.release.sys.u32 [%memory], 1;" + READ,
        "spin: ld.acquire.sys.u32 %r0, [%memory]; setp.eq.u32 %p0, %r0, 0; @%p0 bra spin;" + DATA,
        DATA,
    )
    body = "".join(only(f"eq %block, {block}", bodies[role]) for block, role in enumerate(roles))
    assert verify(body, grid=3).verdict != "proved"


def test_a_narrow_poll_races_until_it_acquires_from_a_thread_that_saw_the_write():
    relay = POLL + "st.release.sys.u32 [%memory], 2;"
    narrow = "spin: ld.acquire.cta.u32 %r0, [%memory]; setp.ne.u32 %p0, %r0, 2; @%p0 bra spin;"
    body = only("eq %block, 0", only("eq %thread, 0", relay) + only("eq %thread, 1", narrow))
    body += only("eq %block, 1", "@%first st.relaxed.sys.u32 [%memory], 1;")
    assert rules(verify(body, grid=2, block=2)) == ("faulty", ["narrow-scope"])


# Barriers


@pytest.mark.parametrize(("first", "second"), [(0, 1), (1, 0)])
def test_some_of_too_many_bytes_can_complete_a_phase(first, second):
    body = LEADER + "@%first mbarrier.init.shared.b64 [bars], 1;"
    body += "@%first mbarrier.arrive.expect_tx.shared.b64 _, [bars], 4; bar.sync 0;"
    for warp, size in (first, 8), (second, 4):
        body += only(f"eq %warp, {warp}", f"mbarrier.complete_tx.shared.b64 [bars], {size};")
    body += "bar.sync 0; mbarrier.test_wait.parity.shared.b64 %p0, [bars], 0; @%p0 trap;"
    assert verify(body, block=64).verdict == "faulty"


# Gaps


def test_a_gap_that_only_a_withdrawn_reduction_had_does_not_withhold_the_proof():
    add = "red.release.gpu.add.u32 [%memory], 1;"
    store = "st.release.gpu.u32 [%memory+4], %block;"
    body = only("ne %block, 1", store + add) + only("eq %block, 1", POLL + add + add)
    assert verify(body, grid=3).verdict == "proved"


def test_the_search_ends_early_once_a_proof_is_ruled_out():
    body = "red.add.u32 [%memory+4], 1;" + TICKET
    body += only("eq %result, 11", "atom.exch.b32 %result, [%memory+4], 0;")
    report = verify(body, grid=12, max_seconds=6)
    assert "met its bound" not in str(report)
    assert report.verdict == "inconclusive"
    assert "atom.exch.b32 at PTX line 15 may take effect before red.add.u32" in report.notes[0]
