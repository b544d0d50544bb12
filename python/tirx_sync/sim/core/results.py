"""Turn what the core has recorded in a run into a report."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ... import diagnostics
from ...diagnostics import Finding, SyncError
from ..findings import causes
from ..findings.languages import Language
from ..findings.wording import Fact
from ..report import Note, Report
from ..trace import Site, Timeline
from .native import core, decode

_STALE_READS = 2  # How many a failure names.
_TRAP_OUTPUT = 2000  # Characters of printed text that a trap's finding quotes.


@dataclass(frozen=True)
class Result:
    """A finding, with its place in the timeline and its kernel."""

    finding: Finding
    site: Site | None = None
    ignored: bool = False
    kernel: str = ""

    def explain(self, output: str) -> Finding:
        """The finding of a fault that has stopped the run."""
        message = self.finding.message
        if self.finding.rule == "trap" and output:
            message += f", having printed:\n{output[-_TRAP_OUTPUT:].rstrip()}"
        if self.ignored:
            message += " (this stops the run, so it cannot be ignored)"
        return dataclasses.replace(self.finding, message=message)


class Reporter:
    """Makes the reports of one machine. The caller holds that machine's lock.

    Attributes
    ----------
    notes
        For the next report.
    languages
        The language of each kernel's source, by the kernel's name.
    """

    def __init__(self, handle: Any, seed: int, detect: bool, ignore: Collection[str]) -> None:
        self.seed = seed
        self.notes: list[str] = []
        self.languages: dict[str, Language] = {}
        self._handle, self._detect, self._ignore = handle, detect, ignore
        self._stale_reads: list[tuple[str, str]] = []  # Each with its fix.
        self._steps = 0

    def unpack(self, packed: Sequence[Any]) -> Result:
        fact = Fact.unpack(packed, self.languages)
        site = Site(*packed[6]) if packed[6] else None
        return Result(
            fact.finding(self.seed), site, packed[7] or fact.rule in self._ignore, fact.kernel
        )

    def take(self, stopped_by: Result | None) -> tuple[Report, Finding | None]:
        """The report since the last one, and the fault that has stopped the run, if any."""
        flagged, printed, steps = core().take_results(self._handle)
        report = Report(output=decode(printed), steps=steps - self._steps)
        self._steps = steps
        results, found_causes = self._sort(flagged, report)
        if self._detect:
            reads = core().take_stale_reads(self._handle)
            stale = [Fact.unpack(read, self.languages).stale_read() for read in reads]
            self._stale_reads = list(dict.fromkeys([*stale, *self._stale_reads]))[:_STALE_READS]
        else:
            report.notes.append(
                "detect=False: races, reads of poison and buffer extents were not checked, "
                "and every load saw the newest value"
            )
        fault = None
        if stopped_by:
            fault = self.blame_stale_reads(stopped_by.explain(report.output))
            self._stale_reads = []
            results.append(dataclasses.replace(stopped_by, finding=fault))
        folded = causes.fold([(r.finding, r.kernel) for r in results], found_causes, fault)
        fault = folded[-1] if stopped_by else None
        shown = [(finding, r.site) for finding, r in zip(folded, results, strict=True) if finding]
        # A finding that names a cause comes first, unless it has stopped the run.
        shown.sort(key=lambda item: item[0] is fault or "cause" not in item[0].fields)
        report.findings = [finding for finding, _ in shown]
        if self._detect:
            spans, names, dropped = core().take_timeline(self._handle)
            report._timeline = Timeline(bytes(spans), names, dropped, self._steps, shown)
        return report, fault

    def blame_stale_reads(self, failure: Finding) -> Finding:
        """``failure``, with the latest loads of old values that may have caused it."""
        if not self._stale_reads:
            return failure
        lines = [
            failure.message,
            *(text for text, _ in self._stale_reads),
            "The PTX memory model allows such a read, though hardware may show it rarely.",
        ]
        fix = f"{self._stale_reads[0][1]} If that is not the cause: {failure.fix}"
        return dataclasses.replace(failure, message="\n  ".join(lines), fix=fix)

    def _sort(
        self, flagged: Iterable[Sequence[Any]], report: Report
    ) -> tuple[list[Result], list[Fact]]:
        """Add notes and generated idioms to ``report``. Returns the findings, and their causes."""
        shown: list[Result] = []
        found_causes = []
        for packed in flagged:
            fact = Fact.unpack(packed, self.languages)
            if fact.rule == "cause":
                found_causes.append(fact)
            elif fact.is_generated:
                report.generated.append(fact.finding(self.seed))
            elif fact.is_note:
                report.notes.append(fact.note())
            elif (result := self.unpack(packed)).ignored:
                report._ignored.append(result.finding)
            else:
                shown.append(result)
        report.notes = [*sorted(set(report.notes)), *self.notes]
        self.notes = []
        if names := ", ".join(sorted({finding.rule for finding in report._ignored})):
            text = f"findings of {names} were ignored"
            report.notes.append(Note(text, "note/ignored", {"rules": names}, survives_proof=True))
        return shown, found_causes


def publish(report: Report, fault: Finding | None, *, strict: bool) -> None:
    """Print what the kernels printed, and raise or warn of what was found."""
    sys.stdout.write(report.output)
    errors = []
    for finding in report.findings:
        if finding is fault or (strict and finding.severity == "error"):
            errors.append(finding)
        else:
            diagnostics.report([finding], strict=False)
    if errors:
        raise SyncError(*errors, report=report)
