"""Faults that change no result in the simulator, and idioms that must not hide their neighbours."""

# ruff: noqa: E501

import re

import numpy as np
import pytest

from support.cuda_switch import compiled, errors, reports
from tirx_sync import sim

BLACKWELL = {"arch": "sm_100a", "block": 32}
PAIR = {**BLACKWELL, "grid": 2, "cluster": 2}
WARPGROUP = {"block": 128, "bounds": "__launch_bounds__(128, 2)"}
FREE = r"""
    #define ALLOC(group, p) ON("tcgen05.alloc.cta_group::" #group ".sync.aligned.shared::cta.b32 [%0], 32", p)
    #define FREE(group, t) asm volatile("tcgen05.dealloc.cta_group::" #group ".sync.aligned.b32 %0, 32;" :: "r"(t) : "memory")"""
ARRIVE_AND_FREE = FREE + r"""
    __shared__ unsigned slot; __shared__ long bar;
    if (TID == 0) ON("mbarrier.init.shared.b64 [%0], 1", &bar);
    CLUSTER_SYNC; ALLOC(2, &slot); CLUSTER_SYNC;
    #define ARRIVE(rank) if (CTA == rank && TID == 0) ON("{ .reg .u32 a; mapa.shared::cluster.u32 a, %0, 0; mbarrier.arrive.shared::cluster.b64 _, [a]; }", &bar)
    if (CTA == 0) for (int i = 0; i < 50; ++i) __nanosleep(9999);
    if (broken != 1) ARRIVE(1 + broken);
    __syncwarp(); FREE(2, slot);
    if (broken == 1) ARRIVE(1);"""  # fmt: skip

# The rule, what its message says, the launch, and the kernel.
FAULTS = {
    "a bulk reduction is handed over after wait_group.read": ("data-race", "not known to be complete|issued first|no edge", {"grid": 2, "block": 1}, r"""
        __shared__ __align__(16) int tile[4];
        if (CTA == 1) { AWAIT("ld.acquire.gpu", flag, 1); out[0] = GET("ld.relaxed.gpu", data); return; }
        *(int4*)tile = {1, 1, 1, 1}; RUN("fence.proxy.async");
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.s32 [%0], [%1], 16; cp.async.bulk.commit_group;" :: "l"(data), "r"(SHARED(tile)) : "memory");
        if (broken) RUN("cp.async.bulk.wait_group.read 0"); else RUN("cp.async.bulk.wait_group 0");
        PUT("st.release.gpu", flag, 1);"""),
    "a bulk reduction is read in a loop": ("data-race", "not known to be complete|no edge", {"grid": 2, "block": 1}, r"""
        __shared__ __align__(16) int tile[4];
        if (CTA == 1) { AWAIT("ld.acquire.gpu", flag, 1);
          _Pragma("unroll 1") for (int i = 0; i < 3 + broken; ++i) out[i] = GET("ld.volatile", data + i);
          return; }
        *(int4*)tile = {1, 1, 1, 1}; RUN("fence.proxy.async");
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.s32 [%0], [%1], 16; cp.async.bulk.commit_group;" :: "l"(data), "r"(SHARED(tile)) : "memory");
        if (!broken) RUN("cp.async.bulk.wait_group 0");
        PUT("st.release.gpu", flag, 1);"""),
    "a bulk reduction is replaced by an exchange": ("data-race", "atom.*exch", {"block": 1}, r"""
        __shared__ __align__(16) int tile[4];
        *(int4*)tile = {1, 1, 1, 1}; RUN("fence.proxy.async");
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.s32 [%0], [%1], 16; cp.async.bulk.commit_group;" :: "l"(data), "r"(SHARED(tile)) : "memory");
        if (broken) atomicExch(data, 0); else atomicAdd(data, 1);
        RUN("cp.async.bulk.wait_group 0");"""),
    "a copy goes to a stage past the last": ("out-of-bounds", "offset 32 are outside shared stages", {"block": 1}, r"""
        __shared__ __align__(16) int stages[2][4], next[4]; __shared__ long bar;
        next[broken] = 1; ON("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async; mbarrier.arrive.expect_tx.shared.b64 _, [%0], 16", &bar);
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%2];" :: "r"(SHARED(stages[1 + broken])), "l"(data), "r"(SHARED(&bar)) : "memory");
        PHASE("", &bar, 0); out[0] = next[broken];"""),
    "a tensor map is copied from past its array": ("out-of-bounds", "offset 128 are outside shared maps", {"block": 32}, r"""
        __shared__ __align__(128) int maps[48], next[32];
        PUT("st", maps + TID, 0); PUT("st", next + TID, 0); __syncwarp();
        asm volatile("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;" :: "l"(data), "r"(SHARED(maps + 32 * broken)) : "memory");"""),
    "a vector's last element lies past its array": ("out-of-bounds", "outside shared three", {"block": 1}, r"""
        __shared__ __align__(16) int three[3]; __shared__ int next; int4 v;
        for (int i = 0; i < 3; ++i) PUT("st", three + i, i);
        PUT("st", &next, 1);
        #define LOAD asm volatile("ld.v4.s32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(three) : "memory")
        if (broken) { LOAD; out[0] = v.w; } else { __nanosleep(1); LOAD; out[1] = v.z + 1; }"""),
    "part of a warpgroup gives up registers": ("partial-warp", "warp [23] exits without it", WARPGROUP, r"""
        if (TID < 64 || !broken) RUN("setmaxnreg.dec.sync.aligned.u32 40");
        __syncthreads();"""),
    "try_cancel follows a refusal": ("cancel-after-refusal", "case.cu:8", {**BLACKWELL, "block": 1}, r"""
        __shared__ __align__(16) int4 answer; __shared__ long bar; int cancelled;
        ON("mbarrier.init.shared.b64 [%0], 1", &bar);
        for (int trip = 0; trip < 2; ++trip) {
          RUN("fence.proxy.async");
          asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%1], 16; clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [%0], [%1];" :: "r"(SHARED(&answer)), "r"(SHARED(&bar)) : "memory");
          if (trip) PHASE("", &bar, 1); else PHASE("", &bar, 0);
          asm volatile("{ .reg .b128 r; .reg .pred p; ld.shared.b128 r, [%1]; clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, r; selp.s32 %0, 1, 0, p; }" : "=r"(cancelled) : "r"(SHARED(&answer)) : "memory");
          if (!cancelled && !broken) break; }"""),
    "a shared array is overrun": ("out-of-bounds", "offset 128 are outside shared first, which has 128 bytes", {"block": 32}, r"""
        __shared__ int first[32], second[32];
        second[TID] = 1; __syncwarp(); first[TID + broken] = 2; __syncwarp();
        out[TID] = first[31] + second[31 - TID];"""),
    "a shared array is read before its start": ("out-of-bounds", "offset -4 are outside shared second", {"block": 32}, r"""
        __shared__ int first[32], second[32];
        first[TID] = second[TID] = 1; __syncwarp();
        out[TID] = first[31 - TID] + second[TID - broken];"""),
    "an array of mbarriers is overrun": ("out-of-bounds", "outside shared full", {"block": 1}, r"""
        __shared__ long full[2], empty[2];
        ON("mbarrier.init.shared.b64 [%0], 1", empty + 1); ON("mbarrier.init.shared.b64 [%0], 1", full + 1 + broken);"""),
    "a local array is overrun": ("out-of-bounds", "offset 32 are outside the local array|outside that space", {"block": 32}, r"""
        int first[8], second[8];
        for (int i = 0; i < 8; ++i) first[i] = second[i] = i;
        first[TID % 8 + broken] = second[TID % 8 + broken] = 9;
        out[TID] = first[data[TID]] + second[flag[TID]];"""),
    "a warp exits under its wgmma": ("wgmma-wait", "the warp exits", {"block": 128}, r"""
        __shared__ __align__(128) int tile[128];
        tile[TID] = 0; RUN("fence.proxy.async"); __syncthreads();
        asm volatile("{ .reg .f32 d<4>; wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {d0, d1, d2, d3}, %0, %0, 0, 1, 1, 0, 0; wgmma.commit_group.sync.aligned; }" :: "l"(SHARED(tile) >> 4 | 0ull) : "memory");
        if (broken) RUN("wgmma.wait_group.sync.aligned 1"); else RUN("wgmma.wait_group.sync.aligned 0");"""),
    "a pair frees in opposite orders": ("tmem-pair-order", "column (0|32), but the same dealloc of its peer", PAIR, FREE + r"""
        __shared__ unsigned slots[2];
        CLUSTER_SYNC; ALLOC(2, slots); ALLOC(2, slots + 1); CLUSTER_SYNC;
        FREE(2, slots[CTA & broken]); FREE(2, slots[CTA & broken ^ 1]);"""),
}  # fmt: skip


def said(report):
    return {(finding.rule, finding.severity) for finding in report.findings}


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_an_error_in_every_schedule(name):
    rule, text, shape, body = FAULTS[name]
    assert [report for report in reports(body, **shape) if report.findings] == []
    for report in reports(body, True, **shape):
        assert any(f.rule == rule and re.search(text, f.message) for f in errors(report)), report


def test_an_address_that_may_be_in_either_of_two_arrays_is_in_bounds():
    body = r"""__shared__ int ping[64], pong[64];
    int *from = ping, *to = pong; from[TID] = 1;
    _Pragma("unroll 1") for (int i = 0; i < 3 + broken; ++i) { __syncthreads(); to[TID] = from[63 - TID]; int* was = from; from = to; to = was; }
    out[TID] = from[TID];"""
    assert [report for report in reports(body, seeds=1) if report.findings] == []


def test_warps_of_one_warpgroup_that_take_different_counts_get_a_warning():
    body = 'if (TID < 96) RUN("setmaxnreg.dec.sync.aligned.u32 40"); else RUN("setmaxnreg.dec.sync.aligned.u32 24");'
    assert all(said(r) == {("setmaxnreg", "warning")} for r in reports(body, **WARPGROUP))


@pytest.mark.parametrize(
    "arrival, severity",
    [(0, "warning"), (1, "error"), (2, "error")],
    ids=["of the peer, before its free", "of the peer, after its free", "of another pair"],
)
def test_only_a_peers_arrival_before_its_free_may_go_unseen(arrival, severity):
    (report,) = reports(ARRIVE_AND_FREE, arrival, seeds=1, **BLACKWELL, grid=4, cluster=4)
    assert said(report) == {("exited-cta", severity)}


@pytest.mark.parametrize("used, severity", [(0, "error"), (1, "warning")])
def test_only_a_use_that_ran_stands_in_for_a_wait_on_tensor_memory(used, severity):
    body = FREE + r"""
    __shared__ unsigned slot; int v;
    if (TID < 32) ALLOC(1, &slot);
    #define SYNC RUN("tcgen05.fence::before_thread_sync; bar.sync 0; tcgen05.fence::after_thread_sync")
    SYNC; unsigned tmem = slot;
    if (TID >= 32) {
      asm volatile("tcgen05.st.sync.aligned.32x32b.x1.b32 [%1], {%1}; tcgen05.wait::st.sync.aligned; tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1];" : "=r"(v) : "r"(tmem + (32 << 16)) : "memory");
      if (broken) PUT("st", out + TID, v); }
    SYNC; if (TID < 32) FREE(1, tmem);"""  # fmt: skip
    assert {s for r in reports(body, used, arch="sm_100a") for _, s in said(r)} == {severity}


SWIZZLED = r"""
    __shared__ __align__(1024) short tile[64][64]; __shared__ long bar;
    if (TID == 0) {
      ON("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async; mbarrier.arrive.expect_tx.shared.b64 _, [%0], 8192", &bar);
      asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, 0}], [%2];" :: "r"(SHARED(tile)), "l"(flag), "r"(SHARED(&bar)) : "memory"); }
    __syncthreads(); PHASE("", &bar, 0);
    if (broken & 4) { for (int i = 0; i < 32; ++i) PUT("st", (int*)tile + 32 * TID % 2048 + i, 0); RUN("fence.proxy.async"); }
    __syncthreads();"""
READERS = {
    "sm_90a": r"""
    asm volatile("{ .reg .f32 d<4>; wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {d0, d1, d2, d3}, %0, %0, 0, 1, 1, 0, 0; wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }" :: "l"(SHARED(tile) >> 4 | 32ull << 32 | (broken & 3ull) << 62) : "memory");""",
    "sm_100a": FREE + r"""
    __shared__ unsigned slot; if (TID < 32) ALLOC(1, &slot);
    #define SYNC RUN("tcgen05.fence::before_thread_sync; bar.sync 0; tcgen05.fence::after_thread_sync")
    SYNC;
    if (TID == 0) {
      asm volatile("{ .reg .pred p; setp.ne.u32 p, 0, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %1, 0x4020010, p; }" :: "r"(slot), "l"(SHARED(tile) >> 4 | 0x4020ull << 32 | (broken & 3ull) << 62) : "memory");
      ON("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0]", &bar); }
    PHASE("", &bar, 1); SYNC; if (TID < 32) FREE(1, slot);""",
}  # fmt: skip


@pytest.mark.parametrize(
    "written, mode, expected",
    [
        (128, 1, None),
        (128, 2, "with the 64-byte swizzle, but the TMA load at case.cu:5 wrote it with the 128"),
        (128, 0, "with no swizzle"),
        (0, 1, "wrote it with no swizzle"),
        (128, 2 + 4, None),  # Threads have since rewritten the tile.
    ],
)
@pytest.mark.parametrize("arch", READERS)
def test_a_descriptor_has_the_swizzle_that_its_tile_was_loaded_with(arch, written, mode, expected):
    ptx = compiled(SWIZZLED + READERS[arch], arch)

    def scenario(machine):
        spare, matrix = np.zeros(256, "uint8"), np.zeros((64, 64), "float16")
        slot = spare[-spare.ctypes.data % 128 :][:128]
        encoded = sim.TensorMap(matrix, (64, 64), swizzle=written).encode(machine.address(matrix))
        slot[:] = np.frombuffer(encoded, "uint8")
        machine.launch_ptx(ptx, None, slot, None, mode, grid=1, block=128)

    findings = sim.explore(scenario, schedules=4, progress=False).findings
    assert [(f.rule, f.severity) for f in findings] == [("swizzle-mismatch", "warning")] * bool(
        expected
    )
    assert not expected or expected in findings[0].message
