import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T
from tvm.support import nvcc

import tirx_sync
from support import ptxas
from support.stock_kernels import calling, reverse
from tirx_sync import sim
from tirx_sync.toolchain import nvidia


def test_each_stage_is_for_the_target():
    code = tirx_sync.emit(reverse, "sm_90a")
    assert "__syncthreads" in code.cuda
    assert ".target sm_90a" in code.ptx
    assert code.cubin.startswith(b"\x7fELF")
    assert "BAR.SYNC" in code.sass and "sm_90a" in code.sass


def test_the_cuda_is_what_tvm_compile_generates():
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
    with target:
        module = tvm.compile(reverse, target=target, tir_pipeline="tirx")
    assert tirx_sync.emit(reverse, "sm_90a").cuda == module.mod.imports[0].inspect_source()


def test_the_sass_is_what_tvms_own_nvrtc_call_makes(monkeypatch):
    kernel = calling("*p = __float_as_int(sinf(__int_as_float(*p)) / p[1]);")  # Shows fast math.
    code = tirx_sync.emit(kernel, "sm_90a")
    ours = code.sass
    includes = [path for folder in nvidia.find_headers() for path in (folder, folder / "cccl")]
    monkeypatch.setattr(nvcc, "find_cuda_path", lambda: str(includes[0].parent))
    options = [f"-I{path}" for path in includes]
    cubin = nvcc.compile_cuda(code.cuda, "cubin", "sm_90a", options, compiler="nvrtc")
    assert ours == nvidia.disassemble(bytes(cubin))


def test_resources_count_shared_memory_and_registers():
    resources = tirx_sync.emit(reverse, "sm_90a").resources
    assert resources.shared_bytes == 128 * 4
    assert 0 < resources.registers <= 32
    assert resources.spill_store_bytes == resources.spill_load_bytes == resources.stack_bytes == 0


def test_resources_count_spills():
    @T.prim_func
    def crowded(A: T.Buffer((100, 1024), "uint32")):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([1024])  # So many threads have 64 registers each.
        held = T.alloc_local((100,), "uint32")
        for i in T.unroll(100):
            T.ptx["ld.volatile.global.u32"](held[i], A.ptr_to([i, tx]))
        for i in T.unroll(100):
            T.ptx["st.volatile.global.u32"](A.ptr_to([i, tx]), held[99 - i])

    resources = tirx_sync.emit(crowded, "sm_90a").resources
    assert resources.registers <= 64
    assert min(resources.spill_store_bytes, resources.spill_load_bytes) >= (100 - 64) * 4
    assert resources.stack_bytes >= (100 - 64) * 4


def test_a_module_reports_each_kernel_and_the_largest_figures():
    other = calling("*p = 1;")
    code = tirx_sync.emit(tvm.IRModule({"reverse": reverse, "main": other}), "sm_90a")
    shared = {name: used.shared_bytes for name, used in code.resources_by_kernel.items()}
    assert shared == {"reverse_kernel": 512, "main_kernel": 0}
    assert code.resources.shared_bytes == 512


def test_a_cuda_error_shows_the_first_error_alone():
    code = tirx_sync.emit(calling("first_unknown(); second_unknown();"), "sm_90a")
    with pytest.raises(tirx_sync.SyncError, match='"first_unknown" is undefined') as raised:
        _ = code.ptx
    assert '"second_unknown"' not in str(raised.value)
    assert len(str(raised.value).splitlines()) <= 3


def test_a_ptxas_error_quotes_the_instruction():
    code = tirx_sync.emit(calling('asm volatile("tcgen05.fence::after_thread_sync;");'), "sm_90a")
    with pytest.raises(tirx_sync.SyncError, match=r"sm_90a.*in `tcgen05\.fence::after") as raised:
        _ = code.cubin
    assert [finding.rule for finding in raised.value.findings] == ["ptxas"]
    assert 'T.cuda.func_call("helper"' in str(raised.value)


def test_a_cuda_error_in_the_kernel_has_the_users_line():
    @T.prim_func
    def undefined(A: T.Buffer((1,), "int32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        A[0] = T.call_extern("int32", "unknown")

    with pytest.raises(tirx_sync.SyncError, match=r"A\[0\] = T\.call_extern"):
        _ = tirx_sync.emit(undefined, "sm_90a").ptx


def test_ptx_keeps_only_the_library_constants_that_are_used():
    assert "_ZN" not in tirx_sync.emit(reverse, "sm_90a").ptx
    use = 'asm volatile("prefetch.L1 [%0];" :: "l"(&cuda::std::numeric_limits<int>::digits));'
    ptx = tirx_sync.emit(calling(use), "sm_90a").ptx
    assert ptxas.assemble(ptx, "sm_90a").startswith(b"\x7fELF")


@pytest.mark.parametrize("arch", ["100a", "sm_90x", "compute_90", 90, None])
def test_an_arch_must_be_a_target_name(arch):
    with pytest.raises(ValueError, match="a name like 'sm_90a'"):
        tirx_sync.emit(reverse, arch)


def test_an_arch_must_be_known_to_nvrtc():
    with pytest.raises(tirx_sync.SyncError, match="sm_777"):
        _ = tirx_sync.emit(reverse, "sm_777").ptx
    with pytest.raises(tirx_sync.SyncError, match="cannot compile the kernel for sm_777"):
        nvidia.compile_ptx("", "sm_777")


def test_only_a_kernel_can_be_emitted():
    @T.prim_func
    def host_only(A: T.Buffer((1,), "int32")):
        T.evaluate(0)

    with pytest.raises(TypeError, match="got function"):
        tirx_sync.emit(calling, "sm_90a")
    with pytest.raises(ValueError, match=r"T\.device_entry"):
        _ = tirx_sync.emit(host_only, "sm_90a").cuda


_WITHOUT_TOOLKIT = """
import tvm, tirx_sync
from tirx_sync.toolchain import nvidia
from support.stock_kernels import reverse

code = tirx_sync.emit(reverse, "sm_90a")
assert "BAR.SYNC" in code.sass
with tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}):  # What TVM calls when it has a GPU.
    assert bytes(tvm.get_global_func("tvm_callback_cuda_compile")(code.cuda)) == code.cubin
libraries = {line.split()[-1] for line in open("/proc/self/maps") if "libnvrtc" in line}
print(nvidia.find_nvdisasm(), *nvidia.find_headers(), *libraries, sep="\\n")
"""


def test_the_wheels_suffice_with_the_system_toolkit_hidden(tmp_path):
    if not any((root / "bin" / "nvdisasm").is_file() for root in nvidia.wheel_roots()):
        pytest.skip("needs the nvidia-cuda-nvdisasm wheel")
    hidden = {"CUDA_HOME", "CONDA_PREFIX", "LD_LIBRARY_PATH", "LD_PRELOAD"}
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    env |= {"PATH": str(tmp_path), "CUDA_PATH": str(tmp_path), "TIRX_SYNC_CACHE_MB": "0"}
    command = [sys.executable, "-c", _WITHOUT_TOOLKIT]
    here = Path(__file__).parents[1]
    result = subprocess.run(command, cwd=here, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    used = [Path(line).resolve() for line in result.stdout.splitlines()]
    assert len(used) >= 3
    for path in used:
        assert any(path.is_relative_to(root.resolve()) for root in nvidia.wheel_roots()), path


def test_missing_headers_name_the_install_command(monkeypatch):
    monkeypatch.setattr(nvidia, "wheel_roots", list)
    monkeypatch.setattr(nvidia, "_system_roots", list)
    with pytest.raises(RuntimeError, match=r"pip install .*cuda-toolkit"):
        _ = tirx_sync.emit(reverse, "sm_90a").ptx


def test_a_name_that_is_not_ascii_has_the_line_that_gives_it():
    @T.prim_func
    def kernel(größe: T.Buffer((32,), "int32")):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([32])
        数据 = T.alloc_shared((32,), "int32")
        数据[tx] = tx
        größe[tx] = 数据[tx]

    array = np.zeros(32, "int32")
    for compile in (lambda: tirx_sync.emit(kernel, "sm_90a").ptx, lambda: sim.run(kernel, array)):
        with pytest.raises(tirx_sync.SyncError, match="only ASCII names") as raised:
            compile()
        lines = [str(finding).splitlines()[1].strip() for finding in raised.value.findings]
        assert lines[0].startswith("def kernel(größe") and lines[1].startswith("数据 = T.alloc")


def test_a_comment_need_not_be_ascii():
    sim.run(calling("*p = 1;  // größe"), array := np.zeros(1, "int32"))
    assert array[0] == 1
