"""One rank of the tests in test_distributed.py: ``distributed_worker.py SCENARIO``."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from tvm.script import tirx as T

from tirx_sync import PeerGroup, distributed


def contribution(rank, length, dtype, salt=0):
    """Small integers, whose sums are exact in every dtype and order."""
    generator = torch.Generator().manual_seed(1000 * salt + rank)
    return torch.randint(-1, 2, (length,), generator=generator).to(dtype)


def assert_sum(tensor, ranks, salt=0):
    expected = sum(contribution(rank, tensor.numel(), torch.float32, salt) for rank in ranks)
    torch.testing.assert_close(tensor.cpu().float().reshape(-1), expected, rtol=0, atol=0)


def between_hosts():
    """On CPU tensors, with gloo standing in for the kernel inside each host."""
    rank, everyone = dist.get_rank(), list(range(dist.get_world_size()))
    part = dist.new_group(everyone[1:])
    for group, ranks in ((dist.group.WORLD, everyone), (part, everyone[1:])):
        if rank not in ranks:
            continue
        hosts = distributed._Hosts.connect(group, distributed._ranks_by_host(group))
        assert hosts.near.size() < len(ranks)

        def on_host(tensor, near=hosts.near):
            dist.all_reduce(wide := tensor.float(), group=near)
            tensor.copy_(wide)

        for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn):
            for length in (1, 1001):
                hosts.all_reduce(tensor := contribution(rank, length, dtype), on_host)
                assert_sum(tensor, ranks)
    with pytest.raises(ValueError, match="needs a group on one host"):
        distributed.symmetric_memory(64)


def on_gpus():
    rank, ranks = dist.get_rank(), range(dist.get_world_size())
    memory = distributed.symmetric_memory(4096)
    algorithms = ["one_shot", "two_shot", *["multimem"] * bool(memory.multicast)]
    for algorithm, dtype, length in [
        *((a, d, 100_003) for a in algorithms for d in (torch.float32, torch.bfloat16)),
        ("one_shot", torch.float16, 1),
        ("two_shot", torch.float8_e4m3fn, 4099),
        (None, torch.float32, 9_000_001),
    ]:
        tensors = [contribution(rank, length, dtype, salt).cuda() for salt in range(3)]
        for tensor in tensors:
            distributed.all_reduce(tensor, algorithm=algorithm)
        for salt, tensor in enumerate(tensors):
            assert_sum(tensor, ranks, salt)

    strided = contribution(rank, 999, torch.float32).cuda().repeat_interleave(2)[1::2]
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        assert_sum(distributed.all_reduce(strided), ranks)

    small, large = torch.empty(777, device="cuda"), torch.empty(300_000, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        distributed.all_reduce(small)
        distributed.all_reduce(large)
    for salt in range(5):
        for tensor in (small, large):
            tensor.copy_(contribution(rank, len(tensor), torch.float32, salt))
        graph.replay()
        assert_sum(small, ranks, salt)
        assert_sum(large, ranks, salt)
    own_kernel(memory)


def own_kernel(memory):
    world = memory.world

    @T.prim_func
    def pass_along(
        peers: T.Buffer((world,), "int64"),
        rank: T.int32,
        multicast: T.int64,
        got: T.Buffer((32,), "int32"),
    ):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([32])
        team = PeerGroup(peers, rank, multicast=multicast)
        team.buffer((rank + 1) % world, (32,), "int32", offset=2048)[tid] = 100 * rank + tid
        team.barrier()
        got[tid] = team.buffer(rank, (32,), "int32", offset=2048)[tid]

    memory.launch(pass_along, got := torch.zeros(32, dtype=torch.int32, device="cuda"))
    assert got.tolist() == [100 * ((memory.rank - 1) % world) + tid for tid in range(32)]


def across_nodes():
    for dtype in (torch.float32, torch.bfloat16):
        tensor = contribution(dist.get_rank(), 1001, dtype).cuda()
        assert_sum(distributed.all_reduce(tensor), range(dist.get_world_size()))


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    globals()[sys.argv[1]]()
    dist.barrier()
    print(f"rank {dist.get_rank()} passed", flush=True)
    dist.destroy_process_group()
