"""Whole-kernel rules: the synchronization faults that are certain from a kernel's text."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
from collections.abc import Iterable, Iterator

from tvm import tirx

from .. import rules
from ..arch import Arch
from ..compiler.lowering import lower, requests_of, target_arch
from ..compiler.options import CheckMode
from ..compiler.silencing import is_silenced
from ..compiler.source_lines import location
from ..diagnostics import Finding, SyncError, report
from . import (  # noqa: F401  (importing a family registers it)
    barriers,
    bulk_stores,
    dependent_launch,
    expected_bytes,
    lifetime,
    mbarrier,
    memory,
    ordering,
    proxy,
    resources,
    tmem,
    wgmma,
)
from .outline.reader import kernels
from .rule import CHECKS, Fault

# What a kernel that asks for ``strict_tmem`` is refused for.
_STRICT_TMEM = (
    "tmem-overflow",
    "tmem-alloc-after-relinquish",
    "tmem-double-free",
    "tmem-leak",
    "tmem-no-warp",
)


def check(func: tirx.PrimFunc, arch: str) -> list[Finding]:
    """Find the synchronization faults that are certain from a kernel's text.

    No GPU is needed. Where the checker cannot tell, it is silent, so an empty list is no proof.
    ``T.func_attr({"tirx_sync.ignore": ["tcgen05-fence"]})`` silences rules for one kernel, and
    the comment ``# tirx-sync: ignore[tcgen05-fence]`` for one statement.

    Parameters
    ----------
    func
        The kernel, in TVM's stock spelling or with the intrinsics.
    arch
        The target, such as ``"sm_100a"``.

    Returns
    -------
    list of Finding
        In the order of their lines. An intrinsic that the target lacks is a finding too.

    Examples
    --------
    >>> for finding in tirx_sync.check(kernel, "sm_100a"):
    ...     print(finding)
    """
    try:
        lowered = lower(func, arch)
    except SyncError as error:
        return error.findings
    return _findings(lowered, Arch.parse(arch))


def enforce(lowered: tirx.PrimFunc, mode: CheckMode) -> None:
    """Check a kernel inside ``tvm.compile``: raise for some findings, and warn of the others."""
    findings = _findings(lowered, target_arch(lowered))
    strict = _STRICT_TMEM if "strict_tmem" in (requests_of(lowered) or ()) else ()
    fatal = [finding for finding in findings if mode == "error" or finding.rule in strict]
    report([finding for finding in findings if finding not in fatal], strict=False)
    report(fatal, strict=True)


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """An outline is many objects that all die together.

    Collecting while they live would age them, and soon cost a pass over the whole program's heap.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_no_collections()
def _findings(func: tirx.PrimFunc, arch: Arch | None) -> list[Finding]:
    ignored = rules.ignored_by(func, location(func.span))
    checks = {name: entry for name, entry in CHECKS.items() if name not in ignored}
    found: list[Finding] = []
    try:
        for kernel in kernels(func, arch):
            for name, (find, fix) in checks.items():
                found += _of_one_rule(name, fix, find(kernel))
    except RecursionError:  # TVM may well compile it, so this must not stop it.
        if "too-deep" not in ignored:
            message = "the kernel is nested too deeply to be checked in full"
            found.append(rules.finding("too-deep", message, location(func.span)))
    return sorted(dict.fromkeys(found), key=_by_line)


def _by_line(finding: Finding) -> tuple[object, ...]:
    return finding.location is None, finding.location or 0, finding.rule


def _of_one_rule(name: str, fix: str, faults: Iterable[Fault]) -> list[Finding]:
    """An error for each line, and one warning for all: an idiom repeats throughout a kernel."""
    lines: dict[object, Finding] = {}
    for at, message, downgraded in faults:
        finding = rules.finding(name, message, at.locate(), fix=fix, downgraded=downgraded)
        if is_silenced(finding):
            continue
        known = lines.setdefault(line := finding.location or message, finding)
        if known.severity == "warning" and finding.severity == "error":
            lines[line] = finding
    errors = [finding for finding in lines.values() if finding.severity == "error"]
    warnings = sorted((f for f in lines.values() if f.severity == "warning"), key=_by_line)
    if len(warnings) > 1:
        more = f"; the same holds at {len(warnings) - 1} more line{'s' * (len(warnings) > 2)}"
        warnings = [dataclasses.replace(warnings[0], message=warnings[0].message + more)]
    return errors + warnings
