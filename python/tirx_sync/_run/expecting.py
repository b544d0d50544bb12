"""A test that names our error or warning class answers for the errors that it then catches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..diagnostics import Finding, SyncError, SyncWarning, warn

if TYPE_CHECKING:
    from .member import Member


def findings_of(error: object) -> list[Finding]:
    return error.findings if isinstance(error, SyncError) else []


def wrap_unittest(member: Member, case: ModuleType) -> None:
    for name, ours in ("assertRaises", SyncError), ("assertWarns", SyncWarning):
        for method, arity in (name, 2), (f"{name}Regex", 3):
            check = getattr(case.TestCase, method)
            setattr(case.TestCase, method, able_to_expect(member, check, ours, 1, arity))


def able_to_expect(
    member: Member, check: Any, ours: type, position: int = 0, arity: int = 1
) -> Callable[..., Any]:
    """``pytest.raises`` or its like, which takes a class at ``position``.

    With ``arity`` arguments it is a context manager. Any more are a function to call, and its own.
    """

    @functools.wraps(check)
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        named = args[position] if len(args) > position else ()
        if ours not in (named if isinstance(named, tuple) else [named]):
            return check(*args, **kwargs)
        if len(args) <= arity:
            return _expecting(member, check(*args, **kwargs), ours)
        with _expecting(member, check(*args[:arity]), ours) as caught:
            result = args[arity](*args[arity + 1 :], **kwargs)
        return caught if ours is SyncError else result

    return call


@contextlib.contextmanager
def _expecting(member: Member, checker: Any, ours: type) -> Iterator[Any]:
    found: list[Finding] = []
    expected: list[Finding] = []
    try:
        with checker as caught:
            with member.collecting() as found:
                yield caught
            errors = [finding for finding in found if finding.severity == "error"]
            if ours is SyncError and errors:
                raise SyncError(*errors)
            for error in errors:
                warn(error)
        expected = _caught_error(caught) if ours is SyncError else _caught_warnings(caught)
    finally:
        for finding in found:
            if finding.severity == "error" and finding not in expected:
                member.sink.add(finding, fatal=True)


def _caught_error(caught: Any) -> list[Finding]:
    """``caught`` is pytest's or unittest's."""
    return findings_of(caught.value if hasattr(caught, "value") else caught.exception)


def _caught_warnings(caught: Any) -> list[Any]:
    if hasattr(caught, "matches"):
        matching = list(filter(caught.matches, caught))
    else:
        pattern = caught.expected_regex
        matching = [w for w in caught.warnings if not pattern or pattern.search(str(w.message))]
    return [getattr(each.message, "finding", None) for each in matching]
