"""Kernels that look like races and are none, each beside the nearest kernel that is one."""

# ruff: noqa: E501

import numpy as np
import pytest

from support.cuda_switch import compiled, errors, reports
from tirx_sync import SyncError, sim

BUTTERFLY = r"""
    float x = 1.f / (TID % 16 + 3 + data[TID]), y = (TID & 16 ? -1.001f : 1.f) / (7 + data[TID]), sum;
    asm("mul.rn.f32 %0, %1, %2;" : "=f"(sum) : "f"(x), "f"(y));
    sum = fmaf(x, y, __shfl_xor_sync(~0u, sum, 16));
    for (int bit = 8; bit > 1; bit /= 2) sum += __shfl_xor_sync(~0u, sum, bit);"""
FIRST_OF_A_WARPGROUP = r"""
    __shared__ __align__(128) char tile[256]; __shared__ long full, empty;
    if (TID == 0) { ON("mbarrier.init.shared.b64 [%0], 1", &full); ON("mbarrier.init.shared.b64 [%0], 1", &empty); }
    RUN("fence.proxy.async"); __syncthreads();
    #define FILL asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%2], 256; cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 256, [%2];" :: "r"(SHARED(tile)), "l"(data), "r"(SHARED(&full)) : "memory")
    if (TID == 128) { FILL; PHASE("", &empty, 0); FILL; PHASE("", &full, 1); }
    if (TID >= 128) return;
    PHASE("", &full, 0);
    float d[4] = {}; unsigned long at = SHARED(tile) >> 4 | 0x80000ull;
    if (!BROKEN) asm volatile("wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0; wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(at) : "memory");
    if (TID == 0) ON("mbarrier.arrive.shared.b64 _, [%0]", &empty);"""

# BROKEN is a literal here, since these verdicts depend on what the code alone shows.
KERNELS = {
    "replicas load, and one stores": ({"block": 128}, r"""
        int v = GET("ld", data + TID % 16) * 3;
        if (TID < 16) PUT("st", data + TID, v);
        if (BROKEN && TID == 77) out[0] = v;"""),
    "replicas shuffle among themselves": ({}, r"""
        int v = GET("ld", data + TID % 8), sum = v;
        for (int bit = BROKEN ? 8 : 4; bit; bit /= 2) sum += __shfl_xor_sync(~0u, sum, bit);
        if (TID < 8) PUT("st", data + TID, v + sum);"""),
    "replicas add up over a loop": ({}, r"""
        int sum = 0;
        _Pragma("unroll 1") for (int i = 0; i < 3 + broken; ++i) sum += GET("ld", data + i);
        if (TID == 0) PUT("st", data, sum);
        if (BROKEN) out[TID] = sum;"""),
    "replicas branch on the value, and do nothing either way": ({}, r"""
        if (GET("ld", data) < 5)
          asm volatile("{ .reg .pred p; setp.le.s32 p, %1, %2; @p st.s32 [%0], 1; }" :: "l"(data + TID), "r"(TID), "n"(BROKEN) : "memory");"""),
    "replicas pass the value through a local array": ({}, r"""
        int v = GET("ld.global", data), table[8];
        _Pragma("unroll 1") for (int i = 0; i < 8; ++i) table[i] = v + i;
        asm volatile("{ .reg .pred p; setp.le.s32 p, %1, %2; @p st.global.s32 [%0], %3; }" :: "l"(data + TID), "r"(TID), "n"(BROKEN), "r"(table[v & 7]) : "memory");"""),
    "a register is copied before it takes the value": ({}, r"""
        asm volatile("{ .reg .pred p; .reg .s32 v, zero; .reg .s64 a; mov.s32 v, 0; mov.s32 zero, v; mad.wide.s32 a, zero, 4, %0; ld.s32 v, [a]; bra L; L: setp.le.s32 p, %2, %3; @p st.s32 [%1], v; }" :: "l"(data), "l"(data + TID), "r"(TID), "n"(BROKEN) : "memory");"""),
    "the test for replicas is merged with another": ({}, r"""
        asm volatile("{ .reg .pred p; .reg .u32 v, t; ld.u32 v, [%0]; bra L; L: or.b32 t, %2, %3; setp.le.u32 p, t, %4; @p st.u32 [%1], v; }" :: "l"(data), "l"(data + TID), "r"(TID), "r"(CTA), "n"(BROKEN) : "memory");"""),
    "a guard that the launch decides drops a masked load's value": ({}, r"""
        asm volatile("{ .reg .pred p, q; .reg .s32 v; setp.eq.s32 q, %4, 0; mov.s32 v, 0; @q ld.s32 v, [%0]; setp.le.s32 p, %2, %3; @p st.s32 [%1], v; }" :: "l"(data), "l"(data + TID), "r"(TID), "r"(broken + BROKEN), "r"(CTA) : "memory");"""),
    "replicas wait for the value, and do nothing with it": ({}, r"""
        if (TID == 0) PUT("st", data, 0);
        if (BROKEN) while (GET("ld", data)) {} else GET("ld", data);"""),
    "replicas hang on one value": ({}, r"""
        if (TID == 0) PUT("st", data, 0);
        if (GET("ld", data) && BROKEN) RUN("{ L: bra L; }");"""),
    "a replica's value is an address": ({}, r"""
        int index = GET("ld", data);
        if (TID == 0) PUT("st", data, index + 1);
        index = GET("ld", flag + index);
        if (BROKEN) out[TID] = index;"""),
    "a replica's load is volatile": ({}, r"""
        int v = GET("ld.volatile", data);
        if (TID == 0) PUT("st", data, v + 1);
        if (BROKEN) GET("ld.volatile", data);"""),
    "a replica's value counts the trips of a loop": ({}, r"""
        int trips = GET("ld", data), sum = 0;
        _Pragma("unroll 1") for (int i = 0; i <= trips; ++i) sum += GET("ld", flag + i);
        if (TID == 0) PUT("st", data, sum);
        if (BROKEN) while (GET("ld", flag + trips)) {}"""),
    "a replica's value decides whether it shuffles": ({}, r"""
        int v = GET("ld", data + TID % 32);
        if (__shfl_sync(~0u, v, 0) == 0) v += __shfl_xor_sync(~0u, v, 1);
        if (TID < 32) PUT("st", data + TID, 0);
        if (TID < 32 + BROKEN) out[TID] = v;"""),
    "a function returns a replica's value through a pointer": ({}, r"""
        struct F { static __device__ __noinline__ void f(int v, int* to) { asm volatile("st.b32 [%0], %1;" :: "l"(to), "r"(v) : "memory"); } };
        int mine = 0;
        F::f(GET("ld", data), BROKEN ? out + TID : &mine);
        if (TID == 0) PUT("st", data, mine + 1);"""),
    "a replica's value is stored through a local table of pointers": ({}, r"""
        int mine, *table[2];
        asm volatile("" :: "l"(table), "l"(&mine) : "memory");
        table[0] = &mine;
        table[broken] = out + TID;
        asm volatile("" ::: "memory");
        if (TID == 0) PUT("st", data, 1);
        if (!BROKEN) __syncthreads();
        PUT("st", table[0], GET("ld", data));"""),
    "a replica's value passes through a function": ({}, r"""
        struct F { static __device__ __noinline__ void f(int v, int* to) { if (v == 0 && (BROKEN || TID == 0)) *to = 1; } };
        F::f(GET("ld", data), data + TID);"""),
    "a guard that the launch decides drops the value": ({}, r"""
        if (TID == 0) PUT("st", data, 1);
        asm volatile("{ .reg .pred p; .reg .s32 v; ld.s32 v, [%0]; setp.eq.s32 p, %2, %3; @p st.s32 [%1], v; }" :: "l"(data), "l"(out), "r"(TID), "r"(broken + BROKEN) : "memory");"""),
    "every lane stores its rounding of one sum": ({}, BUTTERFLY + r"""
        if (!BROKEN) sum += __shfl_xor_sync(~0u, sum, 1);
        ((float*)out)[0] = sum;"""),
    "every lane stores what it has made of one sum": ({"block": 32}, BUTTERFLY + r"""
        sum += __shfl_xor_sync(~0u, sum, 1);
        ((float*)out)[0] = BROKEN ? sum + TID : sum * 3 + 1;"""),
    "two lanes store one sum, and not their shares of it": ({"block": 32}, BUTTERFLY + r"""
        sum += __shfl_xor_sync(~0u, sum, 1);
        ((float*)out)[TID % 16] = BROKEN ? y / sum : 1 / sum;"""),
    "each warp copies one table, twice": ({}, r"""
        __shared__ int table[32];
        if (TID >= 32) __nanosleep(9999);
        data[TID] = 1 + BROKEN * TID;
        for (int i = 0; i < 2; ++i)
          asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.wait_all;" :: "r"(SHARED(table + TID % 32)), "l"(data + TID) : "memory");"""),
    "a store is fenced before an mbarrier overwrites it": ({"block": 1}, r"""
        __shared__ __align__(16) int tile[4];
        PUT("st", tile + 1, 1);
        if (!BROKEN) RUN("fence.proxy.async");
        ON("mbarrier.init.shared.b64 [%0], 1; mbarrier.inval.shared.b64 [%0]", tile);
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 16; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" :: "l"(out), "r"(SHARED(tile)) : "memory");"""),
    "two lanes store their mean, and not their difference": ({"block": 2}, r"""
        float x = 1.f / (TID + 3 + data[TID]), delta = __shfl_xor_sync(3, x, 1) - x;
        ((float*)out)[0] = BROKEN ? delta : fmaf(delta, .4999999f, x);"""),
    "two lanes store their sum, and not their shares after one step": ({"block": 32}, r"""
        float x = TID + 3 + data[TID], sum = x + __shfl_xor_sync(~0u, x, 1);
        ((float*)out)[TID / 2] = (BROKEN ? x : 1) / sum;"""),
    "two lanes store their sum, and not their whole percentages": ({"block": 32}, r"""
        float x = TID + 3 + data[TID], sum = x + __shfl_xor_sync(~0u, x, 1);
        out[TID / 2] = 100 * (BROKEN ? x : 1) / sum;"""),
    "two lanes store a mean that cancels, and not a blend": ({"block": 32}, r"""
        float x = (TID & 1 ? -1.f : 1.000001f) / (3 + TID / 2 + data[TID]);
        ((float*)out)[TID / 2] = fmaf(__shfl_xor_sync(~0u, x, 1) - x, BROKEN ? .25f : .4999999f, x);"""),
    "two lanes store a large sum that cancels, and not a weighted one": ({"block": 32}, r"""
        float x = 1e9f / (3 + data[TID]), y = (TID & 1 ? -1.f : 1.f) / (7 + data[TID]), product;
        asm("mul.rn.f32 %0, %1, %2;" : "=f"(product) : "f"(x), "f"(y));
        ((float*)out)[TID / 2] = fmaf(BROKEN ? product : x, BROKEN ? 2 : y, __shfl_xor_sync(~0u, product, 1));"""),
    "two lanes store a sum of products, and not a product beside a sum": ({"block": 32}, r"""
        float x = 1.f / (TID + 3 + data[TID]), y = TID + 7 + data[TID + 32], given;
        if (BROKEN) given = x + y; else asm("mul.rn.f32 %0, %1, %2;" : "=f"(given) : "f"(x), "f"(y));
        ((float*)out)[TID / 2] = fmaf(x, y, __shfl_xor_sync(~0u, given, 1));"""),
    "two lanes store a product, and not a NaN beside a number": ({"block": 32}, r"""
        float x = (TID & 1 ? 9.f : -4.f) + data[TID], other = __shfl_xor_sync(~0u, x, 1);
        if (BROKEN) asm("sqrt.rn.f32 %0, %0;" : "+f"(other));
        ((float*)out)[TID / 2] = x * other;"""),
    "warps repeat a copy that they know of through an mbarrier": ({"block": 96}, r"""
        __shared__ int word; __shared__ long bar;
        if (TID == 0) { ON("mbarrier.init.shared.b64 [%0], 1", &bar); data[0] = 7; }
        __syncthreads();
        #define COPY asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(SHARED(&word)), "l"(data) : "memory")
        if (TID == 0) { PUT("st", &word, 1); COPY; ON("cp.async.mbarrier.arrive.noinc.shared.b64 [%0]", &bar); }
        if (TID == 32 || TID == 64 && !BROKEN) PHASE("", &bar, 0);
        if (TID == 64) __nanosleep(99999);
        if (TID == 32 || TID == 64) COPY;
        RUN("cp.async.wait_all");"""),
    "one thread releases a stage for its warpgroup": ({"block": 160}, FIRST_OF_A_WARPGROUP),
    "a relaxed count is reset, and nothing waits for it": ({}, r"""
        if (TID == 0) PUT("st.relaxed.gpu", flag, 1);
        if (TID == 32) PUT("red.relaxed.gpu.add", flag, 1);
        __syncthreads();
        if (BROKEN) AWAIT("ld.relaxed.gpu", flag, 1);
        _Pragma("unroll 1") for (int i = 0; i <= broken; ++i) out[TID] += GET("ld.relaxed.gpu", flag + i);"""),
}  # fmt: skip


@pytest.mark.parametrize("name", KERNELS)
def test_only_the_broken_form_is_an_error(name):
    shape, body = KERNELS[name]
    assert [r for r in reports(body.replace("BROKEN", "0"), **shape) if errors(r)] == []
    assert all(map(errors, reports(body.replace("BROKEN", "1"), **shape)))


def test_the_roundings_of_one_sum_are_a_note_and_no_proof():
    shape, body = KERNELS["every lane stores its rounding of one sum"]
    (report,) = reports(body.replace("BROKEN", "0"), seeds=1, **shape)
    assert any("apart from its rounding" in obstacle for obstacle in report.obstacles())


@pytest.mark.parametrize(
    "write, use, rules",
    [
        ("s.c = 2", "out[TID] = v.a + v.b + v.c", []),
        ("", "out[TID] = v.a + v.b + v.c", ["poison-read"]),
        ("s.c = 2", "((S*)out)[TID] = v", ["poison-read"]),
        ("s.c = 2", "S& to = ((S*)out)[TID]; to.a = v.a; to.b = v.b; to.c = v.c", []),
        ("memset(&s, 0, sizeof s)", "((S*)out)[TID] = v", []),
    ],
)
def test_the_padding_of_a_struct_is_poison_only_if_it_goes_somewhere(write, use, rules):
    body = f"""struct alignas(16) S {{ float a, b, c; }}; __shared__ S all[64]; S& s = all[TID];
    {write}; s.a = TID; s.b = 1; __syncthreads();
    S v = all[TID ^ 1]; {use};"""
    (report,) = reports(body, seeds=1)
    assert [finding.rule for finding in report.findings] == rules


def test_a_value_that_is_only_an_address_is_a_note_and_no_proof():
    shape, body = KERNELS["a replica's value is an address"]
    (report,) = reports(body.replace("BROKEN", "0"), seeds=1, **shape)
    assert any("no store depends on the value" in obstacle for obstacle in report.obstacles())


@pytest.mark.parametrize("load", ["ld", "ld.volatile"])
def test_a_load_that_is_unused_does_not_hide_one_that_is_used(load):
    body = rf"""if (TID == 32) {{ out[0] = GET("{load}", data);
      for (int i = 0; i < 40; ++i) {{ __threadfence(); GET("ld", flag + GET("{load}", data)); }} }}
    if (TID == 0) {{ __nanosleep(999999); PUT("st", data, 1); }}"""
    assert all(map(errors, reports(body, seeds=2)))


LOWERINGS = {
    "data-race/replicas": ({"block": 32}, r"""
        asm volatile("{ .reg .pred p; .reg .s32 v; setp.eq.s32 p, %2, 0; ld.s32 v, [%0]; @p st.s32 [%0], 1; st.s32 [%1], v; }" :: "l"(data), "l"(out + TID), "r"(TID) : "memory");"""),
    "data-race/read-before-shuffle": ({"block": 32}, r"""
        int v = __shfl_xor_sync(~0u, GET("ld", data + (TID ^ 1)), 1);
        PUT("st", data + TID, v + 1);"""),
    "narrow-scope/release": ({"grid": 2, "cluster": 2}, r"""
        __shared__ int slot; __shared__ long bar;
        if (TID == 0) { slot = 0; ON("mbarrier.init.shared.b64 [%0], 1", &bar); }
        #define ARRIVE(rank) ON("{ .reg .u32 a; mapa.shared::cluster.u32 a, %0, " #rank "; mbarrier.arrive.shared::cluster.b64 _, [a]; }", &bar)
        CLUSTER_SYNC;
        if (CTA == 1 && TID == 0) { out[0] = GET("ld", &slot); ARRIVE(0); }
        if (CTA == 0 && TID == 0) { PHASE("", &bar, 0); ARRIVE(1); }
        if (CTA == 1 && TID == 32) { PHASE("", &bar, 0); PUT("st", &slot, 1); }
        CLUSTER_SYNC;"""),
}  # fmt: skip


@pytest.fixture
def as_gluon(monkeypatch):
    def run(body, arch="sm_90a", grid=1, block=64, **shape):
        monkeypatch.setattr("tirx_sync.sim.core.program.language_of", lambda _: "gluon")
        arrays = (np.zeros(64, "int32") for _ in range(3))
        ptx = compiled(body, arch) + "// Not the module that is cached as CUDA C++.\n"
        return sim.run_ptx(ptx, *arrays, 0, grid=grid, block=block, **shape)

    return run


@pytest.mark.parametrize("kind", LOWERINGS)
def test_an_idiom_of_tritons_lowering_is_an_error_in_other_languages(as_gluon, kind):
    shape, body = LOWERINGS[kind]
    (report,) = reports(body, seeds=1, **shape)
    assert [finding.kind for finding in errors(report)] == [kind]
    report = as_gluon(body, **shape)
    assert not report.findings and [finding.kind for finding in report.generated] == [kind]


@pytest.mark.parametrize("load", ["ld", "ld.volatile"])
def test_an_idiom_of_tritons_lowering_hides_no_race_of_its_line(as_gluon, load):
    body = rf"""if (TID < 32) __nanosleep(9999);
    int v = __shfl_xor_sync(~0u, GET("{load}", data + (TID % 32 ^ 1)), 1);
    if (TID < 32) PUT("st", data + TID, 1);
    out[TID] = v;"""
    with pytest.raises(SyncError, match=r"gl\.barrier"):
        as_gluon(body)
    with pytest.raises(SyncError, match=r"gl\.barrier"):
        as_gluon(body.replace("if (TID < 32) __nanosleep(9999);", ""))


@pytest.mark.filterwarnings("ignore::tirx_sync.SyncWarning")
@pytest.mark.parametrize(
    "load, warned", [("", []), ('out[TID] = GET("ld", tile);', ["proxy-fence"])]
)
def test_a_refill_warns_of_the_authors_load_and_not_of_gluons_prologue(as_gluon, load, warned):
    body = r"""__shared__ __align__(16) int tile[4]; __shared__ long bar; int tmem;
    asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%1], 32; bar.sync 0; ld.shared.b32 %0, [%1];" : "=r"(tmem) : "r"(SHARED(tile)) : "memory");
    asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 32;" :: "r"(tmem) : "memory");
    if (TID == 0) LOAD;
    __syncthreads();
    if (TID) return;
    asm volatile("mbarrier.init.shared.b64 [%2], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%2], 16; cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%2];" :: "r"(SHARED(tile)), "l"(data), "r"(SHARED(&bar)) : "memory");
    PHASE("", &bar, 0);"""
    report = as_gluon(body.replace("LOAD", load), "sm_100a", block=32)
    assert [finding.rule for finding in report.findings] == warned
    assert "proxy-fence/after-address" in [finding.kind for finding in report.generated]


def test_a_load_that_is_dropped_does_not_hide_one_that_is_used():
    body = r"""if (TID == 32) { out[0] = GET("ld", data); GET("ld", data); }
    if (TID == 0) { __nanosleep(9999); PUT("st", data, 1); }"""
    assert all(map(errors, reports(body)))


@pytest.mark.parametrize("bounds", ["__launch_bounds__(256)", "__launch_bounds__(256, 2)"])
def test_a_setmaxnreg_waits_only_if_ptxas_keeps_it(bounds):
    body = 'RUN("setmaxnreg.inc.sync.aligned.u32 256"); RUN("setmaxnreg.dec.sync.aligned.u32 24");'
    (report,) = reports(body, block=256, bounds=bounds, seeds=1)
    assert [finding.rule for finding in report.findings] == ["deadlock"] * ("," in bounds)


WAIT, TRIGGER = 'RUN("griddepcontrol.wait");', 'RUN("griddepcontrol.launch_dependents");'
DAWDLE = "for (int i = 0; i < 50; ++i) __nanosleep(9999);"


@pytest.mark.parametrize(
    "middle, races",
    [
        (WAIT, False),
        (WAIT + TRIGGER, False),
        (TRIGGER + WAIT, True),
        ("", True),
        (f"if (TID < 32) {WAIT} else {DAWDLE} {TRIGGER}", True),
        (f"if (TID < 32) {WAIT} else {DAWDLE} __syncthreads(); {TRIGGER}", False),
        (f"if (TID < 32) {{ {WAIT} {TRIGGER} }} else {DAWDLE}", False),
        (f"if (TID >= 32) {DAWDLE} if (!broken) {WAIT} {TRIGGER}", False),
    ],
)
def test_a_dependent_launch_follows_what_its_primary_had_waited_for(middle, races):
    def scenario(machine):
        data, out = np.zeros((2, 64), "int32")
        for index, body in enumerate(["data[TID] = 1;", middle, "out[TID] = data[TID];" + WAIT]):
            machine.launch_ptx(
                compiled(body), data, None, out, 0, grid=1, block=64, dependent=index > 0
            )

    for seed in range(8):
        assert bool(sim.explore(scenario, schedules=1, seed=seed, progress=False).findings) == races


def test_an_mma_of_one_warp_runs_after_the_copy_that_another_has_issued():
    body = r"""
    __shared__ __align__(128) int tile[64]; __shared__ long issued, done; __shared__ unsigned slot;
    tile[TID] = 0x3C003C00;
    if (TID == 0) { ON("mbarrier.init.shared.b64 [%0], 1", &issued); ON("mbarrier.init.shared.b64 [%0], 2", &done); }
    if (TID < 32) ON("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 32", &slot);
    #define SYNC RUN("tcgen05.fence::before_thread_sync; bar.sync 0; tcgen05.fence::after_thread_sync")
    RUN("fence.proxy.async"); SYNC;
    unsigned long ones = SHARED(tile) >> 4 | 0x400000080000ull; unsigned tmem = slot; float sum;
    if (TID == 0) {
      asm volatile("tcgen05.cp.cta_group::1.128x256b [%0 + 8], %1; tcgen05.fence::before_thread_sync;" :: "r"(tmem), "l"(ones) : "memory");
      ON("mbarrier.arrive.shared.b64 _, [%0]", &issued); }
    if (TID == 32) {
      if (!broken) PHASE("", &issued, 0);
      asm volatile("{ .reg .pred p; setp.ne.u32 p, 0, 0; tcgen05.fence::after_thread_sync; tcgen05.mma.cta_group::1.kind::f16 [%0], [%0 + 8], %1, 0x8020010, p; }" :: "r"(tmem), "l"(ones) : "memory"); }
    if (TID % 32 == 0) ON("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0]", &done);
    PHASE("", &done, 0); __syncwarp(); SYNC;
    asm volatile("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1]; tcgen05.wait::ld.sync.aligned;" : "=f"(sum) : "r"(tmem + (TID / 32 << 21)) : "memory");
    if (!broken && sum != 16) __trap();
    SYNC; if (TID < 32) asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 32;" :: "r"(tmem) : "memory");"""
    assert [r for r in reports(body, arch="sm_100a", seeds=30) if r.findings] == []
    assert all(map(errors, reports(body, True, arch="sm_100a")))
