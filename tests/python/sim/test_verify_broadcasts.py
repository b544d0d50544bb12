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


def await_together(count="1", polls="%first", top="bar.sync 0;"):
    return f"""{{ again: {top} mov.u32 %r1, 0; @{polls} ld.acquire.gpu.u32 %r1, [%memory+8];
    @{polls} st.shared.u32 [words], %r1; bar.sync 0; ld.shared.u32 %r2, [words];
    setp.lt.u32 %p0, %r2, {count}; @%p0 bra again; }}"""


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


def test_a_block_that_waits_in_vain_hangs():
    assert rules(search(await_together(count="2"))) == ("faulty", ["deadlock"])
