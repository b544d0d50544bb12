"""The process of a CUDA C++ program, whose ``main`` runs from a shared library."""

from __future__ import annotations

import contextlib
import ctypes
import io
import os
import re
import shlex
import signal
import sys
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

from .... import rules
from ....diagnostics import SyncError
from ...core.native import core, entry_point
from ...core.program import Program
from ..device import Runtime
from . import call_graph, elf
from .cpp_lines import HostLines, Sources
from .cpu import NativeCpu
from .errors import CudaError
from .images import Code
from .libraries import Client
from .modules import Module
from .native_threads import NativeThreads
from .nvcc import Refusal, build
from .polling import Polling
from .session import Session
from .signatures import Function

# These libraries start threads, and synchronize them where no hook sees it.
_THREAD_LIBRARY = re.compile(r"GOMP_|__kmpc_|_ZN3tbb")
_STARTS_THREAD = re.compile(r"pthread_create|_ZNSt6thread15_M_start")
# The rule for a call that a GPU refuses, where the program's work is lost with it.
_RULE_OF_CALL = (
    (re.compile(r"Launch(?!Attr)|StreamWaitEvent|EventRecord"), "invalid-launch"),
    (re.compile(r"Mem(cpy|set)|Free"), "out-of-bounds"),
)
_libc = ctypes.CDLL(None)


class _Process(Client):
    """The program's CUDA and its ``exit``. C's own would destroy the simulator's objects too."""

    def __init__(self, session: Session, source: str, image: bytearray) -> None:
        super().__init__(session)
        self._sources = Sources(source)
        self.lines = HostLines(self._sources)
        session.locate = self.lines.of_caller
        session.cpu = self._cpu = NativeCpu(session.runtime, self.lines.of_stack)
        self._imports = set(elf.imports(image))
        self._knows_threads = not any(map(_THREAD_LIBRARY.match, self._imports))
        self._pid = os.getpid()
        self._destructors: list[tuple[int, int]] = []
        self._harmless: dict[int, bool] = {}  # By the code of a thread.
        threads = NativeThreads(session.runtime, lambda: self._cpu.signalling, self._are_bystanders)
        session.runtime.system.on_stuck = threads.await_launch
        self._polling = Polling(session.runtime, self.lines, threads, self._imports)
        self._cpu.on_futile_poll = self._end_if_hung

    def address_of(self, symbol: str) -> int | None:
        if symbol in self._imports:
            if symbol == "exit":
                return entry_point(lambda words: self.exit(words[0] & 0xFF))
            if symbol == "__cxa_atexit":
                return entry_point(self._at_exit)
            if symbol in ("_exit", "_Exit", "quick_exit", "abort", "__assert_fail"):
                return entry_point(lambda words: self._end_with(symbol, words))
            if self._knows_threads or not _STARTS_THREAD.match(symbol):
                if hook := core().cpu_find_hook(symbol):
                    return hook
        return super().address_of(symbol)

    def new_module(self, codes: list[Code]) -> Module:
        arch = self.session.runtime.arch
        return Module(codes, arch, lambda ptx: Program(self._sources.relocate(ptx), "cuda"))

    def refused(self, served: Function, error: CudaError) -> int:
        """C code may drop a status, so a launch or a copy that a GPU refuses is an error."""
        finding = error.finding
        for pattern, rule in _RULE_OF_CALL:
            if not finding and pattern.search(served.name):
                stub = served.name.startswith("__")
                where = self.session.thread.launch_site if stub else self.session.locate()
                message = f"{served.name.lstrip('_')} fails with {error.status.name}: {error}"
                finding = rules.finding(rule, message, where, fix="Check the call's arguments.")
        if finding is None:
            return super().refused(served, error)
        self.session.runtime.report(finding)
        return error.status

    def _are_bystanders(self) -> bool:
        """Whether the calling thread is the only one whose code can reach the GPUs."""
        is_main = threading.get_native_id() == self._pid
        if not (is_main and self._knows_threads) or self._cpu.signalling:
            return False
        for entry in set(self._cpu.entries.values()) - self._harmless.keys():
            offset = self.lines.offset_of(entry)
            self._harmless[entry] = not call_graph.may_call_cuda(self.lines.path, offset)
        harmless = all(map(self._harmless.get, self._cpu.entries.values()))
        return harmless and not self.session.host_functions.pending

    def _end_if_hung(self, repeated: bool) -> None:
        if not self._polling.is_endless(repeated):
            return
        runtime, where = self.session.runtime, self.lines.of_caller()
        if runtime.system.done():
            message = "the CPU polls for a value that nothing will store: every kernel has ended"
            fix = "Check the value that the kernel stores, and the guards around that store."
            runtime.report(rules.finding("deadlock", message, where, fix=fix))
        else:
            with contextlib.suppress(SyncError):  # The sink has the kernels' deadlock.
                runtime.run(runtime.system.record(), order=False)
                return  # They were waiting for their clock.
            self.session.note(f"the CPU would poll for ever at {where}")
        self._destructors.clear()
        self.exit(1)

    def exit(self, status: int) -> NoReturn:
        while self._destructors:
            function, argument = self._destructors.pop()
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(argument)
        self._finish()
        cxx = ctypes.CDLL("libstdc++.so.6")
        cxx._ZNSo5flushEv(ctypes.byref(ctypes.c_char.in_dll(cxx, "_ZSt4cout")))  # std::cout.flush()
        _libc.fflush(None)
        if os.getpid() != self._pid:
            _libc._exit(status)
        os._exit(status)

    def _end_with(self, symbol: str, words: Any) -> int:
        """What is queued is still checked: it may show why an assertion has failed."""
        self._finish()
        return getattr(_libc, symbol)(*map(ctypes.c_uint64, words[:4]))

    def _finish(self) -> None:
        if os.getpid() == self._pid:  # A forked child leaves that to its parent.
            with contextlib.suppress(SyncError):  # The sink has it.
                self._cpu.catch_up()
                self.session.runtime.finish()

    def _at_exit(self, words: Any) -> int:
        self._destructors.append((words[0], words[1]))
        return 0


class _CStdout(io.TextIOBase):
    """What kernels print goes through C's buffer, to keep its place in the program's output."""

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        _libc.fwrite(data, 1, len(data), ctypes.c_void_p.in_dll(_libc, "stdout"))
        return len(text)

    def flush(self) -> None:
        _libc.fflush(None)


def run(runtime: Runtime, image: bytearray, argv: Sequence[str]) -> NoReturn:
    """Call ``main``, and end the process as C does."""
    process = _Process(Session.of(runtime), argv[0], image)
    sys.stdout = _CStdout()
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGSEGV):  # Python and TVM handle these.
        signal.signal(number, signal.SIG_DFL)
    try:
        library, process.lines.path = process.load(image)
        main = library.main
    except (OSError, AttributeError) as error:
        raise Refusal(f"{argv[0]} cannot be linked: {str(error).partition(': ')[2]}") from None
    arguments = (ctypes.c_char_p * (len(argv) + 1))(*map(os.fsencode, argv))
    process.exit(main(len(argv), arguments, ctypes.c_void_p.in_dll(_libc, "environ")) & 0xFF)


def main(runtime: Runtime, flags: str, *argv: str) -> NoReturn:
    try:
        run(runtime, build(argv[0], shlex.split(flags), runtime.arch), argv)
    except (Refusal, RuntimeError) as error:
        print(f"tirx-sync: {error}", file=sys.stderr, flush=True)
        os._exit(2)
