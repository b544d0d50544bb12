"""Compile and launch under mock_driver.c, and print what happened as JSON."""

import ctypes
import json
import os
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from unittest import mock

import numpy as np
import tvm
import tvm_ffi
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx
from tvm.support import nvcc

import tirx_sync
from support.advised_kernels import multiply
from tirx_sync.arch import Arch
from tirx_sync.compiler import cuda_source
from tirx_sync.toolchain import gpu


def compiled(kernel, arch):
    target = tvm.target.Target({"kind": "cuda"} | ({"arch": arch} if arch else {}))
    return tvm.compile(kernel, target, tir_pipeline="tirx")


def binary(kernel, arch):
    """The bytes that TVM would save of the device module."""
    module = compiled(kernel, arch).mod.imports[0]
    return bytes(tirx_sync.sim.core.native.shim().serialize(module))


def outcome(action):
    try:
        return action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def on_gpu(shape):
    """A float32 tensor that claims to be on cuda:0."""
    array = np.zeros(1024, "float32")
    address = -(-array.ctypes.data // 1024) * 1024
    strides = [shape[1], 1]
    shim = tirx_sync.sim.core.native.shim()
    return shim.make_tensor(address, tvm_ffi.dtype("float32"), shape, strides, 0)


@T.prim_func
def blackwell():
    T.device_entry()
    T.cta_id([1])
    T.thread_id([32])
    T.ptx["tcgen05.fence::before_thread_sync"]()


@T.prim_func
def portable(out: T.Buffer((1, 32), "float32")):
    T.device_entry()
    T.cta_id([1])
    tid = T.thread_id([32])
    T.ptx.red(out.ptr_to([0, 0]), T.float32(tid))


@T.prim_func
def by_hand(data: T.handle):
    rows = T.int32()
    A = T.match_buffer(data, (rows, 256), "float32")
    a_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
    layout = T.meta_var((8, rows, 1024, 8, 4, 1, 1, 0, 0, 0, 0))
    T.call_packed("runtime.cuTensorMapEncodeTiled", a_map, "float32", 2, A.data, *layout)
    T.device_entry()
    T.cta_id([1])
    T.thread_id([1])
    T.ptx.prefetch_tensormap(T.address_of(a_map))


def by_tvm(rows):
    @T.prim_func
    def store(A: T.Buffer((rows, 256), "float32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        tile = T.alloc_shared((4, 32), "float32", align=128)
        Tx.copy_async(A[0:4, 0:32], tile[:, :], dispatch="tma_auto")
        T.ptx.cp_async.bulk.commit_group()
        T.ptx.cp_async.bulk.wait_group(0)

    return store


@T.prim_func(s_tir=True)
def scheduled(data: T.Buffer((96, 1024), "float32")):
    for tid in T.thread_binding(1024, "threadIdx.x"):
        held = T.alloc_buffer((96,), "float32", scope="local")
        for i in T.unroll(96):
            held[i] = data[i, tid]
        T.tvm_storage_sync("shared")
        for i in T.unroll(96):
            data[95 - i, 1023 - tid] = held[i]


def including(header):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        T.thread_id([128])
        T.ptx["setmaxnreg.dec.sync.aligned.u32"](40)
        T.cuda.func_call("f", source_code=f"\n#include <{header}>\n__device__ void f() {{}}")

    return kernel


def advice(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(warning.message) for warning in caught]


def advice_with_system_headers():
    """TVM compiles these itself, from a toolkit and an NVSHMEM that hold empty files."""
    with tempfile.TemporaryDirectory() as root:
        for name in (
            "include/cuda/std/x",
            "include/nvshmem.h",
            "include/own.h",
            "lib/libnvshmem.a",
        ):
            Path(root, name).parent.mkdir(parents=True, exist_ok=True)
            Path(root, name).touch()
        with (
            mock.patch.dict(os.environ, CUDA_PATH=root, NVSHMEM_HOME=root),
            mock.patch.object(nvcc, "tvm_callback_cuda_compile", lambda _: bytearray(b"from TVM")),
        ):
            kernels = map(including, ("nvshmem.h", "own.h"))
            return [advice(lambda k=kernel: compiled(k, "sm_90a")) for kernel in kernels]


def cleared_bits(module, rows):
    module(on_gpu((rows, 256)))
    launched = bytes((ctypes.c_ubyte * 128).in_dll(ctypes.CDLL("libcuda.so.1"), "launched"))
    return [bit for bit in range(1024) if not launched[bit // 8] >> bit % 8 & 1]


def main():
    import tirx_sync.sim.core.native

    seen = {
        "sm_100a": tirx_sync.emit(blackwell, "sm_100a").cubin in binary(blackwell, "sm_100a"),
        "refused": outcome(lambda: compiled(blackwell, "sm_90a")),
        "no arch": "red.relaxed" in compiled(portable, "").mod.imports[0].inspect_source(),
    }
    with tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}):
        seen["within another"] = tirx_sync.emit(portable, "sm_80").cubin in binary(
            portable, "sm_80"
        )
    for check in ("warn", "off"):
        with tirx_sync.options(check=check):
            seen[check] = advice(lambda: compiled(multiply("print"), "sm_90a"))
    seen["s_tir"] = advice(lambda: tvm.compile(scheduled, {"kind": "cuda", "arch": "sm_90a"}))
    seen["system headers"] = advice_with_system_headers()

    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.dict(os.environ, TVM_CUDA_COMPILE_MODE="nvcc"),
        mock.patch.object(nvcc, "tvm_callback_cuda_compile", lambda _: bytearray(b"from nvcc")),
    ):
        warnings.simplefilter("always")
        seen["by nvcc"] = b"from nvcc" in binary(multiply("print"), "sm_90a")
    seen["nvcc"] = [str(warning.message) for warning in caught]

    with ThreadPoolExecutor(1) as pool, cuda_source.source_only():
        elsewhere = pool.submit(binary, blackwell, "sm_100a")
        wait([elsewhere], timeout=1)
    seen["beside emit"] = b"\x7fELF" in elsewhere.result()

    module = compiled(by_hand, "sm_100a")
    seen["by hand"] = [cleared_bits(module, rows) for rows in (4, 128, 129)]
    seen["by TVM"] = [cleared_bits(compiled(by_tvm(n), "sm_100a"), n) for n in (8, 4096)]

    gpu.visible = lambda: (gpu.Gpu("Mock H100", Arch(90, "a")),)
    both = binary(portable, "sm_80")
    seen["older"] = [tirx_sync.emit(portable, arch).cubin in both for arch in ("sm_80", "sm_90")]
    os.environ["MOCK_REFUSES"] = "1"
    seen["wrong chip"] = outcome(compiled(blackwell, "sm_100a"))
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
