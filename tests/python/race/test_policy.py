"""An idiom that the ISA does not cover is a warning or a note: no error, and never silent."""

# ruff: noqa: E501

import numpy as np
import pytest

from support.cuda_switch import compiled, errors, reports
from support.snippet import CLUSTER_SYNC, only, source
from tirx_sync import sim

NOTES = {
    "both write the same value": ({}, "data[0] = 1;"),
    "a thread's exit": ({}, r"""
        if (TID >= 32) { data[TID] = 1; return; }
        __syncthreads(); out[TID] = GET("ld", data + TID + 32);"""),
    "a fence.sc in another thread": ({"grid": 2}, r"""
        if (CTA == 1) { AWAIT("ld.acquire.gpu", flag, 1); out[TID] = GET("ld", data + TID); return; }
        data[TID] = 1; __threadfence(); __syncthreads();
        if (TID == 0) atomicAdd(flag, 1);"""),
    "the convergence of a warp": ({"block": 32}, r"""
        __shared__ __align__(16) int tile[32];
        PUT("st", tile + TID, TID);
        asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(out[TID]) : "r"(SHARED(tile + TID % 8 * 4)) : "memory");"""),
    "relaxed, or has too narrow a scope": ({"grid": 2, "block": 1, "cluster": 2}, r"""
        __shared__ __align__(16) int tile[4];
        CLUSTER_SYNC;
        if (CTA == 0) { *(int4*)in_rank(tile, 1) = {}; RUN("fence.proxy.async"); }
        RUN("barrier.cluster.arrive.relaxed; barrier.cluster.wait");
        if (CTA == 0) return;
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 16;" :: "l"(out), "r"(SHARED(tile)) : "memory");
        RUN("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0");"""),
    "elements of different sizes": ({}, r"""
        if (TID == 0) *(volatile long*)data = 1;
        if (TID == 32) asm volatile("ld.volatile.v2.s32 {%0, %1}, [%2];" : "=r"(out[0]), "=r"(out[1]) : "l"(data));"""),
    "differ in size": ({}, "if (TID < 32) atomicAdd(data, 1); else atomicAdd((unsigned long long*)data, 1);"),
    "in different proxies": ({}, r"""
        __shared__ __align__(16) int tile[4];
        if (TID == 32) atomicAdd(data, 1);
        if (TID) return;
        *(int4*)tile = {}; RUN("fence.proxy.async");
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.s32 [%0], [%1], 16;" :: "l"(data), "r"(SHARED(tile)) : "memory");
        RUN("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0");"""),
}  # fmt: skip


@pytest.mark.parametrize("reason", NOTES)
def test_an_ordinary_idiom_is_a_note_in_every_schedule(reason):
    shape, body = NOTES[reason]
    for report in reports(body, **shape):
        assert report.findings == []
        assert any(reason in note and "outside the ISA" in note for note in report.notes), report


def test_a_whole_warp_may_issue_one_bulk_store():
    body = r"""
    __shared__ __align__(16) int tile[32];
    tile[TID] = TID; RUN("fence.proxy.async"); __syncwarp();
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 64;"
                 :: "l"(out), "r"(SHARED(tile + broken * TID % 2 * 16)) : "memory");
    RUN("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0");"""
    assert all(report.notes and not report.findings for report in reports(body, block=32))
    assert all(map(errors, reports(body, True, block=32)))


# `flag` holds a map of `data`. The switch leaves out: 1, the release; 2, the acquire; 4, the wait
# for the first load; 8, also the wait for a bulk group that production kernels have in its place.
REWRITE = r"""
    __shared__ __align__(128) int tile[2][32];
    __shared__ long bar[2];
    for (int i = 0; i < 2; ++i) {
      ON("mbarrier.init.shared.b64 [%0], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%0], 128", bar + i);
      if (i) {
        if (!(broken & 4)) PHASE("", bar, 0);
        if (!(broken & 8)) RUN("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0");
        asm volatile("tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1;" :: "l"(flag), "l"(data + 32) : "memory");
        if (!(broken & 1)) RUN("fence.proxy.tensormap::generic.release.gpu");
      }
      if (!(broken & 2)) asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" :: "l"(flag) : "memory");
      asm volatile("cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0}], [%2];"
                   :: "r"(SHARED(tile[i])), "l"(flag), "r"(SHARED(bar + i)) : "memory");
      if (!out) return;
    }
    PHASE("", bar, 0); PHASE("", bar + 1, 0);
    out[0] = tile[0][0] + tile[1][0];"""
ONE_LOAD = REWRITE.replace("if (!out) return;", 'PHASE("", bar, 0); return;')


def write_map(machine, slot, array):
    encoded = sim.TensorMap(array, (32,)).encode(machine.address(array))
    slot[:] = np.frombuffer(encoded, "uint8")


def map_slot():
    spare = np.zeros(256, "uint8")
    return spare[-spare.ctypes.data % 128 :][:128]


def verdicts(scenario):
    found = sim.explore(scenario, schedules=8, progress=False).findings
    return {(finding.rule, finding.severity) for finding in found}


@pytest.mark.parametrize(
    "omitted, expected",
    [
        (0, set()),
        (1, {("proxy-fence", "error")}),
        (2, {("proxy-fence", "error")}),
        (4, {("data-race", "warning")}),
        (12, {("data-race", "error")}),
    ],
)
def test_a_kernel_that_rewrites_a_tensor_map_needs_both_fences_and_a_wait(omitted, expected):
    def scenario(machine):
        slot, data, out = map_slot(), np.arange(64, dtype="int32"), np.zeros(1, "int32")
        machine.address(data)
        write_map(machine, slot, data[:32])
        machine.launch_ptx(compiled(REWRITE), data, slot, out, omitted, grid=1, block=1)
        machine.synchronize()
        assert out[0] == 32

    assert verdicts(scenario) == expected


@pytest.mark.parametrize("rewritten", [False, True])
@pytest.mark.parametrize("acquired", [False, True])
def test_a_map_that_the_host_has_rewritten_is_acquired(rewritten, acquired):
    def scenario(machine):
        slot, arrays = map_slot(), np.zeros((2, 32), "int32")
        for array in arrays[0], arrays[int(rewritten)]:
            write_map(machine, slot, array)
            omitted = 0 if acquired else 2
            machine.launch_ptx(compiled(ONE_LOAD), None, slot, None, omitted, grid=1, block=1)
            machine.synchronize()

    expected = {("proxy-fence", "warning")} if rewritten and not acquired else set()
    assert verdicts(scenario) == expected


@pytest.mark.parametrize("pair", [False, True])
def test_a_pairs_last_arrival_is_a_warning_unless_it_comes_too_late(pair):
    tmem = f"tcgen05.{{}}.cta_group::{1 + pair}.sync.aligned".format
    arrive = "mapa.shared::cluster.u32 %r1, bars, 0; @%first mbarrier.arrive.shared::cluster.b64 _, [%r1];"
    body = f"""@%first mbarrier.init.shared.b64 [bars], 1; {CLUSTER_SYNC}
    {tmem("alloc")}.shared::cta.b32 [words], 32; {CLUSTER_SYNC} {only("eq %block, 1", arrive)}
    ld.shared.u32 %r2, [words]; {tmem("dealloc")}.b32 %r2, 32;"""
    ptx = source(body, directives=".reqnctapercluster 2").replace("sm_90", "sm_100a")

    def launch(machine):
        machine.launch_ptx(ptx, np.zeros(64, "uint32"), np.zeros(1, "uint32"), grid=2, block=32)

    findings = sim.explore(launch, progress=False).findings
    severities = {finding.severity for finding in findings if finding.rule == "exited-cta"}
    assert severities == ({"warning", "error"} if pair else {"error"})
