"""Replacing a function of the standard library, so that programs cannot tell."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any


def stand_in(original: Any, replacement: Callable[..., Any]) -> Any:
    """A function that passes for ``original``, and calls ``replacement`` with that first."""
    if inspect.isbuiltin(original):
        return functools.update_wrapper(_Builtin(replacement, original), original)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return call


class _Builtin(functools.partial[Any]):
    """It is no method in a class, is found in ``os.supports_fd``, and can be sent to a pool."""

    def __get__(self, _instance: object, _owner: object = None) -> _Builtin:
        return self

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.args[-1]

    def __hash__(self) -> int:
        return hash(self.args[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self.__module__}:{self.args[-1].__name__}",)
