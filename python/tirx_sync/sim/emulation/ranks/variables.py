"""What each process has for itself. It is swapped whenever the turn passes to another rank."""

from __future__ import annotations

import builtins
import copy
import importlib
import logging
import os
import random
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ...core.reach import is_programs_own

# The dictionary behind os.environ, which would decode every variable at every turn.
_environment: dict[bytes, bytes] = vars(os.environ)["_data"]


class Variable(NamedTuple):
    """``fresh`` makes a new rank's value from the launcher's."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    fresh: Callable[[Any], Any] = lambda value: value


def attribute(owner: object, name: str, fresh: Callable[[Any], Any] = lambda v: v) -> Variable:
    return Variable(lambda: getattr(owner, name), lambda value: setattr(owner, name, value), fresh)


def of_python() -> Iterator[Variable]:
    yield Variable(_environment.copy, _set_environment)
    yield Variable(os.getcwd, os.chdir)
    yield Variable(_Modules().take, sys.modules.update, lambda _modules: {})
    # A rank may wait in the middle of an import, while another imports the same module.
    yield attribute(vars(importlib)["_bootstrap"], "_module_locks", lambda _locks: {})
    yield from (attribute(sys, name, copy.copy) for name in ("argv", "path", "meta_path"))
    yield from (attribute(sys, name) for name in ("stdin", "stdout", "stderr", "excepthook"))
    yield from map(_descriptor, (1, 2))
    yield attribute(builtins, "print")
    yield attribute(logging.root, "handlers", lambda each: list(map(_with_own_lock, each)))
    yield attribute(logging.root.manager, "loggerDict", _of_packages)
    yield Variable(lambda: logging.root.level, logging.root.setLevel)
    # An unseeded process draws numbers of its own.
    yield Variable(random.getstate, random.setstate, lambda _: random.Random().getstate())
    yield Variable(
        np.random.get_state, np.random.set_state, lambda _: np.random.RandomState().get_state()
    )


def _with_own_lock(handler: logging.Handler) -> logging.Handler:
    """A rank holds the lock while it waits for a tensor that it logs."""
    (own := copy.copy(handler)).createLock()
    vars(own)["close"] = own.flush  # The other ranks still write to its file.
    return own


def _of_packages(loggers: dict[str, Any]) -> dict[str, Any]:
    """The loggers that installed packages hold. Each rank makes the program's own anew."""
    modules = {name: sys.modules.get(name.partition(".")[0]) for name in loggers}
    return {n: loggers[n] for n, m in modules.items() if m and not is_programs_own(vars(m))}


def _set_environment(wanted: dict[bytes, bytes]) -> None:
    for name in _environment.keys() - wanted.keys():
        del os.environb[name]
    os.environb.update(wanted.items() - _environment.items())


def _descriptor(number: int) -> Variable:
    """Standard output or error, which a rank may redirect as pytest does."""

    def restore(saved: int) -> None:
        os.dup2(saved, number)
        os.close(saved)

    def save() -> int:
        for stream in sys.__stdout__, sys.__stderr__:
            if stream is not None and not stream.closed:
                stream.flush()
        return os.dup(number)

    return Variable(save, restore, os.dup)


class _Modules:
    """Each rank imports the program's own modules for itself. Installed packages are shared."""

    def __init__(self) -> None:
        self._shared: set[str] = set()

    def take(self) -> dict[str, ModuleType]:
        unknown = sys.modules.keys() - self._shared
        modules = ((name, sys.modules[name]) for name in unknown)
        own = [name for name, m in modules if type(m) is ModuleType and is_programs_own(vars(m))]
        self._shared.update(unknown.difference(own))
        return {name: sys.modules.pop(name) for name in own}
