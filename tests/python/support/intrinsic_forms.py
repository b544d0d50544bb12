"""Candidate forms of every intrinsic, legal or not, each beside its spelling in the PTX ISA.

Which of them are legal is for ptxas to say, so nothing here knows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import tvm
from tvm.script import tirx as T

TYPES = {
    "int32": "s32",
    "uint32": "u32",
    "int64": "s64",
    "uint64": "u64",
    "float32": "f32",
    "float64": "f64",
    "float16": "f16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}
OPS = ("add", "min", "max", "and", "or", "xor", "inc", "dec")
SEMS = ("relaxed", "acquire", "release", "acq_rel")
SCOPES = ("cta", "cluster", "gpu", "sys")


@dataclass(frozen=True)
class Form:
    """``operands`` are PTX, with registers named by width: h, r, l and q, and p for predicates."""

    opcode: str
    operands: str
    call: Callable

    def __repr__(self):
        return self.opcode


def join(*parts):
    return ".".join(part for part in parts if part)


def braces(register, count):
    return "{" + ", ".join(f"{register}{i}" for i in range(count)) + "}"


def data(op, dtype, count):
    """The ``.vec.type`` and the operand of ``count`` elements. Narrow ones pack into words."""
    bits, name = tvm.DataType(dtype).bits, TYPES[dtype]
    if op in ("and", "or", "xor") and "int" in dtype:
        name = f"b{bits}"
    if bits < 32 <= bits * count:
        name, count, bits = f"{name}x{32 // bits}", count * bits // 32, 32
    register = {8: "h", 16: "h", 32: "r", 64: "l"}[bits]
    return (f"v{count}.{name}", braces(register, count)) if count > 1 else (name, f"{register}0")


def atomic(name, op, dtype, count, sem="relaxed", scope="gpu", space="global"):
    form, operand = data(op, dtype, count)
    if op in ("min", "max") and form.endswith("f16x2") and count == 2:
        form, operand = f"v2.{TYPES[dtype]}", braces("h", 2)
    window = "shared::cluster" if (space, scope) == ("shared", "cluster") else space
    opcode = join(name, sem, scope, window, op, "noftz" * ("f16" in form), form)

    def call(o):
        args = o.ptr(dtype, space), o.regs(dtype, count)
        if name == "red":
            return T.ptx.red(*args, op=op, sem=sem, scope=scope)
        return T.ptx.atom(o.regs(dtype, count), *args, op=op, sem=sem, scope=scope)

    return Form(opcode, f"{operand}, " * (name == "atom") + f"[l7], {operand}", call)


def swap(op, dtype, count):
    bits = tvm.DataType(dtype).bits * count
    register = {8: "h", 16: "h", 32: "r", 64: "l", 128: "q"}[bits] + "0"

    def call(o):
        regs = o.regs(dtype, count)
        return T.ptx.atom(regs, o.ptr(dtype), regs, op=op, compare=regs if op == "cas" else None)

    operands = f"{register}, [l7], {register}" + f", {register}" * (op == "cas")
    return Form(f"atom.relaxed.gpu.global.{op}.b{bits}", operands, call)


def red_forms():
    for name, op, dtype in product(("red", "atom"), OPS, TYPES):
        for count in (1, 2, 4, 8, 16):
            yield atomic(name, op, dtype, count)
        for count in (1, 4):
            yield atomic(name, op, dtype, count, space="shared")
    for name, sem, scope, space in product(("red", "atom"), SEMS, SCOPES, ("global", "shared")):
        yield atomic(name, "add", "uint32", 1, sem, scope, space)
    for op, dtype in product(("cas", "exch"), ("uint8", "int16", *list(TYPES)[:8])):
        yield swap(op, dtype, 1)
        yield swap(op, dtype, 2)
    for dtype, count, form in (
        ("float16", 8, "v4.b32"),
        ("float32", 2, "v2.b32"),
        ("float64", 2, "v2.b64"),
        ("float8_e4m3fn", 4, "b32"),
        ("bfloat16", 1, "b16"),
        ("uint8", 3, "b8"),
    ):
        yield Form(
            f"ld.volatile.global.{form}",
            "",
            lambda o, d=dtype, n=count: T.ptx.ld_bypass(o.regs(d, n), o.ptr(d)),
        )


def multimem(name, op, dtype, count, sem="relaxed", scope="sys", acc=None):
    form, operand = data(op, dtype, count)
    default = {"float16": "f32", "bfloat16": "f32"}.get(dtype, "f16" * ("float8" in dtype))
    spelled = acc or default * (op == "add" and name == "ld_reduce")
    qualifier = f"acc::{spelled}" * (spelled not in ("", TYPES[dtype]))

    def call(o):
        ptr, regs = o.ptr(dtype), o.regs(dtype, count)
        if name == "red":
            return T.ptx.multimem.red(ptr, regs, op=op, sem=sem, scope=scope)
        return T.ptx.multimem.ld_reduce(regs, ptr, op=op, sem=sem, scope=scope, acc=acc)

    operands = f"[l7], {operand}" if name == "red" else f"{operand}, [l7]"
    return Form(join("multimem", name, sem, scope, "global", op, qualifier, form), operands, call)


def multimem_store(dtype, count, form, sem="relaxed", scope="sys"):
    return Form(
        join("multimem.st", sem, scope, "global", form),
        "[l7], r0",
        lambda o: T.ptx.multimem.st(o.ptr(dtype), o.regs(dtype, count), sem=sem, scope=scope),
    )


def multimem_forms():
    for name, op, dtype, count in product(("ld_reduce", "red"), OPS[:6], TYPES, (1, 2, 4, 8, 16)):
        yield multimem(name, op, dtype, count)
    for op, dtype, acc in product(("add", "max"), ("float16", "float8_e5m2"), ("f16", "f32")):
        yield multimem("ld_reduce", op, dtype, 8, acc=acc)
    for sem, scope in [*product((*SEMS, "weak"), SCOPES), ("weak", None)]:
        yield multimem("ld_reduce", "add", "uint32", 1, sem, scope)
        yield multimem("red", "add", "uint32", 1, sem, scope)
        yield multimem_store("uint32", 1, "b32", sem, scope)
    for dtype in (*TYPES, "int16", "uint8"):
        yield multimem_store(dtype, 128 // tvm.DataType(dtype).bits, "v4.f32")
    yield multimem_store("float16", 4, "v2.f32")
    yield multimem_store("float64", 1, "f64")
    yield multimem_store("int64", 1, "b64")


def mbarrier_forms():
    m = T.ptx.mbarrier
    yield Form("mbarrier.init.shared.b64", "[r7], 1", lambda o: m.init(o.bar, 1))
    yield Form("mbarrier.inval.shared.b64", "[r7]", lambda o: m.inval(o.bar))
    yield Form(
        "mbarrier.arrive.noComplete.shared.b64",
        "_, [r7], 2",
        lambda o: m.arrive.no_complete(o.bar, 2),
    )
    orderings = [("", ""), *product(SEMS[:3], ("cta", "cluster", "gpu"))]
    for (sem, scope), remote in product(orderings, (None, 1)):
        rest = join(sem, scope, "shared::cluster" if remote else "shared", "b64")
        kw = {"sem": sem, "scope": scope, "remote": remote}
        for opcode, operands, call in (
            ("arrive", "_, [r7]", lambda o, kw=kw: m.arrive(o.bar, pred=o.u32, **kw)),
            ("arrive", "_, [r7], 2", lambda o, kw=kw: m.arrive(o.bar, count=2, **kw)),
            (
                "arrive.expect_tx",
                "_, [r7], 16",
                lambda o, kw=kw: m.arrive.expect_tx(o.bar, 16, **kw),
            ),
            ("expect_tx", "[r7], 16", lambda o, kw=kw: m.expect_tx(o.bar, 16, **kw)),
        ):
            yield Form(f"mbarrier.{opcode}.{rest}", operands, call)
    for sem, scope in orderings:
        yield Form(
            join("mbarrier.test_wait.parity", sem, scope, "shared::cta.b64"),
            "p0, [r7], 0",
            lambda o, sem=sem, scope=scope: m.test_wait(o.u32, o.bar, 0, sem=sem, scope=scope),
        )
    yield Form(
        "mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64",
        "[r7], 16",
        lambda o: m.complete_tx(o.bar, 16, remote=o.u32),
    )
    for modifiers, call in (
        ("acquire.cta", lambda o: m.try_wait(o.bar, 0)),
        ("acquire.cluster", lambda o: m.try_wait_acquire_cluster(o.bar, 1)),
        ("acquire.cluster", lambda o: m.wait(o.u32, 1, scope="cluster")),
        ("", lambda o: m.try_wait_once(o.bar, 0, 100)),
    ):
        opcode = join("mbarrier.try_wait.parity", modifiers, "shared::cta.b64")
        yield Form(opcode, "p0, [r7], 0", call)
    yield Form("_wait.parity", "", lambda o: m.wait(o.bar, o.u32, o.u32 > 1))


def barrier_forms():
    for sem, scope in product(("sc", *SEMS[1:]), SCOPES):
        yield Form(f"fence.{sem}.{scope}", "", lambda o, a=(sem, scope): T.ptx.fence(*a))
    for space in ("", "global", "shared::cta", "shared::cluster", "local"):
        yield Form(
            join("fence.proxy.async", space), "", lambda o, s=space: T.ptx.fence.proxy_async(s)
        )
    yield Form("fence.proxy.alias", "", lambda o: T.ptx.fence.proxy_alias())
    for sem, scope in product(SEMS[1:], SCOPES):
        for operands in ("", "[l7], 128"):
            yield Form(
                f"fence.proxy.tensormap::generic.{sem}.{scope}",
                operands,
                lambda o, a=(sem, scope), named=operands: T.ptx.fence.proxy_tensormap(
                    *a, o.word if named else None
                ),
            )
    yield Form("fence.mbarrier_init.release.cluster", "", lambda o: T.ptx.fence.mbarrier_init())
    cluster = T.ptx.barrier.cluster
    for sem in ("release", "relaxed", "acquire"):
        yield Form(f"barrier.cluster.arrive.{sem}.aligned", "", lambda o, s=sem: cluster.arrive(s))
    yield Form("barrier.cluster.wait.acquire", "", lambda o: cluster.wait(True, aligned=False))
    yield Form("elect.sync", "_|p0, 0xffffffff", lambda o: T.ptx.elect_sync())
    yield Form("mapa.u64", "l0, l7, 1", lambda o: T.ptx.map_shared_rank(o.bar, 1))


def semaphore_forms():
    s = T.ptx.semaphore
    groups = ("cta", "warp", "thread", (1, 64))
    for (scope, group), (dtype, bits) in product(
        zip(SCOPES, groups, strict=True), (("int32", 32), ("uint64", 64))
    ):
        r, kw = "r0" if bits == 32 else "l0", {"scope": scope, "group": group}

        def form(opcode, operands, call, dtype=dtype, kw=kw):
            return Form(opcode, operands, lambda o: call(o.local[dtype][0], o.ptr(dtype), kw))

        where = f"{scope}.global"
        yield form(
            f"ld.acquire.{where}.b{bits}", f"{r}, [l7]", lambda x, p, k: s.acquire(x, p, **k)
        )
        yield form(f"ld.relaxed.{where}.b{bits}", f"{r}, [l7]", lambda x, p, k: s.wait(p, x, **k))
        yield form(
            f"st.release.{where}.b{bits}", f"[l7], {r}", lambda x, p, k: s.release(p, x, **k)
        )
        yield form(f"red.release.{where}.add.u{bits}", "[l7], 1", lambda x, p, k: s.signal(p, **k))
        yield form(
            f"atom.acquire.{where}.cas.b{bits}",
            f"{r}, [l7], 1, 0",
            lambda x, p, k: s.wait_and_reset(p, x, **k),
        )


def transfer(name, shape, num, packed):
    count = num * {"16x128b": 2, "16x256b": 4}.get(shape, 1)
    keyword = "pack" if name == "ld" else "unpack"
    where = "[r7]" + ", 1" * (shape == "16x32bx2")
    return Form(
        join("tcgen05", name, "sync.aligned", shape, f"x{num}", f"{keyword}::16b" * packed, "b32"),
        f"{braces('r', count)}, {where}" if name == "ld" else f"{where}, {braces('r', count)}",
        lambda o: getattr(T.ptx.tcgen05, name)(
            o.u32,
            o.regs("uint32", min(count, 128)),
            shape=shape,
            num=num,
            col=8,
            **{keyword: packed},
        ),
    )


def mma(group, kind, dtypes, sparse, a_tmem, stationary=False, scale=0):
    d, a, *scales = dtypes
    kw = {"d_dtype": d, "a_dtype": a, "b_dtype": a, "use_a_tmem": a_tmem, "cta_group": group}
    t = T.ptx.tcgen05.mma.sp if sparse else T.ptx.tcgen05.mma

    def call(o):
        head, meta = (o.u32, o.u32 if a_tmem else o.u64, o.u64), [o.u32] * sparse
        if scales:
            sf = {"sfa_dtype": scales[0], "sfb_dtype": scales[0]}
            return t.block_scale(*head, o.u32, o.u32, *meta, o.u32, **kw, **sf)
        extra = {} if sparse else {"weight_stationary": stationary, "pred": o.u32 == 0}
        return t(*head, *meta, o.u32, **kw, **extra, enable_input_d=o.u32, scale_input_d=scale)

    operands = ["[r0]", "[r1]" if a_tmem else "l0", "l1", *["[r2]"] * sparse, "r3"]
    operands += ["[r4]", "[r5]"] if scales else [braces("r", 4 * group)] * (not stationary)
    operands += ["p0", *[str(scale)] * bool(scale)]
    variant = "sp" * sparse + "ws" * stationary
    opcode = join("tcgen05.mma", variant, f"cta_group::{group}", f"kind::{kind}")
    return Form(join(opcode, "block_scale" * bool(scales)), ", ".join(operands), call)


def tcgen05_forms(group):
    t, g = T.ptx.tcgen05, f"cta_group::{group}"
    for n in (0, 32, 48, 64, 128, 256, 512, 1024):
        opcode = f"tcgen05.alloc.{g}.sync.aligned.shared::cta.b32"
        yield Form(opcode, f"[r7], {n}", lambda o, n=n: t.alloc(o.bar, n, group))
        opcode = f"tcgen05.dealloc.{g}.sync.aligned.b32"
        yield Form(opcode, f"r7, {n}", lambda o, n=n: t.dealloc(o.u32, n, group))
    commit = f"tcgen05.commit.{g}.mbarrier::arrive::one.shared::cluster"
    yield Form(f"{commit}.b64", "[r7]", lambda o: t.commit(o.bar, group, pred=o.u32))
    yield Form(f"{commit}.multicast::cluster.b64", "[r7], h0", lambda o: t.commit(o.bar, group, 3))
    yield Form(f"tcgen05.shift.{g}.down", "[r7]", lambda o: t.shift(o.u32, group))
    opcode = f"tcgen05.relinquish_alloc_permit.{g}.sync.aligned"
    yield Form(opcode, "", lambda o: t.relinquish_alloc_permit(group))
    for shape, multicast, decompress in product(
        ("128x256b", "128x128b", "4x256b", "64x128b", "32x128b"),
        ("", "warpx2::02_13", "warpx2::01_23", "warpx4"),
        ("", "b8x16.b4x16_p64", "b8x16.b6x16_p32"),
    ):
        kw = {"shape": shape, "multicast": multicast, "decompress": decompress, "cta_group": group}
        opcode = join("tcgen05.cp", g, shape, multicast, decompress)
        yield Form(opcode, "[r7], l0", lambda o, kw=kw: t.cp(o.u32, o.u64, **kw))
    for sparse, a_tmem in product((False, True), repeat=2):
        for kind, *dtypes in (
            ("f16", "float32", "bfloat16"),
            ("tf32", "float32", "tf32"),
            ("f8f6f4", "float16", "float6_e3m2fn"),
            ("i8", "int32", "int8"),
        ):
            yield mma(group, kind, dtypes, sparse, a_tmem)
            yield mma(group, kind, dtypes, sparse, a_tmem, scale=3)
            if not sparse:
                yield mma(group, kind, dtypes, sparse, a_tmem, stationary=True)
        for kind, *dtypes in (
            ("mxf8f6f4", "float32", "float8_e5m2", "float8_e8m0fnu"),
            ("mxf4", "float32", "float4_e2m1fn", "float8_e8m0fnu"),
            ("mxf4nvf4", "float32", "float4_e2m1fn", "float8_e4m3fn"),
        ):
            yield mma(group, kind, dtypes, sparse, a_tmem)


def transfer_forms():
    t = T.ptx.tcgen05
    shapes = ("32x32b", "16x32bx2", "16x64b", "16x128b", "16x256b")
    for name, shape, num in product(("ld", "st"), shapes, (1, 2, 3, 4, 8, 16, 32, 64, 128)):
        yield transfer(name, shape, num, False)
        yield transfer(name, shape, num, True)
    yield Form("tcgen05.wait::ld.sync.aligned", "", lambda o: t.wait.ld())
    yield Form("tcgen05.wait::st.sync.aligned", "", lambda o: t.wait.st())
    yield Form("tcgen05.fence::before_thread_sync", "", lambda o: t.fence.before_thread_sync())
    yield Form("tcgen05.fence::after_thread_sync", "", lambda o: t.fence.after_thread_sync())


FAMILIES = {
    "red": list(red_forms()),
    "multimem": list(multimem_forms()),
    "mbarrier": [*mbarrier_forms(), *barrier_forms(), *semaphore_forms()],
    "tcgen05": [*tcgen05_forms(1), *transfer_forms()],
    "tcgen05 pair": list(tcgen05_forms(2)),
}
