"""Asynchronous copies and matrix moves that run both on an H100 and in the simulator.

A case takes ``run_ptx`` and a maker of tensor maps, and returns all the memory that it may change.
"""

import math

import numpy as np

from .float_bits import elements, random_bytes
from .harness import expand

TILE, THREADS = 4096, 32
KINDS = {
    "uint8": "u8",
    "uint16": "u16",
    "uint32": "u32",
    "int32": "s32",
    "uint64": "u64",
    "int64": "s64",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float32_ftz": "f32",
    "tfloat32": "f32",
    "tfloat32_ftz": "f32",
    "float64": "f64",
}
SIGNAL = "mbarrier::complete_tx::bytes"
DRAIN = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
CASES = {}


def _kernel(body, expected, ctas):
    """Each CTA loads its tile, runs ``body``, waits for ``expected`` bytes and stores its tile."""
    lines = range(0, TILE, 16 * THREADS)
    vector = "{%r0, %r1, %r2, %r3}"
    fill = "".join(
        f"ld.global.v4.b32 {vector}, [%own+{at}]; st.shared.v4.b32 [%mine+{at}], {vector};\n"
        for at in lines
    )
    dump = "".join(
        f"ld.shared.v4.b32 {vector}, [%mine+{at}]; st.global.v4.b32 [%own+{at}], {vector};\n"
        for at in lines
    )
    return f""".version 8.8
.target sm_90a
.address_size 64
.visible .entry copy(.param .align 64 .b8 map[128], .param .u64 data, .param .u64 tiles,
                     .param .u64 arrived) .explicitcluster .reqnctapercluster {ctas} {{
.shared .align 1024 .b8 tile[{TILE}];
.shared .align 8 .b64 bar;
.reg .b64 %map, %data, %own, %flag, %at, %wide;
.reg .b32 %r<8>, %lane, %rank, %tile, %mine, %bar, %peer, %peer_tile, %peer_bar, %tries;
.reg .b16 %both;
.reg .pred %first, %done, %p;
mov.u64 %map, map; cvta.param.u64 %map, %map;
ld.param.u64 %data, [data]; ld.param.u64 %own, [tiles]; ld.param.u64 %flag, [arrived];
mov.u32 %lane, %tid.x; mov.u32 %rank, %cluster_ctarank; mov.u32 %tile, tile; mov.u32 %bar, bar;
xor.b32 %peer, %rank, {ctas - 1}; mov.b16 %both, 3;
mapa.shared::cluster.u32 %peer_tile, %tile, %peer; mapa.shared::cluster.u32 %peer_bar, %bar, %peer;
mad.lo.u32 %mine, %lane, 16, %tile;
mad.wide.u32 %own, %rank, {TILE}, %own; mad.wide.u32 %own, %lane, 16, %own;
mad.wide.u32 %flag, %rank, 4, %flag;
setp.eq.u32 %first, %lane, 0;
{fill}
@%first mbarrier.init.shared.b64 [%bar], 1;
@%first mbarrier.arrive.expect_tx.shared.b64 _, [%bar], {expected};
fence.proxy.async; barrier.cluster.arrive; barrier.cluster.wait;
{body}
mov.u32 %tries, 0;
poll:
mbarrier.test_wait.parity.acquire.cluster.shared.b64 %done, [%bar], 0;
add.u32 %tries, %tries, 1; setp.lt.and.u32 %p, %tries, 100000, !%done;
@%p bra poll;
selp.u32 %r0, 1, 0, %done; @%first st.global.u32 [%flag], %r0;
barrier.cluster.arrive; barrier.cluster.wait;
{dump}
}}
"""


def copy_case(name, body, expected=0, *, ctas=1, kind="u8", size=TILE, tensor=None):
    def case(run_ptx, tensor_map):
        data = elements(name + "data", kind, size)
        tiles = elements(name + "tiles", kind, TILE * ctas)
        arrived = np.zeros(ctas, np.uint32)
        arguments = tensor_map(data, **tensor) if tensor else bytes(128), data, tiles, arrived
        run_ptx(_kernel(body, expected, ctas), *arguments, grid=ctas, block=THREADS)
        return np.concatenate([data, tiles, arrived.view(np.uint8)])

    return case


def _add(name, *args, **options):
    assert name not in CASES
    CASES[name] = copy_case(name, *args, **options)


def _tensor(name, body, dtype, shape, box, start, *, loads, ctas=1, **options):
    """``body`` has DIM and BOX where the copy names its rank and its map. Rows have a gap."""
    width = int(KINDS[dtype].lstrip("usbf")) // 8
    strides = [(shape[-1] * width + 31) // 16 * 16]
    for extent in reversed(shape[:-1]):
        strides.insert(0, strides[0] * extent)
    steps = options.get("steps", [1] * len(box))
    moved = width * box[-1] * math.prod(-(-box[i] // steps[i]) for i in range(len(box) - 1))
    body = body.replace("DIM", f"{len(box)}d")
    body = body.replace("BOX", f"[%map, {{{', '.join(map(str, reversed(start)))}}}]")
    tensor = dict(box=box, dtype=dtype, shape=shape, strides=strides[1:], **options)
    _add(name, body, moved * loads, ctas=ctas, kind=KINDS[dtype], size=strides[0], tensor=tensor)


def _load(name, *tensor, at=0, **options):
    body = (
        f"@%first cp.async.bulk.tensor.DIM.shared::cta.global.{SIGNAL} [%tile+{at}], BOX, [%bar];"
    )
    _tensor(f"tensor load {name}", body, *tensor, loads=True, **options)


def _store(name, *tensor, at=0, op=None, **options):
    opcode = f"reduce.async.bulk.tensor.DIM.global.shared::cta.{op}"
    opcode = opcode if op else "async.bulk.tensor.DIM.global.shared::cta"
    body = f"@%first cp.{opcode}.bulk_group BOX, [%tile+{at}]; {DRAIN}"
    _tensor(f"tensor store {name}", body, *tensor, loads=False, **options)


def _tiled_copies():
    for copy in _load, _store:
        for span in 0, 32, 64, 128:
            for at in 0, 384:
                box = 20, (span or 48) // 2
                copy(
                    f"swizzle {span} at {at}", "uint16", (30, 96), box, (3, 8), swizzle=span, at=at
                )
        for span, width in (32, 16), (64, 32), (64, 48), (128, 16), (128, 64), (128, 96):
            copy(
                f"{width} in swizzle {span}", "uint8", (30, 128), (12, width), (1, 16), swizzle=span
            )
        for rank in range(1, 6):
            shape, box, start = (3, 4, 3, 5, 24), (2, 3, 2, 4, 16), (2, 1, 0, 2, 12)
            copy(f"rank {rank}", "uint32", shape[-rank:], box[-rank:], start[-rank:])
        for dtype in KINDS:
            copy(f"ragged {dtype}", dtype, (18, 27), (16, 16), (4, 16))
        copy("steps", "uint32", (7, 20, 16), (5, 16, 8), (1, 6, 4), steps=(2, 3, 1))
        copy("outside", "uint32", (8, 16), (4, 8), (8, 0))
    _load("from a misaligned column", "uint32", (8, 16), (4, 8), (0, 1))
    _load("to a misaligned tile", "uint32", (8, 16), (4, 8), (0, 0), at=64)
    _store("before the start", "uint32", (8, 16), (4, 8), (-1, 0))
    _load("before the start", "uint16", (4, 10, 64), (3, 8, 32), (-1, -3, -8), swizzle=64)
    for dtype in KINDS:
        if "float" in dtype:
            _load(f"nan fill {dtype}", dtype, (14, 27), (16, 32), (-1, 0), fill="nan")
    for dtype, ops in {
        "uint32": "add min max inc dec and or xor",
        "int32": "add min max",
        "uint64": "add min max and or xor",
        "int64": "min max",
        "float16": "add min max",
        "bfloat16": "add min max",
        "float32": "add",
        "float32_ftz": "add",
        "float64": "add",
        "tfloat32": "add",
    }.items():
        for op in ops.split():
            _store(f"{op} {dtype}", dtype, (30, 27), (32, 16), (1, 16), op=op)

    load = f"cp.async.bulk.tensor.DIM.shared::cluster.global.{SIGNAL}"
    tensor = "uint16", (20, 64), (16, 64), (2, 0)
    body = f"@%first {load} [%peer_tile], BOX, [%peer_bar];"
    _tensor("tensor load to the peer", body, *tensor, loads=True, ctas=2, swizzle=128)
    body = f"""setp.eq.and.u32 %p, %rank, 1, %first;
        @%p {load}.multicast::cluster [%tile+1024], BOX, [%bar], %both;"""
    _tensor("tensor load multicast", body, *tensor, loads=True, ctas=2, swizzle=128)


def _map_built_by_the_kernel():
    """The map is built from zeros in the tile, and published in the last 128 bytes of the data."""
    fields = "rank 1|elemtype 6|swizzle_mode 2|fill_mode 0|interleave_layout 0|box_dim 0, 32|"
    fields += (
        "box_dim 1, 8|global_dim 0, 40|global_dim 1, 9|element_stride 0, 1|element_stride 1, 1"
    )
    replace = "@%first tensormap.replace.tile.{}.shared::cta.b1024.{} [%tile], {};\n".format
    body = "mad.lo.u32 %r4, %lane, 4, %tile; st.shared.b32 [%r4], 0; bar.warp.sync -1;\n"
    for field in fields.split("|"):
        name, value = field.split(maxsplit=1)
        body += replace(name, "b32", value)
    body += replace("global_address", "b64", "%data") + replace("global_stride", "b64", "0, 96")
    body += f"""bar.warp.sync -1; add.u64 %at, %data, {TILE - 128};
        tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned
            [%at], [%tile], 128;
        fence.proxy.tensormap::generic.acquire.gpu [%at], 128;
        @%first cp.async.bulk.tensor.2d.shared::cta.global.{SIGNAL}
            [%tile+1024], [%at, {{16, 3}}], [%bar];"""

    def case(run_ptx, _):
        data, tile = (random_bytes(part, TILE) for part in ("data", "tile"))
        arguments = bytes(128), data, tile, np.zeros(1, np.uint32)
        run_ptx(_kernel(body, 512, 1), *arguments, grid=1, block=THREADS)
        return tile[128:]

    CASES["tensormap.replace"] = case


def _bulk_copies():
    load = f"cp.async.bulk.shared::cluster.global.{SIGNAL}"
    _add("bulk load", f"@%first {load} [%tile+48], [%data+16], 400, [%bar];", 400)
    body = f"""mad.lo.u32 %r4, %rank, 512, %tile; mad.wide.u32 %at, %rank, 64, %data;
        @%first {load}.multicast::cluster [%r4], [%at], 256, [%bar], %both;"""
    _add("bulk multicast", body, 512, ctas=2)
    to_global = "global.shared::cta.bulk_group"
    _add("bulk store", f"@%first cp.async.bulk.{to_global} [%data+32], [%tile+16], 976; {DRAIN}")
    to_peer = f"shared::cluster.shared::cta.{SIGNAL}"
    operands = "[%peer_tile+2048], [%tile], 1024, [%peer_bar];"
    _add("bulk to the peer", f"@%first cp.async.bulk.{to_peer} {operands}", 1024, ctas=2)
    narrow = ["add.u64", *expand("<add|min|max>.<u32|s32>"), *expand("<inc|dec>.u32")]
    narrow += expand("<and|or|xor>.b32")
    for op in narrow:
        body = f"@%first cp.reduce.async.bulk.{to_peer}.{op} {operands}"
        _add(f"bulk {op} to the peer", body, 1024, ctas=2)
        value = "%wide" if "64" in op else "%r0"
        body = f"""mov.b64 %wide, {{%r0, %r1}}; mad.lo.u32 %r4, %lane, 8, %peer_tile;
            red.async.relaxed.cluster.shared::cluster.{SIGNAL}.{op} [%r4], {value}, [%peer_bar];"""
        _add(f"red.async.{op}", body, THREADS * int(op[-2:]) // 8, ctas=2)
    wide = expand("<min|max>.<u64|s64|f16|bf16>") + expand("add.<f32|f64|noftz.f16|noftz.bf16>")
    for op in narrow + wide + expand("<and|or|xor>.b64"):
        body = f"@%first cp.reduce.async.bulk.{to_global}.{op} [%data], [%tile], {TILE}; {DRAIN}"
        _add(f"bulk {op}", body, kind=op.rpartition(".")[2])
    for form, value, size in (
        ("b32", "%r1", 4),
        ("v4.b32", "{%r3, %r2, %r1, %r0}", 16),
        ("b64", "%wide", 8),
    ):
        body = f"""mov.b64 %wide, {{%r0, %r1}}; mad.lo.u32 %r4, %lane, 32, %peer_tile;
            st.async.shared::cluster.{SIGNAL}.{form} [%r4], {value}, [%peer_bar];"""
        _add(f"st.async.{form}", body, THREADS * size, ctas=2)


def _thread_copies():
    setup = "mad.wide.u32 %at, %lane, 48, %data; setp.lt.u32 %p, %lane, 11;"
    for cache, size in ("ca", 4), ("ca", 8), ("ca", 16), ("cg", 16):
        for name, limit in ("whole", ""), ("partial", ", %r4"), ("ignored", ", %p"):
            body = f"""{setup} rem.u32 %r4, %lane, {size + 1};
                cp.async.{cache}.shared.global [%mine], [%at], {size}{limit}; cp.async.wait_all;"""
            _add(f"cp.async.{cache} {size} {name}", body)
    body = f"""{setup} cp.async.cg.shared.global [%mine], [%at], 16;
        cp.async.mbarrier.arrive.shared.b64 [%bar]; bar.warp.sync -1;
        @%first mbarrier.complete_tx.shared.b64 [%bar], 16;"""
    _add("cp.async.mbarrier.arrive", body, 16)


def _matrix_moves():
    setup = "mul.lo.u32 %r4, %lane, 13; and.b32 %r4, %r4, 63; mad.lo.u32 %r4, %r4, 16, %tile;"
    keep = "mad.wide.u32 %at, %lane, 16, %data; st.global.v4.b32 [%at], {%r0, %r1, %r2, %r3};"
    for form in expand("m8n8.<x1|x2|x4><|.trans>.shared.b16"):
        registers = "{" + ", ".join(f"%r{i}" for i in range(int(form[6]))) + "}"
        _add(f"ldmatrix.{form}", f"{setup} ldmatrix.sync.aligned.{form} {registers}, [%r4]; {keep}")
        _add(f"stmatrix.{form}", f"{setup} stmatrix.sync.aligned.{form} [%r4], {registers};")
    _add("movmatrix", f"movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r1; {keep}")


_tiled_copies()
_map_built_by_the_kernel()
_bulk_copies()
_thread_copies()
_matrix_moves()
