"""The settings under which kernels are compiled."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import math
import os
from collections.abc import Iterator
from typing import Any, Literal

CheckMode = Literal["off", "warn", "error"]

_WATCHDOG_VARIABLE = "TIRX_SYNC_WATCHDOG_MS"
_INHERIT: Any = object()


@dataclasses.dataclass(frozen=True)
class Options:
    check: CheckMode = "warn"
    watchdog_ms: float | None = None


_overrides: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("tirx_sync.options")


def current() -> Options:
    """The options in force: those of the enclosing blocks, over those of the environment."""
    chosen = _overrides.get({})
    if "watchdog_ms" not in chosen and (text := os.environ.get(_WATCHDOG_VARIABLE)):
        try:
            limit: object = float(text)
        except ValueError:
            limit = text
        chosen = {**chosen, "watchdog_ms": _milliseconds(_WATCHDOG_VARIABLE, limit)}
    return Options(**chosen)


def _milliseconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive number of milliseconds, got {value!r}")
    return value


@contextlib.contextmanager
def options(*, check: CheckMode = _INHERIT, watchdog_ms: float | None = _INHERIT) -> Iterator[None]:
    """Set how kernels are compiled inside a ``with`` block.

    An option that is left out keeps its value from the enclosing block.

    Parameters
    ----------
    check
        What ``tvm.compile`` does with the checker's findings: ``"warn"`` (the default),
        ``"error"`` to raise the errors among them, or ``"off"``.
    watchdog_ms
        Bound every wait by this many milliseconds. ``None`` leaves waits unbounded. The default
        is ``TIRX_SYNC_WATCHDOG_MS``, if that is set.

    Examples
    --------
    >>> with tirx_sync.options(check="error", watchdog_ms=500):
    ...     module = tvm.compile(kernel, target="cuda", tir_pipeline="tirx")
    """
    chosen = dict(_overrides.get({}))
    if check is not _INHERIT:
        if check not in ("off", "warn", "error"):
            raise ValueError(f"check must be 'off', 'warn' or 'error', got {check!r}")
        chosen["check"] = check
    if watchdog_ms is not _INHERIT:
        chosen["watchdog_ms"] = (
            None if watchdog_ms is None else _milliseconds("watchdog_ms", watchdog_ms)
        )
    token = _overrides.set(chosen)
    try:
        yield
    finally:
        _overrides.reset(token)
