"""One process of a checked run, from its start to whichever way it ends."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import dataclasses
import fcntl
import functools
import inspect
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType, TracebackType
from typing import TYPE_CHECKING, Any

import wrapt

from .. import diagnostics
from .._plugin import is_supported
from ..diagnostics import Finding, SyncError
from ..sink import Journal, Sink
from . import expecting
from .children import Children
from .settings import Settings

if TYPE_CHECKING:
    from ..sim.emulation.device import Runtime

# The modules that get a simulated GPU. `sim.emulation.process` says how.
_CLIENTS = (
    "cuda.bindings.driver",
    "cuda.bindings.runtime",
    "cutlass.base_dsl.dsl",
    "torch",
    "triton",
    "tvm",
)
# The emulation imports these, so it cannot be loaded while one of them is half imported.
_FOUNDATIONS = ("cuda.bindings.runtime", "torch", "tvm_ffi", "tirx_sync.sim")
_LIBRARIES = ("cutlass", "runpy", "threading", "tirx_sync", "torch", "triton", "tvm", "tvm_ffi")
# The simulator cannot be entered twice, so a SIGTERM that interrupts it is sent again later.
_POSTPONEMENTS, _POSTPONEMENT_SECONDS = 100, 0.01

current: Member | None = None


def join_inherited() -> None:
    if (settings := Settings.inherited()) and os.path.exists(settings.journal):
        join(settings)


def join(settings: Settings) -> Member:
    """Make this process part of a run. It cannot be undone."""
    global current
    current = Member(settings)
    current.watch_imports()
    return current


class Member:
    """Sends the findings to the journal, and runs what is queued before the process ends.

    Attributes
    ----------
    device
        None until the program imports a library that can use it.
    has_failed
        Whether ``os._exit`` must not give the status 0, where no other process sets the run's.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.device: Runtime | None = None
        self.has_failed: Callable[[], bool] = lambda: False
        self.sink = diagnostics.sink = Sink(
            Journal(settings.journal),
            ignore=settings.ignore,
            tolerate=settings.tolerate,
            prints=settings.leader == (os.getpid() if settings.tvm_only else os.getppid()),
        )
        self.sink.tester = settings.tester
        self.sink.on_busy = self._outlast_termination
        self._inherits_queue = self._leaving = self._is_terminated = False
        self._postponements_left = _POSTPONEMENTS
        self._imported: set[str] = set()
        self._waiting: list[str] = []
        # The leader waits until no process holds this lock.
        self._presence = os.open(settings.journal, os.O_RDONLY)
        fcntl.flock(self._presence, fcntl.LOCK_SH)
        atexit.register(self._leave)  # The first to be registered runs last.
        os.register_at_fork(after_in_child=self._forked)
        os._exit = self._after_finishing(os._exit)
        Children(lambda: self.settings, self._presence).install()
        for name in "execv", "execve":
            wrapt.wrap_function_wrapper(os, name, self._finish_before_exec)
        threading.excepthook = functools.partial(self._count_uncaught, threading.excepthook)
        sys.unraisablehook = functools.partial(self._count_uncaught, sys.unraisablehook)
        sys.excepthook = functools.partial(self.describe, sys.excepthook)

    def watch_imports(self) -> None:
        names = {*_FOUNDATIONS, *(["tvm"] if self.settings.tvm_only else _CLIENTS)}
        self._imported = names & sys.modules.keys()
        for name in sorted(names):
            wrapt.register_post_import_hook(self._on_import, name)
        wrap_unittest = functools.partial(expecting.wrap_unittest, self)
        wrapt.register_post_import_hook(wrap_unittest, "unittest.case")
        if not self.settings.tvm_only:
            wrapt.register_post_import_hook(self._keep_triton_compiling, "triton.knobs")

    def ensure_device(self) -> Runtime:
        from ..sim.emulation import process

        self.device = process.installed or process.install(self.settings, self.sink)
        return self.device

    def become_tester(self) -> None:
        """Have the processes that start from now on report to this one's tests."""
        self.settings = dataclasses.replace(self.settings, tester=os.getpid())
        self.sink.tester, self.sink.warns = 0, True
        os.environ.update(self.settings.variables(os.environ))

    def finish(self) -> None:
        """Run what is queued. What that finds goes to the sink."""
        if self.device is not None and (self.sink.busy or not self._inherits_queue):
            from ..sim.emulation import process

            with contextlib.suppress(SyncError):
                process.finish(self.device)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[Finding]]:
        """The findings of a block, and of the launches that it leaves queued."""
        with self.sink.collect() as found:
            try:
                yield found
            except BaseException as error:
                if not isinstance(error, KeyboardInterrupt):
                    self.finish()
                raise
            self.finish()

    def describe(
        self,
        otherwise: Callable[..., object],
        kind: type[BaseException],
        error: BaseException,
        trace: TracebackType | None,
    ) -> None:
        """An exception hook. It prints a finding only once, and then the program's own frames."""
        if not isinstance(error, SyncError):
            otherwise(kind, error, trace)
            return
        for finding in error.findings:
            self.sink.add(finding, fatal=True)
        frames = traceback.StackSummary.extract(
            (frame, line)
            for frame, line in traceback.walk_tb(trace)
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
            and os.path.isfile(frame.f_code.co_filename)
        )
        sys.stderr.write("".join(["The program stopped at:\n", *frames.format()]))

    def _count_uncaught(self, otherwise: Callable[[Any], object], failure: Any) -> None:
        """An exception in a thread or in an ``atexit`` handler leaves Python's status as it is."""
        for finding in expecting.findings_of(failure.exc_value):
            self.sink.add(finding, fatal=True)
        otherwise(failure)

    def _finish_before_exec(self, execute: Any, _module: object, args: Any, kwargs: Any) -> Any:
        self._leave()
        return execute(*args, **kwargs)

    def _on_import(self, module: ModuleType) -> None:
        name = module.__name__
        self._imported.add(name)
        if name == "tvm" and not is_supported(module):
            where = os.path.dirname(module.__file__ or "")
            self.sink.note(f"the TVM in {where} is not the supported one, and gets no GPU")
        elif name == "tvm" or (name in _CLIENTS and not self.settings.tvm_only):
            self._waiting.append(name)
        if any(base in sys.modules and base not in self._imported for base in _FOUNDATIONS):
            return
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, []
        from ..sim.emulation import process

        self.ensure_device()
        for name in waiting:
            process.serve(name, self.settings, self.sink)

    def _keep_triton_compiling(self, knobs: Any) -> None:
        """Triton's interpreter would run the kernels without the simulator."""

        def interpret(*_args: object) -> bool:
            if asked.get():
                self.sink.note("TRITON_INTERPRET is ignored, so that the kernels are checked")
            return False

        asked = inspect.getattr_static(knobs.runtime, "interpret")
        type(knobs.runtime).interpret = property(interpret, interpret, interpret)  # type: ignore[arg-type]

    def _forked(self) -> None:
        self.sink.forked()
        self._is_terminated = False
        self.sink.tester, self._inherits_queue = self.settings.tester, True
        self._outlast_termination(False)

    def _leave(self) -> None:
        """Python's exit status ignores an exception here, so the journal must not."""
        self._leaving = True
        try:
            self.sink.stop_collecting()
            self.finish()
        except BaseException:
            self.sink.journal.append(busy=1)
            raise
        if self._is_terminated:
            with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    def _after_finishing(self, exit: Callable[[int], Any]) -> Any:
        def finish_and_exit(status: int) -> None:
            try:
                self._leave()
                status = status or int(self.has_failed())
            finally:
                exit(status)

        return finish_and_exit

    def _outlast_termination(self, busy: bool) -> None:
        """A pool ends its workers with SIGTERM, whether or not they have waited for the GPU."""
        if self.sink.prints or threading.current_thread() is not threading.main_thread():
            return
        if signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, self._terminate):
            signal.signal(signal.SIGTERM, self._terminate if busy else signal.SIG_DFL)

    def _terminate(self, number: int, frame: FrameType | None) -> None:
        callers = (each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame))
        interrupts_us = any(name.startswith("tirx_sync.") for name in callers)
        if interrupts_us and not self._leaving and self._postponements_left:
            self._postponements_left -= 1
            self._is_terminated = True
            # The interrupted code may hold the locks that threading.Thread takes.
            _thread.start_new_thread(_signal_soon, (number,))
            return
        signal.signal(number, signal.SIG_DFL)
        if self._leaving:  # A pool tells a worker to exit, and then terminates it as well.
            return
        try:
            if not interrupts_us:
                self._leave()
        finally:
            signal.raise_signal(number)


def _signal_soon(number: int) -> None:
    time.sleep(_POSTPONEMENT_SECONDS)
    signal.pthread_kill(threading.main_thread().ident or 0, number)
