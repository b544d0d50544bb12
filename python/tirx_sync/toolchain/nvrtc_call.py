"""One call of NVRTC, with or without precompiled headers, that is safe across threads and forks."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from . import cache
from .line_info import SOURCE_NAME

Form = Literal["PTX", "CUBIN"]

_MAX_HEADERS = 4  # Each takes about 200 MB.


@dataclass(frozen=True)
class Result:
    """``output`` is ``None`` if the source did not compile."""

    output: bytes | None
    log: str


class _Calls:
    """The threads that are in NVRTC. A fork waits for them, or the child would find it locked."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(
            before=self._drain,
            after_in_parent=lambda: self._entrance.release(),
            after_in_child=self._reset,
        )

    def _reset(self) -> None:
        self._entrance = threading.Lock()
        self._changed = threading.Condition()
        self._count = 0

    def _drain(self) -> None:
        self._entrance.acquire()
        with self._changed:
            self._changed.wait_for(lambda: not self._count)

    @contextlib.contextmanager
    def one(self) -> Iterator[None]:
        with self._entrance, self._changed:
            self._count += 1
        try:
            yield
        finally:
            with self._changed:
                self._count -= 1
                self._changed.notify_all()


_calls = _Calls()


def run(nvrtc: Any, source: str, options: Sequence[str], form: Form) -> Result:
    """Compile ``source`` with the binding ``nvrtc``."""
    with _calls.one():
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), SOURCE_NAME.encode(), 0, None, None)

        def read(what: str) -> bytes:
            data = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
            getattr(nvrtc, f"nvrtcGet{what}")(program, data)
            return bytes(data)

        try:
            encoded = [*map(os.fsencode, options)]
            (failed,) = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
            log = read("ProgramLog").rstrip(b"\0").decode(errors="replace")
            return Result(None, log or failed.name) if failed else Result(read(form), log)
        finally:
            nvrtc.nvrtcDestroyProgram(program)


class _Header:
    """A precompiled header, as an open file that has no name.

    NVRTC accepts it only in the process that made it and in that one's forks. Its space is
    freed when the last of them ends, however that ends, and none can delete it under another.
    """

    def __init__(self, file: Path) -> None:
        handle = os.open(file, os.O_RDONLY)
        weakref.finalize(self, os.close, handle)
        self.path = f"/proc/self/fd/{handle}"


_headers: dict[Hashable, _Header] = {}  # The least recently used comes first.


def run_with_header(
    nvrtc: Any, source: str, options: Sequence[str], form: Form, key: Hashable
) -> Result:
    """As :func:`run`, but parse the leading ``#include`` lines once for each ``key``."""
    options = [*options, "--pch-messages=false"]
    if header := _headers.get(key):
        result = run(nvrtc, source, [*options, f"--use-pch={header.path}"], form)
        if header.path in result.log:  # It was refused, and the next call makes another.
            header = None
    else:
        result, header = _run_and_precompile(nvrtc, source, options, form)
    _headers.pop(key, None)
    if result.output is None and "catastrophic error" in result.log:  # Such as a full disk.
        return run(nvrtc, source, options, form)
    if header:
        _headers[key] = header
        for oldest in list(_headers)[:-_MAX_HEADERS]:
            _headers.pop(oldest, None)
    return result


def _run_and_precompile(
    nvrtc: Any, source: str, options: Sequence[str], form: Form
) -> tuple[Result, _Header | None]:
    for root in (cache.folder(), None):
        try:
            file = cache.unfinished_file(root)
        except OSError:
            continue
        try:
            result = run(nvrtc, source, [*options, f"--create-pch={file}"], form)
            return result, _Header(file) if file.exists() and file.stat().st_size else None
        finally:
            file.unlink(missing_ok=True)
    return run(nvrtc, source, options, form), None
