"""The kernels of the tirx-kernels package, in the simulator.

    pip install --no-deps tirx-kernels==0.1.2.post1
    tirx-sync run -m pytest -v -rs benchmarks/tirx_kernels_suite.py

Every kernel that traces must decode. Most of the package's own tests compare with a library that
needs a GPU, and here torch stands in for it. other_programs.py runs those that need only torch.
"""

import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import pytest
import torch
import torch.nn.functional as F
import tvm

import tirx_sync
from tirx_sync.sim.core.program import Program

registry = pytest.importorskip("tirx_kernels.registry")
runner = pytest.importorskip("tirx_kernels.runner")
pytestmark = pytest.mark.timeout(0)

KERNELS = sorted(registry.kernel_index().values(), key=lambda k: k.source_path.stat().st_size)


def _functions(traced: Any) -> Iterator[Any]:
    if isinstance(traced, tvm.tirx.PrimFunc | tvm.IRModule):
        yield traced
    else:
        for part in traced.values() if isinstance(traced, Mapping) else traced:
            yield from _functions(part)


@pytest.mark.filterwarnings("ignore::tirx_sync.SyncWarning")
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_decodes(kernel: Any) -> None:
    """In its first configuration, for sm_100a if it runs there."""
    archs = kernel.runtime_cuda_archs
    arch = "sm_100a" if "sm_100a" in archs else archs[0]
    try:
        module = registry.load_kernel(kernel.name)
        parameters = inspect.signature(module.get_kernel).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        config = {k: v for k, v in module.CONFIGS[0].items() if takes_all or k in parameters}
        config.pop("label", None)
        texts = [tirx_sync.emit(f, arch).ptx for f in _functions(module.get_kernel(**config))]
    except Exception as error:
        pytest.skip(f"{kernel.name} gives no PTX: {type(error).__name__}: {str(error)[:200]}")
    programs = [Program(text) for text in texts]
    assert [program.parameters(name) for program in programs for name in program.kernels]


def _silu_and_mul(x: torch.Tensor, **_: Any) -> torch.Tensor:
    gate, value = x.float().chunk(2, -1)
    return (F.silu(gate) * value).to(x.dtype)


def _rmsnorm(x: torch.Tensor, weight: torch.Tensor, eps: float, *, out: Any, **_: Any) -> None:
    out.copy_(F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps))


def _layernorm(out: Any, x: Any, gamma: Any, beta: Any, eps: float, **_: Any) -> None:
    out.copy_(F.layer_norm(x.float(), x.shape[-1:], gamma.float(), beta.float(), eps))


def _merge_state(v_a: Any, s_a: Any, v_b: Any, s_b: Any) -> tuple[Any, Any]:
    s = torch.logaddexp2(s_a, s_b)
    v = v_a * torch.exp2(s_a - s)[..., None] + v_b * torch.exp2(s_b - s)[..., None]
    return v.to(v_a.dtype), s


def _attention(q: Any, k: Any, v: Any, scale: float, causal: bool) -> tuple[Any, Any]:
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale
    if causal:
        scores = scores + torch.full_like(scores, -math.inf).triu(1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v), scores.logsumexp(-1)


def _attention_forward(
    *, q: Any, k: Any, v: Any, softmax_scale: float, causal: bool, **_: Any
) -> Any:
    out, lse = _attention(*(x.cpu().float() for x in (q, k, v)), softmax_scale, causal)
    return out.to(q.dtype).contiguous().cuda(), lse.contiguous().cuda()


def _attention_backward(
    *, q: Any, k: Any, v: Any, dout: Any, softmax_scale: float, causal: bool, **_: Any
) -> Any:
    inputs = [x.cpu().float().requires_grad_() for x in (q, k, v)]
    with torch.enable_grad():
        out, _lse = _attention(*inputs, softmax_scale, causal)
        gradients = torch.autograd.grad(out, inputs, dout.cpu().float())
    return [gradient.to(q.dtype).cuda() for gradient in gradients]


@pytest.fixture
def torch_references(monkeypatch: pytest.MonkeyPatch) -> None:
    norm = SimpleNamespace(rmsnorm=_rmsnorm, layernorm_cute=_layernorm)
    norm._use_cuda_norm = lambda _device: False
    activation = SimpleNamespace(silu_and_mul=_silu_and_mul)
    modules = {
        "flashinfer": SimpleNamespace(activation=activation, norm=norm, merge_state=_merge_state),
        "flashinfer.norm": norm,
        "flash_attn.cute.interface": SimpleNamespace(
            _flash_attn_fwd=_attention_forward, _flash_attn_bwd=_attention_backward
        ),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)


def _its_test(**config: Any) -> Callable[[ModuleType], None]:
    return lambda module: module.run_test(**config)


def _its_first_test(module: ModuleType) -> None:
    module.run_test(**module.CONFIGS[0])


def _top_k(module: ModuleType) -> None:
    config = {"batch": 2, "seq_len": 16384, "k": 256}
    data = module.prepare_data(**config)
    results = module.alloc_outputs(data)
    runner.compile_kernel(module.get_kernel(**config))(*module.build_tirx_args(data, results))
    chosen = data["logits"].gather(1, results["indices"].long())
    assert torch.equal(chosen.sort(descending=True).values, data["logits"].topk(256).values)


def _prenorm_gemm(module: ModuleType) -> None:
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "load_deep_gemm_hc", lambda: (None, "torch"))
        data = module.prepare_data(m=128, n=24, k=1024, num_splits=2, seed=0)
        # Its reference counts on a GPU's matmul to round B to tf32.
        rounded = (data["b"].view(torch.int32) + 0x1000 & -0x2000).view(torch.float32)
        data["reference_d"] = data["a"].float() @ rounded.T
        module._assert_correct(data, *module._launch_tirx_hc(data), name="TIRx")


_ATTENTION = {"batch_size": 1, "seq_len": 512, "head_dim": 128, "is_causal": True}
RUNS = {
    "act_and_mul": _its_test(act="silu", dtype="float16", num_tokens=8, d=1024),
    "rmsnorm": _its_test(hidden_size=4096, batch_size=8),
    "merge_state": _its_first_test,
    "flashinfer_layernorm": _its_first_test,
    "fast_topk_clusters": _top_k,
    "deepgemm_sm100_tf32_hc_prenorm_gemm": _prenorm_gemm,
    "flash_attention4": _its_test(**_ATTENTION, num_qo_heads=2, num_kv_heads=2),
    "flash_attention_backward_sm100": _its_test(**_ATTENTION, num_heads=1),
}


@pytest.mark.usefixtures("torch_references")
@pytest.mark.parametrize("name", RUNS)
def test_matches_torch(name: str) -> None:
    RUNS[name](registry.load_kernel(name))
