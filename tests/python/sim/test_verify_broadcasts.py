"""Polling loops in which one thread polls, and shares what it reads with its block."""

import numpy as np
import pytest

from support.searching import SIGNAL, rules, verify
from support.snippet import only
from tirx_sync import sim
from tirx_sync.sim.search import verification


@pytest.fixture(autouse=True)
def search_alone(monkeypatch):
    monkeypatch.setattr(verification, "_SAMPLES", 0)


@pytest.mark.parametrize(
    ("arrive", "poll", "verdict"),
    [
        ("release", "acquire", "proved"),
        ("acq_rel", "acq_rel", "proved"),
        ("relaxed", "acquire", "faulty"),
        ("release", "relaxed", "faulty"),
    ],
)
def test_a_grid_barrier_in_triton_is_one_wait(arrive, poll, verdict):
    triton = pytest.importorskip("triton", "3.9")
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def rotate(rows, count, ARRIVE: tl.constexpr, POLL: tl.constexpr):
        block, blocks, columns = tl.program_id(0), tl.num_programs(0), tl.arange(0, 128)
        row = tl.load(rows + 128 * block + columns)
        for phase in range(1, 5):
            tl.debug_barrier()
            tl.atomic_add(count, 1, sem=ARRIVE)
            while tl.atomic_add(count, 0, sem=POLL) < phase * blocks:
                pass
            if phase % 2:
                tl.store(rows + 128 * ((block + 1) % blocks) + columns, row)
            else:
                row = tl.load(rows + 128 * block + columns)

    signature = {"rows": "*i32", "count": "*i32", "ARRIVE": "constexpr", "POLL": "constexpr"}
    source = triton.compiler.ASTSource(rotate, signature, {"ARRIVE": arrive, "POLL": poll})
    kernel = triton.compile(source, GPUTarget("cuda", 90, 32))
    before = np.arange(16 * 128, dtype="int32").reshape(16, 128)

    def scenario(machine):
        rows, count = before.copy(), np.zeros(1, "int32")
        shape = {"grid": 16, "block": 128, "smem": kernel.metadata.shared}
        machine.launch_ptx(kernel.asm["ptx"], rows, count, None, None, **shape)
        machine.synchronize()
        assert (rows == np.roll(before, 2, 0)).all()

    report = sim.verify(scenario, progress=False, schedules=5)
    assert report.verdict == verdict, report


def await_together(count="1", polls="%first", top="bar.sync 0;", bottom=""):
    return f"""{{ again: {top} mov.u32 %r1, 0; @{polls} ld.acquire.gpu.u32 %r1, [%memory+8];
    @{polls} st.shared.u32 [words], %r1; bar.sync 0; ld.shared.u32 %r2, [words];
    {bottom} setp.lt.u32 %p0, %r2, {count}; @%p0 bra again; }}"""


def search(waiter, signals=1, check=lambda results, memory: True):
    body = only("eq %block, 0", "@%first " + SIGNAL) * signals + only("eq %block, 1", waiter)
    return verify(body, check, grid=2, block=2)


@pytest.mark.parametrize("use", ["mov.u32 %result, %r2;", "ld.shared.u32 %result, [words];"])
def test_each_value_that_passes_is_tried_if_it_is_used(use):
    seen = set()
    report = search(await_together() + use, 3, lambda results, _: not seen.add(results[3]))
    assert (report.verdict, seen) == ("proved", {1, 2, 3})


@pytest.mark.parametrize(
    "waiter",
    [
        await_together(top=""),
        "xor.b32 %r3, %thread, 1;" + await_together(count="%r3") + only("eq %r2, 0", "trap;"),
        "setp.eq.u32 %p1, 0, 0;" + await_together(polls="%p1"),
        "mov.u32 %r3, 0;"
        + await_together(top="bar.sync 0; add.u32 %r3, %r3, 1;")
        + only("gt %r3, 1", "trap;"),
    ],
    ids=["one barrier", "two tests", "two polls", "a count of attempts"],
)
def test_a_fault_that_only_a_failed_attempt_shows_is_found(waiter):
    assert search(waiter).verdict == "faulty"


@pytest.mark.parametrize(
    ("top", "bottom", "verdict"), [("bar.sync 0;", "", "proved"), ("", "bar.sync 0;", "faulty")]
)
def test_a_failed_attempt_does_not_acquire_the_shared_word(top, bottom, verdict):
    """Only the attempt that passes follows thread 32's store, unless a barrier comes first."""
    body = only("eq %thread, 32", "st.shared.u32 [words], 1;" + SIGNAL)
    assert verify(body + await_together(top=top, bottom=bottom), block=33).verdict == verdict


def test_a_failed_attempt_stores_elsewhere_if_the_value_is_the_address():
    send = "mov.u32 %r1, words; @%first st.release.gpu.u32 [%memory+8], %r1;"
    wait = await_together().replace("st.shared.u32 [words]", "st.shared.u32 [%r1]")
    body = only("eq %block, 0", send) + only("eq %block, 1", wait)
    assert rules(verify(body, grid=2, block=2)) == ("faulty", ["out-of-bounds"])


def test_a_warp_that_leaves_after_a_failed_attempt_may_end_the_wait():
    body = "xor.b32 %r3, %warp, 1;" + await_together(count="%r3") + only("eq %warp, 1", SIGNAL)
    assert verify(body, block=33).verdict == "proved"


def test_a_block_that_waits_in_vain_hangs():
    assert rules(search(await_together(count="2"))) == ("faulty", ["deadlock"])


def test_a_poller_that_passes_and_loads_another_word_hangs():
    body = f"@%first st.shared.u32 [words+4], 0; @%first {SIGNAL}"
    body += await_together().replace("%r2, [words]", "%r2, [words+4]")
    assert rules(verify(body, block=2, max_steps=5000)) == ("faulty", ["deadlock"])
