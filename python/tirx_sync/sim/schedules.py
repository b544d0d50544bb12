"""Run one program under many schedules, and gather what each shows."""

from __future__ import annotations

import copy
import ctypes
import dataclasses
import sys
import time
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tvm_ffi

from .. import rules
from ..diagnostics import Finding, Location, SyncError
from . import arrays
from .machine import Machine
from .report import Report
from .system import Launches, check_integer

if TYPE_CHECKING:
    import tvm

_LIMITS = ("step-limit", "memory-limit")  # Every other schedule would be as slow to reach them.
_ALIGNMENT = 256


def explore(
    func: tvm.tirx.PrimFunc | tvm.IRModule | Callable[..., object],
    *args: Any,
    arch: str = "sm_100a",
    schedules: int = 100,
    seed: int = 0,
    gpus: int = 1,
    progress: bool | Callable[[int, int], object] = True,
    **options: Any,
) -> Report:
    """Run a kernel under many schedules, which stall warps, CTAs and GPUs on purpose.

    Nothing that a run finds is raised or warned of: a deadlock or any other fault becomes a
    finding. Each finding appears once, errors first, with the first seed that showed it.
    ``sim.run(func, *args, seed=finding.seed)`` replays it.

    Parameters
    ----------
    func
        The kernel. For several launches, several GPUs or raw PTX, a function that takes a
        :class:`Machine` and then ``args``, and queues the launches. It may synchronize and assert
        on the results: a failed assertion becomes a finding too.
    *args
        As for :func:`run`. Each schedule gets its own copies, so they do not change.
    arch
        The target to compile for.
    schedules
        How many to run.
    seed
        The first schedule's seed. The others follow it.
    gpus
        How many GPUs the machine has, if ``func`` is a function.
    progress
        Whether to show progress on standard error, or a function to call with the number of
        schedules done and their total.
    **options
        Those of :class:`Machine`, such as ``resident_ctas``.

    Returns
    -------
    Report
        ``steps`` covers all schedules. ``output`` and the trace are those of the first schedule
        that has the gravest findings.

    Examples
    --------
    >>> report = tirx_sync.sim.explore(reduce_kernel, parts, total, schedules=200)
    >>> assert not report.findings, report
    """
    schedules = check_integer("schedules", schedules, 1, 2**31)
    seed = check_integer("seed", seed, 0, 2**63 - schedules)
    is_kernel = isinstance(func, tvm_ffi.Object) or not callable(func)
    if is_kernel and gpus != 1:
        raise ValueError("to explore several GPUs, pass a function that launches on a Machine")
    if "strict" in options:
        raise TypeError("explore takes no strict: it returns every finding, and raises none")

    def launch(machine: Machine) -> None:
        if is_kernel:
            machine.launch(func, *_copy_arrays(args))
        else:
            func(machine, *copy.deepcopy(args))

    found: dict[Hashable, Finding] = {}
    notes: dict[str, None] = {}
    shown, steps = Report(), 0
    meter = _Meter(schedules, progress)
    for done in range(1, schedules + 1):
        machine = _QuietMachine(gpus, arch=arch, seed=seed + done - 1, **options)
        reports = machine.attempt(launch)
        for report in reports:
            steps += report.steps
            notes |= dict.fromkeys(report.notes)
            if report._timeline and (not shown._timeline or _gravity(report) > _gravity(shown)):
                shown = report
            for finding in report.findings:
                found.setdefault(_identity(finding), finding)
        hopeless = any(f.rule in _LIMITS or f.seed is None for f in found.values())
        meter.update(done, len(found), last=hopeless or done == schedules)
        if hopeless:
            break
    findings = sorted(found.values(), key=lambda finding: finding.severity != "error")
    return dataclasses.replace(shown, findings=findings, steps=steps, notes=list(notes))


def _gravity(report: Report) -> int:
    return max((2 if f.severity == "error" else 1 for f in report.findings), default=0)


def _identity(finding: Finding) -> Hashable:
    # Without a location, a message starts with its line of PTX.
    return finding.rule, finding.severity, finding.location or finding.message.partition(":")[0]


class _Stopped(Exception):
    """A fault has ended the schedule."""


class _QuietMachine(Machine):
    """Keeps its reports, in place of printing, warning and raising."""

    def attempt(self, launch: Callable[[Machine], None]) -> list[Report]:
        self._reports: list[Report] = []
        try:
            launch(self)
            self.synchronize()
        except _Stopped:
            pass
        except SyncError as refusal:
            self._reports.append(Report(refusal.findings))
        except AssertionError as failure:
            self._reports.append(Report([self._describe(failure)]))
        return self._reports

    def _finish(self, until: Launches | None) -> Report:
        report, fault = self._system.run(until)
        self._reports.append(report)
        if fault is not None:
            raise _Stopped
        return report

    def _describe(self, failure: AssertionError) -> Finding:
        frames = traceback.extract_tb(failure.__traceback__)
        user = next((frame for frame in frames if frame.filename != __file__), frames[-1])
        message = str(failure).strip() or "an assertion failed"
        location = Location(user.filename, user.lineno or 0)
        return rules.finding("assertion-failed", message, location, seed=self._system.seed)


def _copy_arrays(args: Sequence[Any]) -> list[Any]:
    """Copies that overlap and are aligned as the originals, so that a seed replays on those."""
    views = {
        i: arrays.view(arg, f"argument {i}") for i, arg in enumerate(args) if arrays.is_array(arg)
    }
    groups: list[tuple[int, int, list[int]]] = []
    for i in sorted(views, key=lambda i: views[i].address):
        start, end, members = views[i].address, views[i].address + views[i].nbytes, [i]
        if groups and start < groups[-1][1]:
            start, known_end, others = groups.pop()
            end, members = max(end, known_end), others + members
        groups.append((start, end, members))
    copies = list(args)
    for start, end, members in groups:
        storage = np.empty(end - start + _ALIGNMENT, np.uint8)
        base = storage.ctypes.data + (start - storage.ctypes.data) % _ALIGNMENT
        ctypes.memmove(base, start, end - start)
        for i in members:
            address = base + views[i].address - start
            copies[i] = dataclasses.replace(views[i], owner=storage, address=address)
    return copies


class _Meter:
    """One line, rewritten on a terminal. A log gets a line every few seconds, and the last."""

    def __init__(self, total: int, progress: bool | Callable[[int, int], object]) -> None:
        self._total = total
        self._progress = progress
        self._last_shown = time.monotonic()

    def update(self, done: int, findings: int, *, last: bool) -> None:
        if callable(self._progress):
            self._progress(done, self._total)
            return
        terminal = sys.stderr.isatty()
        due = time.monotonic() - self._last_shown > (0.1 if terminal else 5)
        if not self._progress or not (due or last):
            return
        self._last_shown = time.monotonic()
        line = f"explored {done}/{self._total} schedules, findings: {findings}"
        end = "\n" if last or not terminal else "\r"
        print(line, end=end, file=sys.stderr, flush=True)
