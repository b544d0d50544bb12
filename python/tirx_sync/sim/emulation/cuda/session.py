"""What CUDA's functions keep between calls, beside the device model's own state."""

from __future__ import annotations

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from cuda.bindings.runtime import cudaError_t

from ....diagnostics import Location
from ..device import CaptureError, Origin, Runtime, user_location
from .cpu import Cpu
from .errors import CudaError
from .host_functions import HostFunctions
from .host_memory import HostMemory
from .signatures import Function

if TYPE_CHECKING:
    from .modules import Kernel, Module

_Object = TypeVar("_Object")

_FIRST_HANDLE = 0x100000
_PER_THREAD_STREAM = 2


class _Thread(threading.local):
    def __init__(self) -> None:
        # Python would forget a native thread, and so its current device, after each call.
        ctypes.pythonapi.PyGILState_Ensure()
        self.function = ""  # That is being called.
        self.last_error = cudaError_t.cudaSuccess
        self.configurations: list[tuple[Any, ...]] = []  # Each is what one <<< >>> holds.
        self.launch_site: Location | None = None  # The line of the last <<< >>>.
        self.contexts: list[int] = []


class Session:
    """One for each ``Runtime``, so that a handle from one client is good in another.

    Attributes
    ----------
    locate
        Gives the user's line for the call under way.
    cpu
        What is seen of the program's own threads and accesses.
    kernels, variables
        What a C++ program has registered, by the address that stands for each in its host code.
    allocations
        The size of each live buffer of device memory that these functions have allocated.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.thread = _Thread()
        self.locate: Callable[[], Location | None] = user_location
        self.cpu = Cpu(runtime)
        self.host_memory = HostMemory(runtime)
        self.host_functions = HostFunctions(runtime)
        self.kernels: dict[int, Kernel] = {}
        self.variables: dict[int, tuple[Module, str]] = {}
        self.allocations: dict[int, int] = {}
        self.stream_flags: dict[int, tuple[int, int] | None] = {}  # With priority; None: destroyed.
        self.peers: set[tuple[int, int]] = set()
        self.limits: dict[int, int] = {}
        self.device_flags = 0
        self.default_pools: dict[int, int] = {}  # The handle for each GPU.
        self._objects: dict[int, object] = {}
        self._handles = itertools.count(_FIRST_HANDLE, 16)

    @staticmethod
    @functools.cache
    def of(runtime: Runtime) -> Session:
        return Session(runtime)

    def call(self, function: Function, arguments: dict[str, Any], per_thread: bool = False) -> Any:
        """The body's result. A ``CudaError`` becomes the thread's last error, and is raised."""
        if per_thread and not arguments.get("stream"):
            arguments["stream"] = _PER_THREAD_STREAM
        # A destructor may make a call during another.
        outer, self.thread.function = self.thread.function, function.name
        try:
            self.cpu.catch_up()
            try:
                return function.body(
                    self, **{k: arguments[k] for k in arguments.keys() & function.takes}
                )
            except CaptureError as error:
                raise CudaError(error.code.removeprefix("cudaError"), str(error)) from None
        except CudaError as error:
            if function.is_driver and error.status == cudaError_t.cudaErrorInvalidConfiguration:
                error.status = cudaError_t.cudaErrorInvalidValue
            if not function.is_driver and error.status != cudaError_t.cudaErrorNotReady:
                self.thread.last_error = error.status
            raise
        finally:
            self.thread.function = outer
            self.cpu.resume()

    def explain(self, function: Function, error: CudaError) -> None:
        """Say once why a call failed, which its status does not."""
        if self.runtime.log is not None and error.status != cudaError_t.cudaErrorNotReady:
            self.runtime.log.note(f"{function.name}: {error}")

    def note(self, text: str) -> None:
        if self.runtime.log is not None:
            self.runtime.log.note(text)

    def origin(self) -> Origin:
        return Origin(self.thread.function, self.locate())

    def add(self, value: object) -> int:
        """A new handle."""
        self._objects[handle := next(self._handles)] = value
        return handle

    def get(self, handle: int, kind: type[_Object]) -> _Object:
        if not isinstance(value := self._objects.get(handle), kind):
            reason = f"{handle:#x} is not a live {kind.__name__.strip('_').lower()}"
            raise CudaError("InvalidResourceHandle", reason)
        return value

    def remove(self, handle: int, kind: type) -> None:
        self.get(handle, kind)
        del self._objects[handle]
