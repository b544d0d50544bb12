"""Hundreds of CTAs signal one another at random. A read races unless a path leads to it.

The oracle's programs have too few warps to fill a vector clock's list, and so to reach its tree.
"""

import re

import numpy as np
import pytest

from tirx_sync import sim

CTAS, THREADS, ROUNDS, COUNTERS, WAITS = 200, 64, 6, 80, 2
RACES = 8  # A run lists no more.


def draw_graph(rng):
    """Each round, a CTA writes a row, arrives at one counter, and waits for all arrivals at others.

    Returns that plan, and ``known[round, a, b]``: the last of b's rows that is then ordered before
    a, or -1.
    """
    plan = np.zeros((ROUNDS, CTAS, 1 + 2 * WAITS), np.uint32)
    known = np.zeros((ROUNDS, CTAS, CTAS), int)
    now = np.full((CTAS, CTAS), -1)
    for step in range(ROUNDS):
        np.fill_diagonal(now, step)
        # Cubes make a few counters popular, like a grid's barrier, and leave most to one or two.
        arrives = (rng.random(CTAS) ** 3 * COUNTERS).astype(int)
        waits = rng.integers(COUNTERS, size=(CTAS, WAITS))
        released = np.array([now[arrives == c].max(0, initial=-1) for c in range(COUNTERS)])
        known[step] = now = np.maximum(now, released[waits].max(1))
        plan[step, :, 0] = step * COUNTERS + arrives
        plan[step, :, 1::2] = step * COUNTERS + waits
        plan[step, :, 2::2] = np.bincount(arrives, minlength=COUNTERS)[waits]
    return plan, known


def cell(step, cta, thread):
    return (step * CTAS + cta) * THREADS + thread


def draw_ordered_reads(rng, known):
    """For each thread in each round, a cell of the last row that it may read of some CTA."""
    reads = np.zeros((ROUNDS, CTAS, THREADS), np.uint32)
    for step, cta in np.ndindex(ROUNDS, CTAS):
        writers = rng.choice(np.flatnonzero(known[step, cta] >= 0), THREADS)
        reads[step, cta] = cell(known[step, cta, writers], writers, rng.permutation(THREADS))
    return reads


def draw_racy_reads(rng, known):
    """Maps a cell of the first row that a reader may not read to that reader's own cell."""
    steps, readers, writers = np.nonzero(known < np.arange(ROUNDS)[:, None, None])
    races = {}
    for i in rng.choice(len(steps), RACES):
        step, reader, writer = steps[i], readers[i], writers[i]
        target = cell(known[step, reader, writer] + 1, writer, rng.integers(THREADS))
        races[int(target)] = cell(step, reader, rng.integers(THREADS))
    return races


def run(plan, reads, races, seed):
    """Returns the cells on which races are reported."""
    waits = "".join(
        f"""ld.global.u32 %x, [%step+{4 + 8 * i}]; ld.global.u32 %goal, [%step+{8 + 8 * i}];
        mad.wide.u32 %at, %x, 4, %counters;
        WAIT{i}: ld.acquire.gpu.u32 %x, [%at]; setp.ne.u32 %p, %x, %goal; @%p bra WAIT{i};\n"""
        for i in range(WAITS)
    )
    # A relaxed flag makes the read the later access, so that each race has a line of its own.
    racy_reads = "".join(
        f"""setp.ne.u32 %p, %own, {reader}; @%p bra SKIP{target};
        LATE{target}: ld.relaxed.gpu.u32 %x, [%written+{4 * (target // THREADS)}];
        setp.eq.u32 %p, %x, 0; @%p bra LATE{target};
        ld.global.u32 %x, [%cells+{4 * target}]; add.u32 %sum, %sum, %x; SKIP{target}:\n"""
        for target, reader in races.items()
    )
    arrays = {
        "plan": plan,
        "reads": reads,
        "cells": np.zeros(reads.size, np.uint32),
        "counters": np.zeros(ROUNDS * COUNTERS, np.uint32),
        "written": np.zeros(ROUNDS * CTAS, np.uint32),
        "sums": np.zeros(CTAS * THREADS, np.uint32),
    }
    ptx = f""".version 8.0\n.target sm_90\n.address_size 64
    .visible .entry k({", ".join(f".param .u64 {name}" for name in arrays)}) {{
        {"".join(f".reg .b64 %{name}; ld.param.u64 %{name}, [{name}];" for name in arrays)}
        .reg .b64 %at, %step; .reg .b32 %t, %row, %own, %x, %goal, %sum; .reg .pred %p;
        mov.u32 %t, %tid.x; mov.u32 %row, %ctaid.x; mov.u32 %sum, 0;
        mad.lo.u32 %own, %row, {THREADS}, %t; mad.wide.u32 %sums, %own, 4, %sums;
      ROUND:
        mad.lo.u32 %own, %row, {THREADS}, %t;
        mad.wide.u32 %at, %own, 4, %cells; st.global.u32 [%at], %own;
        bar.sync 0; setp.ne.u32 %p, %t, 0; @%p bra READ;
        mad.wide.u32 %at, %row, 4, %written; st.relaxed.gpu.u32 [%at], 1;
        mad.wide.u32 %step, %row, {plan.strides[1]}, %plan; ld.global.u32 %x, [%step];
        mad.wide.u32 %at, %x, 4, %counters; red.release.gpu.add.u32 [%at], 1;
        {waits}
      READ:
        bar.sync 0; mad.wide.u32 %at, %own, 4, %reads; ld.global.u32 %x, [%at];
        mad.wide.u32 %at, %x, 4, %cells; ld.global.u32 %x, [%at]; add.u32 %sum, %sum, %x;
        {racy_reads}
        add.u32 %row, %row, {CTAS}; setp.lt.u32 %p, %row, {ROUNDS * CTAS}; @%p bra ROUND;
        st.global.u32 [%sums], %sum; ret; }}"""
    report = sim.run_ptx(ptx, *arrays.values(), grid=CTAS, block=THREADS, seed=seed, strict=False)
    assert all(finding.rule == "data-race" for finding in report.findings), report.findings
    return {int(re.search(r"cells\[(\d+)\]", finding.message)[1]) for finding in report.findings}


@pytest.mark.filterwarnings("ignore::tirx_sync.SyncWarning")
@pytest.mark.parametrize("seed", range(12))
def test_the_races_are_the_reads_that_no_path_leads_to(seed):
    rng = np.random.default_rng(seed)
    plan, known = draw_graph(rng)
    reads, races = draw_ordered_reads(rng, known), draw_racy_reads(rng, known)
    assert run(plan, reads, {}, seed) == set()
    assert run(plan, reads, races, seed) == set(races)
