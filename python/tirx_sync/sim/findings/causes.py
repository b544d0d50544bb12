"""Put the cause of a broken pipeline first, and fold its effects under it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence

from ...diagnostics import Finding
from . import catalogue
from .wording import Fact

# What a wrong count, phase or hand-over leads to, in shared or tensor memory.
_EFFECTS = frozenset(
    "data-race exited-cta mbarrier-missed-phase mbarrier-surplus-arrival mbarrier-uninitialized "
    "poison-read proxy-fence tcgen05-fence tcgen05-wait tmem-free-under-access".split()
)

# These name a cause themselves.
_OWN_CAUSES = ("mbarrier-init-race", "mbarrier-surplus-arrival/one-instruction")


def fold(
    findings: Sequence[tuple[Finding, str]], causes: Sequence[Fact], fault: Finding | None
) -> list[Finding | None]:
    """What stands in the place of each finding, given with its kernel: None if it was folded.

    The ``fault`` that stopped the run may take the cause, but is never folded.
    """
    result: list[Finding | None] = [finding for finding, _ in findings]
    for cause in causes:
        related = {
            index: finding
            for index, (finding, kernel) in enumerate(findings)
            if kernel == cause.kernel and result[index] is finding and _may_follow(finding)
        }
        errors = [index for index, finding in related.items() if finding.severity == "error"]
        rule = catalogue.CAUSES[cause.kind].rule
        if not errors or any(f.kind in _OWN_CAUSES for f, of in findings if of == cause.kernel):
            continue
        if rule == "deadlock" and related[errors[0]] is not fault:
            continue  # An error before the hang is the likelier cause.
        lead = next((index for index in errors if related[index].rule == rule), errors[0])
        effects = {i: f for i, f in related.items() if i != lead and f is not fault}
        result[lead] = _explained(related[lead], cause, tuple(effects.values()))
        for index in effects:
            result[index] = None
    _fold_repeats(result, [kernel for _, kernel in findings], fault)
    return result


def _fold_repeats(result: list[Finding | None], kernels: list[str], fault: Finding | None) -> None:
    """One barrier mends each use of a new mbarrier, and both directions of a race of two lines."""
    firsts: dict[object, int] = {}
    for index, finding in enumerate(result):
        if finding is None or finding is fault or finding.location is None:
            continue
        if finding.rule == "data-race" and "other_line" in finding.fields:
            lines = frozenset([finding.fields["line"], finding.fields["other_line"]])
        elif finding.rule == "mbarrier-init-race":
            lines = frozenset()
        else:
            continue
        first = firsts.setdefault((kernels[index], finding.rule, finding.severity, lines), index)
        if first != index and (lead := result[first]):
            result[first] = dataclasses.replace(lead, effects=(*lead.effects, finding))
            result[index] = None


def _may_follow(finding: Finding) -> bool:
    in_pipeline = finding.rule in _EFFECTS and finding.fields.get("space") != "global"
    return in_pipeline or finding.rule == "deadlock"


def _explained(lead: Finding, cause: Fact, effects: tuple[Finding, ...]) -> Finding:
    text, fix = cause.cause()
    location = lead.location
    if cause.kind == "cause/early-signal" and lead.rule == "tcgen05-wait":
        fix = f"{fix} {lead.fix}"
    if lead.rule == "deadlock":
        headline, _, waiters = lead.message.partition(":\n")
        message = f"{headline}, since {text}:\n{waiters}"
    else:
        message = f"{text}. As a result, {lead.message}"
        # A race stays at its access, whose line the reader needs as much as that of the cause.
        if cause.kind == "cause/bytes" and location and cause.location:
            place = f"{os.path.basename(location.file)}:{location.line}"
            message, location = f"{text}. As a result, at {place}, {lead.message}", cause.location
    return dataclasses.replace(
        lead,
        message=message,
        location=location,
        fix=fix,
        fields={**lead.fields, "cause": cause.kind, "cause_line": cause.fields["line"]},
        effects=effects,
    )
