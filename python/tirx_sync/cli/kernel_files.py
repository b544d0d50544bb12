"""Find the kernels that a command line names as ``FILE.py`` or ``FILE.py:KERNEL``."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TypeAlias

import tvm

from ..diagnostics import Finding, Location, SyncError

Kernel: TypeAlias = tvm.tirx.PrimFunc | tvm.IRModule


class UsageError(Exception):
    """The command line names something that is not there."""


def load(spec: str) -> dict[str, Kernel]:
    """The kernel that ``spec`` names, or all that stand at the top level of its file.

    The name may also be that of a function which needs no arguments and returns a kernel.
    """
    file, _, name = (
        (spec, "", "") if Path(spec).is_file() or ":" not in spec else spec.rpartition(":")
    )
    with _parse_errors(), contextlib.redirect_stdout(sys.stderr):  # Our own output may be piped.
        names = vars(_import(Path(file)))
        kernels = {key: value for key, value in names.items() if isinstance(value, Kernel)}
        if name:
            if name not in names:
                raise UsageError(
                    f"{file} has no {name!r}; it has {', '.join(kernels) or 'no kernel'}"
                )
            return {name: _as_kernel(name, names[name])}
    if not kernels:
        raise UsageError(f"{file} has no prim_func or IRModule at its top level")
    return kernels


@contextlib.contextmanager
def _parse_errors() -> Iterator[None]:
    """Report what TVMScript refuses. Left alone, TVM's exception hook prints none of it."""
    try:
        yield
    except SyncError:
        raise  # An intrinsic's error is both kinds, and has its own rule and line.
    except tvm.error.DiagnosticError as error:
        match = re.match(r"error: (.*?)\n --> ([^\n]*):(\d+):\d+", str(error), re.DOTALL)
        where = Location(match[2], int(match[3])) if match else None
        message = match[1] if match else str(error)
        raise SyncError(Finding("tvmscript", "error", message, where)) from error


def _import(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"no such file: {path}")
    path = path.resolve()
    name = f"{path.stem}_" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(
        name, path, loader=SourceFileLoader(name, str(path))
    )
    assert spec is not None and spec.loader is not None
    # TVMScript reads source through the module, and the file may import its neighbours.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    spec.loader.exec_module(module)
    return module


def _as_kernel(name: str, value: object) -> Kernel:
    if inspect.isfunction(inspect.unwrap(value) if callable(value) else value):
        assert callable(value)
        try:
            inspect.signature(value).bind()
        except TypeError as error:
            raise UsageError(f"cannot call {name}(): {error}") from None
        value = value()
    if not isinstance(value, Kernel):
        raise UsageError(f"{name} must give a prim_func or an IRModule, got {type(value).__name__}")
    return value
