"""The lanes of a load or store are checked together, with the verdicts of one lane at a time."""

import itertools
import warnings

import numpy as np
import pytest

from tirx_sync import SyncError, sim

THREADS, BYTES, IDLE = 64, 2048, -1
HEADER = ".version 8.0\n.target sm_90\n.address_size 64\n"
OPERANDS = {2: ("b16", "%h"), 4: ("b32", "%v"), 16: ("v4.b32", "{%v, %v, %v, %v}")}
RESULTS = {2: "%h", 4: "%a", 16: "{%a, %b, %c, %d}"}


def kernel(space, steps):
    """Each step is a load or a store at each thread's offset in a table, and perhaps a barrier."""
    body = ""
    for index, (stores, size, barrier) in enumerate(steps):
        kind, value = OPERANDS[size]
        access = f"st.{space}.{kind} [%at], {value}"
        if not stores:
            access = f"ld.{space}.{kind} {RESULTS[size]}, [%at]"
        body += f"""
        ld.global.s32 %at, [%table + {4 * THREADS * index}]; setp.ge.s64 %p, %at, 0;
        add.s64 %at, %at, %base; add.u32 %v, %t, {1 + THREADS * index}; cvt.u16.u32 %h, %v;
        mul.lo.u32 %v, %v, 0x10001; @%p {access};
        cvt.u32.u16 %v, %h; xor.b32 %sum, %sum, %v; xor.b32 %sum, %sum, %a; xor.b32 %sum, %sum, %b;
        xor.b32 %sum, %sum, %c; xor.b32 %sum, %sum, %d; {"bar.sync 0;" * barrier}"""
    base = "mov.u64 %base, tile" if space == "shared" else "ld.param.u64 %base, [memory]"
    return f"""{HEADER}.visible .entry k(.param .u64 memory, .param .u64 table, .param .u64 sums) {{
        .shared .align 16 .b8 tile[{BYTES}];
        .reg .b64 %at, %base, %table; .reg .b32 %t, %v, %a, %b, %c, %d, %sum; .reg .b16 %h;
        .reg .pred %p; mov.u32 %t, %tid.x; ld.param.u64 %table, [table];
        mad.wide.u32 %table, %t, 4, %table; {base}; {body}
        ld.param.u64 %at, [sums]; mad.wide.u32 %at, %t, 4, %at;
        st.global.b32 [%at], %sum; ret; }}"""


def draw_offsets(rng, size):
    thread = np.arange(THREADS)
    patterns = [thread, thread, thread + 1, thread ^ 5, thread * 2, thread // 4, thread % 16]
    offsets = patterns[rng.integers(len(patterns))] * size + rng.choice([0, 0, 496, 1024])
    active = [thread >= 0, thread >= 0, thread < 40, rng.random(THREADS) < 0.1][rng.integers(4)]
    return np.where(active & (offsets + size <= BYTES), offsets, IDLE)


def model(steps, table):
    """Whether two threads race, and else what memory holds at the end."""
    memory, interval = np.zeros(BYTES // 2, "uint16"), {}
    for index, ((stores, size, barrier), offsets) in enumerate(zip(steps, table, strict=True)):
        for thread in np.flatnonzero(offsets != IDLE):
            for half in range(offsets[thread] // 2, (offsets[thread] + size) // 2):
                earlier = interval.setdefault(half, set())
                if any(other != thread and (stores or wrote) for other, wrote in earlier):
                    return True, None
                earlier.add((thread, stores))
                if stores:
                    memory[half] = 1 + THREADS * index + thread
        if barrier:
            interval.clear()
    return False, memory


@pytest.mark.parametrize("space", ["global", "shared"])
def test_random_accesses_race_exactly_when_two_threads_do(space):
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(400):
        sizes = rng.choice(list(OPERANDS), 2)
        steps = [(rng.random() < 0.4, rng.choice(sizes), rng.random() < 0.6) for _ in range(4)]
        table = np.array([draw_offsets(rng, size) for _, size, _ in steps], "int32")
        races, expected = model(steps, table)
        memory, sums = np.zeros(BYTES // 2, "uint16"), np.zeros(THREADS, "uint32")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            report = sim.run_ptx(
                kernel(space, steps), memory, table, sums, grid=1, block=THREADS, strict=False
            )
        assert any(finding.rule == "data-race" for finding in report.findings) == races, steps
        if space == "global" and not races:
            np.testing.assert_array_equal(memory, expected)
        verdicts.append(races)
    assert 100 < sum(verdicts) < 300


@pytest.mark.parametrize(
    ("space", "fault"),
    list(itertools.product(["global", "shared"], [(BYTES, "out-of"), (2, "mis")])),
)
def test_a_fault_names_the_first_lane_that_has_one(space, fault):
    table = 4 * np.arange(THREADS, dtype="int32")
    table[[13, 20]] = fault[0]
    arrays = np.zeros(BYTES, "uint8"), table, np.zeros(THREADS, "uint32")
    with pytest.raises(SyncError, match=r"thread \(13, 0, 0\)") as error:
        sim.run_ptx(kernel(space, [(True, 4, False)]), *arrays, grid=1, block=THREADS)
    assert error.value.findings[-1].rule.startswith(fault[1])


@pytest.mark.parametrize("late", [None, 7, 150])
def test_a_warp_learns_what_each_lane_acquired_from_its_own_counter(late):
    """The last CTA reads what its neighbouring lanes' predecessors wrote. One may write late."""
    ctas = 200
    ptx = f"""{HEADER}.visible .entry k(.param .u64 data, .param .u64 counts, .param .u32 late) {{
        .reg .b64 %data, %at, %count; .reg .b32 %t, %i, %ticket, %v, %sum; .reg .pred %p, %late;
        ld.param.u64 %data, [data]; ld.param.u64 %count, [counts]; ld.param.u32 %v, [late];
        mov.u32 %t, %tid.x; mad.lo.u32 %i, %ctaid.x, 32, %t; setp.eq.u32 %late, %i, %v;
        mad.wide.u32 %at, %i, 4, %data; mad.wide.u32 %count, %t, 4, %count;
        @!%late st.global.b32 [%at], 1;
        atom.acq_rel.gpu.global.add.u32 %ticket, [%count], 1;
        @%late st.global.b32 [%at], 1;
        bar.sync 0; setp.ne.u32 %p, %ticket, {ctas - 1}; @%p bra done;
        xor.b32 %i, %t, 1; mov.u32 %sum, 0;
        next: mad.wide.u32 %at, %i, 4, %data; ld.global.b32 %v, [%at]; add.u32 %sum, %sum, %v;
        add.u32 %i, %i, 32; setp.lt.u32 %p, %i, {32 * ctas}; @%p bra next;
        st.global.b32 [%count + 128], %sum;
        done: ret; }}"""
    data, counts = np.zeros(32 * ctas, "int32"), np.zeros(64, "int32")
    if late is None:
        assert sim.run_ptx(ptx, data, counts, -1, grid=ctas, block=32).findings == []
        assert (counts == ctas).all()
    else:
        with pytest.raises(SyncError, match=rf"thread \(5, 0, 0\) of block \({late}, 0, 0\)"):
            sim.run_ptx(ptx, data, counts, 32 * late + 5, grid=ctas, block=32)


@pytest.mark.parametrize("max_memory", [2 << 20, 1 << 30], ids=["entered early", "still pending"])
def test_a_write_races_with_the_first_of_many_reads(max_memory):
    ptx = f"""{HEADER}.visible .entry k(.param .u64 memory, .param .u64 sums) {{
        .reg .b64 %base, %at; .reg .b32 %t, %v, %n, %sum; .reg .pred %p;
        mov.u32 %t, %tid.x; ld.param.u64 %base, [memory]; mad.wide.u32 %at, %t, 8, %base;
        mov.u32 %n, 0; mov.u32 %sum, 0;
    READ:
        ld.global.b32 %v, [%at]; add.u32 %sum, %sum, %v; add.s64 %at, %at, 256;
        add.u32 %n, %n, 1; setp.lt.u32 %p, %n, 1000; @%p bra READ;
        ld.param.u64 %at, [sums]; mad.wide.u32 %at, %t, 4, %at; st.global.b32 [%at], %sum;
        setp.eq.u32 %p, %t, 0; @%p st.global.b32 [%base + 8], 1; ret; }}"""
    arrays = np.zeros(64 * 1000, "uint32"), np.zeros(32, "uint32")
    with pytest.raises(SyncError, match=r"thread \(1, 0, 0\)[^$]*data-race"):
        sim.run_ptx(ptx, *arrays, grid=1, block=32, max_memory=max_memory)
