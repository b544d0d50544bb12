"""A sum across GPUs: four simulated ones, or real ones under torchrun.

torchrun --standalone --nproc-per-node=gpu examples/all_reduce.py
"""

import os

import numpy as np

import tirx_sync
from tirx_sync.kernels import SymmetricMemory, all_reduce, all_reduce_bytes


def simulated(world: int) -> None:
    machine = tirx_sync.sim.Machine(gpus=world)
    arrays = [np.full(1000, rank + 1, "float32") for rank in range(world)]
    ranks = SymmetricMemory.simulate(machine, all_reduce_bytes(world))
    for array, memory in zip(arrays, ranks, strict=True):
        all_reduce(array, memory)
    machine.synchronize()
    np.testing.assert_array_equal(arrays, sum(range(world + 1)))
    print(f"{world} simulated GPUs hold the same sum.")


def under_torchrun() -> None:
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")  # Within a host, the backend only carries the rendezvous.
    tensor = torch.full((1000,), dist.get_rank() + 1.0, device="cuda")
    tirx_sync.distributed.all_reduce(tensor)
    assert (tensor == sum(range(dist.get_world_size() + 1))).all()
    print(f"Rank {dist.get_rank()} holds the sum, on {torch.cuda.get_device_name()}.")
    dist.destroy_process_group()


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        under_torchrun()
    else:
        simulated(4)
