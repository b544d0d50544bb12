"""The CPU time of simulated ranks, beside real processes that check nothing.

    python benchmarks/ranks.py

The peer is torchrun with gloo on CPU tensors, over loopback. Ranks as processes that share one
simulator would cost at least that. Each figure sums all processes of a run of 4 ranks.
"""

import os
import resource
import socket
import subprocess
import sys
from pathlib import Path

RANKS = "--nproc-per-node=4"


def rank(device: str, calls: int) -> None:
    import torch
    import torch.distributed as dist

    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    x = torch.full((4096,), float(dist.get_rank()), device=device)
    for _ in range(calls):
        dist.all_reduce(x, dist.ReduceOp.MAX)
    assert x[0] == dist.get_world_size() - 1
    dist.destroy_process_group()


def cpu_seconds(command: list[str]) -> float:
    def so_far() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before, environment = so_far(), os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, env=environment, check=True, capture_output=True)
    return so_far() - before


def main() -> None:
    print("all-reduces  simulated  torchrun  ratio")
    for calls in 1, 100, 1000:
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = ["--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", RANKS, *address]
        simulate = [str(Path(sys.executable).with_name("tirx-sync")), "run", RANKS]
        theirs = cpu_seconds([*torchrun, __file__, "cpu", str(calls)])
        ours = cpu_seconds([*simulate, __file__, "cuda", str(calls)])
        print(f"{calls:11}  {ours:7.1f} s  {theirs:6.1f} s  {ours / theirs:5.2f}")


if __name__ == "__main__":
    rank(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
