"""Allocation of tensor memory, and when the work that uses it completes."""

import numpy as np
import pytest

from support.tmem_rig import HEADER
from tirx_sync import SyncError, SyncWarning, sim

SYNC = "tcgen05.fence::before_thread_sync; bar.sync 0; tcgen05.fence::after_thread_sync;"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
WRITE = "tcgen05.st.sync.aligned.32x32b.x1.b32 [%t0], {%thread}; tcgen05.wait::st.sync.aligned;"
READ = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%result}, [%t0]; tcgen05.wait::ld.sync.aligned;"
SEEDS = range(8)


def alloc(index, columns, group=1):
    """Allocate into %t<index>."""
    slot = f"[slots+{4 * index}]"
    return f"""tcgen05.alloc.cta_group::{group}.sync.aligned.shared::cta.b32 {slot}, {columns};
        bar.warp.sync -1; ld.shared.b32 %t{index}, {slot};"""


def free(index, columns, group=1):
    return f"tcgen05.dealloc.cta_group::{group}.sync.aligned.b32 %t{index}, {columns};"


def run(*body, ctas=1, block=32, **options):
    """Each thread's %result. %second holds in the second warp, and %odd in the second CTA."""
    results = np.zeros(ctas * block, np.uint32)
    ptx = f"""{HEADER.format(arch="sm_100a")}
.visible .entry kernel(.param .u64 results) {{
.shared .align 16 .b32 slots[4];
.reg .b32 %t<4>, %thread, %rank, %result; .reg .b64 %at; .reg .pred %second, %odd, %p;
mov.u32 %thread, %tid.x; mov.u32 %rank, %ctaid.x; mov.u32 %result, 0;
setp.ge.u32 %second, %thread, 32; setp.eq.u32 %odd, %rank, 1;
{" ".join(body)}
ld.param.u64 %at, [results]; mad.wide.u32 %at, %rank, {4 * block}, %at;
mad.wide.u32 %at, %thread, 4, %at; st.global.b32 [%at], %result;
}}"""
    sim.run_ptx(ptx, results, grid=ctas, block=block, cluster=ctas, **options)
    return results


def test_live_allocations_do_not_overlap():
    sizes = [256, 128, 64, 64]
    allocs, frees = ([step(i, size) for i, size in enumerate(sizes)] for step in (alloc, free))
    gather = (
        "and.b32 %rank, %thread, 3; mov.u32 %result, slots; mad.lo.u32 %rank, %rank, 4, %result;"
    )
    gather += "ld.shared.b32 %result, [%rank]; mov.u32 %rank, 0;"
    starts = run(*allocs, gather, *frees)[:4]
    columns = [
        c for start, size in zip(starts, sizes, strict=True) for c in range(start, start + size)
    ]
    assert sorted(columns) == list(range(512))


@pytest.mark.parametrize("seed", SEEDS)
def test_alloc_waits_until_another_warp_frees(seed):
    first = alloc(0, 512), "bar.arrive 1, 64;", WRITE, READ, free(0, 512), "bra end;"
    second = "other: bar.sync 1, 64;", alloc(1, 512), "add.u32 %result, %t1, 7;", free(1, 512)
    results = run("@%second bra other;", *first, *second, "end:", block=64, seed=seed)
    assert results.tolist() == [*range(32), *[7] * 32]


@pytest.mark.parametrize(
    ("body", "rule", "message"),
    [
        ([alloc(0, 64)], "tmem-leak", "holds 64 columns"),
        ([alloc(0, 512), alloc(1, 32)], "deadlock", "32 free columns of TMEM"),
        (["add.u32 %t1, %rank, 48;", alloc(0, "%t1")], "tmem-columns", "not 48"),
        ([alloc(0, 64), free(0, 32)], "tmem-free-size", "32 columns of the 64"),
        ([alloc(0, 32), free(0, 32), free(0, 32)], "tmem-double-free", "column 0"),
        ([alloc(0, 32), free(0, 32, group=2)], "cta-group-mixed", "cta_group::1"),
        ([alloc(0, 32, group=2)], "cta-pair-cluster", "not 1"),
        ([alloc(0, 32), "add.u32 %t0, %t0, 32;", WRITE], "out-of-bounds", "not all allocated"),
        (
            ["setp.ge.u32 %p, %thread, 1; @%p exit;", alloc(0, 32)],
            "tmem-partial-warp",
            "only lanes 0",
        ),
        (
            ["tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;", alloc(0, 32)],
            "tmem-alloc-after-relinquish",
            "gave up its right",
        ),
    ],
)
def test_misuse_stops_the_run(body, rule, message):
    with pytest.raises(SyncError, match=message) as error:
        run(*body, strict=False)
    assert rule in [finding.rule for finding in error.value.findings]


def test_freed_columns_stay_readable_with_a_finding():
    body = alloc(0, 32), WRITE, free(0, 32), READ
    with pytest.raises(SyncError, match="tmem-free-under-access"):
        run(*body)
    with pytest.warns(SyncWarning, match="already freed"):
        assert run(*body, strict=False).tolist() == list(range(32))


@pytest.mark.filterwarnings("ignore::tirx_sync.SyncWarning")
def test_a_new_allocation_holds_poison():
    body = alloc(0, 32), WRITE, free(0, 32), "bar.warp.sync -1;", alloc(0, 32), READ, free(0, 32)
    assert np.isnan(run(*body, strict=False).view(np.float32)).all()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("late", ["%odd", "!%odd"])
def test_a_pairs_alloc_is_not_a_rendezvous(seed, late):
    """One CTA allocates before a cluster barrier, and the other after it."""
    body = f"@{late} bra meet;", alloc(0, 64, 2), "meet:", CLUSTER_SYNC
    body += f"@{late} bra start; bra use; start:", alloc(0, 64, 2), "use:", WRITE, READ
    results = run(*body, CLUSTER_SYNC, free(0, 64, 2), ctas=2, seed=seed)
    assert results.tolist() == 2 * list(range(32))


def test_a_pair_cannot_free_before_the_peer_has_allocated():
    early = alloc(0, 32, 2), free(0, 32, 2)
    with pytest.raises(SyncError, match="tmem-free-before-peer"):
        run("@%odd bra meet;", *early, "meet:", CLUSTER_SYNC, ctas=2)
