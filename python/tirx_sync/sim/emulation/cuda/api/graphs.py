"""CUDA graphs that are captured from streams."""

from __future__ import annotations

import ctypes
import struct
from dataclasses import dataclass

from ...device import Graph
from ..errors import NotEmulated, require
from ..session import Session
from ..signatures import function
from . import streams

_MODES = ("global", "thread_local", "relaxed")
_UPDATE_INFO = struct.Struct("<IxxxxQQ")  # The result, which is 2 for a topology, and two nodes.


@dataclass
class _Executable:
    graph: Graph


@function("cudaStreamBeginCapture(stream, int mode)", "cuStreamBeginCapture(stream, int mode)")
def begin_capture(cuda: Session, stream: int, mode: int) -> None:
    require(0 <= mode < len(_MODES), f"there is no capture mode {mode}")
    require(stream > 1, "the legacy default stream cannot be captured", "StreamCaptureUnsupported")
    Graph(streams.get(cuda, stream), mode=_MODES[mode])


@function(
    "cudaStreamEndCapture(stream, out cudaGraph_t)", "cuStreamEndCapture(stream, out CUgraph)"
)
def end_capture(cuda: Session, stream: int) -> int:
    graph = streams.get(cuda, stream).capture
    require(graph, "the stream is not capturing", "IllegalState")
    assert graph
    graph.end()
    return cuda.add(graph)


@function(
    "cudaStreamIsCapturing(stream, out cudaStreamCaptureStatus)",
    "cuStreamIsCapturing(stream, out CUstreamCaptureStatus)",
)
def is_capturing(cuda: Session, stream: int) -> int:
    return int(streams.get(cuda, stream).capture is not None)


@function(
    "cudaStreamGetCaptureInfo(stream, out cudaStreamCaptureStatus, out uint64_t, out cudaGraph_t, "
    "out list, out list, out size_t)",
    "cuStreamGetCaptureInfo(stream, out CUstreamCaptureStatus, out cuuint64_t, out CUgraph, "
    "out list, out list, out size_t)",
)
def get_capture_info(cuda: Session, stream: int) -> tuple[int, ...]:
    """The graph's nodes have no handles, so it gives neither the graph nor its dependencies."""
    graph = streams.get(cuda, stream).capture
    return is_capturing(cuda, stream), graph.id if graph else 0, 0, 0, 0, 0


@function("cudaThreadExchangeStreamCaptureMode(mode)", "cuThreadExchangeStreamCaptureMode(mode)")
def exchange_capture_mode(cuda: Session, mode: int) -> None:
    held = ctypes.c_int.from_address(mode)
    require(0 <= held.value < len(_MODES), f"there is no capture mode {held.value}")
    thread = cuda.runtime.thread
    held.value, thread.capture_mode = _MODES.index(thread.capture_mode), _MODES[held.value]


@function("cudaGraphGetNodes(graph, nodes, out size_t)")
def count_nodes(cuda: Session, graph: int, nodes: int) -> int:
    if nodes:
        raise NotEmulated("a handle for a graph's node")
    return cuda.get(graph, Graph).node_count


@function(
    "cudaGraphInstantiate(out cudaGraphExec_t, graph, flags)",
    "cudaGraphInstantiateWithFlags(out cudaGraphExec_t, graph, flags)",
    "cuGraphInstantiate(out CUgraphExec, graph, flags)",
    "cuGraphInstantiateWithFlags(out CUgraphExec, graph, flags)",
)
def instantiate(cuda: Session, graph: int) -> int:
    return cuda.add(_Executable(cuda.get(graph, Graph)))


@function("cudaGraphExecUpdate(executable, graph, out cudaGraphExecUpdateResultInfo info)")
def update(cuda: Session, executable: int, graph: int, info: int) -> None:
    """Of the two graphs' topologies, only the counts of their nodes are compared."""
    old, new = cuda.get(executable, _Executable), cuda.get(graph, Graph)
    differs = old.graph.node_count != new.node_count
    _UPDATE_INFO.pack_into(
        (ctypes.c_char * _UPDATE_INFO.size).from_address(info), 0, 2 * differs, 0, 0
    )
    require(not differs, "the graphs have different topologies", "GraphExecUpdateFailure")
    old.graph = new


@function("cudaGraphClone(out cudaGraph_t, graph)")
def clone(cuda: Session, graph: int) -> int:
    return cuda.add(cuda.get(graph, Graph))


@function("cudaGraphUpload(executable, stream)")
def upload(cuda: Session, executable: int) -> None:
    cuda.get(executable, _Executable)


@function("cudaGraphLaunch(executable, stream)", "cuGraphLaunch(executable, stream)")
def launch(cuda: Session, executable: int, stream: int) -> None:
    cuda.get(executable, _Executable).graph.replay(streams.get(cuda, stream))


@function("cudaGraphDestroy(graph)", "cuGraphDestroy(graph)")
def destroy(cuda: Session, graph: int) -> None:
    cuda.remove(graph, Graph)


@function("cudaGraphExecDestroy(executable)", "cuGraphExecDestroy(executable)")
def destroy_executable(cuda: Session, executable: int) -> None:
    cuda.remove(executable, _Executable)
