"""A kernel, or a function that queues launches, as something to run again and again."""

from __future__ import annotations

import dataclasses
import sys
import time
import traceback
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm_ffi

from ... import rules
from ...diagnostics import Finding, Location, SyncError
from ..core import arrays
from ..core.system import Launches, System
from ..machine import Machine
from ..report import Report
from . import results
from .copies import Arguments

Progress = bool | Callable[[int, int], object]

LIMITS = ("step-limit", "memory-limit")  # Every other schedule would be as slow to reach them.


@dataclass
class Run:
    """What one schedule has shown. ``results`` is empty if something stopped it."""

    seed: int
    reports: list[Report]
    results: list[results.Result] = field(default_factory=list)
    stale_reads: str = ""  # To follow the message of a wrong result.

    @property
    def findings(self) -> list[Finding]:
        return [finding for report in self.reports for finding in report.findings]

    def identities(self) -> set[Hashable]:
        """One for each thing that it reports, alike in any run that reports the same."""
        return {
            each
            for report in self.reports
            for each in (
                *map(_identity, [*report.findings, *report.generated]),
                *(getattr(note, "kind", note) for note in report.notes),
                *report.obstacles(),
            )
        }


class Scenario:
    """``name`` is that of the public function, and the rest are its arguments."""

    def __init__(
        self,
        name: str,
        func: Any,
        args: Sequence[Any],
        gpus: int,
        deterministic: results.Deterministic,
        options: dict[str, Any],
    ) -> None:
        self._is_kernel = isinstance(func, tvm_ffi.Object) or not callable(func)
        if self._is_kernel and gpus != 1:
            raise ValueError(f"to {name} several GPUs, pass a function that launches on a Machine")
        if "strict" in options:
            raise TypeError(f"{name} takes no strict: it returns every finding, and raises none")
        self.ignore = rules.validate(options.get("ignore"))
        self._func, self._gpus, self._options = func, gpus, {**options, "ignore": self.ignore}
        # Whether the host has gone on, in some run, without waiting for every launch.
        self.leaves_launches = False
        self._arguments = Arguments(args)
        self._requirement = results.Requirement(deterministic, args)

    def run(self, seed: int, prepare: Callable[[System], object] = lambda system: None) -> Run:
        machine = _QuietMachine(self._gpus, seed=seed, **self._options)
        system, args = machine._system, self._arguments.copy()
        run = Run(system.seed, machine.reports)
        placed: dict[tuple[int, int], results.Result] = {}

        def remember(view: arrays.HostArray, name: str) -> None:
            if (key := (view.address, view.nbytes)) not in placed:
                placed[key] = results.Result(name, view, arrays.snapshot(view), not run.reports)

        system.on_map = remember
        prepare(system)
        try:
            machine.launch(self._func, *args) if self._is_kernel else self._func(machine, *args)
            machine.synchronize()
        except _Stopped:
            return run
        except SyncError as refusal:
            run.reports.append(Report(refusal.findings))
            return run
        except AssertionError as failure:
            run.reports.append(
                Report([system.reporter.blame_stale_reads(_describe(failure, run.seed))])
            )
            return run
        self.leaves_launches |= machine.left_launches
        if not system.launches:
            raise ValueError("nothing was launched on the Machine that the function was given")
        run.stale_reads = system.reporter.blame_stale_reads(Finding("", "error", "")).message
        run.results = list(placed.values())
        for result in run.results:
            result.finish()
        self._requirement.mark(run.results, args)
        return run


class _Stopped(BaseException):
    """A fault has ended the schedule."""


class _QuietMachine(Machine):
    """Keeps its reports, in place of printing, warning and raising."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.reports: list[Report] = []
        self.left_launches = False
        self._on_drop.detach()

    def _finish(self, until: Launches | None) -> Report:
        report, fault = self._system.run(until)
        self.reports.append(report)
        if fault is not None:
            raise _Stopped
        self.left_launches |= self._system.has_history
        return report


def _describe(failure: AssertionError, seed: int) -> Finding:
    frames = traceback.extract_tb(failure.__traceback__)
    user = next((frame for frame in frames if frame.filename != __file__), frames[-1])
    message = str(failure).strip() or "an assertion failed"
    location = Location(user.filename, user.lineno or 0)
    return rules.finding("assertion-failed", message, location, seed=seed)


class Summary:
    """The reports of many runs as one. Each finding is kept with the first seed that showed it."""

    def __init__(self, ignore: frozenset[str]) -> None:
        self.baseline: Run | None = None  # The first that ended, with whose arrays others compare.
        self._ignores_results = "nondeterministic-result" in ignore
        self._findings: dict[Hashable, Finding] = {}
        self._notes: dict[Hashable, str] = {}
        self._generated: dict[Hashable, Finding] = {}
        self._identities: set[Hashable] = set()
        self._shown = Report()
        self._steps = 0

    @property
    def findings(self) -> list[Finding]:
        """Errors first, led by those that name a cause. The effects of those are left out."""
        found = self._findings.values()
        effects = {_identity(effect) for finding in found for effect in finding.effects}
        listed = [f for f in found if "cause" in f.fields or _identity(f) not in effects]
        return sorted(listed, key=lambda f: (f.severity != "error", "cause" not in f.fields))

    def lacks(self, run: Run) -> bool:
        """Whether ``run`` reports anything new."""
        return not run.identities() <= self._identities

    def compare(self, run: Run) -> list[results.Difference]:
        if self.baseline is None:
            self.baseline = run if run.results else None
            return []
        seeds = self.baseline.seed, run.seed
        return list(results.differences(self.baseline.results, run.results, seeds))

    def add(self, run: Run, differences: Sequence[results.Difference]) -> None:
        self._identities |= run.identities()
        for report in run.reports:
            self._steps += report.steps
            if report._timeline and self._outranks(report):
                self._shown = report
            for note in report.notes:
                self._notes.setdefault(note, note)
            for finding in report.findings:
                self._findings.setdefault(_identity(finding), finding)
            for finding in report.generated:
                self._generated.setdefault(_identity(finding), finding)
        for difference in differences:
            if difference.required and not self._ignores_results:
                rule = "nondeterministic-result"
                finding = rules.finding(rule, difference.message + run.stale_reads, seed=run.seed)
                self._findings.setdefault((rule, difference.position), finding)
            else:
                note = f"the result depends on the schedule: {difference.message}"
                self._notes.setdefault(difference.position, note)

    def _outranks(self, report: Report) -> bool:
        return not self._shown._timeline or worst_severity(report) > worst_severity(self._shown)

    def report(self) -> Report:
        notes, generated = list(self._notes.values()), list(self._generated.values())
        return dataclasses.replace(
            self._shown, findings=self.findings, steps=self._steps, notes=notes, generated=generated
        )


def worst_severity(report: Report) -> int:
    return max((2 if f.severity == "error" else 1 for f in report.findings), default=0)


def _identity(finding: Finding) -> Hashable:
    if "cause" in finding.fields:
        return finding.rule, finding.fields["cause"], finding.fields["cause_line"]
    place = finding.location or finding.fields.get("ptx_line") or finding.message.partition(":")[0]
    return finding.rule, finding.severity, place


class Meter:
    """One line, rewritten on a terminal. A log gets a line every few seconds, and the last."""

    def __init__(self, total: int, progress: Progress) -> None:
        self._total = total
        self._progress = progress
        self._last_shown = time.monotonic()

    def update(self, done: int, line: str, *, last: bool) -> None:
        if callable(self._progress):
            self._progress(done, self._total)
            return
        terminal = sys.stderr.isatty()
        due = time.monotonic() - self._last_shown > (0.1 if terminal else 5)
        if not self._progress or not (due or last):
            return
        self._last_shown = time.monotonic()
        print(line, end="\n" if last or not terminal else "\r", file=sys.stderr, flush=True)
