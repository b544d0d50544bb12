"""No kernel gives a wrong gradient in silence."""

import pytest
import torch
from torch.autograd import forward_ad

from tirx_sync import kernels, sim
from tirx_sync.kernels import SymmetricMemory

BF16 = torch.bfloat16


def ones(*shape, device="cpu"):
    return torch.ones(shape, dtype=BF16, device=device)


def gemm(A, B, **options):
    return kernels.gemm_sm100(A, B, machine=sim.Machine(), **options)


@pytest.fixture
def memory():
    """Both ranks' launches are only queued: what autograd sees is settled on the host."""
    machine = sim.Machine(2)
    machine.launch = lambda *_, **__: None
    return SymmetricMemory.simulate(machine, 1 << 20)[0]


# Each writes ``t``, of shape (8, 16), and reads ``u``, of shape (16,).
WRITERS = {
    "gemm": lambda t, u, _: gemm(ones(8, 16) * u, ones(16, 16), out=t),
    "all_reduce": lambda t, u, m: kernels.all_reduce(t.mul_(u) if u.requires_grad else t, m),
    "all_gather": lambda t, u, m: kernels.all_gather(t, ones(4, 16) * u, m),
    "reduce_scatter": lambda t, u, m: kernels.reduce_scatter(t, ones(16, 16) * u, m),
    "norm": lambda t, u, m: kernels.all_reduce_rms_norm(t, ones(8, 16), u, m),
    "residual": lambda t, u, m: kernels.all_reduce_rms_norm(ones(8, 16) * u, t, ones(16), m),
    "gemm_all_reduce": lambda t, u, m: kernels.gemm_all_reduce(
        ones(8, 16) * u, ones(16, 16), m, out=t
    ),
}
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@each_writer
def test_backward_notices_that_a_saved_tensor_was_overwritten(write, memory):
    loss = (ones(8, 16).requires_grad_() * (saved := ones(8, 16))).sum()
    write(saved, ones(16), memory)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_writer
def test_a_write_runs_forward_on_a_parameter_and_refuses_backward(write, memory):
    write(result := ones(8, 16), weight := ones(16).requires_grad_(), memory)
    with pytest.raises(RuntimeError, match=r"derivative for tirx_sync's \w+( with out=)? is not"):
        (result.sum() + weight.sum()).backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_records_nothing(mode):
    weight = torch.nn.Parameter(ones(16, 16))
    with mode():
        C = gemm(ones(8, 16), weight, out=ones(8, 16))
    assert not C.requires_grad
    assert (C == 16).all()


def test_a_returned_sum_over_ranks_refuses_backward(memory):
    C = kernels.gemm_all_reduce(ones(8, 16).requires_grad_(), ones(16, 16), memory)
    with pytest.raises(RuntimeError, match="derivative for tirx_sync's gemm_all_reduce is not"):
        C.sum().backward()


def test_a_compiled_collective_refuses_backward_only_when_that_runs(memory):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def layer(x):
        kernels.all_reduce(y := 2 * x, memory)
        return y

    result = layer(ones(8).requires_grad_())
    with pytest.raises(RuntimeError, match="derivative for tirx_sync's all_reduce is not"):
        result.sum().backward()


def test_a_tangent_is_not_dropped():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        gemm(forward_ad.make_dual(ones(8, 16), ones(8, 16)), ones(16, 16))


def assert_same_gradients(ours, reference, *inputs):
    inputs = [each.requires_grad_() for each in inputs]
    weights = torch.randn_like(result := ours(*inputs))
    expected = torch.autograd.grad(reference(*inputs), inputs, weights)
    torch.testing.assert_close(torch.autograd.grad(result, inputs, weights), expected)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_the_gemm_has_torchs_gradient(dtype):
    assert_same_gradients(
        lambda A, B: gemm(A, B, out_dtype=dtype),
        lambda A, B: A.to(dtype) @ B.to(dtype).T,
        *(torch.randn(rows, 24).bfloat16() for rows in (8, 16)),
    )


@pytest.mark.requires_gpu("sm_80")
@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile], ids=["eager", "compiled"])
def test_the_gemv_has_torchs_gradient(wrap):
    W, x = (torch.randn(shape, device="cuda", dtype=BF16) for shape in ((24, 64), 64))
    assert_same_gradients(wrap(kernels.splitk_gemv), torch.mv, W, x)


@pytest.mark.requires_gpu("sm_80")
def test_the_gemv_bumps_the_version_of_out_on_every_call():
    out = ones(8, device="cuda")
    for _ in range(2):
        before = out._version
        kernels.splitk_gemv(ones(8, 64, device="cuda"), ones(64, device="cuda"), out=out)
        assert out._version > before
