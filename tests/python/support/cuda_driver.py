"""Run PTX on a real GPU with the arguments of ``sim.run_ptx``. Needs only cuda-bindings."""

import contextlib
import ctypes
import functools
import re

import numpy as np
from cuda.bindings import driver


def call(function, *args):
    """The result of a driver function, or a RuntimeError."""
    status, *results = function(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


@functools.cache
def _context():
    call(driver.cuInit, 0)
    return call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, 0))


def device_name():
    _context()
    name = call(driver.cuDeviceGetName, 100, call(driver.cuDeviceGet, 0))
    return name.split(b"\0")[0].decode()


def run_ptx(ptx, *args, grid, block, smem=0):
    """Run the first kernel of ``ptx``. Arrays change in place.

    An argument is a contiguous array, a NumPy scalar, or bytes. It may also be a function, which
    is given ``address(array)`` and returns bytes, for a tensor map that points at another argument.
    """
    call(driver.cuCtxSetCurrent, _context())
    with contextlib.ExitStack() as cleanup:
        module = call(driver.cuModuleLoadData, ptx.encode() + b"\0")
        cleanup.callback(driver.cuModuleUnload, module)
        name = re.search(r"\.entry\s+([\w$]+)", ptx)[1]
        kernel = call(driver.cuModuleGetFunction, module, name.encode())
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(driver.cuFuncSetAttribute, kernel, limit, smem)

        arrays = [arg for arg in args if isinstance(arg, np.ndarray)]
        addresses = {}
        for array in arrays:
            addresses[id(array)] = int(call(driver.cuMemAlloc, array.nbytes))
            cleanup.callback(driver.cuMemFree, addresses[id(array)])
            call(driver.cuMemcpyHtoD, addresses[id(array)], array.ctypes.data, array.nbytes)

        values = [ctypes.create_string_buffer(_bytes(arg, addresses)) for arg in args]
        params = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = [*_dims(grid), *_dims(block)]
        call(driver.cuLaunchKernel, kernel, *shape, smem, 0, ctypes.addressof(params), 0)
        call(driver.cuCtxSynchronize)
        for array in arrays:
            call(driver.cuMemcpyDtoH, array.ctypes.data, addresses[id(array)], array.nbytes)


def _bytes(arg, addresses):
    if callable(arg):
        return arg(lambda array: addresses[id(array)])
    if isinstance(arg, np.ndarray):
        return addresses[id(arg)].to_bytes(8, "little")
    return arg.tobytes() if isinstance(arg, np.generic) else arg


def _dims(size):
    return (*np.atleast_1d(size).tolist(), 1, 1)[:3]
