"""A race whose two accesses both ran is an error in every schedule, and its cure is silent."""

# ruff: noqa: E501

import numpy as np
import pytest
from tvm.script import tirx as T

from support.cuda_switch import compiled, errors, launch, reports
from tirx_sync import SyncError, sim

RACES = {
    "an exit is no arrival at a named barrier": ({"block": 128}, r"""
        if (TID == 100) data[0] = 1;
        if (!broken) __syncthreads();
        if (TID >= 96) return;
        __nanosleep(900); RUN("bar.sync 3, 96"); out[TID] = GET("ld", data);"""),
    "a narrow store beside a wide one": ({}, r"""
        if (TID == 0) ((char*)data)[40] = 1;
        __syncthreads();
        if (TID < 1 + broken) *(int4*)data = {1, 2, 3, TID};"""),
    "a strong store that another has overwritten": ({}, r"""
        if (TID == 1) PUT("red.relaxed.gpu.add", data, 1);
        if (!broken) __syncthreads();
        if (TID == 40) { __nanosleep(900); PUT("st.volatile", data, 5); out[0] = GET("ld", data); }"""),
    "a plain read before an atomic": ({}, r"""
        if (TID == 1) { out[0] = GET("ld", data); PUT("st.relaxed.gpu", data, 1); }
        if (!broken) __syncthreads();
        if (TID == 40) atomicAdd(data, 1);"""),
    "a store of the same value after a read": ({}, r"""
        if (TID == 1) { out[0] = GET("ld", data); PUT("st", data, 5); }
        if (!broken) __syncthreads();
        if (TID == 40) PUT("st", data, 5);"""),
    "an init over a word that is being read": ({}, r"""
        __shared__ long word;
        if (TID == 0) word = 3;
        __syncthreads();
        if (TID == 5) out[0] = GET("ld.volatile", (int*)&word + 1);
        if (!broken) __syncthreads();
        if (TID == 50) ON("mbarrier.init.shared.b64 [%0], 1", &word);"""),
    "an inval under another warp's wait": ({}, r"""
        __shared__ long bar;
        if (TID == 0) ON("mbarrier.init.shared.b64 [%0], 1", &bar);
        __syncthreads();
        if (TID == 32) PHASE("", &bar, 1);
        if (!broken) __syncthreads();
        if (TID == 0) ON("mbarrier.inval.shared.b64 [%0]", &bar);"""),
    "a fence in the lane beside the one that waited": ({}, r"""
        __shared__ long bar;
        if (TID == 0) ON("mbarrier.init.shared.b64 [%0], 1", &bar);
        __syncthreads();
        if (TID == 32) { data[0] = 1; ON("mbarrier.arrive.shared.b64 _, [%0]", &bar); }
        if (TID == 3 - broken) PHASE(".relaxed.cta", &bar, 0);
        if (TID == 3) { RUN("fence.acquire.cta"); out[0] = GET("ld", data); }"""),
    "one of 200 readers of global memory": ({"grid": 201, "block": 32}, r"""
        if (CTA == 200) { if (TID == 0) { AWAIT("ld.acquire.gpu", flag, 200 - broken); data[0] = 1; } return; }
        out[CTA * 32 + TID] = GET("ld", data);
        __syncwarp();
        if (TID == 0 && !(broken && CTA == 17)) PUT("red.release.gpu.add", flag, 1);"""),
    "one of 200 strong readers": ({"grid": 201, "block": 32}, r"""
        if (TID) return;
        if (CTA == 200) { AWAIT("ld.acquire.gpu", flag, 200 - broken); data[0] = 1; return; }
        out[CTA] = GET("ld.relaxed.gpu", data);
        if (!(broken && CTA == 99)) PUT("red.release.gpu.add", flag, 1);"""),
    "one of 200 strong writers": ({"grid": 201, "block": 32}, r"""
        if (CTA == 200) { AWAIT("ld.acquire.gpu", flag, 200 - broken); out[TID] = GET("ld", data); return; }
        PUT("st.relaxed.gpu", data, TID);
        __syncwarp();
        if (TID == 0 && !(broken && CTA == 150)) PUT("red.release.gpu.add", flag, 1);"""),
    "one of 64 warps that read shared memory": ({"grid": 4, "block": 512, "cluster": 4}, r"""
        __shared__ int word;
        if (TID == 0) word = 1;
        CLUSTER_SYNC;
        out[CTA * 512 + TID] = GET("ld", in_rank(&word, 0));
        if (broken && CTA == 2 && TID / 32 == 7) RUN("barrier.cluster.arrive.relaxed"); else RUN("barrier.cluster.arrive");
        RUN("barrier.cluster.wait");
        if (CTA == 0 && TID == 0) PUT("st", &word, 2);"""),
    "a scattered atomic releases only its own place": ({"grid": 2, "block": 32}, r"""
        if (CTA == 0) { data[TID] = 1; __threadfence(); atomicAdd(flag + TID, 1); return; }
        if (TID == 0) { AWAIT("ld.acquire.gpu", flag + 4, 1); out[0] = GET("ld", data + 4 + broken); }"""),
    "a lane waits for its own bulk store": ({"block": 32}, r"""
        __shared__ __align__(16) int tile[128];
        ((int4*)tile)[TID] = {}; RUN("fence.proxy.async");
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 16;" :: "l"(out + 4 * TID), "r"(SHARED(tile + 4 * TID)) : "memory");
        RUN("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0");
        if (!broken) __syncwarp();
        PUT("st", tile + 4 * (31 - TID), 1);"""),
    "a .cta proxy fence covers no other CTA's memory": ({"grid": 2, "block": 32, "cluster": 2}, r"""
        __shared__ __align__(16) int tile[32];
        CLUSTER_SYNC;
        *in_rank(tile + TID, 1 - CTA) = 1;
        if (broken) RUN("fence.proxy.async.shared::cta"); else RUN("fence.proxy.async.shared::cluster");
        CLUSTER_SYNC;
        if (TID) return;
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 128;" :: "l"(out + 32 * CTA), "r"(SHARED(tile)) : "memory");
        RUN("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0");"""),
    "a restricted fence orders no global memory": ({"grid": 2, "block": 1, "cluster": 2}, r"""
        __shared__ int word;
        int* place = broken ? data : in_rank(&word, 0);
        CLUSTER_SYNC;
        if (CTA == 0) PUT("st", place, 1);
        RUN("fence.release.sync_restrict::shared::cta.cluster");
        RUN("barrier.cluster.arrive.relaxed; barrier.cluster.wait");
        if (CTA == 1) out[0] = GET("ld", place);
        CLUSTER_SYNC;"""),
    "a restricted release needs an acquire": ({"grid": 2, "block": 1, "cluster": 2}, r"""
        __shared__ int word;
        __shared__ __align__(8) long long bar;
        asm volatile("mbarrier.init.shared.b64 [%0], 1;" :: "r"(SHARED(&bar)) : "memory");
        CLUSTER_SYNC;
        if (CTA == 0) {
          PUT("st", &word, 1);
          RUN("fence.release.sync_restrict::shared::cta.cluster");
          asm volatile("{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, 1; mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [a]; }" :: "r"(SHARED(&bar)) : "memory");
        } else {
          asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.relaxed.cluster.shared.b64 p, [%0], 0; @!p bra again; }" :: "r"(SHARED(&bar)) : "memory");
          if (!broken) RUN("fence.acquire.sync_restrict::shared::cluster.cluster");
          out[0] = GET("ld", in_rank(&word, 0));
        }
        CLUSTER_SYNC;"""),
    "a flag may be reset at a narrower scope once it was seen": ({"grid": 2, "block": 1}, r"""
        if (CTA == 0) { PUT("st.release.gpu", flag, 1); return; }
        if (!broken) AWAIT("ld.acquire.gpu", flag, 1);
        PUT("st.relaxed.cta", flag, 0);"""),
    "two fence.sc synchronize through a flag in other threads": ({"grid": 2}, r"""
        if (CTA == 0) { data[TID] = 1; __threadfence(); }
        if (CTA == 1 && TID == 0) AWAIT("ld.volatile", flag, 1);
        __syncthreads();
        if (CTA == 0 && TID == 0) PUT("st.volatile", flag, 1);
        if (CTA == 1) { if (broken) __threadfence_block(); else __threadfence(); out[TID] = GET("ld", data + 63 - TID); }"""),
    "a load counts in the lanes that select it": ({}, r"""
        if (TID == 0) PUT("st", data, 1);
        int value;
        asm volatile("{ .reg .pred p; .reg .s32 u, v; ld.s32 u, [%1]; add.s32 v, u, 1; setp.eq.s32 p, %2, %3; selp.s32 %0, v, 0, p; }"
                     : "=r"(value) : "l"(data), "r"(TID), "r"(broken) : "memory");
        out[TID] = value;"""),
}  # fmt: skip


@pytest.mark.parametrize("name", RACES)
def test_a_race_is_an_error_in_every_schedule(name):
    shape, body = RACES[name]
    for report in reports(body, **shape):
        assert (report.findings, report.notes) == ([], [])
    assert [seed for seed, r in enumerate(reports(body, True, **shape)) if not errors(r)] == []


def test_a_wait_for_one_receiver_of_a_multicast_does_not_cover_the_other():
    body = r"""
    __shared__ __align__(16) int tile[4];
    __shared__ long bar;
    ON("mbarrier.init.shared.b64 [%0], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%0], 16", &bar);
    CLUSTER_SYNC;
    if (CTA == 0) asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], 16, [%2], 3;"
        :: "r"(SHARED(tile)), "l"(data), "r"(SHARED(&bar)) : "memory");
    PHASE("", &bar, 0);
    out[CTA] = GET("ld", in_rank(tile, CTA ^ broken));
    CLUSTER_SYNC;"""
    shape = {"grid": 2, "block": 1, "cluster": 2}
    assert not any(report.findings for report in reports(body, **shape))
    assert all(map(errors, reports(body, True, **shape)))


def test_a_warp_may_arrive_and_then_wait_in_a_round_that_needs_both():
    body = r"""for (int i = 0; i < 3; ++i) {
        if (TID < 32) RUN("bar.arrive 2, 96");
        RUN("bar.sync 2, 96"); }"""
    assert not any(report.findings for report in reports(body))


def test_a_value_that_a_select_drops_races_with_nothing():
    @T.prim_func
    def kernel(out: T.Buffer((64,), "float32")):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([64])
        scratch = T.alloc_shared((2,), "float32")
        out[tid] = T.cuda.cta_sum(T.float32(tid), 2, scratch.ptr_to([0]))

    out = np.zeros(64, "float32")
    assert sim.explore(kernel, out, schedules=8, progress=False).findings == []
    sim.run(kernel, out)
    assert (out == np.arange(64).sum()).all()


@pytest.mark.parametrize("add", ["atomicAdd_block", "atomicAdd"], ids=["at once", "replayed"])
def test_max_memory_covers_the_detectors_history(add):
    ptx = compiled(f"for (int i = 0; i < 64; ++i) {add}(data + (CTA * 64 + i) * 64 + TID, 1);")
    data = np.zeros(1 << 18, "int32")
    arguments = ptx, data, None, None, 0
    with pytest.raises(SyncError, match="memory-limit") as caught:
        sim.run_ptx(*arguments, grid=64, block=64, max_memory=4 << 20)
    assert "detect=False" in caught.value.findings[0].fix
    assert not sim.run_ptx(*arguments, grid=64, block=64, max_memory=4 << 20, detect=False).findings


def test_barriers_after_an_atomic_take_no_memory_each():
    ptx = compiled(r"""
        __shared__ int turn;
        if (TID == 0) atomicAdd(flag, 1);
        for (int i = 0; i < 20000; ++i) {
          if (TID == 0) turn = i;
          __syncthreads(); out[TID] += turn; __syncthreads();
        }""")
    flag, out = np.zeros(1, "int32"), np.zeros(256, "int32")
    report = sim.run_ptx(ptx, None, flag, out, 0, grid=1, block=256, max_memory=16 << 20)
    assert not report.findings and (out == sum(range(20000))).all()


def test_a_check_that_was_given_up_leaves_a_note():
    body = r"""
    if (TID == 64) PUT("red.relaxed.gpu.add", flag, 1);
    if (TID < 32) { __nanosleep(900); out[TID] = atomicAdd(data + TID, 1); }
    if (TID / 32 == 1) atomicAdd(data + TID - 32, 1);
    if (TID == 0) PUT("st.relaxed.gpu", flag, 0);"""
    machine = sim.Machine()
    launch(machine, body, block=96)
    (note,) = machine.synchronize().notes
    assert "not checked for" in note and "lost signals" in note


def test_findings_beyond_the_limit_of_a_rule_leave_a_note():
    body = "\n".join(f'PUT("st", data + {i}, TID);' for i in range(12))
    (report,) = reports(body, seeds=1)
    assert len(report.findings) == 8
    assert report.notes == ["more lines break the rule data-race than the 8 that are listed"]
