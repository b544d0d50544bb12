"""The rules of wgmma. Its arithmetic and layouts are in test_tensor_recording.py."""

import numpy as np
import pytest

from support import snippet
from support.snippet import only, repeat
from tirx_sync import SyncError, sim
from tirx_sync.toolchain.nvidia import compile_ptx

# Shared memory and %a0-3 hold ones, so each wgmma adds 16 to its accumulators.
SETUP = """.shared .align 128 .b32 tile[128]; .reg .b32 %a<4>, %c<8>, %copy<4>; .reg .b64 %tile;
mov.u32 %r0, tile; cvt.u64.u32 %tile, %r0; shr.u64 %tile, %tile, 4; or.b64 %tile, %tile, 0x80000;
mad.lo.u32 %r0, %thread, 4, %r0; setp.lt.u32 %p0, %thread, 128;
@%p0 st.shared.b32 [%r0], 0x3C003C00; fence.proxy.async; bar.sync 0;
mov.v4.b32 {%a0, %a1, %a2, %a3}, {0x3C003C00, 0x3C003C00, 0x3C003C00, 0x3C003C00};
mov.v4.b32 {%c0, %c1, %c2, %c3}, {0, 0, 0, 0}; mov.v4.b32 {%c4, %c5, %c6, %c7}, {0, 0, 0, 0};
"""
A, FIRST, SECOND = "{%a0, %a1, %a2, %a3}", "{%c0, %c1, %c2, %c3}", "{%c4, %c5, %c6, %c7}"
COPY, BOTH = "{%copy0, %copy1, %copy2, %copy3}", f"{FIRST[:-1]}, {SECOND[1:]}"
FENCE, COMMIT = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"
USE = "cvt.rni.u32.f32 %result, %c0;"
DOUBLE = "add.f32 %c0, %c0, %c0;"
OVERWRITE_A = "xor.b32 %a0, %a0, %result;"


def mma(d=FIRST, a=A, b="%tile", n=8):
    return f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.f16.f16 {d}, {a}, {b}, 1, 1, 1, 0;"


def wait(keep=0):
    return f"wgmma.wait_group.sync.aligned {keep};"


def move(to, source):
    return f"mov.v4.b32 {to}, {source};"


FINISH = COMMIT + wait()
WHOLE = FENCE + mma() + FINISH


def run(body, block=128, **options):
    return snippet.run(SETUP + body, block=block, arch="sm_90a", **options)


def fault(rule, body, block=128, **options):
    return snippet.fault(rule, SETUP + body, block=block, arch="sm_90a", **options).message


SOUND = {
    "a chain needs one fence": (FENCE + repeat(3, mma() + FINISH), 48),
    "a wait leaves the latest group": (
        FENCE + mma() + COMMIT + mma(SECOND) + COMMIT + wait(1) + DOUBLE + wait(),
        32,
    ),
    "an empty group counts": (FENCE + mma() + COMMIT + COMMIT + wait(1), 16),
    "a fence orders a change": (WHOLE + DOUBLE + WHOLE, 48),
    "a fence orders another shape": (FENCE + mma() + FENCE + mma(BOTH, n=16) + FINISH, 32),
    "two wgmmas share A": (FENCE + mma() + mma(SECOND) + FINISH + OVERWRITE_A, 16),
    "copies are made in flight": (
        repeat(3, FENCE + move(COPY, FIRST) + mma(COPY) + COMMIT + move(FIRST, COPY) + wait(1))
        + wait(),
        48,
    ),
    "halves are split and joined in flight": (
        ".reg .b16 %h<2>;"
        + FENCE
        + mma(SECOND)
        + "mov.b32 {%h0, %h1}, %c4; mov.b32 %c0, {%h0, %h1};"
        + FINISH,
        16,
    ),
    "a constant is placed after the fence": (
        FENCE + "mov.b32 %c0, 0f3F800000;" + mma() + FINISH,
        17,
    ),
    "a constant A is loaded again": (
        repeat(3, "mov.b32 %a0, 0x3C003C00;" + FENCE + mma() + COMMIT + wait(1)) + wait(),
        48,
    ),
    "an unchanged A is copied again": (
        move(COPY, A) + repeat(3, move(A, COPY) + FENCE + mma() + COMMIT + wait(1)) + wait(),
        48,
    ),
    "dead accumulators spoil no other register": (
        FENCE + mma(SECOND) + "mov.b32 %r5, 0f40E00000;" + FINISH + "mov.b32 %c0, %r5;",
        7,
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_code_is_silent_and_right(name):
    body, expected = SOUND[name]
    for seed in range(4):
        assert (run(body + USE, block=256, seed=seed) == expected).all()


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (mma() + COMMIT + USE, "reads an accumulator"),
        (mma() + wait() + USE, "neither committed"),
        (mma() + COMMIT + wait(1) + USE, "no wgmma.wait_group has covered"),
        (mma() + COMMIT + mma() + COMMIT + wait(1) + USE, "reads an accumulator"),
        (mma() + "cvt.rn.f32.u32 %c3, %lane;", "writes an accumulator"),
        (mma() + "mov.b32 %c3, 0;", "writes an accumulator"),
        (mma() + "st.global.b32 [%slot], %c2;", "reads an accumulator"),
        (mma(SECOND) + move(FIRST, SECOND) + USE, "reads an accumulator"),
        (mma() + COMMIT + "mov.b32 %a1, 0;", "writes a register of A"),
        (mma() + COMMIT + "ld.shared.b32 %a1, [tile];", "writes a register of A"),
        (mma() + "ld.shared.b32 %r1, [tile]; mov.b32 %a1, %r1;", "writes a register of A"),
        (mma() + COMMIT + "xor.b32 %result, %a1, 1;", "reads a register of A"),
        (mma() + FENCE + mma(SECOND, a=FIRST), "reads an accumulator"),
        (mma() + FENCE + mma(A, a=SECOND), "writes a register of A"),
    ],
)
def test_registers_belong_to_a_wgmma_until_its_wait(body, text):
    for seed in range(4):
        assert text in fault("wgmma-wait", FENCE + body + FINISH, seed=seed)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (mma(), "first wgmma"),
        (FENCE + DOUBLE + mma(), "add.f32 at PTX line"),
        (FENCE + DOUBLE + move(COPY, FIRST) + mma(COPY), "add.f32 at PTX line"),
        (WHOLE + DOUBLE + mma(), "wrote one of its accumulators"),
        (WHOLE + "mov.b32 %c0, 0;" + mma(), "wrote one of its accumulators"),
        (WHOLE + USE + mma(), "read one of its accumulators"),
        (WHOLE + USE + move(COPY, FIRST) + mma(COPY), "read one of its accumulators"),
        (WHOLE + OVERWRITE_A + mma(), "wrote a register of its A"),
        (FENCE + mma() + mma(BOTH, n=16), "m64n8k16"),
    ],
)
def test_a_fence_must_follow_the_last_access(body, text):
    assert text in fault("wgmma-fence", body + FINISH)


@pytest.mark.parametrize(
    ("body", "block", "text"),
    [
        (WHOLE, 96, "only warps 0-2"),
        (only("ge %warp, 2", WHOLE), 192, "warp"),
        (only("lt %warp, 3", WHOLE), 128, "warp 3 exits without it"),
        (only("lt %thread, 100", WHOLE), 128, "warp"),
        (FENCE + only("ne %warp, 1", mma()) + FINISH, 128, "of the same warpgroup ran"),
        (FENCE + mma() + COMMIT + only("eq %warp, 0", wait()), 128, "exits without it"),
    ],
)
def test_the_whole_warpgroup_must_take_part(body, block, text):
    for seed in range(6):
        assert text in fault("partial-warp", body, block=block, seed=seed)


def test_a_deadlock_names_the_warps_that_never_commit():
    message = fault("deadlock", only("lt %warp, 2", WHOLE) + "bar.sync 0;")
    assert "warps 2-3 to commit the same wgmma group" in message


@pytest.mark.parametrize("offset", ["%warp", "%lane"])
def test_a_warpgroup_has_one_descriptor(offset):
    body = f"cvt.u64.u32 %d0, {offset}; add.u64 %d0, %d0, %tile;" + FENCE + mma(b="%d0") + FINISH
    assert "its matrix descriptor is" in fault("mma-descriptor", body)


@pytest.mark.parametrize("index", ["%warp", "%lane"])
def test_a_warpgroup_has_one_scale_d(index):
    body = f"setp.ne.u32 %p1, {index}, 2;" + FENCE + mma().replace("1, 1, 1", "%p1, 1, 1") + FINISH
    assert "scale-d" in fault("mma-descriptor", body)


def test_a_tile_must_lie_in_shared_memory():
    fault("out-of-bounds", "add.u64 %d0, %tile, 1000;" + FENCE + mma(b="%d0") + FINISH)


def test_shared_memory_is_read_until_the_wait():
    overwrite = "bar.sync 0; st.shared.b32 [%r0], 0;"
    assert (run(WHOLE + overwrite + USE) == 16).all()
    for seed in range(6):
        fault("data-race", FENCE + mma() + COMMIT + overwrite + wait(), seed=seed)


@pytest.mark.parametrize("ordered", [True, False])
def test_each_wgmma_of_one_source_line_has_its_own_place_in_the_order(ordered):
    write = only("eq %thread, 128", "st.shared.b32 [tile+256], 0x3C003C00; fence.proxy.async;")
    between, after = ("bar.sync 0;", "") if ordered else ("", "bar.sync 0;")
    chain = "\n.loc 1 7 0\n" + mma() + between + "add.u64 %d0, %tile, 16;" + mma(b="%d0")
    body = write + only("lt %warp, 4", FENCE + chain + after + FINISH)
    body += only("eq %warp, 4", "bar.sync 0;") + USE
    options = {"block": 160, "before": '.file 1 "kernel.py"'}
    for seed in range(6):
        if ordered:
            assert (run(body, seed=seed, **options)[0, :128] == 32).all()
        else:
            assert "tile" in fault("data-race", body, seed=seed, **options)


def test_ordinary_writes_need_a_proxy_fence():
    fault("proxy-fence", "st.shared.b32 [%r0], 0; bar.sync 0;" + WHOLE)


def releases_a_stage(waits):
    prepare = "@%first mbarrier.init.shared.b64 [bars], 1; bar.sync 0;"
    release = "@%first mbarrier.arrive.shared.b64 _, [bars];"
    consume = WHOLE + release if waits else FENCE + mma() + COMMIT + release + wait()
    produce = snippet.wait("bars", 0) + "st.shared.b32 [tile], 0;"
    return prepare + only("lt %warp, 4", consume) + only("eq %thread, 128", produce) + USE


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        (SOUND["a wait leaves the latest group"][0], "proved"),
        (SOUND["copies are made in flight"][0], "proved"),
        (releases_a_stage(True), "proved"),
        (releases_a_stage(False), "faulty"),
    ],
    ids=["two groups", "copies", "a release after the wait", "a release before it"],
)
def test_a_search_of_every_schedule_reaches_a_verdict(body, verdict):
    block = 160 if "mbarrier" in body else 128

    def scenario(machine):
        arrays = np.zeros(block, np.uint32), np.zeros(256, np.uint32)
        ptx = snippet.source(SETUP + body, arch="sm_90a")
        machine.launch_ptx(ptx, *arrays, grid=1, block=block)

    report = sim.verify(scenario, arch="sm_90a", progress=False)
    assert report.verdict == verdict, report


@pytest.mark.parametrize("waits", [True, False])
def test_one_thread_releases_a_stage_for_its_warpgroup(waits):
    body = releases_a_stage(waits)
    for seed in range(6):
        if waits:
            assert (run(body, block=160, seed=seed)[0, :128] == 16).all()
        else:
            fault("data-race", body, block=160, seed=seed)


@pytest.mark.parametrize(
    ("instruction", "text"),
    [
        (mma(n=12), "no such shape"),
        (mma().replace("f32.f16.f16", "f16.bf16.bf16"), "no such types"),
        (mma().replace("n8k16.f32.f16.f16", "n40k32.s32.s8.s8"), "no such shape"),
        (mma().replace("1, 1, 1, 0", "1, 2, 1, 0"), "the scale of A must be 1 or -1, got 2"),
        (mma().replace("k16.f32.f16.f16", "k8.f32.tf32.tf32"), "one too many"),
        (mma(b="%tile, %r1, 2").replace("async", "async.sp").replace("k16", "k32"), "0..1, got 2"),
    ],
)
def test_forms_that_the_isa_lacks_are_refused(instruction, text):
    assert text in fault("unsupported", instruction)


def test_only_hopper_has_it():
    assert "sm_90a" in snippet.fault("unsupported", FENCE, arch="sm_100a").message


def test_sparsity_metadata_must_name_two_places():
    sparse = mma(b="%tile, 0x44444544, 0").replace("async", "async.sp").replace("k16", "k32")
    assert "invalid code 0x5" in fault("mma-metadata", FENCE + sparse + FINISH)


_OVERLAPPED = r"""
#define TIED(d) "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
__device__ void start(float (&d)[4], unsigned long long tile, int keep) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0;"
               "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, p,"
               "1, 1, 0, 0; } wgmma.commit_group.sync.aligned;" : TIED(d) : "l"(tile), "r"(keep));
}
extern "C" __global__ void overlapped(float* out, int steps) {
  __shared__ __align__(128) unsigned ones[128];
  ones[threadIdx.x] = 0x3C003C00;
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  unsigned long long tile = __cvta_generic_to_shared(ones) >> 4 | 8 << 16;
  float scores[4], total[4] = {}, sum = 0;
  for (int i = 0; i < steps; ++i) {
    start(scores, tile, 0);
    start(total, tile, 1);
    asm volatile("wgmma.wait_group.sync.aligned KEEP;" : TIED(scores) :: "memory");
    sum += scores[i & 1 ? 0 : 3];
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" : TIED(total) :: "memory");
  out[threadIdx.x] = sum + total[1];
}"""


@pytest.mark.parametrize("keep", [1, 2])
def test_a_compiled_loop_overlaps_two_accumulators(keep):
    ptx = compile_ptx(_OVERLAPPED.replace("KEEP", str(keep)), "sm_90a")
    out = np.zeros(128, np.float32)
    if keep == 1:
        sim.run_ptx(ptx, out, 7, grid=1, block=128)
        assert (out == 2 * 7 * 16).all()
    else:
        with pytest.raises(SyncError, match="wgmma-wait"):
            sim.run_ptx(ptx, out, 7, grid=1, block=128)
