"""CUDA's functions that no program of tests/python/programs calls. A GPU gives the same answers."""

import ctypes
import threading

import numpy as np
import pytest
import torch
from cuda.bindings import driver, runtime

pytestmark = pytest.mark.requires_gpu("sm_90")

PTX = b""".version 8.0
.target sm_80
.address_size 64
.global .u32 counts[2];
.visible .entry count(.param .u64 x) .maxntid 128 {
  .shared .b32 tile[256];
  .reg .b64 %x; .reg .b32 %i;
  ld.param.u64 %x, [x]; mov.u32 %i, %tid.x;
  st.volatile.shared.b32 [tile], %i;
  atom.shared.exch.b32 %i, [tile], %i;
  red.global.add.u32 [%x], 1;
}"""
ERRORS = runtime.cudaError_t


def ok(result):
    status, *values = result
    assert status == 0, status
    return values[0] if len(values) == 1 else values


def fails(result):
    runtime.cudaGetLastError()
    return result[0]


@pytest.fixture
def x():
    return torch.zeros(4, dtype=torch.int32, device="cuda")


@pytest.fixture
def kernel(x):
    return ok(driver.cuModuleGetFunction(ok(driver.cuModuleLoadData(PTX)), b"count"))


def launch(kernel, x, stream):
    arguments = (x.data_ptr(),), (ctypes.c_void_p,)
    ok(driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, 0))


def test_the_driver_describes_the_gpu_as_torch_does(x):
    gpu, device = torch.cuda.get_device_properties(0), ok(driver.cuDeviceGet(0))
    assert ok(driver.cuDeviceGetCount()) == torch.cuda.device_count()
    assert ok(driver.cuDeviceGetName(64, device)).partition(b"\0")[0].decode() == gpu.name
    assert ok(driver.cuDeviceTotalMem(device)) == gpu.total_memory
    assert (
        ok(driver.cuDeviceGetUuid(device)).bytes
        == ok(runtime.cudaGetDeviceProperties(0)).uuid.bytes
    )
    sms = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    assert ok(driver.cuDeviceGetAttribute(sms, device)) == gpu.multi_processor_count
    assert ok(driver.cuDriverGetVersion()) >= 13000
    invalid = driver.CUresult.CUDA_ERROR_INVALID_VALUE
    assert ok(driver.cuGetErrorName(invalid)) == b"CUDA_ERROR_INVALID_VALUE"
    assert ok(runtime.cudaGetErrorString(ERRORS.cudaSuccess)) == b"no error"


def test_a_context_is_pushed_and_popped(x):
    primary = ok(driver.cuDevicePrimaryCtxRetain(0))
    assert int(ok(driver.cuCtxGetCurrent())) == int(primary) == int(ok(driver.cuStreamGetCtx(0)))
    created = ok(driver.cuCtxCreate(None, 0, torch.cuda.device_count() - 1))
    assert int(ok(driver.cuCtxGetDevice())) == torch.cuda.device_count() - 1
    assert int(ok(driver.cuCtxPopCurrent())) == int(created)
    assert ok(runtime.cudaGetDevice()) == 0
    ok(driver.cuCtxDestroy(created))
    ok(driver.cuDevicePrimaryCtxRelease(0))


def test_limits_and_flags_are_kept(x):
    stack = runtime.cudaLimit.cudaLimitStackSize
    ok(runtime.cudaDeviceSetLimit(stack, 2048))
    assert ok(runtime.cudaDeviceGetLimit(stack)) == 2048
    ok(runtime.cudaSetDeviceFlags(runtime.cudaDeviceScheduleYield))
    assert ok(runtime.cudaGetDeviceFlags()) & runtime.cudaDeviceScheduleYield


def test_a_stream_keeps_its_flags_and_clamps_its_priority(x):
    _, greatest = ok(runtime.cudaDeviceGetStreamPriorityRange())
    stream = ok(runtime.cudaStreamCreateWithPriority(runtime.cudaStreamNonBlocking, -99))
    assert ok(runtime.cudaStreamGetPriority(stream)) == greatest < 0
    assert ok(runtime.cudaStreamGetFlags(stream)) == runtime.cudaStreamNonBlocking
    assert ok(runtime.cudaStreamGetDevice(stream)) == 0
    assert ok(runtime.cudaStreamGetId(stream)) != ok(runtime.cudaStreamGetId(0))


def test_an_event_without_timing_orders_but_has_no_time(kernel, x):
    event = ok(runtime.cudaEventCreateWithFlags(runtime.cudaEventDisableTiming))
    launch(kernel, x, 0)
    ok(runtime.cudaEventRecord(event, 0))
    ok(runtime.cudaEventSynchronize(event))
    ok(runtime.cudaEventQuery(event))
    assert (
        fails(runtime.cudaEventElapsedTime(event, event)) == ERRORS.cudaErrorInvalidResourceHandle
    )
    ok(runtime.cudaEventDestroy(event))


def test_a_library_lists_its_kernels_and_variables(x, tmp_path):
    (path := tmp_path / "a.ptx").write_bytes(PTX)
    library = ok(driver.cuLibraryLoadFromFile(bytes(path), [], [], 0, [], [], 0))
    assert ok(driver.cuLibraryGetKernelCount(library)) == 1
    (kernel,) = ok(driver.cuLibraryEnumerateKernels(1, library))
    assert ok(driver.cuKernelGetName(kernel)) == b"count"
    module = ok(driver.cuLibraryGetModule(library))
    assert ok(driver.cuModuleGetGlobal(module, b"counts"))[1] == 8
    launch(ok(driver.cuKernelGetFunction(kernel)), x, 0)
    assert x[0] == 1
    ok(driver.cuLibraryUnload(library))
    assert driver.cuModuleLoad(b"missing.ptx")[0] == driver.CUresult.CUDA_ERROR_FILE_NOT_FOUND


def test_a_kernels_attributes_bound_what_fits(kernel):
    attribute = driver.CUfunction_attribute
    threads = attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
    assert ok(driver.cuFuncGetAttribute(threads, kernel)) == 128
    shared = ok(driver.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel))
    assert shared == 1024
    ok(driver.cuFuncSetCacheConfig(kernel, driver.CUfunc_cache.CU_FUNC_CACHE_PREFER_NONE))
    room = ok(driver.cuOccupancyAvailableDynamicSMemPerBlock(kernel, 1, 128))
    assert room == (48 << 10) - shared


def test_a_graph_is_updated_by_one_of_the_same_shape(kernel, x):
    stream = ok(runtime.cudaStreamCreate())

    def capture(*targets):
        ok(runtime.cudaStreamBeginCapture(stream, runtime.cudaStreamCaptureMode(0)))
        assert ok(runtime.cudaStreamIsCapturing(stream)) == 1
        assert ok(runtime.cudaStreamGetCaptureInfo(stream))[0] == 1
        for target in targets:
            launch(kernel, target, stream)
        return ok(runtime.cudaStreamEndCapture(stream))

    first, second, longer = capture(x), capture(x[1:]), capture(x, x)
    assert ok(runtime.cudaGraphGetNodes(longer))[1] == 2
    executable = ok(runtime.cudaGraphInstantiate(ok(runtime.cudaGraphClone(first)), 0))
    ok(runtime.cudaGraphDestroy(first))
    ok(runtime.cudaGraphUpload(executable, stream))
    ok(runtime.cudaGraphLaunch(executable, stream))
    ok(runtime.cudaGraphExecUpdate(executable, second))
    ok(runtime.cudaGraphLaunch(executable, stream))
    refused = fails(runtime.cudaGraphExecUpdate(executable, longer))
    assert (refused, x.tolist()) == (ERRORS.cudaErrorGraphExecUpdateFailure, [1, 1, 0, 0])
    ok(runtime.cudaGraphExecDestroy(executable))


def test_the_capture_mode_is_exchanged(x):
    relaxed = runtime.cudaStreamCaptureMode.cudaStreamCaptureModeRelaxed
    before = ok(runtime.cudaThreadExchangeStreamCaptureMode(relaxed))
    assert ok(runtime.cudaThreadExchangeStreamCaptureMode(before)) == relaxed != before


def test_a_pool_keeps_its_threshold_and_gives_memory(x):
    properties = runtime.cudaMemPoolProps()
    properties.allocType = runtime.cudaMemAllocationType.cudaMemAllocationTypePinned
    properties.location.type = runtime.cudaMemLocationType.cudaMemLocationTypeDevice
    pool = ok(runtime.cudaMemPoolCreate(properties))
    threshold = runtime.cudaMemPoolAttr.cudaMemPoolAttrReleaseThreshold
    ok(runtime.cudaMemPoolSetAttribute(pool, threshold, driver.cuuint64_t(1 << 40)))
    assert int(ok(runtime.cudaMemPoolGetAttribute(pool, threshold))) == 1 << 40
    memory = ok(runtime.cudaMallocFromPoolAsync(16, pool, 0))
    ok(driver.cuMemsetD32Async(memory, 9, 4, 0))
    ok(driver.cuMemcpyDtoDAsync(x.data_ptr(), memory, 16, 0))
    ok(runtime.cudaFreeAsync(memory, 0))
    assert x.tolist() == [9] * 4
    ok(runtime.cudaMemPoolTrimTo(pool, 0))
    ok(runtime.cudaMemPoolDestroy(pool))
    default = ok(runtime.cudaDeviceGetDefaultMemPool(0))
    assert fails(runtime.cudaMemPoolDestroy(default)) == ERRORS.cudaErrorInvalidValue


def test_registered_memory_has_a_device_pointer(x):
    host = np.zeros(1024, np.int32)
    ok(runtime.cudaHostRegister(host.ctypes.data, host.nbytes, 0))
    again = fails(runtime.cudaHostRegister(host.ctypes.data, 4, 0))
    ok(driver.cuMemsetD32(ok(runtime.cudaHostGetDevicePointer(host.ctypes.data, 0)), 3, 2))
    ok(runtime.cudaDeviceSynchronize())
    ok(runtime.cudaHostUnregister(host.ctypes.data))
    assert (again, host[:3].tolist()) == (ERRORS.cudaErrorHostMemoryAlreadyRegistered, [3, 3, 0])


def test_a_copy_between_peers_is_in_order_with_both(simulated, x):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs --gpus 2")
    assert ok(runtime.cudaDeviceCanAccessPeer(0, 1)) and not ok(
        runtime.cudaDeviceCanAccessPeer(0, 0)
    )
    ok(runtime.cudaDeviceEnablePeerAccess(1, 0))
    assert (
        fails(runtime.cudaDeviceEnablePeerAccess(1, 0)) == ERRORS.cudaErrorPeerAccessAlreadyEnabled
    )
    far = torch.full((4,), 5, dtype=torch.int32, device="cuda:1")
    ok(runtime.cudaMemcpyPeer(x.data_ptr(), 0, far.data_ptr(), 1, 16))
    far.zero_()
    assert x.tolist() == [5] * 4
    ok(runtime.cudaDeviceDisablePeerAccess(1))


def encode_row(tensor, strides):
    one, four = [driver.cuuint32_t(1)], [driver.cuuint32_t(4)]
    layout = driver.CUtensorMapDataType(3), 1, tensor.data_ptr(), [driver.cuuint64_t(4)]
    modes = ("Interleave", "Swizzle", "L2promotion", "FloatOOBfill")
    modes = (getattr(driver, f"CUtensorMap{mode}")(0) for mode in modes)
    strides = [driver.cuuint64_t(stride) for stride in strides]
    return driver.cuTensorMapEncodeTiled(*layout, strides, four, one, *modes)


def test_a_tensor_map_of_one_dimension_still_needs_strides(x):
    assert fails(encode_row(x, [])) == driver.CUresult.CUDA_ERROR_INVALID_VALUE


def test_a_tensor_maps_address_is_replaced(x):
    moved, other = ok(encode_row(x, [16])), torch.zeros_like(x)
    expected = ok(encode_row(other, [16]))
    ok(driver.cuTensorMapReplaceAddress(moved, other.data_ptr()))
    assert ctypes.string_at(moved.getPtr(), 128) == ctypes.string_at(expected.getPtr(), 128)


@pytest.mark.parametrize("signals", [False, True])
def test_a_host_function_orders_other_streams_only_by_a_signal(signals, kernel, x, reports):
    stream, done = torch.cuda.Stream(), threading.Event()
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: signals and done.set())
    address = runtime.cudaHostFn_t(ctypes.cast(function, ctypes.c_void_p).value)
    torch.cuda.synchronize()
    with reports(*([] if signals else ["data-race"])):
        launch(kernel, x, stream.cuda_stream)
        ok(runtime.cudaLaunchHostFunc(stream.cuda_stream, address, 0))
        assert not signals or done.wait(20)
        x.zero_()
