"""torch behaves as it does on a GPU."""

import copy
import io
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from tirx_sync.kernels import splitk_gemv

pytestmark = pytest.mark.requires_gpu
GPU = torch.device("cuda", 0)
MIXED = "same device|indices should be|Expected self|device type"

MAKERS = {
    "factory": lambda: torch.arange(4.0, device="cuda"),
    "index": lambda: torch.ones(4, device=0),
    "list": lambda: torch.tensor([1.0, 2, 3, 4], device=GPU),
    "array": lambda: torch.as_tensor(np.ones(4, "f"), device="cuda:0"),
    "cuda": lambda: torch.ones(4).cuda(),
    "to": lambda: torch.ones(4, dtype=torch.int32).to("cuda", torch.float32),
    "to_tensor": lambda: torch.ones(4).to(torch.ones(1, device=GPU)),
    "type_as": lambda: torch.ones(4).type_as(torch.ones(1, device=GPU)),
    "like": lambda: torch.zeros_like(torch.ones(4), device="cuda"),
    "new": lambda: torch.ones(1, device=GPU).new_zeros(4),
    "new_tensor": lambda: torch.ones(1, device=GPU).new_tensor([1, 2, 3, 4]),
    "view": lambda: torch.ones(4, 4, device=GPU).T[1],
    "deepcopy": lambda: copy.deepcopy(torch.ones(4, device=GPU)),
    "composite": lambda: nn.functional.one_hot(torch.tensor(1, device=GPU), 4).float(),
    "where": lambda: torch.where(torch.ones(4, device=GPU) > 0, 1.0, 2.0),
    "from_meta": lambda: nn.Linear(1, 4, device="meta").to_empty(device=GPU).bias.detach(),
    "pinned": lambda: torch.ones(4).pin_memory().to(GPU, non_blocking=True),
    "dlpack": lambda: torch.from_dlpack(torch.ones(8, device=GPU)[4:]),
}
LEAVERS = {
    "cpu": lambda x: x.cpu(),
    "to": lambda x: x.to("cpu", torch.float64),
    "like": lambda x: torch.ones_like(x, device="cpu"),
    "new": lambda x: x.new_ones(4, device="cpu"),
    "copy": lambda x: torch.empty(4).copy_(x),
    "list": lambda x: torch.tensor(list(x)),
    "size": lambda x: torch.ones(x.sum().int()),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_cuda_tensor_says_so_and_does_not_mix_with_a_cpu_tensor(make):
    x = make()
    assert (x.device, x.is_cuda, x.is_cpu, x.get_device()) == (GPU, True, False, 0)
    assert type(x) is torch.Tensor and (x + 1).is_cuda and x.cuda() is x
    assert x.untyped_storage().device == GPU and x.type() == "torch.cuda.FloatTensor"
    with pytest.raises(RuntimeError, match=MIXED):
        x + torch.ones(4)
    with pytest.raises(TypeError, match="can't convert cuda:0"):
        np.asarray(x)


@pytest.mark.parametrize("leave", LEAVERS.values(), ids=LEAVERS)
def test_a_copy_to_the_cpu_is_a_tensor_of_its_own(leave):
    x = torch.ones(4, device=GPU)
    y = leave(x)
    x += 1
    assert y.device == torch.device("cpu") and y.numpy().tolist() == [1] * 4


def test_scalars_and_indices_may_be_on_the_cpu():
    x = torch.arange(4.0, device=GPU) * torch.tensor(2.0)
    x[torch.tensor([0])] = 7
    x[[1]] += 1
    x[2:] = torch.tensor([8.0, 9.0])
    assert x[x > 3].tolist() == [7, 8, 9] and x[1].item() == 3
    with pytest.raises(RuntimeError, match=MIXED):
        torch.ones(4)[torch.tensor([0, 1], device=GPU)]
    with pytest.raises(RuntimeError, match=MIXED):
        torch.tensor(1.0).add_(x[0])
    with pytest.raises(RuntimeError, match=MIXED):
        torch.cat([x, torch.ones(2)])


def test_views_share_memory_and_addresses():
    x = torch.zeros(4, 8, device=GPU)
    x[1, 2:].fill_(1)
    assert x.sum() == 6 and x[1, 2:].data_ptr() - x.data_ptr() == 40
    assert x.data_ptr() % 256 == 0 and x.data_ptr() == x.untyped_storage().data_ptr()
    assert x.clone().data_ptr() != x.data_ptr() and torch.empty(0, device=GPU).data_ptr() == 0
    assert torch.from_dlpack(x[1]).data_ptr() == x[1].data_ptr()
    assert x.resize_(1000).data_ptr() and x[10] == 1


def test_it_prints_with_its_device():
    x = torch.tensor([1.5, 2], device=GPU, dtype=torch.float16)
    assert str(x) == f"{x}" == "tensor([1.5000, 2.0000], device='cuda:0', dtype=torch.float16)"
    assert f"{x[0]:.2f}" == "1.50" and "device='cuda:0'" in repr(nn.Parameter(x))


def test_assert_close_checks_devices_and_values():
    x = torch.ones(3, device=GPU)
    assert_close(x, x.clone())
    assert_close(x, x.cpu(), check_device=False)
    with pytest.raises(AssertionError, match="'device' do not match"):
        assert_close(x, x.cpu())
    with pytest.raises(AssertionError, match="Mismatched elements: 3 / 3"):
        assert_close(x, x + 1)


def test_a_module_trains_as_it_does_on_the_cpu():
    def train(model, tokens):
        for _ in range(2):
            hidden = model[1](model[0](tokens))
            loss = nn.functional.cross_entropy(model[2](hidden)[:, 1:].flatten(0, 1), tokens[0, :6])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.1 * parameter.grad
        return loss

    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    on_cpu = nn.Sequential(nn.Embedding(10, 8), layer, nn.Linear(8, 10))
    on_gpu, tokens = copy.deepcopy(on_cpu).cuda(), torch.arange(7)[None]
    assert_close(train(on_gpu, tokens.cuda()).cpu(), train(on_cpu, tokens), rtol=1e-3, atol=1e-3)
    assert all(p.is_cuda and p.grad.is_cuda for p in on_gpu.parameters())
    assert not any(p.is_cuda or p.grad.is_cuda for p in on_cpu.parameters())
    with pytest.raises(RuntimeError, match=MIXED):
        on_gpu(tokens)
    assert not any(p.is_cuda or p.grad.is_cuda for p in on_gpu.cpu().parameters())


def test_gradients_cross_devices_and_custom_backward_sees_the_gpu():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(_context, x):
            return 2 * x, x + 1

        @staticmethod
        def backward(_context, gradient, unused):
            assert gradient.is_cuda and unused.is_cuda and not torch.ones(1).is_cuda
            return gradient * torch.full((3,), 2.0, device=gradient.device)

    leaf = torch.ones(3, requires_grad=True)
    Double.apply(leaf.cuda())[0][[0, 1]].cpu().sum().backward()
    assert_close(leaf.grad, torch.tensor([2.0, 2, 0]))


def test_a_gradient_returns_to_a_cpu_scalar_and_through_copy():
    scalar, vector = torch.tensor(2.0, requires_grad=True), torch.ones(2, requires_grad=True)
    (torch.zeros(2, device=GPU).copy_(vector * torch.ones(2)) * scalar).sum().backward()
    assert_close((scalar.grad, vector.grad), (torch.tensor(2.0), torch.full((2,), 2.0)))


def test_inference_mode_and_vmap_keep_the_device():
    with torch.inference_mode():
        x = torch.ones(2, 2, device=GPU).T.reshape(4).half()
        assert x.is_cuda and not x.cpu().is_cuda
    x = torch.vmap(lambda row: row + torch.ones(2, device=row.device))(torch.ones(3, 2).cuda())
    assert_close(x, torch.full((3, 2), 2.0, device=GPU))


def test_the_gpu_has_generators_of_its_own():
    torch.manual_seed(1)
    first, on_cpu = torch.randn(4, device=GPU), torch.randn(4)
    torch.manual_seed(1)
    assert_close(torch.randn(4), on_cpu)
    assert_close(torch.randn(4, device=GPU), first)
    generator = torch.Generator(device="cuda").manual_seed(3)
    x = torch.rand(4, device=GPU, generator=generator)
    assert_close(torch.empty_like(x).uniform_(generator=generator.manual_seed(3)), x)
    assert generator.device.type == "cuda" and isinstance(torch.default_generator, torch.Generator)
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator"):
        torch.rand(4, device=GPU, generator=torch.Generator())


def test_half_precision_sums_in_float32():
    x = torch.ones(4096, 8, device=GPU, dtype=torch.float16)
    weight, bias = (nn.Parameter(x[0].clone()) for _ in range(2))
    nn.functional.layer_norm(x, (8,), weight, bias).backward(x)
    assert bias.grad.tolist() == (x.T @ x)[0].tolist() == [4096] * 8
    out = torch.addmm(x[0], x.T, x, alpha=0.25, beta=2, out=x.new_empty(0))
    assert out.tolist() == [[1026] * 8] * 8


REDUCTIONS = {
    "log_softmax": lambda x: x.log_softmax(1),
    "softmax": lambda x: x.softmax(1),
    "columns": lambda x: x.T.contiguous().log_softmax(0),
    "sum": lambda x: x.abs().T.contiguous().sum(0),
    "var": lambda x: x.var(1),
    "norm": lambda x: torch.linalg.vector_norm(x, dim=1),
    "out": lambda x: torch.mean(x.abs(), 1, out=x.new_empty(0)),
    "nll": lambda x: nn.functional.nll_loss(x.abs().T, x.new_zeros(x.shape[1]).long()),
}


@pytest.mark.parametrize("reduce", REDUCTIONS.values(), ids=REDUCTIONS)
def test_a_16_bit_reduction_is_rounded_once(reduce):
    torch.manual_seed(0)
    x = torch.randn(8, 16000).bfloat16()
    result = reduce(x.cuda()).cpu()
    assert (result != reduce(x.double()).bfloat16()).float().mean() < 0.01


def test_the_gradient_of_a_16_bit_cross_entropy_is_rounded_as_on_a_gpu():
    torch.manual_seed(0)
    x = torch.randn(4, 32000).bfloat16()
    exact, ours = x.double().requires_grad_(), x.cuda().requires_grad_()
    for logits in exact, ours:
        nn.functional.cross_entropy(logits, torch.arange(4, device=logits.device)).backward()
    assert (ours.grad.cpu() / exact.grad).mean().item() == pytest.approx(1, abs=0.003)


def test_out_dtype_keeps_the_sums_of_16_bit_products():
    a = torch.full((2, 257), 1.0, device=GPU, dtype=torch.bfloat16)
    wide = {"out_dtype": torch.float32}
    total = torch.mm(a, a.T, **wide)
    assert torch.addmm(total, a, a.T, out=total, **wide) is total
    batched = torch.baddbmm(total[None], a[None], a.T[None], **wide)
    assert batched.tolist() == [[[771, 771]] * 2]
    assert torch.bmm(a[None], a.T[None], **wide).dtype == torch.float32
    with pytest.raises(RuntimeError, match="out_dtype"):
        torch.mm(a, a.T, out_dtype=torch.float16)


LOW, F32 = torch.bfloat16, torch.float32
AUTOCAST = {
    "matmul": (lambda wide, _: wide @ wide, LOW),
    "linear": (lambda wide, _: nn.functional.linear(wide, wide, wide[0]), LOW),
    "einsum": (lambda wide, low: torch.einsum("ij,jk", wide, low), LOW),
    "conv": (lambda wide, _: nn.functional.conv1d(wide, wide[None]), LOW),
    "attention": (lambda x, _: nn.functional.scaled_dot_product_attention(x, x, x), LOW),
    "softmax": (lambda _, low: low.softmax(0), F32),
    "sum": (lambda _, low: low.sum(), F32),
    "sum_as_asked": (lambda _, low: low.sum(dtype=LOW), LOW),
    "power": (lambda _, low: low**2, F32),
    "layer_norm": (lambda _, low: nn.functional.layer_norm(low, (8,)), F32),
    "loss": (lambda _, low: nn.functional.cross_entropy(low, low[0].long()), F32),
    "widest": (lambda wide, low: torch.dot(wide[0], low[0]), F32),
    "widest_is_low": (lambda _, low: torch.addcmul(low, low, low), LOW),
    "unlisted": (lambda _, low: low.relu(), LOW),
    "double": (lambda wide, _: wide.double() @ wide.double(), torch.float64),
    "integers": (lambda wide, _: wide.int().sum(), torch.int64),
    "cpu": (lambda wide, _: wide.cpu() @ wide.cpu(), F32),
    "out": (lambda wide, _: torch.mm(wide, wide, out=wide.clone()), F32),
}


@pytest.mark.parametrize("op, dtype", AUTOCAST.values(), ids=AUTOCAST)
def test_autocast_picks_cudas_precision(op, dtype):
    wide = torch.ones(8, 8, device=GPU)
    with torch.autocast("cuda", LOW):
        assert op(wide, wide.to(LOW)).dtype == dtype
    assert (wide @ wide).dtype == F32


def test_a_module_trains_under_autocast_with_a_scaler():
    layer, scaler = nn.Linear(4, 4).cuda(), torch.amp.GradScaler(init_scale=4)
    with torch.autocast("cuda"):
        result = layer(torch.ones(2, 4, device=GPU))
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            nn.functional.binary_cross_entropy(result, result)
    scaler.scale(result.sum()).backward()
    before = layer.weight.clone()
    assert result.dtype == torch.float16
    assert_close(layer.weight.grad, torch.full((4, 4), 8.0, device=GPU))
    scaler.step(torch.optim.SGD(layer.parameters(), lr=1, fused=True))
    assert_close(layer.weight, before - 2)


def test_a_default_device_applies_to_factories():
    with torch.device("cuda"):
        assert torch.ones(2).is_cuda and torch.tensor([1]).is_cuda and nn.Linear(2, 2).bias.is_cuda
        assert not torch.ones(2, device="cpu").is_cuda
    assert not torch.ones(2).is_cuda and torch.ones(2, device=GPU).to("meta").is_meta


def test_a_saved_tensor_loads_onto_its_device():
    torch.save(torch.arange(3, device=GPU), file := io.BytesIO())
    for where, expected in (None, GPU), ("cpu", "cpu"):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=where)
        assert_close(loaded, torch.arange(3, device=expected))


def test_another_thread_sees_the_gpu():
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(2, device=GPU) + 1))
    thread.start()
    thread.join()
    assert_close(made[0], torch.full((2,), 2.0, device=GPU))


@pytest.mark.parametrize("key", ["CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd"])
def test_a_custom_op_sees_the_gpu(key):
    name = f"tirx_sync_test::on_{key}"  # For good: an op that vanishes breaks torch.compile.
    torch.library.define(name, "(Tensor x) -> Tensor")
    torch.library.impl(name, key, lambda x: x + torch.full((2,), x.is_cuda, device=x.device))
    result = getattr(torch.ops.tirx_sync_test, f"on_{key}")(torch.ones(2, device=GPU))
    assert_close(result, torch.full((2,), 2.0, device=GPU))


def test_allocated_memory_is_counted():
    before = torch.cuda.memory_allocated()
    x = torch.zeros(1024, device=GPU)
    assert torch.cuda.memory_allocated() == before + 4096
    del x
    assert torch.cuda.memory_allocated() == before


def test_the_gpus_are_of_the_chosen_architecture(simulated):
    assert torch.cuda.is_available() and torch.cuda.device_count() == simulated.system.gpus
    assert torch.cuda.get_device_capability() == (10, 0) and torch.cuda.is_bf16_supported()
    assert torch.cuda.get_device_properties("cuda").multi_processor_count == 148
    with pytest.raises(RuntimeError, match="invalid device ordinal 70"):
        torch.ones(1, device="cuda:70")


def test_what_is_not_emulated_is_refused_by_name(simulated):
    x = torch.ones(2, 2, device=GPU)
    with pytest.raises(NotImplementedError, match=r"torch\.cuda\.memory_snapshot is not emulated"):
        torch.cuda.memory_snapshot()
    with pytest.raises(NotImplementedError, match="sparse_coo"):
        x.to_sparse()
    with pytest.raises(NotImplementedError, match="tracing a CUDA tensor"):
        torch._subclasses.FakeTensorMode().from_tensor(x)


def test_the_cpus_autocast_leaves_cuda_tensors_alone():
    x = torch.ones(2, 2)
    with torch.autocast("cpu"):
        assert ((x.cuda() @ x.cuda()).dtype, (x @ x).dtype) == (torch.float32, torch.bfloat16)


def test_attention_runs_with_a_backend_that_only_cuda_has():
    x = torch.randn(1, 2, 16, 16)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        result = nn.functional.scaled_dot_product_attention(x.cuda(), x.cuda(), x.cuda())
    assert_close(result, ((x @ x.mT / 4).softmax(-1) @ x).cuda())


def test_the_accelerator_module_answers_as_cuda_does():
    with torch.accelerator.device_index(0):
        x = torch.zeros(1024, device=GPU)
    assert torch.accelerator.memory_allocated() == torch.cuda.memory_allocated() >= x.nbytes


CAPTURED = {
    "one_hot": lambda x: nn.functional.one_hot(x, 5),
    "repeat": lambda x: x.repeat_interleave(x, output_size=6),
    "conjugate": lambda x: (1j * x).conj() * 2,
    "negated": lambda x: (1j * x).conj().imag + 1,
}


@pytest.mark.parametrize("op", CAPTURED.values(), ids=CAPTURED)
def test_a_replayed_op_computes_what_the_cpu_does(op):
    x = torch.arange(4, device=GPU)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = op(x)
    x.copy_(later := torch.tensor([3, 0, 2, 1]))
    graph.replay()
    assert_close(result, op(later).cuda())


def test_a_kernel_fills_an_empty_out_from_a_parameter_without_reading_it(reports):
    W, x = (torch.ones(shape, dtype=torch.half, device=GPU) for shape in ((7, 56), (56,)))
    with reports():
        out = splitk_gemv(nn.Parameter(W), x, x.new_empty(7))
    assert out.requires_grad and out.tolist() == [56] * 7


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_and_function_transforms_cross_devices():
    def function(x):
        return (x.cuda() * torch.arange(3, device="cuda")).sin()

    x, scale = torch.rand(3), torch.arange(3)
    slopes = scale * (x * scale).cos()
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, torch.ones(3))
        assert_close(torch.autograd.forward_ad.unpack_dual(function(dual)).tangent, slopes.cuda())
    assert_close(torch.func.jacfwd(function)(x.cuda()), slopes.diag().cuda())
    assert_close(torch.func.grad(lambda x: function(x).sum())(x), slopes)


def test_a_foreach_op_may_span_devices():
    targets = [torch.zeros(2), torch.zeros(2, device="cuda")]
    torch._foreach_copy_(targets, [torch.ones(2, device="cuda"), torch.ones(2)])
    torch._foreach_mul_(targets, 3)
    assert [(t.is_cuda, t.tolist()) for t in targets] == [(False, [3, 3]), (True, [3, 3])]


def test_autocast_lowers_a_recurrent_layer():
    with torch.autocast("cuda"):
        out, _ = torch.nn.LSTM(4, 4).cuda()(torch.ones(2, 4, device="cuda"))
    assert out.dtype is torch.float16


def test_the_profiler_and_the_memory_statistics_answer():
    with torch.profiler.profile() as profile:
        x = torch.ones(1024, device="cuda")
    assert "aten::ones" in {event.key for event in profile.key_averages()}
    allocated = torch.cuda.memory_stats()["allocated_bytes.all.current"]
    assert allocated == torch.cuda.memory_allocated() >= x.nbytes
