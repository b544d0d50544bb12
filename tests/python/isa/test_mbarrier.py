"""mbarrier phases and transaction counts, and cluster launch control, which signals one."""

import numpy as np
import pytest

from support import ptxas
from support.snippet import CLUSTER_SYNC, SEEDS, fault, only, repeat, run, source, wait
from tirx_sync import SyncWarning, sim

ARRIVE = "mbarrier.arrive.shared.b64 _, [bars];"
REMOTE = "mov.u32 %r0, bars; mapa.shared::cluster.u32 %r0, %r0, 0;"


def init(count, barrier="bars"):
    return f"mbarrier.init.shared.b64 [{barrier}], {count};"


def record(parity):
    """Append to %result, as a decimal digit, 2 if a wait on ``parity`` would pass and 1 if not."""
    return f"""mbarrier.test_wait.parity.shared.b64 %p0, [bars], {parity};
    selp.u32 %r7, 2, 1, %p0; mad.lo.u32 %result, %result, 10, %r7;"""


@pytest.mark.parametrize(
    "body, expected",
    [
        (init(1) + record(0) + record(1), 12),
        (init(2) + ARRIVE + record(0) + ARRIVE + record(0) + record(1), 121),
        (init(5) + "mbarrier.arrive.shared.b64 _, [bars], 5;" + record(0), 2),
        (
            init(1) + "mbarrier.arrive.expect_tx.shared.b64 _, [bars], 48;" + record(0)
            + "mbarrier.complete_tx.shared.b64 [bars], 16;" + record(0)
            + "mbarrier.complete_tx.shared.b64 [bars], 32;" + record(0),
            112,
        ),
        (
            init(1) + "mbarrier.complete_tx.shared.b64 [bars], 16;" + ARRIVE + record(0)
            + "mbarrier.expect_tx.shared.b64 [bars], 16;" + record(0),
            12,
        ),
        (
            init(2) + "mbarrier.arrive_drop.shared.b64 _, [bars];" + ARRIVE + record(0)
            + ARRIVE + record(1),
            22,
        ),
        (
            init(1) + ARRIVE + record(0) + "mbarrier.inval.shared.b64 [bars];"
            + init(1) + record(0),
            21,
        ),
        (
            init(7) + "mbarrier.arrive.noComplete.shared.b64 %d0, [bars], 2;"
            + "mbarrier.pending_count.b64 %result, %d0;",
            7,
        ),
    ],
    ids=["fresh", "arrivals", "count", "bytes", "early bytes", "drop", "inval", "pending"],
)  # fmt: skip
def test_a_phase_completes_when_arrivals_and_bytes_are_all_in(run_sound, body, expected):
    assert run_sound(body, block=1) == expected


def test_an_arrival_returns_a_token_for_its_phase(run_sound):
    step = """@%first st.shared.u32 [words], i; mbarrier.arrive.b64 %d1, [%d0];
    spin: mbarrier.try_wait.b64 %p0, [%d0], %d1, 1000; @!%p0 bra spin;
    ld.shared.u32 %r0, [words]; add.u32 %result, %result, %r0; bar.sync 0;"""
    body = f"cvta.shared.u64 %d0, bars; @%first {init(96)} bar.sync 0; {repeat(5, step)}"
    assert (run_sound(body, block=96) == 10).all()


def test_a_ring_delivers_every_item_in_order(run_sound):
    slot = """and.b32 %r0, i, 1; shr.u32 %r1, i, 1; and.b32 %r1, %r1, 1; xor.b32 %r2, %r1, 1;
    mov.u32 %r3, bars; mad.lo.u32 %r3, %r0, 8, %r3; mov.u32 %r4, words;
    mad.lo.u32 %r4, %r0, 4, %r4;"""
    produce = f"""{slot} {wait("%r3+16", "%r2")} st.shared.u32 [%r4], i;
    mbarrier.arrive.shared.b64 _, [%r3];"""
    consume = f"""{slot} {wait("%r3", "%r1")} ld.shared.u32 %r5, [%r4];
    mad.lo.u32 %result, %result, 10, %r5; mbarrier.arrive.shared.b64 _, [%r3+16];"""
    inits = init(1) + init(1, "bars+8") + init(32, "bars+16") + init(32, "bars+24")
    body = only("eq %thread, 0", inits) + "bar.sync 0;"
    body += only("eq %thread, 0", repeat(9, produce)) + only("eq %warp, 1", repeat(9, consume))
    assert (run_sound(body, block=64)[0, 32:] == 12345678).all()


def test_every_cta_of_a_cluster_can_arrive_on_one_barrier(run_sound):
    gather = wait("bars", 0, ".acquire.cluster") + "ld.shared.u32 %result, [words+12];"
    body = f"""@%first {init(4)} fence.mbarrier_init.release.cluster; {CLUSTER_SYNC} {REMOTE}
    mov.u32 %r1, words; mad.lo.u32 %r1, %block, 4, %r1; mapa.shared::cluster.u32 %r1, %r1, 0;
    @%first st.shared::cluster.u32 [%r1], %block;
    @%first mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r0];
    {only("eq %block, 0", gather)}"""
    assert run_sound(body, grid=4, cluster=4)[:, 5].tolist() == [3, 0, 0, 0]


@pytest.mark.parametrize(
    "rule, body, text",
    [
        ("mbarrier-count", init(0), "got 0"),
        ("mbarrier-count", init(2**20), "got 1048576"),
        ("mbarrier-count", init(1) + "mbarrier.expect_tx.shared.b64 [bars], 1048576;",
         "transaction"),
        ("mbarrier-count", init(1) + "mbarrier.arrive.noComplete.shared.b64 %d0, [bars], 1;",
         "completed"),
        ("mbarrier-surplus-arrival", init(2) + "mbarrier.arrive.shared.b64 _, [bars], 3;",
         "only 2 of 2"),
        ("mbarrier-uninitialized", ARRIVE, "shared bars of block"),
        ("mbarrier-reinit", init(2) + ARRIVE + init(2), "already live"),
        ("mbarrier-overwritten", init(1) + "st.shared.u32 [bars+4], 0;" + ARRIVE, "ordinary write"),
        ("mbarrier-space", "mbarrier.init.b64 [%memory], 1;", "shared memory"),
        ("misaligned-access", init(1, "bars+4"), "bars + 0x4"),
    ],
)  # fmt: skip
def test_a_misused_mbarrier_is_reported(rule, body, text):
    assert text in fault(rule, body, block=1).message


@pytest.mark.parametrize(
    "rule, use",
    [
        ("mbarrier-remote-arrive", "mbarrier.arrive.shared::cta.b64 _, [%r0];"),
        ("mbarrier-remote-arrive", "mbarrier.arrive.b64 %d1, [%d0];"),
        ("mbarrier-remote-wait", "mbarrier.test_wait.parity.shared::cta.b64 %p0, [%r0], 1;"),
        ("mbarrier-remote-wait", "mbarrier.test_wait.parity.b64 %p0, [%d0], 1;"),
    ],
)
def test_another_ctas_barrier_can_only_be_signalled(rule, use):
    body = f"{init(2)} {CLUSTER_SYNC} {REMOTE} cvta.shared.u64 %d0, bars; mapa.u64 %d0, %d0, 0;"
    finding = fault(rule, body + use + CLUSTER_SYNC, grid=2, block=1, cluster=2)
    assert "of block (1, 0, 0):" in finding.message


def test_a_wait_before_init_returns_false_with_a_warning_when_not_strict():
    with pytest.warns(SyncWarning, match="mbarrier-uninitialized"):
        assert run(record(1) + init(1) + record(1), block=1, strict=False) == 12


@pytest.mark.parametrize("cluster", [1, 2])
def test_cancelled_clusters_are_each_handed_out_once(cluster):
    cancel = """clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes
    .multicast::cluster::all.b128 [words], [bars];"""
    body = f""".reg .b128 response; mov.u32 %r1, %block; mov.u32 %r2, 0;
    mov.u32 %r3, %cluster_ctarank;
    {init(1)} fence.mbarrier_init.release.cluster;
    work: mad.wide.u32 %d0, %r1, 4, %memory; red.add.u32 [%d0], 1; add.u32 %result, %result, 1;
    mbarrier.arrive.expect_tx.shared.b64 _, [bars], 16; fence.proxy.async; {CLUSTER_SYNC}
    {only("eq %r3, 0", cancel)} {wait("bars", "%r2", ".acquire.cluster")} xor.b32 %r2, %r2, 1;
    ld.shared.b128 response, [words];
    clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p0, response;
    @%p0 clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128
    {{%r1, %r4, %r5, _}}, response;
    add.u32 %r1, %r1, %r3; @%p0 bra work; {CLUSTER_SYNC}"""
    ptx = source(body, arch="sm_100a")
    ptxas.assemble(ptx, "sm_100a")
    for seed in SEEDS:
        tiles_done, visits = np.zeros(40, np.uint32), np.zeros(40, np.uint32)
        shape = {"grid": 40, "block": 1, "cluster": cluster}
        sim.run_ptx(ptx, tiles_done, visits, **shape, resident_ctas=4, seed=seed)
        assert (visits == 1).all()
        assert tiles_done.sum() == 40 and np.count_nonzero(tiles_done) <= 4
