"""all_reduce beside NCCL and torch's symmetric-memory kernels, on a host with several GPUs.

    torchrun --standalone --nproc-per-node=8 benchmarks/all_reduce.py

Each is captured in a CUDA graph of back-to-back calls on bfloat16. The figure is the slowest rank's
median replay over the number of calls. torch's kernels get their tensor in symmetric memory
already, which spares them the two local copies that the two-shot algorithms here make.
"""

import functools
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from cuda_graphs import microseconds

from tirx_sync import distributed

SIZES = [4 << 10, 32 << 10, 128 << 10, 256 << 10, 1 << 20, 8 << 20, 64 << 20]


def contenders(multicast: bool) -> dict[str, Callable[[torch.Tensor], object]]:
    group, ops = dist.group.WORLD.group_name, torch.ops.symm_mem
    algorithms = [None, "one_shot", "two_shot", *["multimem"] * multicast]
    calls = {
        a or "ours": functools.partial(distributed.all_reduce, algorithm=a) for a in algorithms
    }
    two_shot = ops.multimem_all_reduce_ if multicast else ops.two_shot_all_reduce_
    return calls | {
        "NCCL": dist.all_reduce,
        "torch one-shot": lambda x: x.copy_(ops.one_shot_all_reduce(x, "sum", group)),
        "torch two-shot": lambda x: two_shot(x, "sum", group),
    }


def slowest(call: Callable[[torch.Tensor], object], x: torch.Tensor) -> float:
    x.fill_(dist.get_rank() + 1)
    call(x)
    assert (x == sum(range(dist.get_world_size() + 1))).all()
    x.normal_()
    time = torch.tensor(microseconds(call, [x]), device="cuda")
    dist.all_reduce(time, dist.ReduceOp.MAX)
    return time.item()


def main() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    pool = symm_mem.empty(SIZES[-1] // 2, dtype=torch.bfloat16, device="cuda")
    calls = contenders(bool(symm_mem.rendezvous(pool, dist.group.WORLD).multicast_ptr))
    rows = [["KiB", *(f"{name}, us" for name in calls), "Ours / NCCL", "Ours / torch's best"]]
    rows.append(["---"] * len(rows[0]))
    for nbytes in SIZES:
        times = {name: slowest(call, pool[: nbytes // 2]) for name, call in calls.items()}
        peers = times["NCCL"], min(times["torch one-shot"], times["torch two-shot"])
        figures = *times.values(), *(times["ours"] / peer for peer in peers)
        rows.append([str(nbytes >> 10), *(f"{figure:.2f}" for figure in figures)])
    if dist.get_rank() == 0:
        print(dist.get_world_size(), "x", torch.cuda.get_device_name())
        print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
