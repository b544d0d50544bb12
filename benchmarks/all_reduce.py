"""The collectives beside NCCL and torch's symmetric-memory kernels, on a host with several GPUs.

    torchrun --standalone --nproc-per-node=8 benchmarks/all_reduce.py [COLLECTIVE ...]

Each is checked, and then captured in a CUDA graph of back-to-back calls on bfloat16. The figure is
the slowest rank's median replay over the number of calls. The size is that of the whole tensor.
torch's kernels get theirs in symmetric memory already, which spares them the local copies that the
two-shot algorithms here make.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from cuda_graphs import microseconds

from tirx_sync import distributed

SIZES = [8 << 10, 64 << 10, 128 << 10, 256 << 10, 1 << 20, 8 << 20, 64 << 20]
HIDDEN = 4096
GEMM_K = 2048  # On each rank.

Contenders = dict[str, Callable[[torch.Tensor], torch.Tensor]]


class Collectives:
    """For each collective, the ways to run it on a matrix ``x`` that is in symmetric memory."""

    def __init__(self, multicast: bool) -> None:
        self._multicast, self._group = multicast, dist.group.WORLD.group_name
        self._world = dist.get_world_size()

    def _nccl(self, x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(x)
        return x

    def _torch(self, x: torch.Tensor) -> torch.Tensor:
        ops = torch.ops.symm_mem
        two_shot = ops.multimem_all_reduce_ if self._multicast else ops.two_shot_all_reduce_
        return two_shot(x, "sum", self._group)

    def all_reduce(self, x: torch.Tensor) -> Contenders:
        algorithms = [None, "one_shot", "two_shot", *["multimem"] * self._multicast]
        ours = {
            name or "ours": functools.partial(distributed.all_reduce, algorithm=name)
            for name in algorithms
        }
        return ours | {
            "NCCL": self._nccl,
            "torch one-shot": lambda x: torch.ops.symm_mem.one_shot_all_reduce(
                x, "sum", self._group
            ),
            "torch two-shot": self._torch,
        }

    def all_gather(self, x: torch.Tensor) -> Contenders:
        part = torch.randn_like(x.chunk(self._world)[0])
        source = symm_mem.empty(part.shape, dtype=x.dtype, device=x.device).copy_(part)
        symm_mem.rendezvous(source, dist.group.WORLD)

        def by_torch(x: torch.Tensor) -> torch.Tensor:
            if self._multicast:
                return torch.ops.symm_mem.multimem_all_gather_out(part, self._group, x)
            gathered = torch.ops.symm_mem._low_contention_all_gather(source, self._group)
            return torch.ops._c10d_functional.wait_tensor(gathered)

        return {
            "ours": lambda x: distributed.all_gather_into_tensor(x, part),
            "NCCL": lambda x: (dist.all_gather_into_tensor(x, part), x)[1],
            "torch": by_torch,
        }

    def reduce_scatter(self, x: torch.Tensor) -> Contenders:
        part = torch.empty_like(x.chunk(self._world)[0])
        return {
            "ours": lambda x: distributed.reduce_scatter_tensor(part, x),
            "NCCL": lambda x: (dist.reduce_scatter_tensor(part, x), part)[1],
            "torch": lambda x: torch.ops.symm_mem.reduce_scatter_out(x, self._group, False, part),
        }

    def all_reduce_rms_norm(self, x: torch.Tensor) -> Contenders:
        residual, weight = torch.zeros_like(x), torch.randn_like(x[0])

        @torch.compile(dynamic=False)
        def norm(total: torch.Tensor) -> torch.Tensor:
            return total.copy_(torch.rms_norm(residual.add_(total), [HIDDEN], weight, 1e-6))

        return {
            "ours": lambda x: distributed.all_reduce_rms_norm(x, residual, weight),
            "NCCL": lambda x: norm(self._nccl(x)),
            "torch": lambda x: norm(self._torch(x)),
        }

    def gemm_all_reduce(self, x: torch.Tensor) -> Contenders:
        A, B = (x.new_empty(rows, GEMM_K).normal_(std=GEMM_K**-0.25) for rows in x.shape)
        return {
            "ours": lambda x: distributed.gemm_all_reduce(A, B, out=x),
            "NCCL": lambda x: self._nccl(torch.mm(A, B.T, out=x)),
            "torch": lambda x: self._torch(torch.mm(A, B.T, out=x)),
        }


def slowest(calls: Contenders, x: torch.Tensor) -> Iterator[float]:
    given = torch.randn_like(x)
    expected = calls["NCCL"](x.copy_(given)).clone()
    for call in calls.values():
        torch.testing.assert_close(call(x.copy_(given)), expected, rtol=2**-5, atol=2**-3)
    for call in calls.values():
        time = torch.tensor(microseconds(call, [x.copy_(given)]), device="cuda")
        dist.all_reduce(time, dist.ReduceOp.MAX)
        yield time.item()


def table(make: Callable[[torch.Tensor], Contenders], pool: torch.Tensor) -> str:
    rows = []
    for nbytes in SIZES:
        rows_each = -(-nbytes // (2 * HIDDEN * dist.get_world_size()))
        x = pool[: rows_each * dist.get_world_size()]
        calls = make(x)
        times = dict(zip(calls, slowest(calls, x), strict=True))
        peers = times["NCCL"], min(time for name, time in times.items() if "torch" in name)
        figures = *times.values(), *(times["ours"] / peer for peer in peers)
        rows.append([str(x.nbytes >> 10), *(f"{figure:.2f}" for figure in figures)])
    head = ["KiB", *(f"{name}, us" for name in calls), "Ours / NCCL", "Ours / torch's best"]
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def main() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    names = ["all_reduce", "all_gather", "reduce_scatter", "all_reduce_rms_norm"]
    names += ["gemm_all_reduce"] * (torch.cuda.get_device_capability()[0] == 10)
    if unknown := set(sys.argv[1:]) - set(names):
        sys.exit(f"these GPUs run {', '.join(names)}, and not {', '.join(unknown)}")
    dist.init_process_group("nccl")
    rows = SIZES[-1] // (2 * HIDDEN) + dist.get_world_size()
    pool = symm_mem.empty((rows, HIDDEN), dtype=torch.bfloat16, device="cuda")
    collectives = Collectives(bool(symm_mem.rendezvous(pool, dist.group.WORLD).multicast_ptr))
    for name in sys.argv[1:] or names:
        text = table(getattr(collectives, name), pool)
        if dist.get_rank() == 0:
            print(f"\n{name} on {dist.get_world_size()} x {torch.cuda.get_device_name()}\n{text}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
