"""Run one program under many schedules, and gather what each shows."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from ... import _forks
from ..core import seeds
from ..core.system import check_integer
from ..report import Report
from .results import Deterministic, Difference
from .scenario import LIMITS, Meter, Progress, Run, Scenario, Summary, worst_severity

if TYPE_CHECKING:
    import tvm

_QUEUED_PER_JOB = 8  # Results are taken in order, so one slow schedule must not idle the others.


def explore(
    func: tvm.tirx.PrimFunc | tvm.IRModule | Callable[..., object],
    *args: Any,
    arch: str = "sm_100a",
    schedules: int = 100,
    seed: int = 0,
    gpus: int = 1,
    jobs: int = 1,
    deterministic: Deterministic = False,
    progress: Progress = True,
    **options: Any,
) -> Report:
    """Run a kernel under many schedules, which hold back lanes, warps and launches on purpose.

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
    jobs
        How many processes run schedules. The report is the same for any number. They are forked, so
        what a function changes outside its arguments is lost, for all schedules but the first.
    deterministic
        If two schedules leave different bits in an array, ``Report.notes`` says where. ``True``
        makes that an error. So does a list, for the arrays in it: each is one of ``args``, its
        position, or the name of a buffer.
    progress
        Whether to show progress on standard error, or a function to call with the number of
        schedules done and their total.
    **options
        Those of :class:`Machine`, such as ``resident_ctas`` and ``ignore``.

    Returns
    -------
    Report
        ``steps`` and ``notes`` cover all schedules. ``output`` and the trace are those of
        the first schedule that has the most severe findings.

    Examples
    --------
    >>> report = tirx_sync.sim.explore(reduce_kernel, parts, total, schedules=200)
    >>> assert not report.findings, report
    """
    schedules = check_integer("schedules", schedules, 1, 2**31)
    if seeds.decode(seed) is None:
        seed = check_integer("seed", seed, 0, 2**63 - schedules)
    elif schedules > 1:
        raise ValueError("a seed from verify is one whole schedule: pass schedules=1 with it")
    jobs = check_integer("jobs", jobs, 1, 1024)
    scenario = Scenario("explore", func, args, gpus, deterministic, {"arch": arch, **options})
    summary, meter = Summary(scenario.ignore), Meter(schedules, progress)
    with contextlib.closing(sample(scenario, summary, range(seed, seed + schedules), jobs)) as runs:
        for done, run in enumerate(runs, 1):
            hopeless = any(f.rule in LIMITS or f.seed is None for f in run.findings)
            line = f"explored {done}/{schedules} schedules, findings: {len(summary.findings)}"
            meter.update(done, line, last=hopeless or done == schedules)
            if hopeless:
                break
    return summary.report()


def sample(
    scenario: Scenario, summary: Summary, drawn: range, jobs: int
) -> Generator[Run, None, None]:
    """Run each seed, and yield the run once it is in ``summary``."""
    sent: set[int] = set()

    def work(seed: int) -> tuple[Run, list[Difference]]:
        run = scenario.run(seed)
        differences = summary.compare(run)
        # Only a worker's first report of each severity can be the one whose trace is kept.
        for report in run.reports:
            if report._timeline and worst_severity(report) in sent:
                report._timeline = None
            elif report._timeline:
                sent.add(worst_severity(report))
        return dataclasses.replace(run, results=[]), differences

    # Workers inherit the compiled kernels, and the arrays to compare with.
    while drawn and (summary.baseline is None or jobs == 1 or len(drawn) == 1):
        summary.add(*(result := work(drawn[0])))
        drawn = drawn[1:]
        yield result[0]
    if not drawn:
        return
    with _forks.Pool(work, min(jobs, len(drawn))) as pool:
        futures = map(pool.submit, drawn)
        queued = collections.deque(itertools.islice(futures, _QUEUED_PER_JOB * jobs))
        while queued:
            run, differences = queued.popleft().result()
            queued.extend(itertools.islice(futures, 1))
            summary.add(run, differences)
            yield run
