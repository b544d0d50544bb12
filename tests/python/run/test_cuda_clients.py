"""TVM's own CUDA runtime and ``cuda.bindings``, which share one set of CUDA's functions."""

import ctypes

import numpy as np
import pytest
import torch
import tvm
from cuda.bindings import driver, runtime

from tirx_sync import SyncError
from tirx_sync.sim import tensor_map

pytestmark = pytest.mark.requires_gpu("sm_90")

ADD = b""".version 8.0
.target sm_80
.address_size 64
.global .u32 calls = 40;
.visible .entry add(.param .u64 x, .param .f32 amount) {
  .reg .b64 %x; .reg .f32 %amount;
  ld.param.u64 %x, [x]; ld.param.f32 %amount, [amount];
  red.global.add.f32 [%x], %amount; red.global.add.u32 [calls], 1;
}"""
DTYPES = (
    "bool int4 int8 int16 int32 int64 uint4 uint8 uint16 uint32 uint64 float16 float32 float64 "
    "bfloat16 float16x2 float8_e4m3 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e8m0fnu "
    "float6_e2m3fn float6_e3m2fn float4_e2m1fn"
).split()


def ok(result):
    status, *values = result
    assert status == 0, status
    return values[0] if len(values) == 1 else values


def test_the_driver_loads_ptx_and_launches_it_on_torchs_stream():
    x = torch.zeros(1, device="cuda")
    module = ok(driver.cuModuleLoadData(ADD))
    kernel = ok(driver.cuModuleGetFunction(module, b"add"))
    arguments = (x.data_ptr(), 1.5), (ctypes.c_void_p, ctypes.c_float)
    stream = torch.cuda.current_stream().cuda_stream
    ok(driver.cuLaunchKernel(kernel, 2, 1, 1, 1, 1, 1, 0, stream, arguments, 0))
    address, size = ok(driver.cuModuleGetGlobal(module, b"calls"))
    ok(driver.cuMemcpyDtoH(calls := np.zeros(1, np.uint32), address, size))
    assert (x.item(), calls[0]) == (3, 42)
    assert driver.cuModuleGetFunction(module, b"sub")[0] == driver.CUresult.CUDA_ERROR_NOT_FOUND


def test_the_runtime_sets_and_copies_in_a_stream_of_its_own():
    stream, memory = ok(runtime.cudaStreamCreate()), ok(runtime.cudaMalloc(8))
    ok(runtime.cudaMemsetAsync(memory, 7, 8, stream))
    kind = runtime.cudaMemcpyKind.cudaMemcpyDeviceToHost
    ok(runtime.cudaMemcpy(host := np.zeros(8, np.uint8), memory, 8, kind))
    ok(runtime.cudaFree(memory))
    assert host.tolist() == [7] * 8
    properties = ok(runtime.cudaGetDeviceProperties(0))
    assert (properties.major, properties.minor) == torch.cuda.get_device_capability()
    assert runtime.cudaSetDevice(99) == (runtime.cudaError_t.cudaErrorInvalidDevice,)
    assert runtime.cudaGetLastError() == (runtime.cudaError_t.cudaErrorInvalidDevice,)


def test_tvms_runtime_has_its_streams_and_its_pinned_memory():
    device, values = tvm.cuda(0), np.arange(6, dtype="int32")
    assert device.multi_processor_count == torch.cuda.get_device_properties().multi_processor_count
    pinned = tvm.runtime.tensor(values, tvm.runtime.device(3))  # kDLCUDAHost
    on_device = pinned.copyto(device)
    device.sync(stream := device.create_raw_stream())
    device.free_raw_stream(stream)
    np.testing.assert_array_equal(on_device.numpy(), values)


@pytest.mark.parametrize("forced", [-1, 7, 11, 13, 14, 15])
def test_a_machines_encoder_takes_the_types_that_tvms_own_does(forced, simulated):
    def encode(encoder, dtype):
        spare = np.zeros(256, np.uint8)
        out = spare[-spare.ctypes.data % 64 :][:128]
        pointers = ctypes.c_void_p(out.ctypes.data), tvm.DataType(dtype), 1, ctypes.c_void_p(4096)
        try:
            encoder(*pointers, 128, 128, 1, 0, 0, 0, 0, forced)
        except SyncError:
            return None
        return out.tobytes()

    stock = tvm.get_global_func(tensor_map.TVM_ENCODER)
    ours = {dtype: encode(tensor_map.encode_for_tvm, dtype) for dtype in DTYPES}
    assert [dtype for dtype in DTYPES if ours[dtype] != encode(stock, dtype)] == []
    assert any(ours.values()) == (forced != 7)


@pytest.mark.requires_gpu("sm_100")
def test_a_block_scaled_product_takes_its_scales_in_cublass_tiles():
    """CuTe DSL's block-scaled GEMMs have this for their reference."""
    threes_and_ones = torch.full((128, 32), 0x25, dtype=torch.uint8, device="cuda")
    a = threes_and_ones.view(torch.float4_e2m1fn_x2)
    ones, scales = torch.ones(2, 512, device="cuda")
    scales[16 * 5 + 4 * 2 + 3] = 4  # Of row 2 * 32 + 5, and its last block of 16.
    scales, ones = (each.to(torch.float8_e4m3fn) for each in (scales, ones))
    product = torch._scaled_mm(a, a.T, scales, ones, out_dtype=torch.float16)
    assert product[:, 0].tolist() == [8 * (9 + 1) * (7 if row == 69 else 4) for row in range(128)]
