"""Tensor maps from the real driver."""

import ctypes

_TYPES = (
    "uint8 uint16 uint32 int32 uint64 int64 float16 float32 float64 bfloat16 float32_ftz "
    "tfloat32 tfloat32_ftz"
).split()


def _innermost_first(ctype, values):
    return (ctype * 5)(*reversed(values))


def driver_tensor_map(
    array,
    box,
    *,
    dtype,
    shape,
    strides,
    swizzle=0,
    fill="zero",
    steps=None,
    im2col=None,
    interleave=0,
):
    """What ``sim.TensorMap`` describes, as an argument for ``cuda_driver.run_ptx``."""

    def encode(address):
        driver = ctypes.CDLL("libcuda.so.1")
        if im2col:
            encoder = driver.cuTensorMapEncodeIm2col
            extent = [*(_innermost_first(ctypes.c_int, corner) for corner in im2col), *box[::-1]]
        else:
            encoder = driver.cuTensorMapEncodeTiled
            extent = [_innermost_first(ctypes.c_uint32, box)]
        spare = ctypes.create_string_buffer(256)
        aligned = -(-ctypes.addressof(spare) // 128) * 128
        status = encoder(
            ctypes.c_void_p(aligned),
            _TYPES.index(dtype),
            len(shape),
            ctypes.c_void_p(address(array)),
            _innermost_first(ctypes.c_uint64, shape),
            _innermost_first(ctypes.c_uint64, strides),
            *extent,
            _innermost_first(ctypes.c_uint32, steps or [1] * len(shape)),
            [0, 16, 32].index(interleave),
            [0, 32, 64, 128].index(swizzle),
            0,  # No L2 promotion.
            int(fill == "nan"),
        )
        if status:
            raise RuntimeError(f"{encoder.__name__} failed with {status}")
        return ctypes.string_at(aligned, 128)

    return encode
