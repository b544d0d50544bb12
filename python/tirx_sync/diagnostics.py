"""What every layer reports with: one finding type, one error and one warning."""

from __future__ import annotations

import collections
import itertools
import linecache
import sys
import traceback
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from .sim.report import Report
    from .sink import Sink

Severity = Literal["error", "warning"]

sink: Sink | None = None
"""Takes every finding, in a process of ``tirx-sync run`` or ``pytest --tirx-sim``."""


@dataclass(frozen=True, order=True)
class Location:
    """A line of the user's source. It prints as ``file:line``."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Finding:
    """One broken rule.

    Attributes
    ----------
    rule
        The rule's kebab-case name, such as ``"tmem-leak"``.
    severity
        ``"error"`` or ``"warning"``.
    message
        What happened, with the offending values.
    location
        Where in the user's source, if known.
    fix
        What to change, if the message does not already say.
    seed
        For a finding of the simulator, the seed that replays it.
    kind, fields
        For a finding of the simulator, the data that its words are made of. A kind is the rule, or
        ``rule/variant``. Both may change between releases.
    survives_proof
        Whether ``verify`` may still say "proved", if this is a warning or is ignored.
    effects
        The findings that follow from this one, and are not listed by themselves.
    """

    rule: str
    severity: Severity
    message: str
    location: Location | None = None
    fix: str = ""
    seed: int | None = None
    kind: str = field(default="", compare=False, repr=False)
    fields: Mapping[str, int | str] = field(default_factory=dict, compare=False, repr=False)
    survives_proof: bool = field(default=False, compare=False, repr=False)
    effects: tuple[Finding, ...] = field(default=(), compare=False, repr=False)

    def __str__(self) -> str:
        lines = [f"{self.severity}: {self.message} [{self.rule}]"]
        if self.location is not None:
            lines[0] = f"{self.location}: {lines[0]}"
            if source := linecache.getline(self.location.file, self.location.line).strip():
                lines.append(f"    {source}")
        if self.fix:
            lines.append(f"  fix: {self.fix}")
        if self.effects:
            places = (f"{e.rule} at {e.location}" if e.location else e.rule for e in self.effects)
            lines += [f"  leads to: {place}" for place in dict.fromkeys(places)]
        if self.seed is not None:
            lines.append(f"  replay: seed={self.seed}")
        return "\n".join(lines)


class SyncError(ValueError):
    """A kernel or an argument breaks a rule.

    Attributes
    ----------
    findings
        Each rule that was broken.
    report
        The whole report of the simulated run that raised this. None if no run did.
    """

    def __init__(self, *findings: Finding, report: Report | None = None) -> None:
        super().__init__(*findings)
        self.findings = list(findings)
        self.report = report

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


class SyncWarning(UserWarning):
    """A finding that does not stop the program. It is held in ``finding``."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


def count_generated(rules: Iterable[str]) -> str:
    """The one line that stands for ``Report.generated``, given the rule of each."""
    listed = ", ".join(
        f"{count} {rule}" for rule, count in collections.Counter(rules).most_common()
    )
    return f"idioms in code that Triton generates, which a kernel cannot change: {listed}"


def _depth_of_user() -> int:
    """The ``stacklevel``, for the caller, of the first frame outside this package and TVM."""
    packages = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1))
    )
    ours = itertools.takewhile(lambda name: name.split(".")[0] in ("tirx_sync", "tvm"), packages)
    return 1 + sum(1 for _ in ours)


def warn(finding: Finding) -> None:
    warnings.warn(SyncWarning(finding), stacklevel=_depth_of_user())


def report(findings: Iterable[Finding], *, strict: bool) -> None:
    """Raise the errors among ``findings`` if ``strict``, and warn of everything else.

    Where there is a sink, it gets them all, in place of the warnings.
    """
    errors = []
    for finding in findings:
        if fatal := strict and finding.severity == "error":
            errors.append(finding)
        if sink is not None:
            sink.add(finding, fatal=fatal)
        elif not fatal:
            warn(finding)
    if errors:
        raise SyncError(*errors)
