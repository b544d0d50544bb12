"""Random schedules reach the orders that matter, and launches run together where they may."""

import numpy as np
import pytest

from support.snippet import only, repeat, source
from tirx_sync import sim

SIGNAL = "red.release.gpu.add.u32 [%memory], 1;"
AWAIT = "spin: ld.acquire.gpu.u32 %r0, [%memory]; setp.lt.u32 %p0, %r0, {}; @%p0 bra spin;".format


def endings(*launches, schedules=100, **options):
    """The rules broken, and what each schedule leaves in the first results and the first word."""
    seen = set()

    def scenario(machine):
        memory, results = np.zeros(4, "uint32"), np.zeros((len(launches), 2048), "uint32")
        for (body, shape), row in zip(launches, results, strict=True):
            shape = {"grid": 1, "block": 1, **shape}
            stream = machine.stream() if shape.pop("apart", False) else None
            machine.launch_ptx(source(body), row, memory, stream=stream, **shape)
        machine.synchronize()
        seen.add((*results[:, 0].tolist(), int(memory[0])))

    report = sim.explore(scenario, schedules=schedules, progress=False, **options)
    return {finding.rule for finding in report.findings}, seen


@pytest.mark.parametrize("who", ["block", "warp", "lane"])
@pytest.mark.parametrize("lead", [0, 30], ids=["at once", "after other atomics"])
def test_a_bug_of_depth_two_shows_within_the_default_schedules(who, lead):
    """Atomics read the newest value, so only a preemption between the two loses an update."""
    update = (
        "atom.add.u32 %r0, [%memory], 0; add.u32 %r0, %r0, 1; atom.exch.b32 %r0, [%memory], %r0;"
    )
    before = repeat(lead, "red.add.u32 [%memory+4], 1;") if lead else ""
    body = only(f"eq %{who}, 0", before + update) + only(f"eq %{who}, 1", update)
    shape = {"block": {"grid": 2}, "warp": {"block": 33}, "lane": {"block": 2}}[who]
    body = "setp.ne.u32 %p0, %lane, 0; @%p0 exit;" * (who == "warp") + body
    assert endings((body, shape)) == (set(), {(0, 1), (0, 2)})


def test_diverged_lanes_run_in_either_order():
    body = "".join(
        only(f"eq %lane, {i}", f"atom.exch.b32 %r0, [%memory], {i + 1};") for i in (0, 1)
    )
    assert endings((body, {"block": 2}))[1] == {(0, 1), (0, 2)}


def test_converged_lanes_take_tickets_in_any_order():
    assert endings(("atom.add.u32 %result, [%memory], 1;", {"block": 2}))[1] == {(0, 2), (1, 2)}


def test_a_launch_can_wait_for_one_on_another_stream_but_not_for_a_later_one_on_its_own():
    assert endings((AWAIT(1), {}), (SIGNAL, {"apart": True}), schedules=8) == (set(), {(0, 0, 1)})
    assert endings((AWAIT(1), {}), (SIGNAL, {}), schedules=2)[0] == {"deadlock"}


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"block": 1024, "grid": 2}, {"sm_count": 1}),
        ({"smem": 120 << 10}, {"sm_count": 1}),
        ({"grid": 32}, {"sm_count": 1}),
        ({"grid": 3}, {"resident_ctas": 3}),
    ],
    ids=["threads", "shared memory", "ctas of an sm", "resident_ctas"],
)
def test_launches_of_two_streams_compete_for_residency(shape, options):
    launches = (AWAIT(1), shape), (SIGNAL, {**shape, "grid": 1, "apart": True})
    rules, ended = endings(*launches, schedules=12, **options)
    assert rules == {"deadlock"} and ended
    assert not endings(*launches, schedules=4, **{name: 2 * n for name, n in options.items()})[0]


def test_a_cooperative_launch_takes_all_of_its_room_at_once():
    barrier = f"add.u64 %memory, %memory, {{}}; {SIGNAL} {AWAIT(3)}".format
    launches = [(barrier(4 * i), {"grid": 3, "apart": True, "cooperative": True}) for i in (0, 1)]
    assert not endings(*launches, schedules=12, resident_ctas=4)[0]


RELEASE, WAIT = "griddepcontrol.launch_dependents;", "griddepcontrol.wait;"
LOOK = "atom.add.u32 %result, [%memory], 0;"


@pytest.mark.parametrize(
    ("primary", "dependent", "seen"),
    [
        (RELEASE + SIGNAL, LOOK + WAIT, {0, 1, 2}),
        (RELEASE + SIGNAL, WAIT + LOOK, {2}),
        (SIGNAL, LOOK + WAIT, {2}),
        (only("eq %block, 0", RELEASE) + SIGNAL, LOOK + WAIT, {1, 2}),
    ],
    ids=["released", "after its wait", "never released", "released by one cta"],
)
def test_a_dependent_starts_once_each_cta_has_released_it_or_exited(primary, dependent, seen):
    ended = endings((primary, {"grid": 2}), (dependent, {"dependent": True}))[1]
    assert {looked for _, looked, _ in ended} == seen


def test_a_dependent_that_never_waits_still_ends_after_its_primary():
    launches = (RELEASE + repeat(50, SIGNAL), {}), ("", {"dependent": True}), (LOOK, {})
    assert endings(*launches, schedules=20) == (set(), {(0, 0, 50, 50)})
