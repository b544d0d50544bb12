"""Check the kernels of one file: by the checker's rules, and then by assembling them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import tvm

from .._emit import emit
from ..checker import check
from ..compiler import device_code
from ..compiler.options import options
from ..diagnostics import Finding, SyncError
from . import kernel_files
from .discovery import Kernel, functions_of

_NAMES_SHOWN = 3


@dataclass
class Outcome:
    """``failures`` say why a file was not checked to its end, and ``notes`` what was left out."""

    findings: list[Finding] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    has_kernel: bool = False


def run(spec: str, archs: Sequence[str], ignore: Collection[str]) -> Outcome:
    """``archs`` are the targets of the kernels that name none."""
    kernels, refusals, failure, skipped = kernel_files.load(spec)
    outcome = Outcome([], [failure] if failure else [], skipped, bool(kernels))
    sources: dict[Finding, list[str]] = {}
    for kernel, name in {kernel: name for name, kernel in reversed(kernels.items())}.items():
        try:
            for part in _parts(kernel):
                targets = kernel_files.own_targets(part) or archs
                found = {arch: _check(part, arch, f"{name} in {spec}", outcome) for arch in targets}
                for finding in (each for findings in found.values() for each in findings):
                    on = [arch for arch in targets if finding in found[arch]]
                    source = [name] * (not name.isidentifier())
                    source += [f"for {', '.join(on)}"] * (len(on) < len(targets))
                    sources.setdefault(finding, []).append(" ".join(source))
        except Exception as error:
            reason = kernel_files.describe(error)
            outcome.failures.append(f"cannot check {name} in {spec}: {reason}")
    findings = [_with_sources(*entry) for entry in sources.items() if entry[0].rule not in ignore]
    outcome.findings = sorted(findings, key=lambda f: (f.location is None, f.location or 0))
    outcome.findings += refusals
    return outcome


def _parts(kernel: Kernel) -> list[Kernel]:
    """A module whose functions name different targets cannot be compiled as one."""
    functions = functions_of(kernel)
    named = {tuple(kernel_files.own_targets(func)) for func in functions if _is_public(func)}
    return functions if len(named) > 1 else [kernel]


def _is_public(func: tvm.tirx.PrimFunc) -> bool:
    return "global_symbol" in func.attrs


def _check(kernel: Kernel, arch: str, what: str, outcome: Outcome) -> list[Finding]:
    findings: list[Finding] = []
    for func in functions_of(kernel):
        try:
            findings += check(func, arch)
        except SyncError as error:
            findings += error.findings
    if not any(map(device_code.has_kernel, functions_of(kernel))):
        return findings
    try:
        with options(check="off"):
            return findings + emit(kernel, arch).findings
    except Exception as error:
        # The kernel may need another pipeline, or headers that only its own build has.
        if isinstance(error, SyncError) and "open source file" not in str(error):
            return findings + error.findings
        reason = kernel_files.describe(error).strip().partition("\n")[0]
        outcome.notes.append(f"skipped ptxas, since {what} does not compile for {arch}: {reason}")
        return findings


def _with_sources(finding: Finding, sources: list[str]) -> Finding:
    """Say which of a container's kernels, and which of the targets, a finding is about."""
    if not all(sources):
        return finding
    names = list(dict.fromkeys(reversed(sources)))
    more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
    message = f"{finding.message} ({', '.join(names[:_NAMES_SHOWN])}{more})"
    return dataclasses.replace(finding, message=message)
