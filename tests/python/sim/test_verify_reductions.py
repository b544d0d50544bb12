"""Each reduction of the search proves a kernel of real size, and still finds that kernel's bug."""

import numpy as np
import pytest

from support import proof_kernels
from support.searching import LEADER, SIGNAL, TICKET, await_flag, rules, scenario, verify
from support.snippet import CLUSTER_SYNC, only, source, wait
from tirx_sync import sim
from tirx_sync.sim.search import verification


@pytest.fixture(autouse=True)
def search_alone(monkeypatch):
    monkeypatch.setattr(verification, "_SAMPLES", 0)


def search(launch, **options):
    return sim.verify(launch, progress=False, **options)


@pytest.mark.parametrize(
    ("kernel", "ctas", "most"),
    [
        ("elementwise", 24, 1),
        ("last_block", 12, 13),
        ("grid_sync", 24, 2),
        ("global_histogram", 4, 1),
        ("shared_histogram", 4, 1),
        ("look_back", 3, 1000),
        ("layer_norm_lock", 2, 1000),
    ],
)
def test_a_kernel_as_people_write_it_is_proved_and_its_bug_found(kernel, ctas, most):
    if kernel == "layer_norm_lock":  # Triton 3.6 puts no barrier between its load and its exchange.
        pytest.importorskip("triton", "3.9")
    make = getattr(proof_kernels, kernel)
    report = search(make(ctas))
    assert report.verdict == "proved" and report.executions <= most, report
    assert search(make(ctas, sound=False)).verdict == "faulty"


# Tickets


@pytest.mark.parametrize(("test", "winners"), [("eq %result, 5", 1), ("lt %result, 2", 2)])
def test_every_set_of_winners_is_searched_and_no_order_of_the_rest(test, winners):
    comparison, operands = test.split(" ", 1)
    body = TICKET + f"setp.{comparison}.u32 %p0, {operands}; selp.u32 %result, 1, 0, %p0;"
    seen = set()
    report = verify(body, lambda results, _: not seen.add(tuple(results)), grid=6)
    assert report.verdict == "proved" and len(seen) == (6, 15)[winners - 1]
    assert report.executions < 3 * len(seen)


def test_a_ticket_that_only_some_executions_use_whole_is_searched_in_every_order():
    """Block 0 keeps its ticket only if it sees the flag, and the first execution does not."""
    keep = "ld.relaxed.gpu.u32 %r1, [%memory+8]; mul.lo.u32 %result, %result, %r1;"
    body = TICKET + only("eq %block, 0", keep) + only("ne %block, 0", "mov.u32 %result, 0;")
    body += only("eq %block, 3", SIGNAL)
    seen = set()
    assert verify(body, lambda results, _: not seen.add(results[0]), grid=4).verdict == "proved"
    assert seen == {0, 1, 2, 3}


@pytest.mark.parametrize("result", ["", "setp.eq.u32 %p1, %r0, 9; @%p1 trap;"])
def test_what_one_order_of_commuting_atomics_acquires_hides_no_race(result):
    mine = "mad.wide.u32 %d0, %block, 4, %memory; st.u32 [%d0+16], 1;"
    body = mine + "atom.acq_rel.gpu.add.u32 %r0, [%memory], 1;" + result
    assert verify(body, grid=3).verdict == "proved"
    report = verify(body + "ld.u32 %result, [%d0+12];", grid=3)
    assert rules(report) == ("faulty", ["data-race"])


COUNT = "atom.add.u32 %r1, [%memory], 1;"
FENCED = "fence.sc.gpu; red.add.u32 [%memory], 1; fence.sc.gpu;"


def until(poll, count):
    return f"{{ again: {poll} setp.lt.u32 %p0, %r0, {count}; @%p0 bra again; }}"


@pytest.mark.parametrize("reader", [0, 1])
@pytest.mark.parametrize(
    ("reads", "other"),
    [
        (COUNT + until("ld.relaxed.cta.u32 %r0, [%memory];", 2), COUNT),
        (
            COUNT + until("ld.relaxed.gpu.u32 %r0, [%memory+4];", 1) + "ld.u32 %result, [%memory];",
            COUNT + "st.relaxed.gpu.u32 [%memory+4], 1;",
        ),
        (FENCED + "ld.u32 %result, [%memory+4];", "st.u32 [%memory+4], 1;" + FENCED),
    ],
    ids=["a narrow poll", "a weak load after a relaxed flag", "a red between fences"],
)
def test_what_the_last_of_commuting_atomics_observes_hides_no_race(reads, other, reader):
    body = only(f"eq %block, {reader}", reads) + only(f"ne %block, {reader}", other)
    assert verify(body, grid=2).verdict == "faulty"


def test_tickets_that_count_down_commute():
    body = "atom.dec.u32 %r0, [%memory], 11;" + only("eq %r0, 1", "mov.u32 %result, 1;")
    report = verify(body, lambda results, _: sum(results) == 1, grid=12)
    assert (report.verdict, report.executions) == ("proved", 13)


@pytest.mark.parametrize("poll", ["add.u32 {}, 0;", "or.b32 {}, 0;", "cas.b32 {}, 0, 0;"])
@pytest.mark.parametrize(("fence", "verdict"), [("fence.sc.gpu;", "proved"), ("", "faulty")])
def test_a_barrier_may_poll_with_an_atomic_that_changes_nothing(poll, fence, verdict):
    def barrier(count):
        return COUNT + until("atom." + poll.format("%r0, [%memory]"), count) + "fence.sc.gpu;"

    body = "mad.wide.u32 %d0, %block, 4, %memory; st.u32 [%d0+16], 1;" + fence + barrier(20)
    body += "ld.u32 %result, [%memory+16];" + fence + barrier(40) + "st.u32 [%d0+16], 2;"
    report = verify(body, grid=20, schedules=3)
    assert report.verdict == verdict, report


@pytest.mark.parametrize("poller", [0, 1])
def test_an_atomic_that_changes_nothing_still_races_as_a_write(poller):
    poll = until("atom.add.u32 %r0, [%memory], 0;", 1)
    body = only(f"eq %block, {poller}", poll) + only(
        f"ne %block, {poller}",
        COUNT + "st.relaxed.gpu.u32 [%memory+4], 1;" * 2 + "ld.u32 %result, [%memory];",
    )
    assert rules(verify(body, grid=2)) == ("faulty", ["data-race"])


@pytest.mark.parametrize(("scope", "verdict"), [("gpu", "proved"), ("cta", "faulty")])
def test_an_atomic_that_changes_nothing_hides_a_release_from_a_narrow_acquire(scope, verdict):
    """Thread 32 reads what the other block's atomic wrote, and not what thread 0 did."""
    send = "st.u32 [%memory+4], 1; st.release.gpu.u32 [%memory], 1;"
    relay = until("atom.add.u32 %r0, [%memory], 0;", 1) + SIGNAL
    receive = await_flag() + f"ld.acquire.{scope}.u32 %r1, [%memory]; ld.u32 %result, [%memory+4];"
    body = only("eq %block, 0", only("eq %thread, 0", send) + only("eq %thread, 32", receive))
    body += only("eq %block, 1", only("eq %thread, 0", relay))
    assert verify(body, grid=2, block=33).verdict == verdict


def test_an_atomic_whose_result_is_awaited_on_one_path_may_be_overtaken_on_the_other():
    body = "atom.add.u32 %r1, [%memory+4], 1;" + only("eq %block, 9", only("eq %r1, 7", "trap;"))
    body += TICKET + only("eq %result, 1", "atom.add.u32 %result, [%memory+4], 0;")
    assert "may take effect before" in str(verify(body, grid=2))


def test_unequal_adds_commute_until_a_load_can_see_some_of_them():
    adds = only("lt %block, 3", "shl.b32 %r0, 1, %block; red.add.u32 [%memory], %r0;")
    assert verify(adds, grid=4).executions == 1
    seen, look = set(), only("eq %block, 3", "ld.relaxed.gpu.u32 %result, [%memory];")
    verify(adds + look, lambda results, _: not seen.add(results[3]), grid=4)
    assert seen == set(range(8))


@pytest.mark.parametrize(
    "last", ["atom.add.u32 %result, [%memory+4], 0;", "st.relaxed.gpu.u32 [%memory+4], 0;"]
)
@pytest.mark.parametrize("fence", ["", "fence.sc.gpu;"])
def test_an_atomic_without_a_fence_may_take_effect_after_its_threads_ticket(last, fence):
    body = f"red.add.u32 [%memory+4], 1; {fence} {TICKET}" + only("eq %result, 2", fence + last)
    report = verify(body, grid=3, ignore=["lost-signal"] * (not fence))
    assert report.verdict == ("proved" if fence else "inconclusive"), report
    assert bool(fence) != ("may take effect before red.add.u32" in str(report))


# Room


def competing(wait_first):
    """The two blocks of the first launch meet, and then release the block on the other stream."""
    meet = source(SIGNAL + await_flag(2) + "red.release.gpu.add.u32 [%memory+12], 1;")
    waiter, nothing = source(await_flag(offset=12)), source("")

    def launch(machine):
        results, memory = np.zeros((3, 2), "uint32"), np.zeros(8, "uint32")
        first, second, third = (machine.stream() for _ in range(3))
        machine.launch_ptx(meet, results[0], memory, grid=2, block=1, stream=first)
        machine.launch_ptx(
            nothing, results[1], memory, grid=1, block=1, stream=third if wait_first else first
        )
        if wait_first:
            third.synchronize()
        machine.launch_ptx(waiter, results[2], memory, grid=1, block=1, stream=second)
        machine.synchronize()

    return launch


@pytest.mark.parametrize("wait_first", [False, True], ids=["behind a successor", "after a wait"])
def test_a_later_launch_can_take_the_room_of_an_earlier_one(wait_first):
    assert rules(search(competing(wait_first), resident_ctas=2)) == ("faulty", ["deadlock"])
    assert search(competing(wait_first), resident_ctas=3).verdict == "proved"


@pytest.mark.parametrize("kernel", ["elementwise", "shared_histogram"])
def test_independent_blocks_that_do_not_all_fit_start_in_one_order(kernel):
    report = search(getattr(proof_kernels, kernel)(20, 32), resident_ctas=3)
    assert (report.verdict, report.executions) == ("proved", 1)


def test_a_proof_says_so_if_it_needs_the_whole_grid_resident():
    def says_so(body, **launch):
        def scenario(machine):
            arrays = np.zeros(3, "uint32"), np.zeros(8, "uint32")
            machine.launch_ptx(source(body), *arrays, grid=3, block=1, **launch)

        return "the whole grid of kernel is resident" in str(search(scenario))

    lock = "spin: atom.acquire.gpu.cas.b32 %r0, [%memory], 0, 1; setp.ne.u32 %p0, %r0, 0;"
    lock += "@%p0 bra spin; st.release.gpu.u32 [%memory], 0;"
    assert says_so(SIGNAL + await_flag(3))
    assert not says_so(SIGNAL + await_flag(3), cooperative=True)
    assert not says_so(lock)


# Pipelines

ELECT = "elect.sync _|%p1, -1;"
PAIR = "mov.b64 %d0, {%lane, %r5};"
BYTES = ".reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %r5, %lane;"
WIDEN = "cvt.rn.f16x2.e4m3x2 %r1, low; mov.b32 {low, high}, %r1;"
COPY = "@%p1 ld.u32 %r1, [%memory]; @%p1 st.u32 [%memory+4], %r1;"
INIT = "@%first mbarrier.init.shared.b64 [bars], 1; bar.sync 0;"


def test_a_parity_that_the_loop_sets_anew_does_not_hide_the_wait():
    again = wait("bars", "%r1").replace("again:", "again: mov.u32 %r1, 0;")
    report = verify(INIT + "@%first mbarrier.arrive.shared.b64 _, [bars];" + again, block=128)
    assert (report.verdict, report.executions) == ("proved", 1)


@pytest.mark.parametrize("branch", ["@!%p0 bra again;", "@%p0 bra done; bra again; done:"])
def test_a_loop_of_nothing_but_waits_is_one_wait_after_another(branch):
    setup = "@%first mbarrier.init.shared.b64 [bars], 4;"
    setup += "@%first mbarrier.init.shared.b64 [bars+8], 4;"
    arrivals = "mbarrier.arrive.shared.b64 _, [bars]; mbarrier.arrive.shared.b64 _, [bars+8];"
    waits = f"""mov.u32 %r1, bars; mov.u32 %r2, 0;
    again: mbarrier.try_wait.parity.shared.b64 %p0, [%r1], 0; {branch}
    add.u32 %r1, %r1, 8; add.u32 %r2, %r2, 1; setp.lt.u32 %p1, %r2, 2; @%p1 bra again;"""
    body = setup + "bar.sync 0;" + only("gt %thread, 0", arrivals) + only("eq %thread, 0", waits)
    report = verify(body, block=5)
    assert (report.verdict, report.executions) == ("proved", 1)


def test_a_first_attempt_may_compute_the_address_anew():
    body = f"""{SIGNAL} ld.param.u64 %d0, [memory]; ld.relaxed.gpu.u32 %r0, [%d0+8];
    setp.ge.u32 %p0, %r0, 8; @%p0 bra done; {until("ld.relaxed.gpu.u32 %r0, [%memory+8];", 8)}
    done:"""
    report = verify(body, grid=8, schedules=3)
    assert (report.verdict, report.executions) == ("proved", 1)


def test_a_shuffle_behind_a_first_attempt_does_not_hide_the_wait():
    """``GridBarrier`` has this shape, so that its poll does not wait for its atomic."""
    load = "ld.relaxed.gpu.u32 %r0, [%memory+8];"
    body = f"""@%first {SIGNAL} mov.u32 %r1, %nctaid.x; bar.warp.sync -1; {load}
    shfl.sync.idx.b32 %r1, %r1, 0, 31, -1; setp.ge.u32 %p0, %r0, %r1; @%p0 bra done;
    spin: {load} setp.lt.u32 %p0, %r0, %r1; @%p0 bra spin; done:"""
    report = verify(body, grid=4, block=32)
    assert (report.verdict, report.executions) == ("proved", 1)


def test_lanes_that_do_the_same_are_not_each_elected():
    body = INIT + ELECT + "@%p1 mbarrier.arrive.shared.b64 _, [bars];" + wait("bars", 0)
    report = verify(body, block=32)
    assert (report.verdict, report.executions) == ("proved", 3)  # Lane 0, and two of the rest.


@pytest.mark.parametrize(
    "body",
    [
        ELECT + "setp.eq.and.u32 %p1, %lane, 19, %p1; @%p1 trap;",
        ELECT + "@!%p1 bra rest;" + only("eq %lane, 19", "trap;") + "rest:",
        ELECT + "vote.sync.ballot.b32 %r0, %p1, -1;" + only("eq %r0, 0x80000", "trap;"),
        "elect.sync %r0|%p1, -1;" + only("eq %r0, 19", "trap;"),
        "@%first st.u32 [%memory], 1;" + ELECT + COPY,
        "@%first st.u32 [%memory], 1;"
        + only("ne %lane, 19", "bar.warp.sync 0xFFF7FFFF;")
        + ELECT
        + COPY,
        only("lt %lane, 2", "st.u32 [%memory], 1;") + ELECT + COPY,
    ],
    ids=[
        "by data",
        "by control",
        "by a vote",
        "by its number",
        "not lane 0",
        "left out of a barrier",
        "neither of two that store one value",
    ],
)
def test_a_leader_that_matters_is_tried(body):
    assert verify(body, block=32).verdict == "faulty"


def registers(*roles):
    """Three warpgroups begin with 168 registers a thread."""
    body = "shr.u32 %r0, %warp, 2;"
    body += "".join(only(f"eq %r0, {group}", role) for group, role in enumerate(roles))
    ptx = source(
        body + "bar.sync 0;", arch="sm_90a", directives=".maxntid 384, 1, 1 .minnctapersm 1"
    )
    arrays = np.zeros(384, "uint32"), np.zeros(8, "uint32")
    return search(lambda machine: machine.launch_ptx(ptx, *arrays, grid=1, block=384))


def test_requests_for_registers_need_no_order_if_all_can_be_met():
    take, give = (
        "setmaxnreg.inc.sync.aligned.u32 232;",
        "setmaxnreg.dec.sync.aligned.u32 {};".format,
    )
    report = registers(give(40), take, take)
    assert (report.verdict, report.executions) == ("proved", 1)
    # The pool serves one request, and only the first of them is ever given back.
    assert registers(give(104), take + give(168), take).verdict != "proved"


# Signals that reach each receiver at its own time


def test_a_multimem_store_reaches_each_gpu_by_itself():
    store = source("multimem.st.relaxed.sys.global.u32 [%memory], 1;")
    load = source("multimem.ld_reduce.relaxed.sys.global.add.u32 %result, [%memory];")
    seen = set()

    def launch(machine):
        every = machine.multicast([np.zeros(4, "uint32") for _ in range(2)])
        results = [np.zeros(1, "uint32") for _ in range(2)]
        for gpu, ptx in enumerate([store, load]):
            machine.launch_ptx(ptx, results[gpu], every.address, grid=1, block=1, gpu=gpu)
        machine.synchronize()
        seen.add(int(results[1][0]))

    assert search(launch, gpus=2).verdict == "proved" and seen == {0, 1, 2}


def multicast(first, second):
    """Block 0 sends 16 bytes to both blocks of a cluster, and each then runs its own lines."""
    expect = "mbarrier.init.shared.b64 [bars], 1; fence.proxy.async;"
    expect += "mbarrier.arrive.expect_tx.shared.b64 _, [bars], 16;"
    send = """cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
    [words], [%memory], 16, [bars], 3;"""
    body = expect + CLUSTER_SYNC + only("eq %block, 0", send + first) + CLUSTER_SYNC
    return body + only("eq %block, 1", second)


@pytest.mark.parametrize("lazy", [0, 1])
def test_each_receiver_of_a_multicast_must_wait_for_its_own_part(lazy):
    waits = [wait("bars", 0)] * 2
    assert verify(multicast(*waits), grid=2, cluster=2).verdict == "proved"
    waits[lazy] = ""
    launch = scenario(multicast(*waits) + CLUSTER_SYNC, grid=2, cluster=2)
    for seed in range(6):
        found = sim.explore(launch, seed=seed, schedules=1, progress=False).findings
        assert [finding.rule for finding in found] == ["exited-cta"]


def test_a_multicast_can_have_reached_one_receiver_alone():
    test = "mbarrier.test_wait.parity.shared.b64 %p0, [bars], 0; selp.u32 %result, 1, 0, %p0;"
    body, seen = multicast(wait("bars", 0), test + wait("bars", 0)), set()
    verify(body, lambda results, _: not seen.add(results[1]), grid=2, cluster=2)
    assert seen == {0, 1}


def test_a_multicast_try_cancel_can_have_reached_one_receiver_alone():
    expect = "mbarrier.init.shared.b64 [bars], 1; fence.proxy.async;"
    expect += "mbarrier.arrive.expect_tx.shared.b64 _, [bars], 16;" + CLUSTER_SYNC
    cancel = """clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes\
.multicast::cluster::all.b128 [words], [bars];"""

    def verdict(second):
        body = expect + only("eq %block, 0", cancel + wait("bars", 0)) + CLUSTER_SYNC
        body += only("eq %block, 1", second) + CLUSTER_SYNC
        ptx = source(body, arch="sm_100a", directives=".reqnctapercluster 2")
        arrays = np.zeros(2, "uint32"), np.zeros(8, "uint32")
        return search(lambda machine: machine.launch_ptx(ptx, *arrays, grid=2, block=1)).verdict

    test = "mbarrier.test_wait.parity.shared.b64 %p0, [bars], 0; @!%p0 trap;"
    assert [verdict(wait("bars", 0)), verdict(test), verdict("")] == ["proved", "faulty", "faulty"]


@pytest.mark.parametrize("meet", ["", "bar.warp.sync -1;"])
def test_one_lanes_arrival_keeps_no_block_alive_for_another_lanes_store(meet):
    send = f"""mov.u32 %r0, words; mapa.shared::cluster.u32 %r0, %r0, 1;
    @!%first st.shared::cluster.u32 [%r0], 1; {meet}
    mov.u32 %r0, bars; mapa.shared::cluster.u32 %r0, %r0, 1;
    @%first mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r0];"""
    body = INIT + CLUSTER_SYNC + only("eq %block, 0", send) + only("eq %block, 1", wait("bars", 0))
    report = verify(body, grid=2, block=2, cluster=2)
    assert (report.verdict == "proved") == bool(meet), report


@pytest.mark.parametrize(
    ("use", "proved"),
    [
        ("add.u32 %result, %r5, 1;", False),
        ("setp.eq.u32 %p0, %r5, 3; @%p0 trap;", False),
        ("shfl.sync.idx.b32 %result, %r5, 1, 31, -1;", False),
        ("shfl.sync.idx.b32 %result, %lane, 2, 31, -1;", False),
        ("shfl.sync.idx.b32 %result, %r5, 0, 31, -1;", True),
        ("add.u32 %r5, %r5, 1; selp.u32 %result, %r5, 0, %first;", True),
        ("setp.eq.u32 %p0, %r5, 3; and.pred %p0, %p0, %first; @%p0 trap;", True),
        (PAIR + "mov.b64 {%result, _}, %d0;", True),
        (PAIR + "mov.b64 {_, %result}, %d0;", False),
        (BYTES + "@!%first st.b8 [%memory], low;", True),
        (BYTES + "@!%first st.b16 [%memory], low;", False),
        (BYTES + WIDEN + "cvt.u32.u16 %result, low;", True),
        (BYTES + WIDEN + "cvt.u32.u16 %result, high;", False),
    ],
)
def test_a_register_that_only_thread_0_has_written_withholds_the_proof_if_used(use, proved):
    report = verify("@%first mov.u32 %r5, 1;" + use, block=2)
    assert (report.verdict == "proved") == proved != ("an undefined value" in str(report))


@pytest.mark.parametrize(("writers", "verdict"), [(32, "proved"), (17, "inconclusive")])
def test_each_lane_must_have_written_its_own_local_memory(writers, verdict):
    body = ".local .b32 own[512];" + only(f"lt %lane, {writers}", "st.local.u32 [own], %lane;")
    body += "bar.warp.sync -1; ld.local.u32 %result, [own];"
    assert verify(body, block=32).verdict == verdict


def test_a_loop_that_meets_at_a_barrier_goes_on_while_any_warp_makes_progress():
    """Warp 1 counts the rounds, and sets the flag that warp 0 polls only in the fifth."""
    count = only("eq %warp, 1", "add.u32 %r2, %r2, 1;" + only("eq %r2, 5", SIGNAL))
    body = f"""{LEADER} mov.u32 %r2, 0; mov.u32 %r0, 0;
    spin: @%first ld.acquire.gpu.u32 %r0, [%memory+8]; {count}
    setp.eq.u32 %p1, %r0, 0; bar.red.and.pred %p1, 0, %p1; @%p1 bra spin;"""
    assert verify(body, block=64).verdict == "proved"
