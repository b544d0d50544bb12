"""Search every execution of one scenario."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from ..core import seeds
from ..core.native import core
from ..core.system import check_integer
from ..report import Report
from . import results
from .exploration import sample
from .results import Deterministic
from .scenario import LIMITS, Meter, Progress, Run, Scenario, Summary

if TYPE_CHECKING:
    import tvm

_UNDECIDED = (*LIMITS, "unsupported")
_SAMPLES = 100  # Random schedules. Where the search is long, they reach its far corners first.
_EXECUTIONS_PER_SAMPLE = 8
_FUTILE_SHARE = 20  # With no proof in reach, the search looks for faults for max_seconds over this.
_REDUCES = _WARPS_LOAD_AS_ONE = True  # Tests turn them off, to compare with plain enumeration.

_ASSUMPTIONS = (
    "these inputs, these launches with their grids, and this PTX for {arch}",
    "the PTX memory model without load buffering: a load reads a write that has already been "
    "executed, and a vector is read whole",
    "every thread that can run does so in the end, and a block starts if there is room for it",
)
_HOST_ASSUMPTION = "the host does not touch the memory of launches that it has not waited for"


def verify(
    func: tvm.tirx.PrimFunc | tvm.IRModule | Callable[..., object],
    *args: Any,
    arch: str = "sm_100a",
    schedules: int = 100_000,
    max_seconds: float = 60,
    seed: int = 0,
    gpus: int = 1,
    jobs: int = 1,
    deterministic: Deterministic = False,
    progress: Progress = True,
    **options: Any,
) -> Report:
    """Search every execution of a kernel, or of a function that queues launches, on its inputs.

    Executions that differ only in the order of independent steps are searched once. The function
    is called for each of the others, and must do the same whenever the launches do.

    Parameters
    ----------
    func, *args, arch, gpus, deterministic, progress, **options
        As for :func:`explore`.
    schedules
        The most executions to search.
    max_seconds
        The most CPU time to search for. The execution under way is finished. Once a proof is ruled
        out, the search looks for a fault for a twentieth of this time.
    seed, jobs
        As for :func:`explore`, for the random schedules that accompany the search, and that follow
        one which proves nothing. The search itself takes no seed, and one core.

    Returns
    -------
    Report
        ``verdict`` is ``"proved"`` if no execution has an error, a deadlock or a failed assertion,
        and ``notes`` then lists what that assumes. It is ``"faulty"`` if one has: the finding's
        seed replays it. Otherwise it is ``"inconclusive"``, and ``notes`` says why.

    Examples
    --------
    >>> report = tirx_sync.sim.verify(reduce_kernel, parts, total)
    >>> assert report.verdict == "proved", report
    """
    schedules = check_integer("schedules", schedules, 1, 2**63 - 1)
    seed = check_integer("seed", seed, 0, 2**63 - _SAMPLES)
    jobs = check_integer("jobs", jobs, 1, 1024)
    if isinstance(max_seconds, bool) or not isinstance(max_seconds, numbers.Real):
        raise TypeError(f"max_seconds must be a number, got {max_seconds!r}")
    if not max_seconds > 0:
        raise ValueError(f"max_seconds must be positive, got {max_seconds}")
    scenario = Scenario("verify", func, args, gpus, deterministic, {"arch": arch, **options})
    search, meter = _Search(scenario, range(seed, seed + _SAMPLES)), Meter(schedules, progress)

    search.sample(2)
    start = provable_until = time.process_time()
    while not search.stopped and search.execute():
        now = time.process_time()
        if search.verdict() == "proved":
            provable_until = now
        if search.executions == schedules:
            search.give_up(f"schedules={schedules}")
            break
        if now > start + max_seconds:
            search.give_up(f"max_seconds={max_seconds}")
            break
        if now > provable_until + max_seconds / _FUTILE_SHARE:
            break
        if search.executions % _EXECUTIONS_PER_SAMPLE == 0:
            search.sample(1)
        meter.update(search.executions, f"searched {search.executions} executions", last=False)
    # The search cannot see the host's reads. Schedules that hold a launch back show an early one.
    if search.verdict() == "inconclusive" or scenario.leaves_launches:
        search.sample(min(schedules, _SAMPLES), jobs, until=time.monotonic() + max_seconds / 4)

    report = search.report(arch)
    line = f"searched {search.executions} executions: {report.verdict}"
    meter.update(search.executions, line, last=True)
    return report


class _Search:
    def __init__(self, scenario: Scenario, samples: range) -> None:
        self.executions = 0
        self.stopped = False  # By an error.
        self._scenario, self._samples = scenario, samples
        self._summary = Summary(scenario.ignore)
        self._gaps: dict[str, None] = {}
        self._varying: dict[str, None] = {}
        self._handle = core().new_search(_REDUCES, _WARPS_LOAD_AS_ONE)
        weakref.finalize(self, core().free_search, self._handle)

    def add_gap(self, reason: str) -> None:
        self._gaps[reason] = None

    def give_up(self, bound: str) -> None:
        source, count = core().most_branches(self._handle)
        cause = f": {count} of its {self.executions} executions branch at {_text(source)}"
        self.add_gap(f"the search met its bound of {bound}{cause if count else ''}")

    def sample(self, count: int, jobs: int = 1, until: float = float("inf")) -> None:
        drawn, self._samples = self._samples[:count], self._samples[count:]
        if self.stopped:
            return
        with contextlib.closing(sample(self._scenario, self._summary, drawn, jobs)) as runs:
            for run in runs:
                self._judge(run)
                if self.stopped or time.monotonic() > until:
                    return

    def execute(self) -> bool:
        """Run the next execution. Returns whether there is another."""
        run = self._scenario.run(
            1, lambda system: core().attach_search(self._handle, system.handle)
        )
        self.executions += 1
        if core().lacks_edges(self._handle) and self._summary.lacks(run):
            suspect, run = run, self._scenario.run(self._seed())
            if run.identities() != suspect.identities():
                core().keep_all_edges(self._handle)
                return bool(core().backtrack(self._handle))
        baseline = self._summary.baseline
        if run.findings or baseline is None or _bits(run) != _bits(baseline):
            run.seed = self._seed()
            for report in run.reports:
                report.findings = [
                    finding if finding.seed is None else dataclasses.replace(finding, seed=run.seed)
                    for finding in report.findings
                ]
        differences = self._summary.compare(run)
        if baseline and (name := results.changed_input(baseline.results, run.results)):
            # Scratch memory that nothing has filled differs too, but changes no result.
            if differences:
                self.add_gap(f"the scenario gives {name} different contents, and results differ")
            self._varying[name] = None
        self._summary.add(run, differences)
        self._judge(run)
        return not self.stopped and core().backtrack(self._handle)

    def _seed(self) -> int:
        return seeds.encode(bytes(core().recording(self._handle)))

    def _judge(self, run: Run) -> None:
        self.stopped = any(finding.severity == "error" for finding in self._summary.findings)
        if limits := [finding.rule for finding in run.findings if finding.rule in _UNDECIDED]:
            self.add_gap(f"an execution was stopped by {limits[0]}")
            return
        for report in run.reports:
            for obstacle in report.obstacles():
                self.add_gap(obstacle)

    def _core_notes(self) -> list[list[str]]:
        return [list(map(_text, each)) for each in core().search_notes(self._handle)]

    def verdict(self) -> Literal["proved", "faulty", "inconclusive"]:
        if any(f.severity == "error" and f.rule not in _UNDECIDED for f in self._summary.findings):
            return "faulty"
        return "inconclusive" if self._gaps or self._core_notes()[0] else "proved"

    def report(self, arch: str) -> Report:
        report, verdict = self._summary.report(), self.verdict()
        gaps, assumptions = self._core_notes()
        if verdict == "inconclusive":
            report.notes = list(dict.fromkeys([*self._gaps, *gaps, *report.notes]))
        elif verdict == "proved":
            assumptions[:0] = [text.format(arch=arch) for text in _ASSUMPTIONS]
            assumptions += [_HOST_ASSUMPTION] * self._scenario.leaves_launches
            assumptions += [
                f"nothing reads {name}, whose contents varied" for name in self._varying
            ]
            report.notes += [f"the proof assumes: {text}" for text in assumptions]
        return dataclasses.replace(report, verdict=verdict, executions=self.executions)


def _text(data: bytes) -> str:
    return bytes(data).decode(errors="backslashreplace")


def _bits(run: Run) -> list[bytes]:
    return [result.after for result in run.results]
