"""Of a pipeline with one planted bug, the first finding names the edited line or its barrier."""

# ruff: noqa: E501

import re

import pytest

from support.cuda_switch import errors, reports

# A comment lists the values of `broken` that edit its line.
COMMON = r"""
#define BUG(n) (broken == (n))
#define INIT(b, n) asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(SHARED(b)), "r"(n) : "memory")
#define ARRIVE(b) ON("mbarrier.arrive.shared.b64 _, [%0]", b)
#define EXPECT(b, n) asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(SHARED(b)), "r"(n) : "memory")
#define WAIT(b, p) asm volatile("{ .reg .pred p; L: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra L; }" :: "r"(SHARED(b)), "r"(p) : "memory")
#define LOAD(to, n, b) asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" :: "r"(SHARED(to)), "l"(data), "n"(n), "r"(SHARED(b)) : "memory")
#define TILE(p) (SHARED(p) >> 4 | 0x400800080000ull)
__shared__ __align__(128) char a[2][2176], b[2][256];
__shared__ long full[2], empty[2];
"""

HOPPER = COMMON + r"""
if (TID == 0) for (int s = 0; s < 2; ++s) {
  INIT(full + s, BUG(3) ? 2 : 1);  // 3
  INIT(empty + s, BUG(4) ? 4 : BUG(5) ? 16 : 8); }  // 4 5
RUN("fence.proxy.async"); __syncthreads();
if (TID < 128) {
  RUN("setmaxnreg.dec.sync.aligned.u32 40");
  if (TID == 0) for (int k = 0; k < 6; ++k) { int s = k % 2, lap = k / 2 % 2;
    if (!BUG(6)) WAIT(empty + s, BUG(7) ? lap : BUG(8) ? 1 : lap ^ 1);  // 6 7 8
    EXPECT(full + s, BUG(1) ? 1024 : BUG(2) ? 2048 : 1280);  // 1 2
    LOAD(a[s], 1024, full + s);
    LOAD(b[s], 256, full + s); }
} else {
  if (BUG(9)) RUN("setmaxnreg.inc.sync.aligned.u32 240"); else RUN("setmaxnreg.inc.sync.aligned.u32 232");  // 9
  float d[4] = {};
  for (int k = 0; k < 6; ++k) { int s = k % 2, lap = k / 2 % 2;
    if (!BUG(10)) WAIT(full + s, BUG(11) ? lap ^ 1 : BUG(12) ? 0 : lap);  // 10 11 12
    if (BUG(13) && TID % 32 == 0) ARRIVE(empty + s);  // 13
    RUN("wgmma.fence.sync.aligned");
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(SHARED(a[s]) >> 4 | 0x80000ull), "l"(SHARED(b[s]) >> 4 | 0x80000ull) : "memory");
    RUN("wgmma.commit_group.sync.aligned");
    if (BUG(14) && TID % 32 == 0) ARRIVE(empty + s);  // 14
    RUN("wgmma.wait_group.sync.aligned 0");
    if (!BUG(13) && !BUG(14) && !BUG(15) && TID % 32 == 0) ARRIVE(empty + s); }  // 15
  out[TID] = d[0] + d[1] + d[2] + d[3]; }
__syncthreads();"""  # fmt: skip

BLACKWELL = COMMON + r"""
#define COMMIT(b) ON("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0]", b)
#define BEFORE RUN("tcgen05.fence::before_thread_sync")
#define AFTER RUN("tcgen05.fence::after_thread_sync")
__shared__ long ready, drained; __shared__ unsigned slot;
if (TID == 0) {
  for (int s = 0; s < 2; ++s) { INIT(full + s, 1); INIT(empty + s, BUG(3) ? 2 : 1); }  // 3
  INIT(&ready, 1);
  INIT(&drained, BUG(4) ? 64 : BUG(5) ? 256 : 128); }  // 4 5
if (TID < 32) ON("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 32", &slot);
RUN("fence.proxy.async"); BEFORE; __syncthreads(); AFTER;
unsigned tmem = slot;
if (TID == 128) for (int k = 0; k < 12; ++k) { int s = k % 2, lap = k / 2 % 2;
  WAIT(empty + s, BUG(6) ? lap : lap ^ 1);  // 6
  EXPECT(full + s, BUG(1) ? 256 : BUG(2) ? 1296 : 1280);  // 1 2
  LOAD(a[s], 1024, full + s);
  LOAD(b[s], 256, full + s); }
if (TID == 160) for (int tile = 0; tile < 3; ++tile) {
  if (!BUG(7)) WAIT(&drained, BUG(8) ? 1 : tile % 2 ^ !BUG(16));  // 7 8 16
  for (int k = 0; k < 4; ++k) { int s = k % 2;
    WAIT(full + s, BUG(9) ? 0 : k / 2); AFTER;  // 9
    if (BUG(10) && k == 3) COMMIT(&ready);  // 10
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, 0x8020010, p; }" :: "r"(tmem), "l"(TILE(a[s]) & ~(0xFFull << 32)), "l"(TILE(b[s])), "r"(k) : "memory");
    if (BUG(11)) ARRIVE(empty + s); else COMMIT(empty + s); }  // 11
  if (!BUG(10) && !BUG(12)) COMMIT(&ready); }  // 12
if (TID < 128) for (int tile = 0; tile < 3; ++tile) {
  if (!BUG(13)) WAIT(&ready, BUG(14) ? tile % 2 ^ 1 : tile % 2);  // 13 14
  AFTER; int v;
  if (BUG(15)) { BEFORE; ARRIVE(&drained); }  // 15
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1]; tcgen05.wait::ld.sync.aligned;" : "=r"(v) : "r"(tmem + (TID / 32 << 21)) : "memory");
  BEFORE; if (!BUG(15)) ARRIVE(&drained);
  out[TID] = v; }
__syncwarp(); BEFORE; __syncthreads(); AFTER;
if (TID < 32) asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 32;" :: "r"(tmem) : "memory");"""  # fmt: skip

CLUSTER = COMMON + r"""
#define ARRIVE_AT(b, rank) asm volatile("{ .reg .u32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.release.cluster.shared::cluster.b64 _, [a]; }" :: "r"(SHARED(b)), "r"(rank) : "memory")
#define ACQUIRE(b, p) asm volatile("{ .reg .pred p; L: mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%0], %1; @!p bra L; }" :: "r"(SHARED(b)), "r"(p) : "memory")
if (TID == 0) for (int s = 0; s < 2; ++s) {
  INIT(full + s, 1);
  INIT(empty + s, BUG(1) ? 2 : BUG(2) ? 3 : BUG(3) ? 8 : 4); }  // 1 2 3
RUN("fence.proxy.async"); CLUSTER_SYNC;
if (TID == 0) for (int k = 0; k < 8; ++k) { int s = k % 2, lap = k / 2 % 2;
  ACQUIRE(empty + s, BUG(4) ? lap : lap ^ 1);  // 4
  EXPECT(full + s, BUG(5) ? 128 : 256);  // 5
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], 128, [%2], 3;" :: "r"(SHARED(b[s] + 128 * CTA)), "l"(data), "r"(SHARED(full + s)) : "memory"); }
if (TID >= 32) for (int k = 0; k < 8; ++k) { int s = k % 2, lap = k / 2 % 2;
  WAIT(full + s, BUG(6) ? lap ^ 1 : BUG(9) ? 0 : lap);  // 6 9
  if (BUG(7) && TID % 32 < 2) ARRIVE_AT(empty + s, TID % 32);  // 7
  out[CTA * 96 + TID] += GET("ld", (int*)b[s] + TID - 32);
  RUN("fence.proxy.async"); __syncwarp();
  if (!BUG(7) && TID % 32 < 2 - BUG(8)) ARRIVE_AT(empty + s, TID % 32); }  // 8
__syncwarp(); CLUSTER_SYNC;"""  # fmt: skip

KERNELS = {
    "hopper": (HOPPER, {"block": 384, "bounds": "__launch_bounds__(384, 1)"}),
    "blackwell": (BLACKWELL, {"block": 192, "arch": "sm_100a"}),
    "multicast": (CLUSTER, {"block": 96, "grid": 2, "cluster": 2}),
}
# What the first line of the first finding must say. LINE stands for the edited line.
BUGS = {
    ("hopper", 1): "LINE expects 1024 bytes .* shared full.* bring 1280",
    ("hopper", 2): "LINE expects 2048 bytes .* shared full.* bring 1280",
    ("hopper", 3): "shared full.* has a count of 2, but 1 arrive",
    ("hopper", 4): "shared empty.* has a count of 4, but [5-8] arrive",
    ("hopper", 5): "shared empty.* has a count of 16, but 8 arrive",
    ("hopper", 6): "no thread (waits|has waited) on shared empty",
    ("hopper", 7): "first wait of the producer, at LINE, is for parity 0 of shared empty",
    ("hopper", 8): "wait at LINE .* shared empty",
    ("hopper", 9): "LINE: error: deadlock",
    ("hopper", 10): "no thread (waits|has waited) on .*shared full",
    ("hopper", 11): "wait at LINE .* shared full",
    ("hopper", 12): "wait at LINE .* shared full",
    ("hopper", 13): "arrival on shared empty.* at LINE comes before the access",
    ("hopper", 14): "arrival on shared empty.* at LINE comes before the access is complete",
    ("hopper", 15): "nothing has ever arrived on shared empty",
    ("blackwell", 1): "LINE expects 256 bytes .* shared full.* bring 1280",
    ("blackwell", 2): "LINE expects 1296 bytes .* shared full.* bring 1280",
    ("blackwell", 3): "shared empty.* has a count of 2, but 1 arrive",
    ("blackwell", 4): "shared drained.* has a count of 64, but (96|128) arrive",
    ("blackwell", 5): "shared drained.* has a count of 256, but 128 arrive",
    ("blackwell", 6): "first wait of the producer, at LINE, is for parity 0 of shared empty",
    ("blackwell", 7): "no thread waits on shared drained",
    ("blackwell", 8): "wait at LINE .* shared drained",
    ("blackwell", 9): "wait at LINE .* shared full",
    ("blackwell", 10): "arrival on shared ready.* at LINE comes before the access",
    ("blackwell", 11): "arrival on shared empty.* at LINE comes before the access is complete",
    ("blackwell", 12): "nothing has ever arrived on .*shared ready",
    ("blackwell", 13): "no thread (waits|has waited) on .*shared ready",
    ("blackwell", 14): "wait at LINE .* shared ready",
    ("blackwell", 15): "arrival on shared drained.* at LINE comes before the access",
    ("blackwell", 16): "first wait of the producer, at LINE, is for parity 0 of shared drained",
    ("multicast", 1): "shared empty.* has a count of 2, ",
    ("multicast", 2): "shared empty.* has a count of 3, ",
    ("multicast", 3): "shared empty.* has a count of 8, but 4 arrive",
    ("multicast", 4): "first wait of the producer, at LINE, is for parity 0 of shared empty",
    ("multicast", 5): "LINE expects 128 bytes .* shared full",
    ("multicast", 6): "wait at LINE .* shared full",
    ("multicast", 7): "arrival on shared empty.* at LINE comes before the access",
    ("multicast", 8): "nothing has ever arrived on shared empty",
    ("multicast", 9): "wait at LINE .* shared full",
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_pipeline_itself_is_sound(kernel):
    body, shape = KERNELS[kernel]
    assert [report.findings for report in reports(body, **shape) if report.findings] == []


@pytest.mark.parametrize("kernel, bug", BUGS)
def test_the_cause_comes_first_and_its_effects_are_folded_under_it(kernel, bug):
    body, shape = KERNELS[kernel]
    lines = enumerate(body.splitlines(), 1)
    (line,) = [n for n, text in lines if str(bug) in text.partition("// ")[2].split()]
    expected = BUGS[kernel, bug].replace("LINE", f"case.cu:{line}")
    for report in reports(body, bug, **shape):
        first, *others = errors(report)
        assert re.search(expected, str(first).partition("\n")[0]), report
        assert len(others) <= 1, report


EPILOGUE = r"""__shared__ __align__(128) int staged[2][64];
int id = 1 + TID / 64, t = TID % 64;
#define MEET(id) asm volatile("bar.sync %0, 64;" :: "r"(id) : "memory")
_Pragma("unroll 1") for (int chunk = 0; chunk < 2; ++chunk) {
  if (t == 0) { if (broken == 1) RUN("cp.async.bulk.wait_group.read 1"); else RUN("cp.async.bulk.wait_group.read 0"); }
  MEET(id);
  staged[id - 1][t] = chunk; RUN("fence.proxy.async");
  if (broken == 2) __syncwarp(); else MEET(id);
  if (t == 0) asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256; cp.async.bulk.commit_group;" :: "l"(out + 64 * (2 * chunk + id - 1)), "r"(SHARED(staged[id - 1])) : "memory"); }
RUN("cp.async.bulk.wait_group 0");"""  # fmt: skip


@pytest.mark.parametrize("bug, names", [(1, "the wait at case.cu:5 leaves"), (2, "case.cu:[68]")])
def test_a_race_in_an_epilogue_names_the_wait_or_the_barrier_that_falls_short(bug, names):
    assert not any(report.findings for report in reports(EPILOGUE, block=128, seeds=4))
    for report in reports(EPILOGUE, bug, block=128, seeds=4):
        assert re.search(names, errors(report)[0].message), report


def test_a_missing_barrier_after_the_inits_is_one_error():
    body, shape = KERNELS["multicast"]
    body = body.replace('RUN("fence.proxy.async"); CLUSTER_SYNC;', "if (TID) __nanosleep(9999);")
    (report,) = reports(
        body.replace("full + s, 1);", 'full + s, 1); RUN("fence.proxy.async");'), seeds=1, **shape
    )
    (race,) = [finding for finding in errors(report) if finding.rule == "mbarrier-init-race"]
    assert race.effects


def test_a_budget_of_registers_is_given_in_numbers():
    body, shape = KERNELS["hopper"]
    (finding,) = reports(body, 9, seeds=1, **shape)[0].findings
    assert "ask for 66560 in all, and it began with 64512" in finding.message


def test_a_folded_effect_is_still_listed_and_a_race_in_global_memory_is_none():
    body, shape = KERNELS["hopper"]
    (report,) = reports(body + "\nflag[0] = TID;", 14, seeds=1, **shape)
    cause, other = report.findings
    assert cause.effects and all(f"leads to: {e.rule} at " in str(cause) for e in cause.effects)
    assert other.location.line == body.count("\n") + 2 and not other.effects


def test_both_directions_of_a_race_of_two_lines_are_one_error():
    body = r"""_Pragma("unroll 1") for (int i = 0; i < 4; ++i) {
    PUT("st", data + TID, i + 1); __nanosleep(999);
    out[TID] += GET("ld", data + (TID ^ 32)); __nanosleep(999); }
    PUT("st", flag, TID);"""
    for report in reports(body, seeds=2):
        race, other = sorted(errors(report), key=lambda finding: finding.location.line)
        assert sorted(each.location.line for each in (race, *race.effects)) == [2, 3]
        assert other.location.line == 4 and not other.effects
