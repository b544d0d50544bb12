"""``verify`` proves what is sound, finds a rare order, and admits what it cannot tell."""

import numpy as np
import pytest

from support.searching import LEADER, SIGNAL, TICKET, await_flag, rules, scenario, verify
from support.snippet import CLUSTER_SYNC, only, repeat, source, wait
from tirx_sync import SyncError, sim
from tirx_sync.sim.search import verification


@pytest.fixture(autouse=True)
def search_alone(monkeypatch):
    """Random schedules would find most of these faults first."""
    monkeypatch.setattr(verification, "_SAMPLES", 0)


@pytest.mark.parametrize("shape", [{"grid": 4}, {"block": 4}], ids=["ctas", "converged lanes"])
def test_each_order_of_conflicting_steps_is_searched_once(shape):
    orders = []
    report = verify(TICKET, lambda results, memory: not orders.append(tuple(results)), **shape)
    assert (report.verdict, report.executions, len(set(orders))) == ("proved", 24, 24)


def test_one_bad_order_in_many_is_found_and_its_seed_replays_it():
    launch = scenario(TICKET, lambda results, memory: results != [3, 0, 4, 2, 1], grid=5)
    report = sim.verify(launch, progress=False)
    assert rules(report) == ("faulty", ["assertion-failed"])
    printed = int(str(report).rpartition("seed=")[2].split()[0], 0)
    assert sim.explore(launch, seed=printed, schedules=1).findings == report.findings
    results = np.zeros(5, "uint32")
    sim.run_ptx(source(TICKET), results, np.zeros(1, "uint32"), grid=5, block=1, seed=printed)
    assert results.tolist() == [3, 0, 4, 2, 1]
    with pytest.raises(SyncError, match="records an execution of other launches"):
        sim.run_ptx(source(TICKET), results, np.zeros(1, "uint32"), grid=2, block=1, seed=printed)


def test_a_wait_that_can_miss_its_value_is_a_deadlock_that_replays():
    exactly = await_flag().replace("setp.lt", "setp.ne")
    launch = scenario(only("eq %block, 0", exactly) + only("eq %block, 1", SIGNAL * 2), grid=2)
    options = {"progress": False, "ignore": ["lost-signal", "overtaken-wait"]}  # These foresee it.
    findings = sim.verify(launch, **options).findings
    assert "stays at 2; the loop waits for 1" in findings[-1].message
    assert sim.explore(launch, seed=findings[-1].seed, schedules=1, **options).findings == findings


def test_a_race_behind_one_winner_of_a_ticket_is_found():
    body = TICKET + only("eq %result, %block", "st.u32 [%memory+16], %block;")
    assert rules(verify(body, grid=2)) == ("faulty", ["data-race"])


RELEASE = "st.release.gpu.u32 [%memory+8], 1;"
ALSO_LOADS = await_flag().replace("setp", "ld.relaxed.gpu.u32 %r1, [%memory]; setp")
FAILED_ATTEMPTS = {
    "a plain reset": ("st.u32 [%memory+8], 0;" + RELEASE, await_flag(), "data-race"),
    "a narrow reset": (
        "st.relaxed.cta.u32 [%memory+8], 0;" + RELEASE,
        await_flag(),
        "narrow-scope",
    ),
    "a second load": ("st.u32 [%memory], 0;" + RELEASE, ALSO_LOADS, "data-race"),
}


@pytest.mark.parametrize("producer", [0, 1])
@pytest.mark.parametrize(("signal", "poll", "rule"), FAILED_ATTEMPTS.values(), ids=FAILED_ATTEMPTS)
def test_an_attempt_that_fails_can_race_where_the_one_that_passes_does_not(
    signal, poll, rule, producer
):
    body = only(f"eq %block, {producer}", signal) + only(f"ne %block, {producer}", poll)
    assert rules(verify(body, grid=2)) == ("faulty", [rule])


INIT = "@%first mbarrier.init.shared.b64 [bars], {}; bar.sync 0;".format
ARRIVE = "mbarrier.arrive.shared.b64 _, [bars];"
ONE_EXECUTION = {
    "barrier": (repeat(3, "bar.sync 0;"), {"block": 256}),
    "cluster barrier": (repeat(3, CLUSTER_SYNC), {"block": 64, "grid": 4, "cluster": 4}),
    "mbarrier": (INIT(128) + ARRIVE + wait("bars", 0) + ARRIVE + wait("bars", 1), {"block": 128}),
    "counter": (SIGNAL + await_flag(64), {"grid": 2, "block": 32}),
    "fences": ("fence.sc.gpu; bar.sync 0;", {"block": 64}),
}


@pytest.mark.parametrize(("body", "shape"), ONE_EXECUTION.values(), ids=ONE_EXECUTION)
def test_arrivals_commute_and_a_polling_loop_is_one_wait(body, shape):
    report = verify(body, **shape)
    assert (report.verdict, report.executions) == ("proved", 1)


def test_adds_stop_commuting_when_something_reads_between_them():
    """Block 2 can see either add alone, and so the word that the other block has yet to write."""
    sender = "mad.wide.u32 %d0, %block, 4, %memory; st.relaxed.gpu.u32 [%d0+16], 1;" + SIGNAL
    receiver = await_flag() + "ld.relaxed.gpu.u32 %result, [%memory+16];"
    body = only("lt %block, 2", sender) + only("eq %block, 2", receiver)
    assert verify(body, lambda results, memory: results[2] == 1, grid=3).verdict == "faulty"
    body = body.replace("%r0, 1; @%p0", "%r0, 2; @%p0")
    assert verify(body, lambda results, memory: results[2] == 1, grid=3).verdict == "proved"


def test_an_expect_that_no_arrival_follows_can_miss_its_phase():
    bytes_ = "mbarrier.expect_tx.shared.b64 [bars], 4; st.relaxed.cta.u32 [%memory], 1;"
    bytes_ += "mbarrier.complete_tx.shared.b64 [bars], 4;"
    reader = ARRIVE + wait("bars", 0) + "ld.relaxed.cta.u32 %result, [%memory];"
    body = INIT(1) + LEADER + only("eq %warp, 0", bytes_) + only("eq %warp, 1", reader)
    assert verify(body, lambda results, memory: results[32] == 1, block=64).verdict == "faulty"


@pytest.mark.parametrize("waits", [False, True])
def test_a_remote_arrival_can_come_after_its_cta_has_exited(waits):
    remote = "mov.u32 %r1, bars; mapa.shared::cluster.u32 %r1, %r1, 0;"
    remote += "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r1];"
    own = wait("bars", 0, ".acquire.cluster") if waits else repeat(3, SIGNAL)
    body = INIT(1) + CLUSTER_SYNC + only("eq %block, 1", remote) + only("eq %block, 0", own)
    expected = ("proved", []) if waits else ("faulty", ["exited-cta"])
    assert rules(verify(body, grid=2, cluster=2)) == expected


@pytest.mark.parametrize(("resident", "verdict"), [(3, "proved"), (2, "faulty")])
def test_blocks_that_do_not_all_fit_start_in_every_order(resident, verdict):
    body = only("eq %block, 0", SIGNAL) + await_flag()
    assert verify(body, grid=3, resident_ctas=resident).verdict == verdict


def test_every_order_of_starting_is_an_execution_where_one_block_fits():
    orders = set()
    verify(TICKET, lambda results, memory: not orders.add(tuple(results)), grid=3, resident_ctas=1)
    assert len(orders) == 6


def test_a_loop_that_ends_on_either_of_two_flags_is_searched_to_its_end():
    either = """spin: ld.relaxed.gpu.u32 %r0, [%memory+8]; ld.relaxed.gpu.u32 %r1, [%memory+12];
    mad.lo.u32 %result, %r1, 2, %r0; setp.eq.u32 %p0, %result, 0; @%p0 bra spin;"""
    sender = "mad.wide.u32 %d0, %block, 4, %memory; st.relaxed.gpu.u32 [%d0+8], 1;"
    body, seen = only("lt %block, 2", sender) + only("eq %block, 2", either), set()
    assert verify(body, lambda results, _: not seen.add(results[2]), grid=3).verdict == "proved"
    assert seen == {1, 2, 3}


def test_a_warp_that_updates_a_counter_in_two_steps_need_not_do_so_as_one():
    body = "ld.volatile.u32 %r0, [%memory]; add.u32 %r0, %r0, 1; st.volatile.u32 [%memory], %r0;"
    report = verify(body, lambda results, memory: memory[0] == 1, block=8, schedules=300)
    assert report.verdict != "proved"


@pytest.mark.parametrize("streams", [1, 2])
def test_launches_on_different_streams_are_searched_in_both_orders(streams):
    ptx, seen = source(TICKET), set()

    def launch(machine):
        results, memory = np.zeros((2, 1), "uint32"), np.zeros(1, "uint32")
        queues = [machine.stream() for _ in range(streams)]
        for i, result in enumerate(results):
            machine.launch_ptx(ptx, result, memory, grid=1, block=1, stream=queues[i % streams])
        machine.synchronize()
        seen.add(int(results[0, 0]))

    assert sim.verify(launch, progress=False).verdict == "proved"
    assert len(seen) == streams


COUNTING = await_flag().replace("spin:", "spin: add.u32 %result, %result, 1;")
UNDECIDED = {
    "schedules=10": (TICKET, {"grid": 4, "schedules": 10}),
    "max_seconds=0.01": (TICKET, {"block": 32, "max_seconds": 0.01}),
    "schedules=50": (only("eq %block, 1", SIGNAL) + COUNTING, {"grid": 2, "schedules": 50}),
    "reads a clock": ("mov.u32 %result, %clock;", {}),
    "%smid": ("mov.u32 %result, %smid;", {}),
    "%warpid": ("mov.u32 %result, %warpid;", {}),
    "local memory that nothing has written": (".local .b32 x; ld.local.u32 %result, [x];", {}),
    "poison-read": ("ld.shared.u32 %result, [words];", {}),
    "of its 20 executions branch at atom.add.u32 at PTX line": (
        TICKET,
        {"grid": 5, "schedules": 20},
    ),
    "which lanes have converged": ("activemask.b32 %result;", {}),
    "step-limit": (repeat(2**31, ""), {"max_steps": 1000}),
    "unsupported": ("suld.b.1d.b32.trap {%r0}, [%d0, {%r1}];", {}),
    "detect=False": ("", {"detect": False}),
    "a finding of data-race": ("st.u32 [%memory], %block;", {"grid": 2, "ignore": ["data-race"]}),
}


@pytest.mark.parametrize("reason", UNDECIDED)
def test_what_the_search_cannot_cover_is_inconclusive_and_says_why(reason):
    body, options = UNDECIDED[reason]
    report = verify(body, **options)
    assert report.verdict == "inconclusive"
    assert reason in report.notes[0]


def test_a_clock_that_only_delays_is_no_obstacle():
    pause = """mov.u32 %r3, %clock; pause: mov.u32 %r1, %clock; sub.u32 %r1, %r1, %r3;
    add.u32 %r2, %r2, 1; setp.lt.u32 %p0, %r1, 100; @%p0 bra pause;"""
    assert verify(pause).verdict == "proved"
    assert verify(pause + "mov.u32 %result, %r2;").verdict == "inconclusive"


def test_a_scenario_that_changes_between_executions_proves_nothing():
    grids = iter([3, 2, 2, 2, 2, 2, 2, 2])
    report = sim.verify(lambda machine: scenario(TICKET, grid=next(grids))(machine), progress=False)
    assert report.verdict == "inconclusive" and "does not repeat itself" in str(report)


def test_inputs_that_change_between_executions_prove_nothing():
    def launch(machine):
        memory = np.array([0, next(values)], "uint32")
        machine.launch_ptx(source(TICKET), np.full(2, 9, "uint32"), memory, grid=2, block=1)

    values = iter([1, 1, 1, 2])
    assert sim.verify(launch, progress=False).verdict == "proved"
    assert "gives memory different contents" in sim.verify(launch, progress=False).notes[0]


def test_a_result_that_depends_on_the_order_is_a_fault_only_if_it_must_not():
    assert "depends on the schedule: results[0]" in str(verify(TICKET, grid=2))
    report = verify(TICKET, grid=2, deterministic=True)
    assert rules(report) == ("faulty", ["nondeterministic-result"])


def test_a_proof_lists_its_assumptions_and_shows_progress(capsys):
    report = sim.verify(scenario(TICKET, grid=2))
    assert str(report).startswith("proved, after a search of 2 executions\nno findings\n")
    assert "the proof assumes: these inputs, these launches with their grids" in str(report)
    assert capsys.readouterr().err == "searched 2 executions: proved\n"


@pytest.mark.parametrize(
    ("options", "error"),
    [({"schedules": 0}, ValueError), ({"max_seconds": 0}, ValueError), ({"strict": 1}, TypeError)],
)
def test_bad_options_are_refused(options, error):
    with pytest.raises(error, match=next(iter(options))):
        verify("", **options)
