"""What `tvm.compile` calls on a GPU, on a machine that also has a CUDA 12 toolkit."""

import pytest
import tvm
from tvm.support import nvcc

from tirx_sync import cli
from tirx_sync.toolchain import nvidia

FP8 = "#include <cuda_fp8.h>\n__global__ void k(__nv_fp8_e4m3* p) { *p = __nv_fp8_e4m3(1.f); }"


@pytest.fixture(autouse=True)
def cuda_12(tmp_path, monkeypatch):
    (tmp_path / "include/cuda/std").mkdir(parents=True)
    for name in ("cuda_runtime.h", "cuda_fp8.h", "cuda/std/cstdint"):
        (tmp_path / "include" / name).write_text("#error a header of CUDA 12")
    (tmp_path / "include/cuda_runtime_api.h").write_text("#define CUDART_VERSION  12080")
    monkeypatch.setenv("CUDA_PATH", str(tmp_path))


def compile_for_gpu(cuda):
    with tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}):
        return bytes(tvm.get_global_func("tvm_callback_cuda_compile")(cuda))


def test_the_wheels_headers_come_first():
    assert compile_for_gpu(FP8) == nvidia.compile_cubin(FP8, "sm_90a")[0]


@pytest.mark.parametrize("header", ["only_in_a_toolkit.h", "nvshmem.h"])
def test_a_header_that_the_wheels_lack_is_left_to_tvm(header, monkeypatch):
    monkeypatch.setattr(nvcc, "tvm_callback_cuda_compile", lambda _: b"from TVM")
    assert compile_for_gpu(f"#include <{header}>") == b"from TVM"


@pytest.mark.parametrize(
    "mode, status, text", [("nvrtc", 0, "used only for"), ("nvcc", 1, "FAILED")]
)
def test_doctor_names_it_and_fails_if_it_would_compile(mode, status, text, monkeypatch, capsys):
    monkeypatch.setenv("TVM_CUDA_COMPILE_MODE", mode)
    assert cli.main(["doctor"]) == status
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("toolkit"))
    assert "CUDA 12.8" in line and text in line
