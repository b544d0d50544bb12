"""Find the kernels that a command line names as ``FILE.py`` or ``FILE.py:KERNEL``."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tvm

from .. import rules
from ..arch import Arch
from ..compiler.lowering import target_arch
from ..compiler.source_lines import is_library
from ..diagnostics import Finding, Location, SyncError
from . import discovery, factories
from .discovery import Kernel
from .source_file import SourceFile, UsageError, split

NO_KERNEL = "no prim_func or IRModule at its top level, or in a container there"
ARCH_ATTRIBUTE = "tirx_sync.arch"


class Loaded(NamedTuple):
    """The kernels that a file defined before it ended, and what stopped it if anything did.

    ``skipped`` has a sentence on each factory or definition that gave none of them.
    """

    kernels: dict[str, Kernel]
    findings: list[Finding]
    failure: str
    skipped: list[str]


def own_targets(kernel: Kernel) -> list[str]:
    """Those that its functions name, as ``tirx_sync.arch`` or as TVM's ``target``."""
    names: list[Any] = []
    for func in discovery.functions_of(kernel):
        given, target = func.attrs.get(ARCH_ATTRIBUTE), func.attrs.get("target")
        if given is None and target is not None and (arch := target_arch(func)):
            given = str(arch)
        given = getattr(given, "value", given)
        names += [given] if isinstance(given, str | int) else given or ()
    return [*dict.fromkeys(str(Arch.parse(getattr(name, "value", name))) for name in names)]


def load(spec: str) -> Loaded:
    """The kernels that ``spec`` names, or all that its file holds.

    The name is an expression in the file's names. It gives a kernel, a container of them, or a
    function that needs no arguments and returns either.
    """
    file, name = split(spec)
    source = SourceFile(file)
    findings, failure = [], ""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Our own output may be piped.
            source.run()
            if name:
                return Loaded(_select(name, source.names, file), [], "", [])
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
    if findings or failure:
        return Loaded(kernels, findings, failure, [])
    how = "put its kernels in a top-level list, or name one as"
    skipped = [
        f"skipped {each} in {file}, which makes kernels: {how} '{file}:{use}'"
        if use
        else f"skipped {each} in {file}, which the import does not leave defined: define it at "
        "the top level, under a name of its own"
        for each, use in factories.skipped(source.tree, source.names, kernels.values()).items()
    ]
    return Loaded(kernels, [], "", skipped)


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
    return discovery.kernels_in(names, names.get("__name__", ""))


def _select(name: str, names: dict[str, Any], file: str) -> dict[str, Kernel]:
    if name.isidentifier() and name not in names:
        others = ", ".join(_kernels(names)) or "no kernel"
        raise UsageError(f"{file} has no {name!r}; it has {others}")
    try:
        expression = compile(name, "<command line>", "eval")
    except SyntaxError:
        raise UsageError(f"{name!r} is neither a name nor a Python expression") from None
    value = eval(expression, names)
    if inspect.isroutine(value) or isinstance(value, functools.partial):
        try:
            inspect.signature(value).bind()
        except TypeError as error:
            raise UsageError(f"cannot call {name}(): {error}; write '{file}:{name}(...)'") from None
        value = value()
    value = list(value) if isinstance(value, Iterator) else value
    if not (kernels := discovery.kernels_in({name: value}, names["__name__"])):
        raise UsageError(f"{name} must give a prim_func or an IRModule, got {type(value).__name__}")
    return kernels
