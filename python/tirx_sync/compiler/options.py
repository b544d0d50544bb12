"""The settings under which kernels are compiled."""

from __future__ import annotations

import contextlib
import contextvars
import math
import numbers
import os
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

CheckMode = Literal["off", "warn", "error"]

_WATCHDOG_VARIABLE = "TIRX_SYNC_WATCHDOG_MS"
_INHERIT: Any = object()


class Options(NamedTuple):
    check: CheckMode = "warn"
    watchdog_ms: float | None = None


_DEFAULTS = Options()
_overrides: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("tirx_sync.options")
_for_all_threads: dict[object, dict[str, Any]] = {}  # The open blocks, oldest first.


def current() -> Options:
    """The options in force: this thread's blocks, over those for all, over the environment."""
    chosen = _overrides.get({})
    if _for_all_threads:
        for block in reversed(_for_all_threads.copy().values()):
            chosen = block | chosen
    if "watchdog_ms" not in chosen and (text := os.environ.get(_WATCHDOG_VARIABLE)):
        try:
            limit: object = float(text)
        except ValueError:
            limit = text
        chosen = {**chosen, "watchdog_ms": _milliseconds(_WATCHDOG_VARIABLE, limit)}
    return Options(**chosen) if chosen else _DEFAULTS


def _milliseconds(name: str, value: object) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = int(value) if isinstance(value, numbers.Integral) else float(value)
        if 0 < number < math.inf:
            return number
    raise ValueError(f"{name} must be a positive number of milliseconds, got {value!r}")


@contextlib.contextmanager
def options(
    *, check: CheckMode = _INHERIT, watchdog_ms: float | None = _INHERIT, all_threads: bool = False
) -> Iterator[None]:
    """Set how kernels are compiled inside a ``with`` block.

    An option that is left out keeps its value from the enclosing block. A block covers the
    thread or asyncio task that entered it, and with ``all_threads`` the whole process.

    Parameters
    ----------
    check
        What ``tvm.compile`` does with the checker's findings: ``"warn"`` (the default),
        ``"error"`` to raise the errors among them, or ``"off"``.
    watchdog_ms
        Bound every wait by this many milliseconds. ``None`` leaves waits unbounded. The default
        is ``TIRX_SYNC_WATCHDOG_MS``, if that is set.
    all_threads
        Reach every thread while the block lasts, such as the workers of a thread pool. A
        thread's own blocks still come first.

    Examples
    --------
    >>> with tirx_sync.options(check="error", watchdog_ms=500):
    ...     module = tvm.compile(kernel, target="cuda", tir_pipeline="tirx")
    >>> with tirx_sync.options(check="error", all_threads=True), ThreadPoolExecutor() as pool:
    ...     modules = list(pool.map(build, kernels))
    """
    chosen: dict[str, Any] = {}
    if check is not _INHERIT:
        if check not in ("off", "warn", "error"):
            raise ValueError(f"check must be 'off', 'warn' or 'error', got {check!r}")
        chosen["check"] = check
    if watchdog_ms is not _INHERIT:
        chosen["watchdog_ms"] = (
            None if watchdog_ms is None else _milliseconds("watchdog_ms", watchdog_ms)
        )
    token, block = _overrides.set(_overrides.get({}) | chosen), object()
    if all_threads:
        _for_all_threads[block] = chosen
    try:
        yield
    finally:
        _for_all_threads.pop(block, None)
        _overrides.reset(token)
