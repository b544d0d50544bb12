"""Runs a program in the simulator, and collects what each thread read."""

from __future__ import annotations

import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np

from tirx_sync import sim
from tirx_sync.diagnostics import Finding, SyncError

from .emit import MEMORY_BYTES, Kernel, registers
from .outcomes import Outcome
from .program import Program, Thread


class Launcher:
    """The PTX and the arrays of a program. Call it with a machine of ``gpus`` GPUs to queue it."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.gpus = 1 + max(launch.gpu for launch in program.launches)
        self._registers = registers(program)
        self._row = len(self._registers) + _longest_log(program)
        used = sorted({thread.launch for thread in program.lines})
        self.ptx = {index: Kernel(program, index, self._row).text for index in used}

    def __call__(self, machine: sim.Machine) -> list[sim.Report]:
        """Queue the launches on fresh arrays. Returns the reports of the host's own waits."""
        self.memory = np.zeros(MEMORY_BYTES // 4, "uint32")
        for offset, value in self.program.initial:
            self.memory[offset // 4] = value
        self._logs, reports = {}, []
        for index, launch in enumerate(self.program.launches):
            if launch.after_all:
                reports.append(machine.synchronize())
            if index in self.ptx:
                log = np.zeros((launch.ctas, launch.warps, 32, self._row), "uint64")
                self._logs[index] = log
                shape = {"grid": launch.ctas, "block": 32 * launch.warps, "cluster": launch.cluster}
                machine.launch_ptx(self.ptx[index], self.memory, log, gpu=launch.gpu, **shape)
        return reports

    def _words(self, thread: Thread) -> list[int]:
        return self._logs[thread.launch][thread.cta, thread.warp, thread.lane].tolist()

    def log(self, thread: Thread) -> list[int]:
        """What ``thread`` read, in order, and then zeros. A poll logs each change of value."""
        return self._words(thread)[len(self._registers) :]

    def outcome(self) -> Outcome:
        """The final registers and memory, to look up in ``outcomes(program)``."""
        threads = self.program.lines
        final = {t: dict(zip(self._registers, self._words(t), strict=False)) for t in threads}
        return Outcome.of(final, {4 * n: word for n, word in enumerate(self.memory.tolist())})


@dataclass
class Run:
    """If it has not ``finished``, the one finding is what stopped it."""

    launcher: Launcher
    findings: list[Finding]
    notes: list[str]
    finished: bool


def simulate(program: Program, seed: int) -> Run:
    """Run one schedule, with the race detector."""
    launcher = Launcher(program)
    machine = sim.Machine(launcher.gpus, arch="sm_90a", seed=seed, strict=False, max_steps=10**6)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            reports = [*launcher(machine), machine.synchronize()]
        except SyncError as error:
            return Run(launcher, list(error.findings[-1:]), [], False)
    listed = [finding for report in reports for finding in report.findings]
    findings = [finding for cause in listed for finding in (cause, *cause.effects)]
    return Run(launcher, findings, [note for report in reports for note in report.notes], True)


def _longest_log(program: Program) -> int:
    writes: Counter = Counter()
    for each in program.code:
        if each.address and each.op not in ("ld", "poll"):
            writes[each.address.offset] += len(each.threads)
    words = [
        1 + writes[each.address.offset] if each.op == "poll" else each.vector * bool(each.address)
        for each in program.code
    ]
    return max([1] + [sum(words[line] for line in lines) for lines in program.lines.values()])
