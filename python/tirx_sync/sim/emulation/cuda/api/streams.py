"""Streams, events, and host functions in stream order."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

from ... import device
from ..errors import CudaError, require
from ..session import Session
from ..signatures import function
from . import devices

_NON_BLOCKING = 1
_DISABLE_TIMING = 2
_PRIORITIES = (0, -5)  # The least and the greatest. They do not affect the schedule.


@dataclass
class _Event:
    timed: bool
    recorded: device.Event | None = None


def get(cuda: Session, stream: int) -> device.Stream:
    try:
        require(
            cuda.stream_flags.get(stream, True),
            "the stream has been destroyed",
            "InvalidResourceHandle",
        )
        return cuda.runtime.stream(stream)
    except ValueError as error:
        raise CudaError("InvalidResourceHandle", str(error)) from None


@function(
    "cudaStreamCreate(out cudaStream_t)",
    "cudaStreamCreateWithFlags(out cudaStream_t, int flags)",
    "cudaStreamCreateWithPriority(out cudaStream_t, int flags, int priority)",
    "cuStreamCreate(out CUstream, int flags)",
    "cuStreamCreateWithPriority(out CUstream, int flags, int priority)",
)
def create(cuda: Session, flags: int = 0, priority: int = 0) -> int:
    handle = cuda.runtime.new_stream(blocking=not flags & _NON_BLOCKING).handle
    cuda.stream_flags[handle] = flags, min(max(priority, _PRIORITIES[1]), _PRIORITIES[0])
    return handle


@function("cudaStreamDestroy(stream)", "cuStreamDestroy(stream)")
def destroy(cuda: Session, stream: int) -> None:
    """Its work goes on."""
    get(cuda, stream)
    require(stream > 2, "a default stream cannot be destroyed", "InvalidResourceHandle")
    cuda.stream_flags[stream] = None


@function("cudaStreamGetFlags(stream, out int)", "cuStreamGetFlags(stream, out int)")
def get_flags(cuda: Session, stream: int) -> int:
    get(cuda, stream)
    return (cuda.stream_flags.get(stream) or (_NON_BLOCKING * (stream > 2), 0))[0]


@function("cudaStreamGetPriority(stream, out int)", "cuStreamGetPriority(stream, out int)")
def get_priority(cuda: Session, stream: int) -> int:
    get(cuda, stream)
    return (cuda.stream_flags.get(stream) or (0, 0))[1]


@function(
    "cudaDeviceGetStreamPriorityRange(out int, out int)",
    "cuCtxGetStreamPriorityRange(out int, out int)",
)
def get_priority_range(cuda: Session) -> tuple[int, int]:
    return _PRIORITIES


@function("cuStreamGetCtx(stream, out CUcontext)")
def get_context(cuda: Session, stream: int) -> int:
    return devices.context_of(get(cuda, stream).device.index)


@function("cudaStreamGetId(stream, out uint64_t)", "cuStreamGetId(stream, out uint64_t)")
def get_id(cuda: Session, stream: int) -> int:
    return get(cuda, stream).id


@function("cudaStreamGetDevice(stream, out int)")
def get_device(cuda: Session, stream: int) -> int:
    return get(cuda, stream).device.index


@function(
    "cudaStreamSetAttribute(stream, int attribute, value)",
    "cudaStreamAttachMemAsync(stream, address, size, int flags)",
    "cudaMemPrefetchAsync(address, size, location, int flags, stream)",
    "cudaMemAdvise(address, size, int advice, location)",
)
def accept_hint(cuda: Session, stream: int = 0) -> None:
    get(cuda, stream)


@function("cudaStreamSynchronize(stream)", "cuStreamSynchronize(stream)")
def synchronize(cuda: Session, stream: int) -> None:
    get(cuda, stream).synchronize()


@function("cudaStreamQuery(stream)", "cuStreamQuery(stream)")
def query(cuda: Session, stream: int) -> None:
    require(get(cuda, stream).query(), "the stream has work", "NotReady")


@function(
    "cudaStreamWaitEvent(stream, event, int flags)", "cuStreamWaitEvent(stream, event, int flags)"
)
def wait_event(cuda: Session, stream: int, event: int) -> None:
    waiter = get(cuda, stream)
    if recorded := cuda.get(event, _Event).recorded:
        waiter.wait(recorded)


@function("cudaLaunchHostFunc(stream, callback, data)", "cuLaunchHostFunc(stream, callback, data)")
def launch_host_function(cuda: Session, stream: int, callback: int, data: int) -> None:
    host_function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(callback)
    cuda.host_functions.add(
        get(cuda, stream), cuda.cpu, cuda.origin(), lambda _: host_function(data)
    )


@function(
    "cudaStreamAddCallback(stream, callback, data, int flags)",
    "cuStreamAddCallback(stream, callback, data, int flags)",
)
def add_callback(cuda: Session, stream: int, callback: int, data: int) -> None:
    call = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(callback)
    cuda.host_functions.add(
        get(cuda, stream), cuda.cpu, cuda.origin(), lambda status: call(stream, status, data)
    )


@function(
    "cudaEventCreate(out cudaEvent_t)",
    "cudaEventCreateWithFlags(out cudaEvent_t, int flags)",
    "cuEventCreate(out CUevent, int flags)",
)
def create_event(cuda: Session, flags: int = 0) -> int:
    return cuda.add(_Event(timed=not flags & _DISABLE_TIMING))


@function("cudaEventDestroy(event)", "cuEventDestroy(event)")
def destroy_event(cuda: Session, event: int) -> None:
    cuda.remove(event, _Event)


@function(
    "cudaEventRecord(event, stream)",
    "cudaEventRecordWithFlags(event, stream, int flags)",
    "cuEventRecord(event, stream)",
)
def record_event(cuda: Session, event: int, stream: int) -> None:
    cuda.get(event, _Event).recorded = get(cuda, stream).record()


@function("cudaEventSynchronize(event)", "cuEventSynchronize(event)")
def synchronize_event(cuda: Session, event: int) -> None:
    if recorded := cuda.get(event, _Event).recorded:
        recorded.synchronize()


@function("cudaEventQuery(event)", "cuEventQuery(event)")
def query_event(cuda: Session, event: int) -> None:
    recorded = cuda.get(event, _Event).recorded
    require(not recorded or recorded.query(), "the event has yet to happen", "NotReady")


@function(
    "cudaEventElapsedTime(out float, start, end)", "cuEventElapsedTime(out float, start, end)"
)
def elapsed_time(cuda: Session, start: int, end: int) -> float:
    first, last = cuda.get(start, _Event), cuda.get(end, _Event)
    if not (first.timed and last.timed and first.recorded and last.recorded):
        raise CudaError("InvalidResourceHandle", "both events must be recorded, with timing")
    require(last.recorded.awaited, "the host has not waited for the later event", "NotReady")
    return first.recorded.milliseconds_to(last.recorded)
