import pytest
from tvm.script import tirx as T

import tirx_sync
from support.checking import expect
from tirx_sync import SyncError, TmemAllocator

KIB = 1024


def pooled(dynamic, static=0):
    @T.prim_func
    def kernel(out: T.Buffer((32,), "uint8")):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([32])
        pool = T.SMEMPool()
        tile = pool.alloc((dynamic,), "uint8")
        pool.commit()
        out[tid] = tile[tid]
        if static > 0:
            extra = T.alloc_shared((static,), "uint8")
            out[tid] += extra[out[0]]

    return kernel


@pytest.mark.parametrize(("arch", "kib"), [("sm_80", 163), ("sm_90a", 227), ("sm_120a", 99)])
def test_a_block_may_have_the_chips_shared_memory_and_no_byte_more(arch, kib):
    expect(pooled(kib * KIB), None, arch=arch)
    expect(pooled(kib * KIB + 1), "shared-memory-limit", f"allows {kib * KIB}", arch=arch, on="ool")


@pytest.mark.parametrize(("kib", "severity"), [(228, "warning"), (327, "warning"), (328, "error")])
def test_oversized_shared_memory_is_a_warning_where_a_launch_can_allow_it(kib, severity):
    (finding,) = tirx_sync.check(pooled(kib * KIB), "sm_107a")
    assert (finding.rule, finding.severity) == ("shared-memory-limit", severity)


def test_static_shared_memory_counts_too():
    expect(pooled(200 * KIB, 27 * KIB), None)
    expect(pooled(200 * KIB, 28 * KIB), "shared-memory-limit", f"{28 * KIB} static")


def allocating(warp, threads, callers):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([threads])
        tmem = TmemAllocator(warp=warp)
        if tid < callers:
            tmem.allocate(32, group=(1, callers))
            tmem.free(group=(1, callers))

    return kernel


@pytest.mark.parametrize(("threads", "callers"), [(64, 64), (256, 64)])
def test_the_allocating_warp_must_be_among_the_callers(threads, callers):
    expect(allocating(1, threads, callers), None)
    expect(allocating(2, threads, callers), "tmem-no-warp", "warps 0-1", on="tmem.allocate")
    with pytest.raises(SyncError, match="tmem-no-warp"):
        tirx_sync.emit(allocating(2, threads, callers), "sm_100a").cuda  # noqa: B018


def test_a_comment_silences_its_rule_on_its_statement_alone():
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        T.thread_id([64])
        T.ptx.bar.sync(1, 128)  # tirx-sync: ignore[named-barrier-count]
        T.ptx.bar.sync(
            2,
            128,
        )  # Also a remark.  # tirx-sync: ignore[data-race, named-barrier-count]
        # tirx-sync: ignore[named-barrier-count]
        T.ptx.bar.sync(3, 96)  # tirx-sync: ignore[tmem-leak]
        T.ptx.bar.sync(4, 160 + 0 * len("# tirx-sync: ignore[named-barrier-count]"))

    counts = [finding.message.split()[4] for finding in tirx_sync.check(kernel, "sm_90")]
    assert counts == ["96", "160"]
