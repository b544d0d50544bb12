"""Two ranks that disagree, as two streams of one GPU. The trap ends this process's CUDA context."""

import os

import pytest
import torch

from tirx_sync import kernels
from tirx_sync.toolchain import gpu

copies = [torch.zeros(kernels.all_reduce_bytes(2, 0), dtype=torch.uint8).cuda() for _ in range(2)]
peers = torch.tensor([copy.data_ptr() for copy in copies]).cuda()
arch = str(gpu.visible()[0].arch)
ranks = [kernels.SymmetricMemory(copy, peers, rank, 0, arch) for rank, copy in enumerate(copies)]
streams = [torch.cuda.Stream() for _ in ranks]


def all_reduce(*lengths):
    tensors = [torch.ones(length, device="cuda") for length in lengths]
    torch.cuda.synchronize()
    for tensor, memory, stream in zip(tensors, ranks, streams, strict=True):
        with torch.cuda.stream(stream):
            kernels.all_reduce(tensor, memory)
    torch.cuda.synchronize()
    return tensors


assert all((tensor == 2).all() for tensor in all_reduce(1024, 1024))
with pytest.raises(RuntimeError, match="CUDA error"):
    all_reduce(1024, 1023)
print("both ranks passed", flush=True)
os._exit(0)
