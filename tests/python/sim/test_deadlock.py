"""A run that cannot end is explained, and one that can is left to end."""

import numpy as np
import pytest

from support.snippet import CLUSTER_SYNC, SEEDS, fault, only, repeat, run, wait

POLL = "ld.acquire.gpu.u32 %r0, [%memory+8];"
UNTIL_SET = "setp.eq.u32 %p0, %r0, 0; @%p0 bra spin;"
SET = "st.release.gpu.u32 [%memory+8], 1;"
ON_THE_FLAG = "spinning on memory[2], which stays at 0"

SPINS = {
    "acquire": f"spin: {POLL} {UNTIL_SET}",
    "counting attempts": f"spin: {POLL} add.u32 %result, %result, 1; {UNTIL_SET}",
    "counting in memory": f"spin: {POLL} red.add.u32 [%memory+64], 1; {UNTIL_SET}",
    "counting in local memory": f""".local .b32 tries; st.local.b32 [tries], 0; spin: {POLL}
        ld.local.b32 %r1, [tries]; add.u32 %r1, %r1, 1; st.local.b32 [tries], %r1; {UNTIL_SET}""",
    "backing off": f"""mov.u32 %r1, 1; spin: nanosleep.u32 %r1; add.u32 %r1, %r1, 3;
        {POLL} {UNTIL_SET}""",
    "atomic": f"spin: atom.acquire.gpu.cas.b32 %r0, [%memory+8], 1, 1; {UNTIL_SET}",
    "with an inner loop": f"spin: {repeat(50, '')} {POLL} {UNTIL_SET}",
    "around a barrier": f"""mov.u32 %r0, 0; spin: @%first {POLL} setp.eq.u32 %p0, %r0, 0;
        bar.red.and.pred %p0, 0, %p0; @%p0 bra spin;""",
    "around a vote": f"""spin: {POLL} setp.eq.u32 %p0, %r0, 0;
        vote.sync.any.pred %p0, %p0, -1; @%p0 bra spin;""",
    "timing itself": f"spin: mov.u32 %result, %clock; {POLL} {UNTIL_SET}",
}


@pytest.mark.parametrize("spin", SPINS.values(), ids=SPINS)
@pytest.mark.parametrize("signalled", [False, True])
def test_a_spin_is_a_deadlock_only_if_nothing_will_end_it(spin, signalled):
    slow_signal = only("eq %thread, 0", repeat(30000, "") + SET * signalled)
    body = only("eq %block, 0", spin) + only("eq %block, 1", slow_signal) + "mov.u32 %result, 1;"
    for seed in range(3):
        options = {"grid": 2, "block": 64, "seed": seed, "max_steps": 5_000_000}
        if signalled:
            assert run(body, **options).all()
        else:
            assert ON_THE_FLAG in fault("deadlock", body, **options).message


def test_a_spin_on_a_plain_load_is_found():
    assert ON_THE_FLAG in fault("deadlock", f"spin: ld.u32 %r0, [%memory+8]; {UNTIL_SET}").message


@pytest.mark.parametrize(
    ("test", "awaited"),
    [
        ("setp.ne.u32 %p0, %r0, 5;", "5"),
        ("setp.ne.u32 %p0, %r0, 5; red.add.u32 [%memory+64], 1;", "5"),
        ("setp.eq.u32 %p0, %r0, 0;", "any other value"),
        ("sub.u32 %r0, %r0, %r1; setp.lt.s32 %p0, %r0, 0;", "7 or more"),
        ("sub.u32 %r0, %r1, %r0; setp.ge.u32 %p0, %r0, 2;", "6 or more"),
        ("xor.b32 %r0, %r0, %r1; setp.gt.s32 %p0, %r0, -1;", "0x80000000 or more"),
        ("shr.u32 %r0, %r0, 16; setp.ne.u32 %p0, %r0, %r1;", "7 in its upper 16 bits"),
    ],
)
def test_a_stuck_wait_gives_the_value_that_would_end_it(test, awaited):
    finding = fault("deadlock", f"mov.u32 %r1, 7; spin: {POLL} {test} @%p0 bra spin;")
    assert finding.message.endswith(f"which stays at 0; the loop waits for {awaited}")


def test_a_loop_with_no_way_out_is_found():
    finding = fault("deadlock", only("eq %lane, 3", "forever: add.u32 %r0, %r0, 1; bra forever;"))
    assert "thread 3 of block (0, 0, 0), at PTX line" in finding.message
    assert "never ends" in finding.message


@pytest.mark.parametrize(
    "count",
    [
        "add.u32 %r1, %r1, 1;",
        "atom.add.u32 %r1, [%memory+64], 1;",
        "ld.shared.u32 %r1, [words]; add.u32 %r1, %r1, 1; st.shared.u32 [words], %r1;",
        # Memory holds the same value for 32,768 rounds, and no branch reads the counter itself.
        """add.u32 %r2, %r2, 1; and.b32 %r3, %r2, 0x8000; st.shared.u32 [words], %r3;
        mov.u32 %r3, 0; ld.shared.u32 %r1, [words];""",
    ],
    ids=["register", "atomic", "shared", "hidden"],
)
def test_a_spin_that_gives_up_is_no_deadlock(count):
    body = f"""mov.u32 %r1, 0; mov.u32 %r2, 0; st.shared.u32 [words], 0;
    spin: {POLL} {count} setp.ge.u32 %p1, %r1, 32768; @%p1 bra out; mov.u32 %r1, %r1; {UNTIL_SET}
    out: mov.u32 %result, 1;"""
    assert run(body, block=1) == 1


def test_a_wait_for_the_clock_skips_ahead():
    body = f"""mov.u64 %d0, %globaltimer; add.u64 %d1, %d0, 60000000000;
    spin: {POLL} mov.u64 %d0, %globaltimer; setp.gt.u64 %p1, %d0, %d1; @%p1 bra out; {UNTIL_SET}
    out: mov.u32 %result, 1;"""
    assert run(body, block=64, max_steps=1_000_000).all()
    assert ON_THE_FLAG in fault("deadlock", body.replace("60000000000", str(2**62))).message


def test_the_report_says_who_waits_on_what():
    setup = only("eq %thread, 0", "mbarrier.init.shared.b64 [bars+8], 3;") + "bar.sync 0;"
    expect = "@%first mbarrier.arrive.expect_tx.shared.b64 _, [bars+8], 4096;"
    body = f"""{setup} {expect} {only("lt %warp, 2", wait("bars+8", 0))}
    {only("eq %warp, 2", "bar.sync 5, 64;")} {only("lt %lane, 8", "bar.warp.sync -1;")}
    {CLUSTER_SYNC}"""
    lines = fault("deadlock", body, block=128).message.splitlines()
    who = [line.split(" of block")[0].strip() for line in lines[1:]]
    assert lines[0] == "deadlock in kernel:"
    assert who[:2] == ["threads 0-63", "threads 64-95"]
    assert sorted(who[2:]) == ["threads 104-127", "threads 96-103"]
    assert "parity 0 of the mbarrier at shared bars + 0x8" in lines[1]
    assert lines[1].endswith("phase 0 lacks 2 of 3 arrivals and 4096 expected bytes")
    assert lines[2].endswith("barrier 5, where 32 of 64 threads have arrived (warps 2)")
    assert "lanes 8-31 of the same warp" in "".join(lines)
    assert "the cluster barrier, which lacks warps 0-3 of rank 0" in "".join(lines)


GRID_BARRIER = only(
    "eq %thread, 0",
    f"""red.release.gpu.add.u32 [%memory+8], 1; mov.u32 %r1, %nctaid.x;
    spin: {POLL} setp.lt.u32 %p0, %r0, %r1; @%p0 bra spin; mov.u32 %result, %r0;""",
)


def test_a_grid_barrier_needs_every_cta_resident():
    assert (run(GRID_BARRIER, grid=200, resident_ctas=200)[:, 0] == 200).all()
    finding = fault("deadlock", GRID_BARRIER, grid=200, resident_ctas=150)
    assert "50 blocks cannot start until one of the 150 resident ones exits" in finding.message
    assert "and of 149 other blocks" in finding.message
    assert (
        "only 150"
        in fault("invalid-launch", "", grid=200, resident_ctas=150, cooperative=True).message
    )


def test_threads_and_shared_memory_bound_residency():
    assert run(GRID_BARRIER, grid=4, block=1024, sm_count=2).any()
    fault("deadlock", GRID_BARRIER, grid=5, block=1024, sm_count=2)
    fault("deadlock", GRID_BARRIER, grid=3, smem=120 << 10, sm_count=2)


def test_a_long_run_stops_at_the_step_limit_and_says_where():
    finding = fault("step-limit", repeat(2**31, ""), max_steps=100_000)
    assert "100000 steps" in finding.message and "threads 0-31" in finding.message


def test_one_seed_gives_one_order_and_seeds_differ():
    def order(seed, **shape):
        return tuple(run("atom.add.u32 %result, [%memory], 1;", seed=seed, **shape)[:, ::32].flat)

    for shape in {"block": 256}, {"grid": 8, "resident_ctas": 1}:
        orders = [order(seed, **shape) for seed in SEEDS]
        assert orders == [order(seed, **shape) for seed in SEEDS]
        assert len(set(orders)) > len(SEEDS) // 2
        assert len({np.argmin(found) for found in orders}) > 2


def test_seed_zero_keeps_warps_in_step_and_other_seeds_do_not():
    # Thread 0 overwrites the word soon after the barrier, while the others read it at once.
    overwrite = only("eq %thread, 0", repeat(3, "") + "st.shared.u32 [words], 2;")
    body = (
        f"@%first st.shared.u32 [words], 1; bar.sync 0; ld.shared.u32 %result, [words];{overwrite}"
    )
    late = [run(body, block=512, seed=seed, detect=False).max() == 2 for seed in SEEDS]
    assert not late[0] and any(late)
