"""The kernels and collectives as torch ops. test_distributed.py runs those of a process group."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tirx_sync import kernels, sim
from tirx_sync.kernels import SymmetricMemory

BF16 = torch.bfloat16


def layer(W, x, memory):
    """Every kernel and collective, with ``out`` and without."""
    y = kernels.splitk_gemv(W, kernels.splitk_gemv(W, x), out=torch.empty_like(x))
    C = kernels.gemm_sm100(W, W, split_k=2)
    wide = kernels.gemm_sm90(C, W, C.new_empty(C.shape, dtype=torch.float32))
    kernels.all_reduce(wide, memory, algorithm="two_shot")
    D = kernels.gemm_all_reduce(C, W, memory)
    kernels.all_reduce_rms_norm(C, D, y, memory, eps=0.5)
    kernels.all_gather(whole := y.new_empty(2, len(y)), y, memory)
    kernels.reduce_scatter(y, whole, memory)
    return y, wide, kernels.gemm_all_reduce(C, W, memory, out=D)


def test_each_call_compiles_to_its_op_in_one_graph():
    memory = SymmetricMemory.simulate(sim.Machine(2), 1 << 20)[0]
    names = []

    def record(graph, inputs):
        targets = [str(node.target).split(".") for node in graph.graph.nodes]
        names.extend(target[1] for target in targets if target[0] == "tirx_sync")
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    W, x = (torch.empty(shape, dtype=BF16, device="meta") for shape in ((64, 64), 64))
    results = torch.compile(layer, fullgraph=True, dynamic=True, backend=record)(W, x, memory)
    assert [(*t.shape, t.itemsize) for t in results] == [(64, 2), (64, 64, 4), (64, 64, 2)]
    assert names == [
        *("splitk_gemv", "splitk_gemv_out", "gemm_sm100", "gemm_sm90_out", "all_reduce"),
        *("gemm_all_reduce", "all_reduce_rms_norm", "all_gather", "reduce_scatter"),
        "gemm_all_reduce_out",
    ]


def test_fake_tensors_get_shapes_and_errors():
    with FakeTensorMode():
        W = torch.empty(128, 64, device="cuda", dtype=BF16)
        assert kernels.splitk_gemv(W, W.new_empty(64)).shape == (128,)
        assert kernels.gemm_sm100(W, W, out_dtype=torch.float32).dtype == torch.float32
        with pytest.raises(ValueError, match="W's 64 columns, got 63"):
            kernels.splitk_gemv(W, W.new_empty(63))
        with pytest.raises(ValueError, match="weight of its last dimension"):
            torch.ops.tirx_sync.all_reduce_rms_norm(W, W, W, "0")


def test_an_op_finds_a_memory_by_its_name():
    ranks = SymmetricMemory.simulate(machine := sim.Machine(2), 1 << 20)
    tensors = [torch.full((5,), rank + 1.0) for rank in range(2)]
    for tensor, memory in zip(tensors, ranks, strict=True):
        torch.ops.tirx_sync.all_reduce(tensor, memory.name)
    machine.synchronize()
    assert [tensor.tolist() for tensor in tensors] == [[3.0] * 5] * 2


def operands(name):
    shapes = ((48, 4096), (4096,) if name == "splitk_gemv" else (24, 4096))
    return [torch.randn(shape, device="cuda", dtype=BF16) for shape in shapes]


one_gpu_kernels = pytest.mark.parametrize(
    "name",
    [
        pytest.param("splitk_gemv", marks=pytest.mark.requires_gpu("sm_80")),
        pytest.param("gemm_sm90", marks=pytest.mark.requires_gpu("sm_90a")),
        pytest.param("gemm_sm100", marks=pytest.mark.requires_gpu("sm_100f")),
    ],
)


@one_gpu_kernels
def test_a_kernel_passes_opcheck(name):
    W, x = operands(name)
    op, into = (getattr(torch.ops.tirx_sync, name + suffix).default for suffix in ("", "_out"))
    torch.library.opcheck(op, (W, x))
    torch.library.opcheck(op, (torch.nn.Parameter(W), x))
    torch.library.opcheck(into, (W, x, torch.zeros_like(op(W, x))))


@one_gpu_kernels
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_kernel_compiles_whole(name, mode):
    def function(W, x):
        return -getattr(kernels, name)(W, 2 * x)

    compiled = torch.compile(function, fullgraph=True, mode=mode)
    for _ in range(4):
        inputs = operands(name)
        assert torch.equal(compiled(*inputs), function(*inputs))
