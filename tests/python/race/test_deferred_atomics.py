"""Atomics that only accumulate are entered late, with the verdicts of entering them at once.

They are put off only on a buffer that nothing else has touched. So each program runs twice on one
schedule: with its counters in a buffer of their own, and in the buffer of a table that it reads.
"""

import warnings

import numpy as np

from tirx_sync import sim

CTAS, THREADS, WORDS, IDLE = 3, 64, 8, -1
SEMANTICS = ["acq_rel"] * 8 + ["release", "acquire", "relaxed"]
ACCESSES = {
    "store": "add.s64 %at, %at, %data; @%p st.global.b32 [%at], %t;",
    "load": "add.s64 %at, %at, %data; @%p ld.global.b32 %v, [%at]; add.u32 %sum, %sum, %v;",
    "reset": "add.s64 %at, %at, %counters; @%p st.global.b32 [%at], %t;",
    "peek": "add.s64 %at, %at, %counters; @%p ld.global.b32 %v, [%at]; add.u32 %sum, %sum, %v;",
    "share": "add.s64 %at, %at, %tile; @%p st.shared.b32 [%at], %t;",
    "take": "add.s64 %at, %at, %tile; @%p ld.shared.b32 %v, [%at]; add.u32 %sum, %sum, %v;",
    "barrier": "bar.sync 0;",
    **{
        sem: f"add.s64 %at, %at, %counters; @%p atom.global.{sem}.gpu.add.u32 %unused, [%at], 1;"
        for sem in SEMANTICS
    },
}


def kernel(steps):
    """Each step is at each thread's offset in a table. Threads that loaded store their sum."""
    body = "\n".join(
        f"ld.global.s32 %at, [%table + {4 * CTAS * THREADS * index}]; setp.ge.s64 %p, %at, 0;"
        + ACCESSES[step]
        for index, step in enumerate(steps)
    )
    return f""".version 8.0\n.target sm_90\n.address_size 64
    .visible .entry k(.param .u64 data, .param .u64 counters, .param .u64 table,
                      .param .u64 sums) {{
        .reg .b64 %at, %data, %counters, %table, %tile; .reg .b32 %t, %v, %sum, %unused;
        .reg .pred %p; .shared .align 4 .b32 tile[{WORDS}]; mov.u64 %tile, tile;
        ld.param.u64 %data, [data]; ld.param.u64 %counters, [counters];
        ld.param.u64 %table, [table];
        mov.u32 %t, %ctaid.x; mov.u32 %v, %tid.x; mad.lo.u32 %t, %t, {THREADS}, %v;
        mad.wide.u32 %table, %t, 4, %table; add.s64 %table, %table, {4 * WORDS};
        mov.u32 %v, 0; mov.u32 %sum, 0;
        {body}
        ld.param.u64 %at, [sums]; mad.wide.u32 %at, %t, 4, %at; setp.ne.u32 %p, %sum, 0;
        @%p st.global.b32 [%at], %sum; ret; }}"""


def draw_hand_over(rng):
    """One thread stores a word and another loads it, with a chain of edges that may be broken."""
    steps, rows = [], []

    def add(step, thread=None, word=0, others=0.0):
        row = np.where(rng.random(CTAS * THREADS) < others, rng.integers(WORDS, size=192), IDLE)
        if thread is not None:
            row[thread] = word
        steps.append(step)
        rows.append(np.where(row == IDLE, IDLE, 4 * row))

    thread = rng.integers(CTAS * THREADS)
    home, shared = thread // THREADS * THREADS, rng.random() < 0.3
    add("share" if shared else "store", thread)
    for word in range(rng.integers(1, 3)):
        if rng.random() < 0.5:
            add("barrier")
            thread = thread // THREADS * THREADS + rng.integers(THREADS)
        add(rng.choice(SEMANTICS), thread, word, others=rng.choice([0, 0.05]))
        thread = home + rng.integers(THREADS) if shared else rng.integers(CTAS * THREADS)
        add(rng.choice(SEMANTICS), thread, word)
        if rng.random() < 0.5:  # An access that needs no edge, while some are put off.
            add(rng.choice(["store", "share"]), thread, word + 1)
    if rng.random() < 0.5:
        add("barrier")
        thread = thread // THREADS * THREADS + rng.integers(THREADS)
    add("take" if shared else rng.choice(["load"] * 4 + ["store", "peek"]), thread)
    return steps, np.array(rows, "int32")


def findings(launches, deferred):
    """`launches` are programs, each with its table and the number of its stream."""
    size = max(table.size for _, table, _ in launches) + WORDS
    tables = np.zeros(size * len(launches), "int32")
    counters = np.zeros(WORDS, "int32") if deferred else tables[:WORDS]
    data, machine = np.zeros(WORDS, "int32"), sim.Machine(strict=False)
    streams = [machine.stream(), machine.stream()]
    for index, (_, table, _) in enumerate(launches):
        tables[index * size + WORDS :][: table.size] = table.ravel()
    machine.address(tables)
    for index, (steps, _, stream) in enumerate(launches):
        arrays = data, counters, tables[index * size :], np.zeros(CTAS * THREADS, "int32")
        machine.launch_ptx(kernel(steps), *arrays, grid=CTAS, block=THREADS, stream=streams[stream])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        report = machine.synchronize()
    return sorted((finding.rule, finding.kind) for finding in report.findings)


def test_deferred_atomics_order_what_atomics_entered_at_once_do():
    rng, silent = np.random.default_rng(0), 0
    for _ in range(300):
        launches = [(*draw_hand_over(rng), 0)]
        found = findings(launches, deferred=True)
        assert found == findings(launches, deferred=False), launches[0][0]
        silent += not found
    assert 30 < silent < 270


def one_step(step, thread, stream):
    table = np.full((1, CTAS * THREADS), IDLE, "int32")
    table[0, thread] = 0
    return [step], table, stream


def test_a_launch_in_no_order_races_with_deferred_atomics():
    for step in "peek", "reset":
        assert not findings([one_step("acq_rel", 3, 0), one_step(step, 70, 0)], deferred=True)
        found = findings([one_step("acq_rel", 3, 0), one_step(step, 70, 1)], deferred=True)
        assert [rule for rule, _ in found] == ["data-race"]


def test_a_race_is_explained_with_the_signal_that_was_put_off():
    table = np.full((3, CTAS * THREADS), IDLE, "int32")
    table[0, THREADS] = table[1, THREADS] = table[2, 3] = 0  # The second CTA runs first.
    launches = [(["store", "release", "load"], table, 0)]
    for deferred in True, False:
        assert findings(launches, deferred) == [("data-race", "data-race/short-chain")]


def test_deferred_atomics_keep_their_order_among_later_launches():
    rng, silent = np.random.default_rng(1), 0
    for _ in range(150):
        steps = rng.choice(["acq_rel", "acq_rel", "reset", "peek", "store", "load"], 5)
        launches = [one_step(step, rng.integers(4), int(rng.random() < 0.2)) for step in steps]
        found = findings(launches, deferred=True)
        assert found == findings(launches, deferred=False), steps
        silent += not found
    assert 20 < silent < 130
