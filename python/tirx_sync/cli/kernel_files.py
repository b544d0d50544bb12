"""Find the kernels that a command line names as ``FILE.py`` or ``FILE.py:KERNEL``."""

from __future__ import annotations

import contextlib
import inspect
import re
import sys
import sysconfig
import traceback
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import tvm

from .. import rules
from ..compiler.source_lines import is_library
from ..diagnostics import Finding, Location, SyncError
from .source_file import SourceFile, UsageError

Kernel: TypeAlias = tvm.tirx.PrimFunc | tvm.IRModule

NO_KERNEL = "no prim_func or IRModule at its top level"


class Loaded(NamedTuple):
    """The kernels that a file defined before it ended, and what stopped it if anything did."""

    kernels: dict[str, Kernel]
    findings: list[Finding]
    failure: str


def load(spec: str) -> Loaded:
    """The kernel that ``spec`` names, or all that stand at the top level of its file.

    The name may also be that of a function which needs no arguments and returns a kernel.
    """
    file, _, name = (
        (spec, "", "") if Path(spec).is_file() or ":" not in spec else spec.rpartition(":")
    )
    source = SourceFile(file)
    findings, failure = [], ""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Our own output may be piped.
            source.run()
            if name:
                return Loaded({name: _select(name, source.names, file)}, [], "")
    except SyncError as error:  # An intrinsic's error, which is also one of TVMScript's.
        findings = error.findings
    except tvm.error.DiagnosticError as error:
        findings = [_read_diagnostic(error)]
    except UsageError as error:
        failure = str(error)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        failure = f"cannot import {file}: {_last_line(error)}{describe(error)}"
    kernels = {key: value for key, value in _kernels(source.names).items() if name in ("", key)}
    return Loaded(kernels, findings, failure)


def describe(error: BaseException) -> str:
    """An exception in the words of its traceback's end."""
    if isinstance(error, SystemExit):
        return f'it calls sys.exit({error.code!r}); put that under `if __name__ == "__main__":`'
    return f"{type(error).__name__}: {error}"


def _last_line(error: BaseException) -> str:
    """The innermost line of the user's code that ``error`` passed, as a message's prefix."""
    installed = ("<", str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib")))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not (frame.filename.startswith(installed) or is_library(frame.filename)):
            return f"{frame.filename}:{frame.lineno}: "
    return ""


def _read_diagnostic(error: Exception) -> Finding:
    """What TVMScript refuses. Left alone, TVM's exception hook prints none of it."""
    match = re.match(r"error: (.*?)\n *--> ([^\n]*):(\d+):\d+", str(error), re.DOTALL)
    where = Location(match[2], int(match[3])) if match else None
    return rules.finding("tvmscript", match[1] if match else str(error), where)


def _kernels(names: dict[str, Any]) -> dict[str, Kernel]:
    return {key: value for key, value in names.items() if isinstance(value, Kernel)}


def _select(name: str, names: dict[str, Any], file: str) -> Kernel:
    if name not in names:
        others = ", ".join(_kernels(names)) or "no kernel"
        raise UsageError(f"{file} has no {name!r}; it has {others}")
    value = names[name]
    if inspect.isfunction(inspect.unwrap(value) if callable(value) else value):
        try:
            inspect.signature(value).bind()
        except TypeError as error:
            raise UsageError(f"cannot call {name}(): {error}") from None
        value = value()
    if not isinstance(value, Kernel):
        raise UsageError(f"{name} must give a prim_func or an IRModule, got {type(value).__name__}")
    return value
