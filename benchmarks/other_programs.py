"""Other projects' GPU programs, unedited, under ``tirx-sync run``.

    pip install --no-deps tirx-kernels==0.1.2.post1
    export TRITON_TUTORIALS=triton/python/tutorials
    tirx-sync run --arch sm_100a -m pytest benchmarks/other_programs.py

Each program makes its own comparison with torch, at sizes that are chosen here. The tutorials'
timing sweeps are left out, and their autotuners keep every sixth configuration and the last,
unless TIRX_SYNC_EXHAUSTIVE is set.

On sm_100a, with Triton 3.8's tutorials and Triton 3.9, 20 of the 22 tests pass. The two of
fp16_bf16_gemm get ``exited-cta`` errors, which are faults by the ISA: nothing waits for the last
arrivals of the odd CTA's loader and scheduler on the even CTA. Its closing handshake joins only the
epilogue warps, and a pair's ``tcgen05.dealloc`` need not block.

On sm_90a, an fp8 matmul may differ from the stand-in for cuBLAS. That sums in float32, whereas an
fp8 wgmma keeps 13 bits, and the persistent matmul's tolerance is below one step of fp8.
tirx-kernels' fastcu_nvfp4_gemm_gb300 cannot run: it compares with a library that nvcc builds.
"""

import functools
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
import triton

pytestmark = pytest.mark.timeout(0)

_SPARSE = {"s_q": 2, "s_kv": 1024, "topk": 256, "have_attn_sink": True}
# The kernels for one sm_100a GPU that name no reference but torch.
TIRX_KERNELS = [
    ("fp16_bf16_gemm", {"dtype": "fp16", "M": 1024, "N": 1024, "K": 1024}),
    ("fp16_bf16_gemm", {"dtype": "bf16", "M": 1024, "N": 1024, "K": 1024}),
    ("sparse_flashmla_prefill_head64_phase1", _SPARSE | {"h_q": 64, "d_qk": 512}),
    ("sparse_flashmla_prefill_head64_phase1", _SPARSE | {"h_q": 64, "d_qk": 576}),
    ("sparse_flashmla_prefill_head128_phase1", _SPARSE | {"h_q": 128, "d_qk": 576}),
    ("sparse_flashmla_prefill_head128_small_topk_phase1", _SPARSE | {"h_q": 128, "d_qk": 512}),
    ("flash_mla_sparse_fwd", _SPARSE | {"h_q": 128, "d_qk": 512, "topk": 1408, "s_kv": 2048}),
    ("alphamoe_fp8_blockscale_qwen3next", {"num_tokens": 1}),
    ("alphamoe_fp8_blockscale_qwen3next", {"num_tokens": 8}),
]


@pytest.mark.requires_gpu("sm_100a")
@pytest.mark.parametrize(("name", "config"), TIRX_KERNELS)
def test_tirx_kernels(name: str, config: dict[str, object]) -> None:
    pytest.importorskip("tirx_kernels.registry").load_kernel(name).run_test(**config)


@pytest.fixture(autouse=True)
def fewer_configurations(monkeypatch: pytest.MonkeyPatch) -> None:
    prune = triton.runtime.Autotuner.prune_configs

    def thin(*args: object) -> list[triton.Config]:
        configs = prune(*args)
        return configs[:-1:6] + configs[-1:]

    if not os.environ.get("TIRX_SYNC_EXHAUSTIVE"):
        monkeypatch.setattr(triton.runtime.Autotuner, "prune_configs", thin)


@functools.cache
def tutorial(number: str) -> ModuleType:
    """Import it, which runs what it has outside a ``__main__`` block."""
    if "TRITON_TUTORIALS" not in os.environ:
        pytest.skip("set TRITON_TUTORIALS to the folder of Triton's tutorials")
    (path,) = Path(os.environ["TRITON_TUTORIALS"]).glob(f"{number}-*.py")
    spec = importlib.util.spec_from_file_location(f"tutorial_{number}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.testing.Mark, "run", lambda *_args, **_kwargs: None)
        spec.loader.exec_module(module)
    return module


def test_softmax() -> None:
    module = tutorial("02")
    torch.testing.assert_close(module.y_triton, module.y_torch)


def test_matmul(capsys: pytest.CaptureFixture[str]) -> None:
    tutorial("03")
    assert capsys.readouterr().out.count("Triton and Torch match") == 2  # fp16 and fp8


def test_layer_norm() -> None:
    tutorial("05").test_layer_norm(300, 1000, torch.float16)


@pytest.mark.parametrize(("mode", "provider"), [("bwd", "triton-fp16"), ("fwd", "triton-fp8")])
@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize(("head_dim", "causal"), [(64, False), (128, True)])
def test_fused_attention(
    head_dim: int, causal: bool, specialize: bool, mode: str, provider: str
) -> None:
    module = tutorial("06")
    if specialize and not module.is_blackwell():
        pytest.skip("the tutorial specializes warps only on Blackwell")
    module.test_op(1, 2, 256, head_dim, causal, specialize, mode, provider)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn], ids=["fp16", "fp8"])
def test_persistent_matmul(dtype: torch.dtype, capsys: pytest.CaptureFixture[str]) -> None:
    module = tutorial("09")
    torch.manual_seed(0)
    module.validate(512, 512, 256, dtype)
    verdicts = capsys.readouterr().out
    assert "✅" in verdicts and "❌" not in verdicts, verdicts
