"""Candidate forms of the copies, wgmma and the typed accesses, as in ``intrinsic_forms``."""

from functools import partial
from itertools import product

from tvm.script import tirx as T

from .intrinsic_forms import OPS, SCOPES, SEMS, Form, braces, join

P = T.ptx
TX = "mbarrier::complete_tx::bytes"
HINTS = {"": "", "evict_first": "L2::cache_hint"}


def tile(o):
    return o.ptr("uint32", "shared")


def form(opcode, operands, call, *args, **options):
    """``args`` that are functions are given the scaffold's operands."""

    def trace(o):
        def given(value):
            return value(o) if callable(value) else value

        return call(*map(given, args), **{name: given(value) for name, value in options.items()})

    return Form(opcode, operands + ", l1" * ("cache_hint" in opcode), trace)


def word(o):
    return o.word


def bar(o):
    return o.bar


def u32(o):
    return o.u32


def u64(o):
    return o.u64


def cp_async_forms():
    for size, hint, ahead in product((2, 4, 8, 16, 32), HINTS, (-1, 32, 64, 128, 256)):
        level = "cg" if size == 16 else "ca"
        opcode = join(
            "cp.async", level, "shared.global", HINTS[hint], f"L2::{ahead}B" * (ahead > 0)
        )
        copy = partial(P.cp_async, cache_hint=hint, prefetch_size=ahead)
        yield form(opcode, f"[r7], [l7], {size}", copy, tile, word, size)
    opcode = "cp.async.cg.shared.global"
    for fill in ("", "zero"):
        yield form(
            opcode, "[r7], [l7], 16", P.cp_async, tile, word, 16, predicate=u32, fill_mode=fill
        )
    yield form(opcode, "[r7], [l7], 16", P.cp_async.legacy, "float16", tile, 8, word, u32, 16)
    yield form("cp.async.commit_group", "", P.cp_async.commit_group)
    yield form("cp.async.wait_group", "2", P.cp_async.wait_group, 2)
    arrive = P.cp_async.mbarrier.arrive
    yield form("cp.async.mbarrier.arrive.shared.b64", "[r7]", arrive, bar)
    yield form("cp.async.mbarrier.arrive.noinc.shared::cta.b64", "[r7]", arrive.noinc, bar)


def bulk_forms():
    for (hint, cached), size in product(HINTS.items(), (16, 24)):
        load, operands = (tile, word, size, bar), f"[r7], [l7], {size}, [r6]"
        opcode = join("cp.async.bulk.shared::cta.global", TX, cached)
        yield form(opcode, operands, P.cp_async_bulk_g2s_cta, *load, cache_hint=hint, pred=u32)
        for on in (False, True):
            yield form(
                join("cp.async.bulk.shared::cluster.global", TX, "multicast::cluster" * on, cached),
                operands + ", h0" * on,
                partial(
                    P.cp_async_bulk_g2s_cluster, cache_hint=hint, multicast=on, cta_mask=3 * on
                ),
                *load,
            )
        opcode = join("cp.async.bulk.global.shared::cta.bulk_group", cached)
        yield form(
            opcode, f"[l7], [r7], {size}", P.cp_async_bulk_s2g, word, tile, size, cache_hint=hint
        )
    opcode = "cp.async.bulk.global.shared::cta.bulk_group.cp_mask"
    yield form(
        opcode,
        "[l7], [r7], 16, h0",
        P.cp_async_bulk_s2g,
        word,
        tile,
        16,
        cp_mask=True,
        byte_mask=u32,
    )
    for call in (P.cp_async_bulk_s2s_cluster, P.cp_async.bulk.s2c):
        opcode = f"cp.async.bulk.shared::cluster.shared::cta.{TX}"
        yield form(opcode, "[r7], [r6], 16, [r5]", call, u64, tile, 16, u64)
    yield form("cp.async.bulk.commit_group", "", P.cp_async.bulk.commit_group)
    yield form("cp.async.bulk.wait_group.read", "1", P.cp_async.bulk.wait_group, 1)
    yield form("cp.async.bulk.wait_group", "0", P.cp_async.bulk.wait_group, read=False)
    yield form("st.bulk.weak.shared::cta", "[r7], 64, 0", P.st_bulk, tile, 64, weak=True)


def tensor_forms():
    t = P.cp_async.bulk.tensor
    for dim, (hint, cached) in product(range(1, 7), HINTS.items()):
        at, box = [u32] * dim, f"[l7, {braces('r', dim)}]"
        for gather, group in product((False, True), (1, 2)):
            coords = [u32] * 5 if gather else at
            operands = f"[r7], [l7, {braces('r', len(coords))}], [r6]"
            mode = {"load_mode": "tile_gather4" if gather else "tile"}
            for space, mask in (("cta", None), ("cluster", 0), ("cluster", 3)):
                stem = f"cp.async.bulk.tensor.{dim}d.shared::{space}.global"
                rest = "multicast::cluster" * bool(mask), "cta_group::2" * (group == 2), cached
                yield form(
                    join(stem, "tile::gather4" * gather, TX, *rest),
                    operands + ", h0" * bool(mask),
                    partial(t.g2s_cta if mask is None else t.g2s_cluster, **mode),
                    *(dim, tile, bar, word, *[mask] * (mask is not None), group, hint, *coords),
                )
        opcode = join(f"cp.async.bulk.tensor.{dim}d.global.shared::cta.tile.bulk_group", cached)
        yield form(opcode, f"{box}, [r7]", t.s2g, dim, tile, word, hint, *at)
        opcode = join(f"cp.async.bulk.prefetch.tensor.{dim}d.L2.global.tile", cached)
        yield form(opcode, box, t.prefetch, dim, word, hint, *at)
    for op in (*OPS, "exch"):
        opcode = f"cp.reduce.async.bulk.tensor.1d.global.shared::cta.{op}.tile.bulk_group"
        yield form(opcode, "[l7, {r0}], [r7]", t.s2g_reduce, 1, tile, word, "", op, -1)
    yield form("prefetch.tensormap", "[l7]", P.prefetch_tensormap, word)


def control_forms():
    stem = f"clusterlaunchcontrol.try_cancel.async.shared::cta.{TX}"
    for on in (False, True):
        opcode = join(stem, "multicast::cluster::all" * on, "b128")
        yield form(opcode, "[r7], [r6]", P.clc_try_cancel, tile, bar, multicast=on)
        opcode = "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128"
        yield form(opcode, "p0, q0", P.clc_query_cancel, tile, use_ld_acquire=on)
    for inc, count in ((False, 16), (False, 24), (False, 36), (True, 256), (True, 264)):
        opcode = f"setmaxnreg.{'inc' if inc else 'dec'}.sync.aligned.u32"
        yield form(opcode, str(count), P.setmaxnreg, inc, count)
    for opcode, call in (
        ("bar.sync", P.bar.sync),
        ("bar.arrive", P.bar.arrive),
        ("barrier.sync", P.barrier.sync),
    ):
        yield form(opcode, "r0, 64", call, lambda o: o.local["int32"][0], 64)
    for sem, scope in [("", ""), *product(SEMS[:3], SCOPES[:3])]:
        opcode = join("mbarrier.test_wait.parity", sem, scope, "shared::cta.b64")
        yield form(opcode, "p0, [r7], 0", P.mbarrier_test_wait_parity, bar, 0, sem=sem, scope=scope)
    for trans, num in product((False, True), (1, 2, 3, 4)):
        regs = [lambda o, i=i: o.local["float16"].ptr_to([4 * i]) for i in range(num)]
        rest, listed = join(f"x{num}", "trans" * trans, "shared"), braces("r", num)
        opcode = f"ldmatrix.sync.aligned.m8n8.{rest}.b16"
        yield form(opcode, f"{listed}, [r7]", P.ldmatrix, trans, num, ".b16", tile, *regs)
        for shape, element in product(("m8n8", "m16n8"), (".b16", ".b8")):
            opcode = f"stmatrix.sync.aligned.{shape}.{rest}{element}"
            yield form(
                opcode, f"[r7], {listed}", P.stmatrix, trans, num, element, tile, *regs, shape=shape
            )


def wgmma(in_dtype, out_dtype, shape, *, in_registers=False, trans=False, scale=1):
    names = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "int32": "s32"}
    names |= {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "int8": "s8", "uint8": "u8"}
    (m, n, k), a, d = shape, names.get(in_dtype, in_dtype), names[out_dtype]
    operands = [braces("r", n // 4 if d == "f16" else n // 2)]
    operands += ["{r200, r201, r202, r203}" if in_registers else "l0", "l1", "p0"]
    operands += [str(scale), "1"] * (d != "s32" or scale != 1)
    operands += ["0"] * (not in_registers) + [str(int(trans))] if "f16" in a or trans else []
    return form(
        f"wgmma.mma_async.sync.aligned.m{m}n{n}k{k}.{d}.{a}.{a}",
        ", ".join(operands),
        P.wgmma.mma_async.rs if in_registers else P.wgmma.mma_async.ss,
        *(u64, (lambda o: o.local["uint32"][200:204]) if in_registers else u64),
        lambda o: o.regs(out_dtype, n // 2),
        **{"M": m, "N": n, "K": k, "in_dtype": in_dtype, "out_dtype": out_dtype},
        **{"transA": False, "transB": trans, "scaleA": scale, "scaleB": 1.0, "scaleD": u32},
    )


def wgmma_forms():
    depths = {"float16": 16, "bfloat16": 16, "tf32": 8}
    depths |= dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "int8", "uint8"), 32)
    for (dtype, k), out in product(depths.items(), ("float32", "float16", "int32")):
        for shape in ((64, 8, k), (64, 12, k), (64, 40, k), (64, 8, 2 * k), (128, 8, k)):
            yield wgmma(dtype, out, shape)
        yield wgmma(dtype, out, (64, 16, k), in_registers=True)
        yield wgmma(dtype, out, (64, 16, k), trans=True)
        yield wgmma(dtype, out, (64, 16, k), scale=-1)
    yield wgmma("float16", "float32", (64, 256, 16))
    yield wgmma("float16", "float32", (64, 264, 16))
    yield wgmma("float16", "float32", (64, 8, 16), scale=2)
    yield form("wgmma.fence.sync.aligned", "", P.wgmma.fence)
    yield form("wgmma.commit_group.sync.aligned", "", P.wgmma.commit_group)
    yield form("wgmma.wait_group.sync.aligned", "1", P.wgmma.wait_group, 1)


TYPES = {"b8": "uint8", "s16": "int16", "u32": "uint32", "s32": "int32", "b32": "uint32"}
TYPES |= {"u64": "uint64", "s64": "int64", "b64": "uint64", "f32": "float32", "f64": "float64"}


def register(ptx_type):
    return {"8": "h", "16": "h", "32": "r", "64": "l"}[ptx_type[1:]]


def access(sem, ptx_type, vec="", space="global", scope="gpu", **caching):
    """A load and a store. ``caching`` gives each option's value and its spelling."""
    dtype, count = TYPES[ptx_type], int(vec[1:] or 1)
    data = braces(register(ptx_type), count) if vec else f"{register(ptx_type)}0"
    pointer, at = (word, "[l7]") if space == "global" else (tile, "[r7]")
    options = {"space": space, **{name: value for name, (value, _) in caching.items()}}
    options |= {"scope": scope} if sem not in ("", "volatile") else {}
    rest = (options.get("scope"), space, *(text for _, text in caching.values()), vec, ptx_type)

    def local(o):
        return o.local[dtype].ptr_to([0])

    load = partial(getattr(P, join("ld", sem).replace(".", "_")), **options)
    opcode, operands = join("ld", sem, *rest), f"{data}, {at}"
    yield form(opcode, operands, load, pointer, dtype, ptx_type, vec=vec, dst=local)
    if not vec:
        yield form(opcode, operands, load, pointer, dtype, ptx_type)
    if "prefetch_size" not in caching:
        sem = sem.replace("acquire", "release")
        store = partial(getattr(P, join("st", sem).replace(".", "_")), ptx_type=ptx_type, **options)
        opcode, operands = join("st", sem, *rest), f"{at}, {data}"
        yield form(opcode, operands, store, pointer, vec=vec, src=local)
        yield form(opcode, operands, store, pointer, *[1] * count, vec=vec)


def access_forms():
    for ptx_type, vec in product(("b8", "s16", "u32", "s64", "f32", "f64"), ("", "v2", "v4", "v8")):
        if not (vec == "v8" and ptx_type in ("b8", "s16")):  # The ISA has no such form.
            yield from access("acquire", ptx_type, vec)
    for sem, space in product(("", "volatile", "relaxed"), ("global", "shared", "shared::cluster")):
        yield from access(sem, "u32", space=space)
        yield from access(sem, "u32", space=space, prefetch_size=("L2::128B",) * 2)
        if sem != "volatile":
            yield from access(sem, "u32", space=space, l1_evict=("L1::no_allocate",) * 2)
            yield from access(sem, "u32", space=space, cache_hint=("evict_last", "L2::cache_hint"))
    for scope in SCOPES:
        yield from access("acquire", "u32", scope=scope)
    for vec in ("", "v8"):
        yield from access("relaxed", "f32", vec, l2_evict=("L2::evict_first",) * 2)
    yield from access("", "u32", cop=("cs", "cs"))
    yield form("ld.global.cs.nc.f32", "r0, [l7]", P.ld_global_nc, word, "float32", "f32", cop="cs")
    yield form("ld.acquire.gpu.global.u32", "r0, [l7]", P.ld_global_acquire, u32, word)
    mmio = "mmio.relaxed.sys.global.u32"
    yield form(f"ld.{mmio}", "r0, [l7]", P.ld_mmio, word, "uint32", "u32", sem="relaxed")
    yield form(f"st.{mmio}", "[l7], r0", P.st_mmio, word, 1, sem="relaxed", ptx_type="u32")
    cases = [(op, ptx_type, "", "") for op, ptx_type in product((*OPS, "exch"), list(TYPES)[2:])]
    cases += [("add", "u32", sem, scope) for sem, scope in product(SEMS, SCOPES)]
    for op, ptx_type, sem, scope in cases:
        rest, value = join(sem, scope, "global", op, ptx_type), f"{register(ptx_type)}0"
        options = {"op": op, "ptx_type": ptx_type, "sem": sem, "scope": scope}
        yield form(f"red.{rest}", f"[l7], {value}", P.red_scalar, word, 1, **options)
        yield form(f"atom.{rest}", f"{value}, [l7], {value}", P.atom_scalar, word, 1, **options)


FAMILIES = {
    "copy": [*cp_async_forms(), *bulk_forms(), *tensor_forms(), *control_forms()],
    "wgmma": list(wgmma_forms()),
    "access": list(access_forms()),
}
