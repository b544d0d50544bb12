"""Im2col and interleaved tensor copies that run both on an sm_90 GPU and in the simulator."""

import math
import random

from .copy_cases import DRAIN, KINDS, SIGNAL, copy_case

CASES = {}
_TYPES = "uint8", "uint16", "uint32", "float16", "tfloat32", "float64"


def _width(dtype):
    return int(KINDS[dtype].lstrip("usbf")) // 8


def _copy(name, op, shape, box, start, *, dtype="uint32", offsets=None, mode=None, **options):
    """``op`` is "load", "multicast", "store" or a reduction. Sizes go in NumPy's order."""
    rank, interleave = len(shape), options.get("interleave", 0)
    strides = [(shape[-1] * (interleave or _width(dtype)) + 63) // 32 * 32]
    for extent in reversed(shape[:-1]):
        strides.insert(0, strides[0] * extent)
    if "im2col" in options:
        moved = box[0] * (interleave or box[1] * _width(dtype))
    else:
        steps = options.get("steps", [1] * rank)
        counts = [-(-size // step) for size, step in zip(box, steps, strict=True)]
        moved = math.prod(counts) // counts[1] * interleave

    mode = mode or ("im2col" if "im2col" in options else "tile")
    at = f"[%map, {{{', '.join(map(str, reversed(start)))}}}]"
    if op in ("load", "multicast"):
        body = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.{mode}.{SIGNAL}"
        body += ".multicast::cluster" * (op == "multicast") + f" [%tile], {at}, [%bar]"
        if mode == "im2col":
            body += f", {{{', '.join(map(str, reversed(offsets or [0] * (rank - 2))))}}}"
        body += ", %both;" if op == "multicast" else ";"
    else:
        body = "cp.async" if op == "store" else "cp.reduce.async"
        body += f".bulk.tensor.{rank}d.global.shared::cta" + f".{op}" * (op != "store")
        body += f".{mode.replace('im2col', 'im2col_no_offs')}.bulk_group {at}, [%tile]; {DRAIN}"
        moved = 0
    assert name not in CASES
    CASES[name] = copy_case(
        name,
        f"setp.eq.and.u32 %p, %rank, 0, %first; @%p {body}",
        moved,
        ctas=1 + (op == "multicast"),
        kind=KINDS[dtype],
        size=strides[0],
        tensor=dict(box=box, dtype=dtype, shape=shape, strides=strides[1:], **options),
    )


def _random_copy(name, im2col, interleave):
    pick = random.Random(name)
    op = pick.choice(["load", "load", "load", "multicast", "store", "add"])
    dtype = pick.choice(["uint32", "float16"] if op == "add" else _TYPES)
    swizzle = 32 if interleave == 32 else pick.choice([0, 0, 32, 64, 128])
    unit = 16 // _width(dtype)
    beyond = 2 * (op in ("load", "multicast"))  # How far outside the tensor it may reach.
    sizes = [pick.randint(4, 7) for _ in range(pick.randint(1, 3))]
    lower = [pick.randint(-beyond, 1) for _ in sizes]
    upper = [pick.randint(-2, beyond) for _ in sizes]
    bases = [pick.randint(a, n + b - 1) for a, n, b in zip(lower, sizes, upper, strict=True)]
    steps = [pick.choice([1, 1, 2, 3]) for _ in sizes]
    images, image_step = pick.randint(2, 3), pick.choice([1, 1, 1, 2])
    if interleave:
        shape, start = [images, 3, *sizes], [pick.randint(0, 1), pick.randint(0, 2), *bases]
        steps = [image_step, 1, *steps]
    else:
        shape = [images, *sizes, unit * pick.randint(2, 6)]
        start = [pick.randint(0, 1), *bases, unit * pick.randint(0, 1)]
        steps = [image_step, *steps, 1]
    options = {"dtype": dtype, "swizzle": swizzle, "steps": steps, "interleave": interleave}
    options["fill"] = pick.choice(["zero", "nan"]) if "float" in dtype else "zero"
    if im2col:
        box = pick.randint(8, 32), unit * pick.randint(1, (swizzle or 64) // 16)
        options |= {"im2col": (lower, upper), "offsets": [pick.randint(0, 2) for _ in sizes]}
    else:
        box = [*(pick.randint(1, 2) for _ in range(len(sizes) + 1)), unit]
    _copy(name, op, shape, box, start, **options)


def _edges():
    """Most of these are refused, by the driver or by the GPU."""
    shape, box, corners, origin = (4, 4, 5, 8), (40, 4), ((0, 0), (-1, -1)), (0, 0, 0, 0)
    for op in "load", "store":
        for start in (0, 0, -1, 0), (0, 3, 0, 0), (-1, 0, 0, 0), (5, 0, 0, 0), (0, 0, 0, 1):
            _copy(f"im2col {op} from {start}", op, shape, box, start, im2col=corners)
        for wider in ((0, -1), (0, 0)), ((0, 0), (0, 1)):
            _copy(f"im2col {op} within {wider}", op, shape, box, origin, im2col=wider)
        _copy(f"im2col {op} of ragged pixels", op, (4, 4, 5, 7), box, (0, 0, 0, 4), im2col=corners)
    _copy(
        "tiled load through an im2col map", "load", shape, box, origin, im2col=corners, mode="tile"
    )
    _copy("im2col load through a tiled map", "load", shape, (2, 1, 2, 4), origin, mode="im2col")
    for size in (256, 4), (0, 4), (1025, 4), (8, 3), (8, 260), (229, 256):
        _copy(f"im2col box {size}", "load", shape, size, origin, im2col=corners)
    for low in -129, -128, 3, 4:
        bounds = (0, low), (-1, -1)
        _copy(f"im2col corner {low}", "load", shape, box, (0, 0, 3, 0), im2col=bounds)
    _copy("interleaved matrix", "load", (4, 8), (2, 4), (0, 0), interleave=16)
    _copy("interleaved box of 3", "load", (2, 2, 8), (1, 1, 3), (0, 0, 0), interleave=16)


for _index in range(60):
    _random_copy(f"im2col {_index}", True, 0)
for _index in range(40):
    _random_copy(f"interleaved {_index}", False, 32 if _index % 3 == 0 else 16)
for _index in range(30):
    _random_copy(f"interleaved im2col {_index}", True, 32 if _index % 3 == 0 else 16)
_edges()
