"""Print what a GPU's driver makes of tensor maps, one field at a time and then at random.

python record_maps.py > h200_tensor_maps.jsonl. That file is from an H200 with driver 580.178.04.
"""

import ctypes as C
import json
import random

cuda = C.CDLL("libcuda.so.1")
context = C.c_void_p()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(C.byref(context), 0) == 0
assert cuda.cuCtxSetCurrent(context) == 0
BYTES = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4, 1, 1, 1]


def array(kind, values):
    return (kind * 5)(*values)


def record(
    dtype=0,
    address=0x7F0000000000,
    shape=(16, 1),
    strides=None,
    box=None,
    steps=None,
    modes=(0, 0, 0, 0),
    corners=None,
):
    rank = len(shape)
    strides = [16] * (rank - 1) if strides is None else strides
    box = box or [16] + [1] * (1 if corners else rank - 1)
    steps = steps or [1] * rank
    room = C.create_string_buffer(256)
    out = (C.addressof(room) + 127) & -128
    head = (
        C.c_void_p(out),
        dtype,
        rank,
        C.c_void_p(address),
        array(C.c_uint64, shape),
        array(C.c_uint64, strides),
    )
    tail = array(C.c_uint32, steps), *modes
    if corners:
        status = cuda.cuTensorMapEncodeIm2col(
            *head, *(array(C.c_int, c) for c in corners), *box, *tail
        )
    else:
        status = cuda.cuTensorMapEncodeTiled(*head, array(C.c_uint32, box), *tail)
    made = None if status else C.string_at(out, 128).rstrip(b"\0").hex()
    print(
        json.dumps(
            [dtype, address, shape, strides, box, steps, modes, corners, made],
            separators=(",", ":"),
        )
    )


def one(values, at, value):
    return [value if i == at else v for i, v in enumerate(values)]


for dtype in range(16):
    record(dtype, shape=(128, 1), strides=[1024], box=[128, 1])
record(address=0xFEDCBA987650)
for rank in range(1, 6):
    record(shape=[16] + [1] * (rank - 1))
five = [16, 1, 1, 1, 1]
for axis in range(5):
    record(shape=one(five, axis, 2**32))
    record(shape=five, box=one(five, axis, 256))
    record(shape=five, steps=one([1] * 5, axis, 8))
    if axis < 4:
        record(shape=five, strides=one([0] * 4, axis, 0xABCDEF1230))
for at, count in enumerate((3, 7, 4, 2)):
    for mode in range(1, count):
        record(6, shape=(16, 1, 1), strides=[32, 32], modes=one([0] * 4, at, mode))
record(6, shape=(16, 1, 1), strides=[32, 32], modes=(2, 1, 0, 0))
for rows in (511, 512, 1023, 1024, 1025, 2048, 4096):
    record(shape=(128, rows), strides=[128])
record(shape=(16, 2), strides=[1 << 20])
record(6, shape=(128, 512), strides=[256])
record(6, shape=(128, 511), strides=[256])
for rank in (3, 4, 5):
    n, shape = rank - 2, [16] + [64] * (rank - 2) + [1]
    record(shape=shape, corners=([0] * n, [0] * n))
    for axis in range(n):
        record(shape=shape, corners=(one([0] * n, axis, -1), [0] * n))
        record(shape=shape, corners=([0] * n, one([0] * n, axis, -1)))
for box in ([256, 1], [16, 1024]):
    record(shape=(16, 64, 1), box=box, corners=([0], [0]))
record(6, shape=(64, 2, 1), strides=[32, 32], box=[8, 4], corners=([0], [0]), modes=(1, 0, 0, 0))
pick = random.Random(0)
for case in range(60):
    im2col, dtype = case % 3 == 0, pick.randrange(13)
    interleave = pick.choice([0, 0, 0, 1, 2])
    rank = pick.randint(3 if im2col or interleave else 1, 5)
    swizzle = 1 if interleave == 2 else pick.randrange(4)
    shape = [pick.randint(20, pick.choice([40, 5000])) for _ in range(rank)]
    row = pick.choice([16, 16 << swizzle]) // BYTES[dtype]
    record(
        dtype,
        pick.randrange(1 << 40) * 32,
        shape,
        [pick.randrange(1 << pick.choice([8, 34])) * 32 for _ in range(rank - 1)],
        [row, pick.randint(1, 1024)]
        if im2col
        else [row] + [pick.randint(1, 6) for _ in range(rank - 1)],
        [pick.randint(1, 8) if interleave else 1] + [pick.randint(1, 8) for _ in range(rank - 1)],
        (interleave, swizzle, pick.randrange(4), pick.randrange(2) * (dtype > 5)),
        [[pick.randint(-8, 8) for _ in range(rank - 2)] for _ in range(2)] if im2col else None,
    )
