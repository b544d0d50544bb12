"""Allocation of tensor memory, and when the work that uses it completes."""

import warnings

import numpy as np
import pytest

from support.tmem_rig import HEADER
from tirx_sync import SyncError, SyncWarning, sim

SYNC = "tcgen05.fence::before_thread_sync; bar.sync 0; tcgen05.fence::after_thread_sync;"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
WRITE = "tcgen05.st.sync.aligned.32x32b.x1.b32 [%t0], {%thread}; tcgen05.wait::st.sync.aligned;"
READ = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%result}, [%t0]; tcgen05.wait::ld.sync.aligned;"
SEEDS = range(8)
EXCLUSIVE = {"form": ".exclusive"}
RELINQUISH = "tcgen05.relinquish_alloc_permit.cta_group::2.sync.aligned;"
# Each CTA counts itself in the first result, and waits for the other.
GRID_SYNC = """{ ld.param.u64 %at, [results]; red.relaxed.gpu.add.u32 [%at], 1; again:
    ld.relaxed.gpu.u32 %t3, [%at]; setp.lt.u32 %p, %t3, 64; @%p bra again; }"""


def alloc(index, columns, group=1, form=""):
    """Allocate into %t<index>."""
    slot = f"[slots+{4 * index}]"
    return f"""tcgen05.alloc{form}.cta_group::{group}.sync.aligned.shared::cta.b32
        {slot}, {columns}; bar.warp.sync -1; ld.shared.b32 %t{index}, {slot};"""


def free(index, columns, group=1, form=""):
    return f"tcgen05.dealloc{form}.cta_group::{group}.sync.aligned.b32 %t{index}, {columns};"


def run(*body, ctas=1, cluster=None, block=32, **options):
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
    sim.run_ptx(ptx, results, grid=ctas, block=block, cluster=cluster or ctas, **options)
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
        ([alloc(0, 48, **EXCLUSIVE)], "tmem-columns", "multiple of 32 up to 512, not 48"),
        ([alloc(0, 64, **EXCLUSIVE), free(0, 64)], "tmem-free-size", "is exclusive"),
        ([alloc(0, 64), free(0, 64, **EXCLUSIVE)], "tmem-free-size", "is not exclusive"),
        ([alloc(0, 96, **EXCLUSIVE), alloc(1, 32)], "deadlock", "its CTA holds 512"),
        ([alloc(0, 32), alloc(1, 32, **EXCLUSIVE)], "deadlock", "512 free columns"),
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


def test_an_exclusive_allocation_is_any_multiple_of_32():
    body = alloc(0, 96, **EXCLUSIVE), "add.u32 %t0, %t0, 95;", WRITE, READ, "sub.u32 %t0, %t0, 95;"
    assert run(*body, "bar.warp.sync -1;", free(0, 96, **EXCLUSIVE)).tolist() == list(range(32))


def outcomes(*body, **options):
    """The rules of the errors, for each seed."""

    def errors(seed):
        try:
            run(*body, seed=seed, **options)
        except SyncError as error:
            return tuple(sorted({f.rule for f in error.findings if f.severity == "error"}))
        return ()

    return {errors(seed) for seed in range(16)}


def across_a_barrier(late, step):
    """One CTA takes ``step`` before a cluster barrier, and the other after it."""
    return f"""{{ @{late} bra meet; {step} meet: {CLUSTER_SYNC}
        @{late} bra second; bra done; second: {step} done: }}"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ([alloc(0, 64, 2), RELINQUISH, CLUSTER_SYNC, free(0, 64, 2)], {()}),
        ([across_a_barrier("%odd", alloc(0, 64, 2)), CLUSTER_SYNC, free(0, 64, 2)], None),
        ([alloc(0, 64, 2), CLUSTER_SYNC, across_a_barrier("%odd", free(0, 64, 2))], None),
        ([alloc(0, 64, 2), CLUSTER_SYNC, across_a_barrier("!%odd", free(0, 64, 2))], None),
        ([across_a_barrier("%odd", RELINQUISH)], None),
    ],
    ids=["together", "alloc", "even dealloc", "odd dealloc", "relinquish"],
)
def test_the_first_of_a_pair_may_or_may_not_wait_for_the_second(body, expected):
    assert outcomes(CLUSTER_SYNC, *body, ctas=2) == (expected or {(), ("deadlock",)})


def test_the_odd_ctas_alloc_always_waits_for_the_even_ones():
    body = CLUSTER_SYNC, across_a_barrier("!%odd", alloc(0, 64, 2))
    assert outcomes(*body, ctas=2) == {("deadlock",)}


def test_the_even_ctas_alloc_writes_the_odd_ctas_slot():
    body = "st.shared.b32 [slots], 7;", CLUSTER_SYNC, "@%odd bra meet;", alloc(0, 64, 2), "meet:"
    body += CLUSTER_SYNC, "ld.shared.b32 %result, [slots]; bar.warp.sync -1; @!%odd bra last;"
    body += alloc(0, 64, 2), "last:", CLUSTER_SYNC, free(0, 64, 2)
    with warnings.catch_warnings(action="ignore", category=SyncWarning):
        assert not run(*body, ctas=2, strict=False).any()


def test_a_pair_cannot_free_before_the_peer_has_allocated():
    early = alloc(0, 32, 2), free(0, 32, 2)
    with pytest.raises(SyncError, match="tmem-free-before-peer"):
        run(CLUSTER_SYNC, "@%odd bra meet;", *early, "meet:", CLUSTER_SYNC, ctas=2)


@pytest.mark.filterwarnings("ignore::tirx_sync.SyncWarning")
@pytest.mark.parametrize(("sm_count", "starts"), [(1, [0, 256]), (2, [0, 0])])
def test_ctas_on_one_sm_get_different_columns(sm_count, starts):
    body = alloc(0, 256), GRID_SYNC, "mov.u32 %result, %t0;", free(0, 256)
    body += ("setp.eq.u32 %p, %thread, 0; @%p exit;",)
    assert sorted(run(*body, ctas=2, cluster=1, sm_count=sm_count)[1::32]) == starts


@pytest.mark.parametrize(("columns", "form"), [(512, {}), (32, EXCLUSIVE)])
def test_ctas_on_one_sm_wait_for_one_anothers_columns(columns, form):
    take, give = alloc(0, columns, **form), free(0, columns, **form)
    options = {"ctas": 2, "cluster": 1, "sm_count": 1}
    assert outcomes(take, WRITE, READ, "bar.warp.sync -1;", give, **options) == {()}
    with pytest.raises(SyncError, match=r"while block \([01], 0, 0\) holds 512 of 512 on SM 0"):
        run(take, GRID_SYNC, give, **options)
