"""``cuda.bindings`` on a simulated GPU: queries, streams and tensor maps."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from cuda.bindings import driver

from ....diagnostics import SyncError
from ... import tensor_map
from ..device import Runtime

_OK = driver.CUresult.CUDA_SUCCESS
_INVALID_VALUE = driver.CUresult.CUDA_ERROR_INVALID_VALUE
_INVALID_DEVICE = driver.CUresult.CUDA_ERROR_INVALID_DEVICE
_VERSION = 13000


class _Driver:
    """Each method is a function of the driver API, and returns a status and then its results."""

    def __init__(self, device: Runtime) -> None:
        self._device = device
        self._capture_mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL

    def cuInit(self, _flags: int) -> tuple[Any, ...]:
        return (_OK,)

    def cuDriverGetVersion(self) -> tuple[Any, ...]:
        return _OK, _VERSION

    def cuGetErrorName(self, error: Any) -> tuple[Any, ...]:
        return _OK, driver.CUresult(error).name.encode()

    cuGetErrorString = cuGetErrorName

    def cuDeviceGetCount(self) -> tuple[Any, ...]:
        return _OK, self._device.system.gpus

    def cuDeviceGet(self, ordinal: int) -> tuple[Any, ...]:
        return (
            (_OK, driver.CUdevice(ordinal))
            if 0 <= ordinal < self._device.system.gpus
            else (_INVALID_DEVICE, None)
        )

    def cuDeviceGetName(self, length: int, _device: Any) -> tuple[Any, ...]:
        return _OK, self._device.name.encode()[: length - 1].ljust(length, b"\0")

    def cuDeviceGetUuid(self, _device: Any) -> tuple[Any, ...]:
        return _OK, driver.CUuuid()

    def cuDeviceTotalMem(self, _device: Any) -> tuple[Any, ...]:
        return _OK, self._device.model.memory

    def cuDeviceGetAttribute(self, attribute: Any, _device: Any) -> tuple[Any, ...]:
        arch, model = self._device.arch, self._device.model
        answers = {
            "COMPUTE_CAPABILITY_MAJOR": arch.sm // 10,
            "COMPUTE_CAPABILITY_MINOR": arch.sm % 10,
            "MULTIPROCESSOR_COUNT": model.sm_count,
            "WARP_SIZE": 32,
            "MAX_THREADS_PER_BLOCK": model.threads_per_block,
            "MAX_THREADS_PER_MULTIPROCESSOR": model.threads_per_sm,
            "MAX_REGISTERS_PER_BLOCK": model.registers,
            "MAX_REGISTERS_PER_MULTIPROCESSOR": model.registers,
            "MAX_SHARED_MEMORY_PER_BLOCK": model.static_shared,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": model.shared_per_block,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": model.shared_per_sm,
            "L2_CACHE_SIZE": model.l2_cache,
            "CLOCK_RATE": model.clock_khz,
            "COOPERATIVE_LAUNCH": 1,
            "CLUSTER_LAUNCH": int(arch.sm >= 90),
            "TENSOR_MAP_ACCESS_SUPPORTED": int(arch.sm >= 90),
            "MULTICAST_SUPPORTED": int(self._device.multicast),
        }
        name = driver.CUdevice_attribute(attribute).name
        if (answer := answers.get(name.removeprefix("CU_DEVICE_ATTRIBUTE_"))) is None:
            _refuse(name)
        return _OK, answer

    def cuDevicePrimaryCtxRetain(self, _device: Any) -> tuple[Any, ...]:
        return _OK, driver.CUcontext(1)

    def cuDevicePrimaryCtxRelease(self, _device: Any) -> tuple[Any, ...]:
        return (_OK,)

    def cuCtxGetCurrent(self) -> tuple[Any, ...]:
        return _OK, driver.CUcontext(1)

    def cuCtxSetCurrent(self, _context: Any) -> tuple[Any, ...]:
        return (_OK,)

    def cuCtxGetDevice(self) -> tuple[Any, ...]:
        return self.cuDeviceGet(0)

    def cuCtxSynchronize(self) -> tuple[Any, ...]:
        self._device.synchronize()
        return (_OK,)

    def cuStreamSynchronize(self, stream: Any) -> tuple[Any, ...]:
        self._device.stream(int(stream or 0)).synchronize()
        return (_OK,)

    def cuStreamGetCaptureInfo(self, stream: Any) -> tuple[Any, ...]:
        graph = self._device.stream(int(stream or 0)).capture
        status = driver.CUstreamCaptureStatus(int(graph is not None))
        return _OK, status, driver.cuuint64_t(graph.id if graph else 0), None, [], [], 0

    def cuStreamIsCapturing(self, stream: Any) -> tuple[Any, ...]:
        return self.cuStreamGetCaptureInfo(stream)[:2]

    def cuThreadExchangeStreamCaptureMode(self, mode: Any) -> tuple[Any, ...]:
        previous, self._capture_mode = self._capture_mode, mode
        name = driver.CUstreamCaptureMode(mode).name.removeprefix("CU_STREAM_CAPTURE_MODE_")
        self._device.thread.capture_mode = name.lower()
        return _OK, previous

    def cuTensorMapEncodeTiled(
        self,
        tensorDataType: Any,
        tensorRank: Any,
        globalAddress: Any,
        globalDim: Sequence[Any],
        globalStrides: Sequence[Any] | None,
        boxDim: Sequence[Any],
        elementStrides: Sequence[Any],
        interleave: Any,
        swizzle: Any,
        l2Promotion: Any,
        oobFill: Any,
    ) -> tuple[Any, ...]:
        tensor = tensorDataType, tensorRank, globalAddress, globalDim, globalStrides, elementStrides
        modes = interleave, swizzle, l2Promotion, oobFill
        return self._encode(tensor, _first(int(tensorRank), boxDim), modes)

    def cuTensorMapEncodeIm2col(
        self,
        tensorDataType: Any,
        tensorRank: Any,
        globalAddress: Any,
        globalDim: Sequence[Any],
        globalStrides: Sequence[Any] | None,
        pixelBoxLowerCorner: Sequence[Any],
        pixelBoxUpperCorner: Sequence[Any],
        channelsPerPixel: Any,
        pixelsPerColumn: Any,
        elementStrides: Sequence[Any],
        interleave: Any,
        swizzle: Any,
        l2Promotion: Any,
        oobFill: Any,
    ) -> tuple[Any, ...]:
        tensor = tensorDataType, tensorRank, globalAddress, globalDim, globalStrides, elementStrides
        modes = interleave, swizzle, l2Promotion, oobFill
        spatial = int(tensorRank) - 2
        corners = _first(spatial, pixelBoxLowerCorner), _first(spatial, pixelBoxUpperCorner)
        return self._encode(tensor, [int(channelsPerPixel), int(pixelsPerColumn)], modes, corners)

    def _encode(
        self,
        tensor: Sequence[Any],
        box: Sequence[int],
        modes: Sequence[Any],
        corners: tuple[Sequence[int], Sequence[int]] | None = None,
    ) -> tuple[Any, ...]:
        dtype, rank, address, shape, strides, steps = tensor
        try:
            encoded = tensor_map.encode_for_driver(
                int(dtype),
                int(address),
                _first(int(rank), shape),
                _first(int(rank) - 1, strides),
                box,
                _first(int(rank), steps),
                [int(mode) for mode in modes],
                corners,
            )
        except SyncError as error:
            if self._device.log is not None:  # The status does not say what is wrong.
                name = "cuTensorMapEncodeIm2col" if corners else "cuTensorMapEncodeTiled"
                self._device.log.note(f"{name}: {error.findings[0].message}")
            return _INVALID_VALUE, None
        result = driver.CUtensorMap()
        ctypes.memmove(result.getPtr(), encoded, len(encoded))
        return _OK, result


def _first(count: int, values: Sequence[Any] | None) -> list[int]:
    return [int(value) for value in (values or ())[:count]]


def _refuse(name: str, *_args: Any, **_kwargs: Any) -> None:
    raise NotImplementedError(f"{name} is not emulated by `tirx-sync run`")


def _replace_functions(module: ModuleType, prefix: str, emulated: object) -> None:
    for name, value in list(vars(module).items()):
        if name.startswith(prefix) and callable(value) and not isinstance(value, type):
            refusal: Callable[..., None] = functools.partial(_refuse, f"{module.__name__}.{name}")
            setattr(module, name, getattr(emulated, name, refusal))


def install(device: Runtime) -> None:
    """Make ``device`` the driver's only GPU, for the rest of the process."""
    _replace_functions(driver, "cu", _Driver(device))


def refuse_runtime(runtime: ModuleType) -> None:
    _replace_functions(runtime, "cuda", None)
