"""The barriers of a warp, a CTA and a cluster, and the pool of registers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.snippet import CLUSTER_SYNC, SEEDS, fault, only, repeat, run
from tirx_sync import SyncWarning

OWN_WORD = "mov.u32 %r7, words; mad.lo.u32 %r6, %thread, 4, %r7;"


def test_a_barrier_orders_every_round_of_an_exchange(run_sound):
    rotate = "st.shared.u32 [%r6], %result; bar.sync 0; ld.shared.u32 %result, [%r5]; bar.sync 0;"
    body = f"""{OWN_WORD} add.u32 %r0, %thread, 33; rem.u32 %r0, %r0, 100;
    mad.lo.u32 %r5, %r0, 4, %r7; mov.u32 %result, %thread; {repeat(5, rotate)}"""
    assert (run_sound(body, block=100) == (np.arange(100) + 5 * 33) % 100).all()


def test_a_barrier_does_not_wait_for_threads_that_have_exited(run_sound):
    body = """setp.ge.u32 %p0, %thread, 40; @%p0 exit;
    @%first st.shared.u32 [words], 7; barrier.sync 0; ld.shared.u32 %result, [words];"""
    assert run_sound(body, block=128)[0].tolist() == [7] * 40 + [0] * 88


def test_lanes_may_reach_an_unaligned_barrier_by_different_paths(run_sound):
    writer = "st.shared.u32 [words], 7; barrier.sync 1;"
    reader = "barrier.sync 1; ld.shared.u32 %result, [words];"
    body = only("eq %thread, 3", writer) + only("ne %thread, 3", reader)
    assert run_sound(body, block=64)[0].tolist() == [7, 7, 7, 0] + [7] * 60
    with pytest.warns(SyncWarning, match="divergent-barrier"):
        run(body.replace("barrier.sync", "bar.sync"), block=64)


def test_named_barriers_pace_a_producer_and_a_consumer(run_sound):
    produce = "@%first st.shared.u32 [words], i; bar.arrive 1, 64; bar.sync 2, 64;"
    consume = """bar.sync 1, 64; ld.shared.u32 %r0, [words];
    mad.lo.u32 %result, %result, 10, %r0; bar.arrive 2, 64;"""
    body = only("eq %warp, 0", repeat(6, produce)) + only("eq %warp, 2", repeat(6, consume))
    assert run_sound(body, block=96)[0, ::32].tolist() == [0, 0, 12345]


@pytest.mark.parametrize(
    "reduction, below, expected",
    [("popc", 41, 41), ("and", 70, 1), ("and", 69, 0), ("or", 1, 1), ("or", 0, 0)],
)
def test_a_reducing_barrier_counts_every_thread(run_sound, reduction, below, expected):
    body = f"setp.ge.u32 %p0, %thread, {below};"
    if reduction == "popc":
        body += "bar.red.popc.u32 %result, 3, !%p0;"
    else:
        body += f"bar.red.{reduction}.pred %p1, 3, 96, !%p0; selp.u32 %result, 1, 0, %p1;"
    assert (run_sound(body, block=70) == expected).all()


def test_a_warp_barrier_joins_only_its_members(run_sound):
    body = f"""{OWN_WORD} setp.lt.u32 %p0, %lane, 16; selp.b32 %r0, 0xFFFF, 0xFFFF0000, %p0;
    {only("eq %lane, 20", "nanosleep.u32 100;")} st.shared.u32 [%r6], %lane; bar.warp.sync %r0;
    xor.b32 %r6, %r6, 4; ld.shared.u32 %result, [%r6];"""
    assert (run_sound(body) == np.arange(32) ^ 1).all()


def test_a_cluster_barrier_orders_distributed_shared_memory(run_sound):
    step = f"""@%first st.shared::cluster.u32 [%r1], %result; barrier.cluster.arrive.aligned;
    add.u32 %r3, %r3, 1; barrier.cluster.wait.aligned;
    ld.shared.u32 %result, [words]; {CLUSTER_SYNC}"""
    body = f"""mov.u32 %r0, %cluster_ctarank; add.u32 %r0, %r0, 1; and.b32 %r0, %r0, 3;
    mov.u32 %r1, words; mapa.shared::cluster.u32 %r1, %r1, %r0; mov.u32 %result, %block;
    {CLUSTER_SYNC} {repeat(3, step)}"""
    assert run_sound(body, grid=8, block=64, cluster=4)[:, 63].tolist() == [1, 2, 3, 0, 5, 6, 7, 4]


def test_a_shared_address_carries_its_rank(run_sound):
    body = """mov.u32 %r0, words; shr.u32 %r1, %r0, 24; getctarank.shared::cluster.u32 %r2, %r0;
    cvta.shared.u64 %d0, words; mapa.u64 %d0, %d0, 2; getctarank.u64 %r3, %d0;
    mad.lo.u32 %result, %r1, 10, %r2; mad.lo.u32 %result, %result, 10, %r3;"""
    assert run_sound(body, grid=4, cluster=4)[:, 0].tolist() == [2, 112, 222, 332]


def test_a_cluster_barrier_does_not_wait_for_threads_that_have_exited(run_sound):
    body = f"setp.gt.u32 %p0, %thread, %block; @%p0 exit; {CLUSTER_SYNC} mov.u32 %result, 1;"
    assert run_sound(body, grid=2, block=64, cluster=2).sum(axis=1).tolist() == [1, 2]


@pytest.mark.parametrize(
    "rule, body, text",
    [
        ("named-barrier-id", "mov.u32 %r0, 16; bar.sync %r0;", "got 16"),
        ("named-barrier-count", "bar.sync 1, 48;", "got 48"),
        ("named-barrier-count", "mad.lo.u32 %r0, %warp, 32, 64; bar.sync 1, %r0;", "already there"),
        ("named-barrier-double-arrival", "bar.arrive 1, 64; bar.arrive 1, 64;", "twice"),
        ("divergent-barrier", "and.b32 %r0, %lane, 1; bar.sync %r0;", "both barrier 0 and"),
        ("member-mask", "bar.warp.sync 0xFFFF;", "0xffff"),
        ("cluster-barrier-order", "barrier.cluster.arrive; barrier.cluster.arrive;", "again"),
        ("deadlock", "barrier.cluster.wait;", "lacks warps 0-1 of rank 0"),
        ("out-of-bounds", "mapa.shared::cluster.u32 %r0, words, 1;"
         "st.shared::cluster.u32 [%r0], 0;", "rank 1 in a cluster of 1"),
    ],
)  # fmt: skip
def test_a_misused_barrier_is_reported(rule, body, text):
    assert text in fault(rule, body, block=64).message


# Two warps meet at one barrier, each with its own spelling.
SPELLINGS = {
    "both count": ("bar.sync 1, 64;", "bar.sync 1, 64;", True),
    "the first counts": ("bar.sync 1, 64;", "bar.sync 1;", False),
    "the second counts": ("bar.sync 1;", "bar.sync 1, 64;", False),
}


@pytest.mark.parametrize("first, second, meets", SPELLINGS.values(), ids=SPELLINGS)
def test_all_warps_give_a_barrier_its_count_or_none_does(first, second, meets):
    body = only("eq %warp, 0", first) + only("eq %warp, 1", second) + "mov.u32 %result, 1;"
    if meets:
        assert run(body, block=64).all()
    else:
        assert "no thread count" in fault("named-barrier-count", body, block=64).message


@pytest.mark.parametrize("odd", ["lt", "ge"])
def test_the_lanes_of_a_warp_give_a_barrier_one_count(odd):
    body = f"""setp.{odd}.u32 %p0, %lane, 16; setp.eq.and.u32 %p0, %warp, 0, %p0; @%p0 bra odd;
    barrier.sync 1, 64; bra done; odd: barrier.sync 1; done:"""
    assert "of the same warp" in fault("named-barrier-count", body, block=64).message


@pytest.mark.requires_gpu("sm_90")
@pytest.mark.parametrize("first, second, meets", SPELLINGS.values(), ids=SPELLINGS)
def test_a_gpu_traps_unless_all_warps_give_the_count_or_none_does(first, second, meets):
    """In a process of its own, since the fault ends the CUDA context."""
    ptx = f""".version 8.0\n.target sm_90\n.address_size 64
    .visible .entry k(.param .u32 unused) {{ .reg .b32 r; .reg .pred p;
    mov.u32 r, %tid.x; setp.ge.u32 p, r, 32; @p bra second;
    {first} exit; second: {second} exit; }}"""
    script = "import sys; from support.cuda_driver import run_ptx; "
    script += "run_ptx(sys.argv[1], bytes(4), grid=1, block=64)"
    tests = Path(__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-c", script, ptx], cwd=tests, capture_output=True, text=True, timeout=30
    )
    assert done.returncode == 0 if meets else "ILLEGAL_INSTRUCTION" in done.stderr, done.stderr


def test_the_cta_form_of_an_access_cannot_take_a_remote_address():
    body = f"mapa.shared::cluster.u32 %r0, words, 0; @%first st.shared.u32 [%r0], 0; {CLUSTER_SYNC}"
    assert "block (1, 0, 0)" in fault("remote-address", body, grid=2, cluster=2).message


def test_the_shared_memory_of_a_cta_that_has_exited_is_gone():
    # The barrier completes only once rank 0 has exited.
    late = (
        f"{CLUSTER_SYNC} mapa.shared::cluster.u32 %r0, words, 0; st.shared::cluster.u32 [%r0], 1;"
    )
    finding = fault("exited-cta", only("eq %block, 1", late), grid=2, cluster=2)
    assert "shared words of block (0, 0, 0)" in finding.message


def test_registers_must_be_given_up_before_they_are_taken():
    def trade(low, high):
        body = only("lt %warp, 4", f"setmaxnreg.dec.sync.aligned.u32 {low};")
        body += only("ge %warp, 4", f"setmaxnreg.inc.sync.aligned.u32 {high};")
        return body + "bar.sync 0; mov.u32 %result, 1;"

    bounds = {"arch": "sm_90a", "directives": ".maxntid 384 .minnctapersm 1", "block": 384}
    for seed in SEEDS:
        assert run(trade(40, 232), seed=seed, **bounds).all()
    assert "more registers" in fault("deadlock", trade(40, 240), **bounds).message
    bounds["directives"] = ".maxnreg 128"
    assert "cannot fall to 136" in fault("setmaxnreg", trade(136, 128), **bounds).message
