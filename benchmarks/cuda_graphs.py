"""Timing calls on torch tensors through a CUDA graph, which leaves out the host's time."""

import statistics
from collections.abc import Callable

import torch

CALLS = 60
REPLAYS = 15


def microseconds(call: Callable[[torch.Tensor], object], inputs: list[torch.Tensor]) -> float:
    """The time of one call, in the median replay of back-to-back calls that rotate ``inputs``."""
    call(inputs[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for i in range(CALLS):
            call(inputs[i % len(inputs)])
    times = []
    for _ in range(REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / CALLS)
    return statistics.median(times)
