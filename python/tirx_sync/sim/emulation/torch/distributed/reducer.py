"""``DistributedDataParallel``, whose C++ takes every CUDA tensor for the CPU tensor underneath."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .. import state, storage
from ..state import Place


class _BucketsOnGpu(TorchDispatchMode):
    """The reducer's new floats are its buckets. Its integers, which it reads itself, stay put."""

    def __init__(self, gpu: int) -> None:
        super().__init__()
        self._gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first op would import torch's compiler, which takes seconds.

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_bucket = op is torch.ops.aten.empty.memory_format and kwargs["dtype"].is_floating_point
        place = Place.GPU if is_bucket else Place.LIKELY_CPU
        with torch._C.DisableTorchFunction(), state.calling(place, self._gpu, inside_torch=False):
            return op(*args, **kwargs)


class Reducer(torch.distributed.Reducer):
    def __init__(self, parameters: list[torch.Tensor], *args: Any, **kwargs: Any) -> None:
        gpu = storage.gpu_of(parameters[0])
        self._placing = contextlib.nullcontext() if gpu is None else _BucketsOnGpu(gpu)
        with self._placing:
            super().__init__(parameters, *args, **kwargs)

    def _rebuild_buckets(self) -> bool:
        with self._placing:
            return super()._rebuild_buckets()
