"""The detector agrees with causality order computed as a plain graph, on random programs."""

import itertools
import os
import random
from dataclasses import dataclass

import numpy as np

from support.racing import findings

PROGRAMS = int(os.environ.get("TIRX_SYNC_RANDOM_PROGRAMS", "500"))
SCOPES = ["cta", "cluster", "gpu", "sys"]
GPUS, CTAS, CLUSTER, THREADS = 2, 12, 2, 64


@dataclass(frozen=True)
class Thread:
    gpu: int
    cta: int
    index: int

    def distance(self, other):
        if self.gpu != other.gpu:
            return 3
        if self.cta // CLUSTER != other.cta // CLUSTER:
            return 2
        return int(self.cta != other.cta)


class Program:
    """Steps in an order in which they can run, and for each thread the accesses that precede it."""

    def __init__(self, rng):
        self.rng = rng
        places = [(0, 0), (0, 1), (0, rng.randrange(2, CTAS)), (1, rng.randrange(CTAS))]
        candidates = [Thread(*place, index) for place in places for index in (1, 32)]
        self.threads = rng.sample(candidates, rng.randint(2, 5))
        self.code = {thread: [] for thread in candidates}
        self.past = {thread: set() for thread in candidates}
        self.seen, self.fenced = ({t: [set() for _ in SCOPES] for t in candidates} for _ in "sf")
        self.accesses = []
        self.flags = itertools.count(16, 4)
        self.races = False
        holder = rng.choice(self.threads)
        for _ in range(rng.randint(2, 14)):
            if rng.random() < 0.7:
                self.access(holder)
            taker = rng.choice([thread for thread in self.threads if thread != holder])
            self.signal(holder, taker)
            holder = taker if rng.random() < 0.9 else holder
        self.access(holder)

    def access(self, thread):
        size = self.rng.choice([1, 2, 4, 8])
        start, writes = self.rng.randrange(0, 16, size), self.rng.random() < 0.5
        for number, (other, other_size, other_writes) in enumerate(self.accesses):
            overlap = start < other + other_size and other < start + size
            self.races |= overlap and (writes or other_writes) and number not in self.past[thread]
        value = (len(self.accesses) + 1) * 0x0101010101010101 % 2 ** (8 * size)
        self.code[thread].append(
            f"st.global.u{8 * size} [%base+{start}], {value};"
            if writes
            else f"ld.global.u{8 * size} %value, [%base+{start}];"
        )
        self.past[thread].add(len(self.accesses))
        self.accesses.append((start, size, writes))

    def fence(self, thread, scope):
        self.code[thread].append(f"fence.acq_rel.{SCOPES[scope]};")
        for distance in range(scope + 1):
            self.past[thread] |= self.seen[thread][distance]
        for distance in range(scope + 1):
            self.fenced[thread][distance] = set(self.past[thread])

    def signal(self, sender, receiver):
        """The flag itself is always sound. Its release or its acquire is sometimes too weak."""
        rng, flag, distance = self.rng, next(self.flags), sender.distance(receiver)
        release, acquire = (rng.randint(-1 if rng.random() < 0.15 else distance, 3) for _ in "ra")
        if release >= distance and rng.random() < 0.5:
            order, offer = f"release.{SCOPES[release]}", set(self.past[sender])
        else:
            if release >= 0:
                self.fence(sender, release)
            order, offer = "relaxed.sys", self.fenced[sender][distance]
        opcode = rng.choice([f"st.{order}.global.u32", f"red.{order}.global.add.u32"])
        self.code[sender].append(f"{opcode} [%base+{flag}], 1;")

        direct = acquire >= distance and rng.random() < 0.5
        order = f"acquire.{SCOPES[acquire]}" if direct else "relaxed.sys"
        self.code[receiver].append(
            f"W{flag}: ld.{order}.global.u32 %r, [%base+{flag}];"
            f" setp.eq.u32 %p, %r, 0; @%p bra W{flag};"
        )
        (self.past[receiver] if direct else self.seen[receiver][distance]).update(offer)
        if not direct and acquire >= 0:
            self.fence(receiver, acquire)

    def ptx(self):
        lines = [
            ".version 8.6\n.target sm_90\n.address_size 64",
            ".visible .entry program(.param .u64 memory, .param .u32 gpu) {",
            ".reg .pred %p; .reg .u32 %r, %me; .reg .u64 %base, %value;",
            "ld.param.u64 %base, [memory]; ld.param.u32 %me, [gpu];",
            f"mov.u32 %r, %ctaid.x; mad.lo.u32 %me, %me, {CTAS}, %r;",
            f"mov.u32 %r, %tid.x; mad.lo.u32 %me, %me, {THREADS}, %r;",
        ]
        for thread in self.threads:
            me = (thread.gpu * CTAS + thread.cta) * THREADS + thread.index
            lines += [f"setp.ne.u32 %p, %me, {me}; @%p bra Not{me};", *self.code[thread]]
            lines += ["ret;", f"Not{me}:"]
        return "\n".join([*lines, "ret;", "}"])


def launch(machine, ptx):
    memory = np.zeros(32, "uint64")
    for gpu in range(GPUS):
        machine.launch_ptx(ptx, memory, gpu, grid=CTAS, block=THREADS, cluster=CLUSTER, gpu=gpu)


def test_a_race_is_reported_exactly_when_there_is_one():
    racy = 0
    for seed in range(PROGRAMS):
        program = Program(random.Random(seed))
        found = findings(launch, program.ptx(), gpus=GPUS, schedules=2, seed=seed)
        assert {finding.rule for finding in found} <= {"data-race", "narrow-scope"}, found
        assert bool(found) == program.races, f"{program.ptx()}\n{found}"
        racy += program.races
    assert 0.15 < racy / PROGRAMS < 0.85
