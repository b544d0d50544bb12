"""Functions of the program that a stream calls, each on a thread of the stream's own.

In the stream, a host function is a kernel that waits for a count. The function's thread waits for
the stream's earlier work, calls it, and raises the count. No other thread waits for anything.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import threading
import traceback
from collections.abc import Callable
from concurrent import futures

from cuda.bindings.runtime import cudaError_t

from .... import rules
from ....diagnostics import Location, SyncError
from ....toolchain.line_info import escape
from ...core import tasks
from ...core.program import Program
from ...core.system import Launches, LaunchShape
from ..device import Origin, Runtime, Stream
from .cpu import Cpu

_KERNEL = """
.visible .entry {name}(.param .u64 at, .param .u64 count) {{
  .reg .b64 %at, %count, %seen;
  .reg .pred %p;
  {loc}
  ld.param.u64 %at, [at];
  ld.param.u64 %count, [count];
  {body}
}}
"""
_WAITS, _RETURNS = "host_function", "host_function_returns"
_BODIES = {
    _WAITS: "again: ld.acquire.sys.u64 %seen, [%at]; setp.lt.u64 %p, %seen, %count; @%p bra again;",
    _RETURNS: "st.release.sys.u64 [%at], %count;",
}
_ONE_THREAD = LaunchShape(1, 1)
# The caller lets a function run first, so that a seed replays. No verdict depends on how long.
_POLL_SECONDS, _POLLS = 0.005, 100


class HostFunctions:
    def __init__(self, runtime: Runtime) -> None:
        self.pending: set[futures.Future[None]] = set()
        self._runtime = runtime
        self._workers: dict[Stream, _Worker] = {}

    def add(
        self, stream: Stream, cpu: Cpu, origin: Origin, function: Callable[[int], object]
    ) -> None:
        """``function`` is given the stream's status."""
        if stream.capture is not None:
            stream.capture.add(stream, lambda on: self.add(on, cpu, origin, function))
            return
        with self._runtime.lock:
            if stream not in self._workers:
                self._workers[stream] = _Worker(stream)
            is_due = stream.advance()
            future = (worker := self._workers[stream]).add(cpu, origin.location, function)
            self.pending.add(future)
        future.add_done_callback(self.pending.discard)
        for _ in range(_POLLS * is_due):
            if futures.wait([future], _POLL_SECONDS).done or worker.is_blocked():
                break


class _Worker:
    def __init__(self, stream: Stream) -> None:
        self._stream, system = stream, stream.runtime.system
        system.has_side_streams = True
        self._clock = system.new_stream(stream.device.index)
        self._added, self._returned = 0, ctypes.c_uint64()
        self._address = system.attach(
            "a count of host functions", stream.device.index, ctypes.addressof(self._returned), 8
        )
        self._thread = futures.ThreadPoolExecutor(1)
        self._task = self._thread.submit(threading.get_native_id).result()

    def is_blocked(self) -> bool:
        return tasks.blocked(self._task) is not None

    def add(
        self, cpu: Cpu, where: Location | None, function: Callable[[int], object]
    ) -> futures.Future[None]:
        self._added += 1
        stream, code = self._stream, _program(where)
        arguments = [struct.pack("<Q", word) for word in (self._address, self._added)]
        before = stream.record().launches
        stream.launch(code, _WAITS, _ONE_THREAD, arguments, counted=False)
        if self._clock not in (host := stream.device.host).clocks:
            host.add_clock(self._clock)
        return self._thread.submit(self._run, cpu, before, function, code, arguments, self._added)

    def _run(
        self,
        cpu: Cpu,
        before: Launches,
        function: Callable[[int], object],
        code: Program,
        arguments: list[bytes],
        count: int,
    ) -> None:
        stream, runtime, status = self._stream, self._stream.runtime, cudaError_t.cudaSuccess
        host, system = stream.device.host, runtime.system
        runtime.thread.host, runtime.thread.clock = host, self._clock
        try:
            try:
                host.wait(before)
            except SyncError:  # It is called all the same, since another thread may wait for it.
                status = cudaError_t.cudaErrorLaunchFailure
            with contextlib.suppress(SyncError), cpu.in_host_function():
                function(int(status))
            with contextlib.suppress(SyncError), runtime.lock:
                gpu = stream.device.index
                system.enqueue(code, _RETURNS, gpu, _ONE_THREAD, arguments, self._clock)
                runtime.position += 1
                system.wait(stream.id, host.known())
                host.wait(host.known())
                if count == self._added:
                    runtime.thread.clock = None
                    host.remove_clock(self._clock)
        except Exception:  # Nothing reads a future's exception.
            runtime.report(rules.finding("unsupported", traceback.format_exc()))


@functools.cache
def _program(where: Location | None) -> Program:
    loc = f".loc 1 {where.line} 0" if where else ""
    kernels = (_KERNEL.format(name=name, loc=loc, body=body) for name, body in _BODIES.items())
    file = f'.file 1 "{escape(where.file)}"' if where else ""
    return Program(f".version 8.0\n.target sm_80\n.address_size 64\n{''.join(kernels)}{file}\n")
