"""One rank of the tests in test_distributed.py: ``distributed_worker.py SCENARIO``."""

import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from tvm.script import tirx as T

from support import collective_calls as calls
from tirx_sync import PeerGroup, SymmetricLayout, distributed
from tirx_sync.arch import TCGEN05
from tirx_sync.toolchain import gpu

F16, BF16, F32, E4M3 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn
PUBLIC = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}


def start(call, group=None):
    rank = dist.get_rank(group)
    function = getattr(distributed, PUBLIC.get(call.name, call.name))
    function(*call.arguments[rank], group, **call.options[rank])


def each_collective(world, dtype, length, device):
    """Every rank draws the same inputs. A switch or a backend may add in an order of its own."""
    options = {"ulps": 2 * (world > 2), "device": device}
    sequence = [
        make(world, dtype, length, **options)
        for make in (calls.all_reduce, calls.all_gather, calls.reduce_scatter)
    ]
    shape = -(-length // 4096), min(length or 8, 4096)
    sequence.append(calls.all_reduce_rms_norm(world, dtype, shape, **options))
    if device == "cuda" and TCGEN05.on(gpu.visible()[0].arch):
        sequence.append(calls.gemm_all_reduce(world, dtype, (*shape, 100), **options))
    return sequence


def between_hosts():
    """On CPU tensors, past the check for CUDA ones. Rank 0 has a group that the others lack."""
    everyone = list(range(dist.get_world_size()))
    dist.new_group([0, 3])
    part = dist.new_group(everyone[1:])
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch("torch.cuda.is_current_stream_capturing", bool),
        mock.patch("torch.cuda.device", mock.MagicMock()),
    ):
        for group in [None, part] if dist.get_rank() else [None]:
            torch.manual_seed(0)
            across(group, "cpu")
            disagree_across(group, "cpu")
    with pytest.raises(ValueError, match="needs a group on one host"):
        distributed.symmetric_memory(64)


def across(group=None, device="cuda"):
    rank, world = dist.get_rank(group), dist.get_world_size(group)
    for dtype, length in (F32, 1), (BF16, 1001):
        for call in each_collective(world, dtype, length, device):
            start(call, group)
            call.check(rank)

    column = torch.full((1, 5), rank, device=device)[:, -1]  # Contiguous, with a stride of 5.
    gathered = distributed.all_gather_into_tensor(column.new_empty(world), column, group)
    assert gathered.tolist() == list(range(world))

    def summed(values, dtype):
        tensor = torch.tensor([values[rank]] * 2).to(dtype).to(device)
        return distributed.all_reduce(tensor, group).float().tolist()

    # The sum of one host's ranks is beyond float16.
    assert summed([4e4, -4e4, 4e4, -4e4] if world == 4 else [4e4, 4e4, -4e4], F16)[0] == (
        0 if world == 4 else 4e4
    )
    assert summed([448.0] * world, E4M3) == [448, 448]


def disagree_across(group, device):
    """Each rank is told its own call and one that differs, and the group can go on."""
    odd = dist.get_rank(group) == 1
    for mine, words in [
        (torch.ones(8, dtype=F16 if odd else BF16), r"rank 1 called all_reduce on 8 float16"),
        (torch.ones(8 + odd), r"rank 1 called all_reduce on 9 float32"),
    ]:
        with pytest.raises(RuntimeError, match=f"the ranks disagree: {words}"):
            distributed.all_reduce(mine.to(device), group)
    x, residual = torch.ones(2, *((2, 8) if odd else (4, 4)), device=device)
    with pytest.raises(RuntimeError, match="rank 1 called all_reduce_rms_norm on 2 x 8 float32"):
        distributed.all_reduce_rms_norm(x, residual, x[0].clone(), group)


def on_gpus():
    rank, world = dist.get_rank(), dist.get_world_size()
    sequence = [
        calls.all_reduce(world, F32, 9_000_001, 2, "cuda"),
        calls.all_reduce(world, F32, 100_003, 2, "cuda", algorithm="one_shot"),
        calls.all_reduce(world, E4M3, 4099, 0, "cuda", algorithm="two_shot"),
    ]
    for dtype, length in (F32, 1), (BF16, 300_003), (BF16, 0), (F32, 200_000), (BF16, 4096):
        sequence += each_collective(world, dtype, length, "cuda")
    for call in sequence:
        start(call)
    for call in sequence:
        call.check(rank)

    strided = torch.full((999, 2), rank + 1.0, device="cuda")[:, 1]
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        assert (distributed.all_reduce(strided) == sum(range(world + 1))).all()
    torch.cuda.synchronize()
    in_a_graph(rank, world)
    own_kernel(world)


def in_a_graph(rank, world):
    def sequence():
        return [c for n in (777, 300_000) for c in each_collective(world, BF16, n, "cuda")]

    def tensors(calls):
        return [t for c in calls for t in (*c.arguments[rank], *c.options[rank].values())]

    def copy(to, source):
        for a, b in zip(tensors(to), tensors(source), strict=True):
            if isinstance(a, torch.Tensor):
                a.copy_(b)

    captured = sequence()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in captured:
            start(call)
    for _ in range(3):
        copy(captured, fresh := sequence())
        graph.replay()
        copy(fresh, captured)
        for call in fresh:
            call.check(rank)


def own_kernel(world):
    layout = SymmetricLayout(world, parts=((4, 32), "int32"), sums=((4, 32), "int32"))

    @T.prim_func
    def add(peers: T.Buffer((world,), "int64"), rank: T.int32, multicast: T.int64):
        T.device_entry()
        cta = T.cta_id([4])
        tid = T.thread_id([32])
        team = PeerGroup(peers, rank, multicast=multicast, layout=layout)
        parts = team.view(layout.parts)
        total = T.local_scalar("int32")
        parts[cta, tid] = 100 * rank + cta
        team.grid_barrier()
        if cta % world == rank:
            team.load_reduce(total, parts[3 - cta, tid])
            team.store_broadcast(team.view(layout.sums)[3 - cta, tid], total)
        team.grid_barrier()

    memory = distributed.symmetric_memory(layout)
    memory.launch(add)
    for peer in range(world):
        assert memory.view(layout.parts, peer)[:, 7].tolist() == [100 * peer + i for i in range(4)]
    sums = [100 * sum(range(world)) + world * i for i in range(4)]
    assert memory.view(layout.sums)[:, 7].tolist() == sums


def as_ops():
    rank, world, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD.group_name
    for call in each_collective(world, BF16, 512, "cuda"):
        arguments = [tensor.clone() for tensor in call.arguments[rank]]
        torch.library.opcheck(getattr(torch.ops.tirx_sync, call.name).default, (*arguments, group))

    def layer(x, residual, weight):
        x, residual = x * 2, residual.clone()
        distributed.all_reduce_rms_norm(distributed.all_reduce(x), residual, weight)
        part = distributed.reduce_scatter_tensor(x.new_empty(len(x) // world, x.shape[1]), x)
        return distributed.all_gather_into_tensor(torch.empty_like(x), -part), residual

    inputs = [calls.tensors(world, s, BF16, "cuda")[rank] for s in [(world, 512)] * 2 + [(512,)]]
    compiled = torch.compile(layer, fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), layer(*inputs), rtol=0, atol=0)


def first_call_under_cuda_graphs():
    @torch.compile(fullgraph=True, mode="reduce-overhead")
    def layer(x):
        return distributed.all_reduce(2 * x) + 1

    for value in range(4):
        result = layer(torch.full((512,), float(value), device="cuda"))
        assert (result == 2 * value * dist.get_world_size() + 1).all()


def disagree():
    """The trap ends each rank's CUDA context."""
    tensor = torch.ones(1024 - dist.get_rank(), device="cuda")
    with pytest.raises(RuntimeError, match="CUDA error"):
        distributed.all_reduce(tensor)
        torch.cuda.synchronize()
    print(f"rank {dist.get_rank()} passed", flush=True)
    os._exit(0)


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
    dist.barrier()
    print(f"rank {dist.get_rank()} passed", flush=True)
    dist.destroy_process_group()
