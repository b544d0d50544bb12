"""Whole-kernel rules: the synchronization faults that are certain from a kernel's text."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from tvm import tirx

from .. import rules
from ..compiler.lowering import lower, requests_of
from ..compiler.options import CheckMode
from ..compiler.source_lines import location
from ..diagnostics import Finding, SyncError, report
from . import barriers, lifetime, mbarrier, memory, ordering, proxy, tmem  # noqa: F401  (they register)
from .outline.reader import kernels
from .rule import CHECKS

# What a kernel that asks for ``strict_tmem`` is refused for.
_STRICT_TMEM = ("tmem-overflow", "tmem-alloc-after-relinquish", "tmem-double-free", "tmem-leak")


def check(func: tirx.PrimFunc, arch: str) -> list[Finding]:
    """Find the synchronization faults that are certain from a kernel's text.

    No GPU is needed. Where the checker cannot tell, it is silent, so an empty list is no proof.
    ``T.func_attr({"tirx_sync.ignore": ["tcgen05-fence"]})`` silences rules for one kernel.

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
    return _findings(lowered)


def enforce(lowered: tirx.PrimFunc, mode: CheckMode) -> None:
    """Check a kernel inside ``tvm.compile``: raise for some findings, and warn of the others."""
    findings = _findings(lowered)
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
def _findings(func: tirx.PrimFunc) -> list[Finding]:
    ignored = rules.ignored_by(func, location(func.span))
    checks = {name: find for name, find in CHECKS.items() if name not in ignored}
    found: dict[object, Finding] = {}
    try:
        for kernel in kernels(func):
            for name, find in checks.items():
                for at, message, downgraded in find(kernel):
                    where = at.locate()
                    finding = rules.finding(name, message, where, downgraded=downgraded)
                    found.setdefault((name, where or message), finding)
    except RecursionError:  # TVM may well compile it, so this must not stop it.
        if "too-deep" not in ignored:
            message = "the kernel is nested too deeply to be checked in full"
            found[None] = rules.finding("too-deep", message, location(func.span))
    return sorted(found.values(), key=lambda f: (f.location is None, f.location or 0, f.rule))
