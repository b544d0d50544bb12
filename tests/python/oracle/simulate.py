"""Runs a program in the simulator, and collects what each thread read."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from tirx_sync import sim
from tirx_sync.diagnostics import Finding, SyncError

from .emit import Kernel, arch, registers
from .outcomes import Outcome
from .program import FLAGS, MEMORY_BYTES, Program, Thread


class Launcher:
    """The PTX and the arrays of a program. Call it with a machine of ``options`` to queue it."""

    def __init__(
        self, program: Program, *, logs_attempts: bool = True, flags_apart: bool = False
    ) -> None:
        self.program, self._flags_apart = program, flags_apart
        self.options = {"gpus": program.gpus, "arch": arch(program)}
        self.options |= {"resident_ctas": program.resident, "max_steps": 10**6}
        self._registers = registers(program)
        self._row = len(self._registers) + _longest_log(program)
        self.ptx = [
            Kernel(program, index, self._row, logs_attempts, flags_apart).text
            for index in range(len(program.launches))
        ]

    def __call__(self, machine: sim.Machine) -> list[sim.Report]:
        """Queue the launches on fresh arrays. Returns the reports of the host's own waits."""
        program = self.program
        count = 1 + program.gpus * program.replicated
        memory, *replicas = self.memories = [
            np.zeros(MEMORY_BYTES // 4, "uint32") for _ in range(count)
        ]
        self._flags = np.zeros_like(memory) if self._flags_apart else memory
        for offset, value in program.initial:
            (self._flags if offset >= FLAGS else memory)[offset // 4] = value
        pointers = replicas and [machine.multicast(replicas), *replicas]
        pointers += [self._flags] * self._flags_apart
        awaited = {index for launch in program.launches for index in launch.after}
        self.logs, streams, events, reports = [], {}, {}, []
        for index, launch in enumerate(program.launches):
            if (key := (launch.gpu, launch.stream)) not in streams:
                make = machine.stream if launch.stream else machine.default_stream
                streams[key] = make(launch.gpu)
            if launch.after_all:
                reports.append(machine.synchronize())
            for other in launch.after:
                if launch.host_waits:
                    reports.append(events[other].synchronize())
                else:
                    streams[key].wait(events[other])
            self.logs.append(np.zeros((launch.ctas, launch.warps, 32, self._row), "uint64"))
            machine.launch_ptx(
                self.ptx[index],
                *(memory, self.logs[index], *pointers),
                grid=launch.ctas,
                block=32 * launch.warps,
                cluster=launch.cluster,
                stream=streams[key],
                dependent=launch.dependent,
            )
            if index in awaited:
                events[index] = streams[key].record()
        return reports

    def _words(self, thread: Thread) -> list[int]:
        return self.logs[thread.launch][thread.cta, thread.warp, thread.lane].tolist()

    def log(self, thread: Thread) -> list[int]:
        """What ``thread`` read, in order, and then zeros. A poll logs each change of value."""
        return self._words(thread)[len(self._registers) :]

    def outcome(self) -> Outcome:
        """The final registers and memory, to look up in ``outcomes(program)``."""
        threads = self.program.positions
        final = {t: dict(zip(self._registers, self._words(t), strict=False)) for t in threads}
        words = np.concatenate(self.memories)
        words[: self._flags.size] |= self._flags
        return Outcome.of(final, {4 * int(n): int(words[n]) for n in np.flatnonzero(words)})


@dataclass
class Run:
    """If it has not ``finished``, the one finding is what stopped it.

    ``found`` has, for each thread, what its reductions found in memory.
    """

    launcher: Launcher
    findings: list[Finding]
    notes: list[str]
    finished: bool
    found: dict[Thread, list[int]]


def simulate(program: Program, seed: int) -> Run:
    """Run one schedule, with the race detector."""
    # Schedule 0 puts off the atomics on an array that nothing else has touched.
    launcher = Launcher(program, flags_apart=seed == 0)
    machine = sim.Machine(seed=seed, strict=False, **launcher.options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            reports = [*launcher(machine), machine.synchronize()]
        except SyncError as error:
            return Run(launcher, list(error.findings[-1:]), [], False, {})
    listed = [finding for report in reports for finding in report.findings]
    findings = [finding for cause in listed for finding in (cause, *cause.effects)]
    notes = [note for report in reports for note in report.notes]
    return Run(launcher, findings, notes, True, _found_by_reductions(program, reports))


def _found_by_reductions(program: Program, reports: list[sim.Report]) -> dict[Thread, list[int]]:
    """A ``red`` returns nothing to log, but the timeline has what its first lane found."""
    rounds, found = defaultdict(list), defaultdict(list)
    for line, each in program.unrolled:
        if each.op == "red.add":
            for thread in each.threads:
                copies = program.gpus if each.address.alias else 1
                rounds[line, thread.cta, thread.warp, thread.lane] += [(thread, each)] * copies
    for report in reports if rounds else ():
        spans, names = report._timeline.unpack()
        for span in spans:
            if not names[span.inst].startswith(("red.", "multimem.red.")):
                continue
            line, value = int(names[span.inst].rpartition(":")[2]) - 1, span.found
            for lane in (lane for lane in range(32) if span.lanes >> lane & 1):
                thread, each = rounds[line, span.x, span.warp, lane].pop(0)
                found[thread].append(value)
                value = (value + (each.value << lane * each.by_lane)) % 256**each.size
    return found


def _longest_log(program: Program) -> int:
    writes: Counter = Counter()
    for _, each in program.unrolled:
        if each.address and each.op not in ("ld", "poll"):
            writes[each.address.word] += len(each.threads)
    words = [
        1 + writes[each.address.word] if each.op == "poll" else each.vector * bool(each.address)
        for _, each in program.unrolled
    ]
    return max([1] + [sum(words[at] for at in steps) for steps in program.positions.values()])
