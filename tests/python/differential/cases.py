"""The simulator's sm_90 instructions, but for copies and matrices, in their forms and by family."""

from .harness import forms, snippets
from .operands import width

INT = "<u16|s16|u32|s32|u64|s64>"
WORD = "<u32|s32|u64|s64>"
BITS = "<b16|b32|b64>"
HALF, BFLOAT = "<f16|f16x2>", "<bf16|bf16x2>"
ROUND, INTEGRAL = "<rn|rz|rm|rp>", "<rni|rzi|rmi|rpi>"
FLOAT_TEST = "<eq|ne|lt|le|gt|ge|equ|neu|ltu|leu|gtu|geu|num|nan>"
INTEGERS = "u8 s8 u16 s16 u32 s32 u64 s64".split()


def _integer():
    yield from forms(f"<add|sub|mul.lo|mul.hi|div|rem|min|max>.{INT}", "T = T T")
    yield from forms("<add.sat|sub.sat|min.relu|max.relu>.s32", "T = T T")
    yield from forms("<add|min|max>.<u16x2|s16x2>", "T = T T")
    yield from forms("<min|max>.relu.s16x2", "T = T T")
    yield from forms(f"<mad.lo|mad.hi|sad>.{INT}", "T = T T T")
    yield from forms("<mad|mad24>.hi.sat.s32", "T = T T T")
    for narrow, wide in ("<u16|s16>", "b32"), ("<u32|s32>", "b64"):
        yield from forms(f"mul.wide.{narrow}", f"{wide} = T T")
        yield from forms(f"mad.wide.{narrow}", f"{wide} = T T {wide}")
    yield from forms("mul24.<lo|hi>.<u32|s32>", "T = T T")
    yield from forms("mad24.<lo|hi>.<u32|s32>", "T = T T T")
    yield from forms("<abs|neg>.<s16|s32|s64>", "T = T")
    yield from forms("<dp4a|dp2a.lo|dp2a.hi>.<u32|s32>.<u32|s32>", "T = T T T")
    for chain in (
        "<add|sub>.cc.T %d, %a, %b; <addc|subc>.T %e, %c, %f;",
        "add.cc.T %d, %a, %b; addc.cc.T %d, %c, %f; addc.T %e, %d, 0;",
        "sub.cc.T %d, %a, %b; subc.cc.T %d, %c, %f; subc.T %e, %d, 0;",
        "mad.<lo|hi>.cc.T %d, %a, %b, %c; madc.<lo|hi>.T %e, %a, %b, %f;",
        "add.cc.T %d, %c, %f; madc.<lo|hi>.cc.T %d, %a, %b, %c; addc.T %e, 0, 0;",
    ):
        yield from snippets(chain, "T T = T T T T", "u32 s32 u64 s64")


def _bitwise():
    yield from forms("<and|or|xor>.<pred|b16|b32|b64>", "T = T T")
    yield from forms("not.<pred|b16|b32|b64>", "T = T")
    yield from forms(f"cnot.{BITS}", "T = T")
    yield from forms(f"<shl|shr>.{BITS}", "T = T count")
    yield from forms(f"shr.{INT}", "T = T count")
    yield from forms("shf.<l|r>.<wrap|clamp>.b32", "T = T T count")
    yield from forms("bmsk.<wrap|clamp>.b32", "T = count count")
    yield from forms("szext.<wrap|clamp>.<u32|s32>", "T = T count")
    yield from forms("bfe.<u32|s32>", "T = T count count")
    yield from forms("bfi.b32", "T = T T count count")
    # The ISA restricts positions and lengths to a byte.
    limit = "and.b32 %c, %c, 255; and.b32 %f, %f, 255;"
    yield from snippets(limit + " bfe.T %d, %a, %c, %f;", "T = T T count count", "u64 s64")
    yield from snippets(limit + " bfi.T %d, %a, %b, %c, %f;", "T = T T count count", "b64")
    yield from forms("<popc|clz>.<b32|b64>", "u32 = T")
    yield from forms(f"bfind<|.shiftamt>.{WORD}", "u32 = T")
    yield from forms("brev.<b32|b64>", "T = T")
    yield from snippets(
        "and.b32 %b, %b, 31; rem.s32 %c, %c, 34; <|neg.s32 %c, %c; >fns.b32 %d, %a, %b, %c;",
        "b32 = b32 count count",
    )
    yield from snippets(
        "prmt.b32<|.f4e|.b4e|.rc8|.ecl|.ecr|.rc16> %d, %a, %b, %c;", "b32 = b32 b32 b32"
    )
    yield from snippets(
        "lop3.b32 %d, %a, %b, %c, <0|1|2|4|8|16|32|64|128|0x96|0xE8|0x1A|-86|0x1E8>;",
        "b32 = b32 b32 b32",
    )
    yield from snippets(
        "lop3.<and|or>.b32 %d|%e, %a, %b, %c, 0x80, %f;", "b32 pred = b32 b32 b32 pred"
    )


def _video():
    yield from forms("v<add|sub|avrg|absdiff|min|max><2|4>.<u32.u32.u32|s32.s32.s32>", "T = T T T")
    for code in (
        "v<add|sub|avrg|absdiff|min|max><2|4>.<u32.s32.u32|s32.u32.s32>.<sat|add>",
        "vset<2|4>.<u32.u32|s32.s32|s32.u32>.<eq|ne|lt|le|gt|ge|lt.add>",
    ):
        yield from snippets(code + " %d, %a, %b, %c;", "b32 = b32 b32 b32")


def _float():
    for form in f"{ROUND}<|.ftz><|.sat>.f32", f"{ROUND}.f64":
        yield from forms(f"<add|sub|mul>.{form}", "T = T T")
        yield from forms(f"fma.{form}", "T = T T T")
    yield from forms("<add|sub|mul>.<f32|f64>", "T = T T")
    yield from forms("mad.<rn|rm>.<f32|ftz.sat.f32|f64>", "T = T T T")
    yield from forms(f"div.{ROUND}.<f32|ftz.f32|f64>", "T = T T")
    yield from forms(f"<rcp|sqrt>.{ROUND}.<f32|ftz.f32|f64>", "T = T")
    yield from forms("<abs|neg>.<f32|ftz.f32|f64>", "T = T")
    yield from forms("<min|max><|.ftz><|.NaN><|.xorsign.abs>.f32", "T = T T")
    yield from forms("<min.f64|max.f64|copysign.f32|copysign.f64>", "T = T T")


def _half():
    for form in f"rn<|.ftz><|.sat>.{HALF}", f"rn.{BFLOAT}":
        yield from forms(f"<add|sub|mul>.{form}", "T = T T")
        yield from forms(f"fma.{form}", "T = T T T")
    yield from forms(f"fma.rn.<relu|ftz.relu|oob|oob.relu>.{HALF}", "T = T T T")
    yield from forms(f"fma.rn.<relu|oob|oob.relu>.{BFLOAT}", "T = T T T")
    for flush, types in ("<|.ftz>", HALF), ("", BFLOAT):
        yield from forms(f"<abs|neg>{flush}.{types}", "T = T")
        yield from forms(f"<min|max>{flush}<|.NaN><|.xorsign.abs>.{types}", "T = T T")


def _approximate():
    yield from forms("<rcp|sqrt|rsqrt|sin|cos|lg2|ex2>.approx<|.ftz>.f32", "T = T")
    yield from forms("div.<approx|full><|.ftz>.f32", "T = T T")
    yield from forms("<rcp.approx.ftz|rsqrt.approx.ftz|rsqrt.approx>.f64", "T = T")
    yield from forms("tanh.approx.<f32|f16|f16x2|bf16|bf16x2>", "T = T")
    yield from forms("ex2.approx.<f16|f16x2|ftz.bf16|ftz.bf16x2>", "T = T")


def _compare():
    yield from forms(f"setp.<eq|ne>.{BITS}", "pred pred = T T")
    yield from forms(f"setp.<eq|ne|lt|le|gt|ge>.{INT}", "pred pred = T T")
    yield from forms("setp.<lo|ls|hi|hs>.<u16|u32|u64>", "pred = T T")
    yield from forms(f"setp.{FLOAT_TEST}.<f32|ftz.f32|f64|f16x2|bf16x2>", "pred pred = T T")
    yield from forms("setp.<eq|lt|geu>.<f16|ftz.f16|bf16>", "pred = T T")
    yield from snippets(
        "setp.lt.<and|or|xor>.T %d|%e, %a, %b, <|!>%c;", "pred pred = T T pred", "s32 f32 f16x2"
    )
    yield from forms("set.<eq|lt>.<u32|s32|f32|f16|bf16>.<s16|u32|s64|f32|f64>", "S = T T")
    yield from forms("set.<ltu|ge>.<u16|s16|u32|s32>.<f16|bf16>", "S = T T")
    yield from forms("set.<ltu|ge>.<u32|s32>.<f16x2|bf16x2>", "S = T T")
    for types in "f16.f16", "f16x2.f16x2", "bf16x2.bf16x2", "ftz.f32.f32", "ftz.f16x2.f16x2":
        yield from forms(f"set.ne.{types}", "S = T T")
        yield from forms(f"set.gt.<and|or|xor>.{types}", "S = T T pred")
    yield from forms("selp.<b16|u32|s64|f32|f64>", "T = T T pred")
    yield from forms("slct.<b16|u32|f64>.<s32|f32>", "S = S S T")
    yield from forms("slct.ftz.b32.f32", "S = S S T")
    yield from forms(
        "testp.<finite|infinite|number|notanumber|normal|subnormal>.<f32|f64>", "pred = T"
    )


def _convert_integer():
    for to in INTEGERS:
        for source in INTEGERS:
            yield from forms(f"cvt.{to}.{source}", "S = T")
            # ptxas takes .sat only where the result's range may be too small.
            if (width(to) - (to[0] == "s") < width(source) - (source[0] == "s")) or (
                to[0] + source[0] == "us"
            ):
                yield from forms(f"cvt.sat.{to}.{source}", "S = T")
        yield from forms(f"cvt.{ROUND}.<f16|f32|f64>.{to}", "S = T")
        yield from forms(f"cvt.{INTEGRAL}.{to}.<f16|f32|f64>", "S = T")
        if width(to) > 8:
            yield from forms(f"cvt.{ROUND}.bf16.{to}", "S = T")
            yield from forms(f"cvt.{INTEGRAL}.{to}.bf16", "S = T")
    yield from forms("cvt.<rmi|rpi>.ftz<|.sat>.<s32|u64>.f32", "S = T")
    yield from forms("cvt.rn.sat.<f16|f32|f64>.<s32|u64>", "S = T")
    yield from snippets("cvt.<s8|u8|s16|u16|s32>.<s8|u16|s32> %d, %a;", "T = T", "b32 b64")
    yield from snippets("cvt.<rzi.s8|rzi.u16|rni.s16>.f32 %d, %a;", "T = f32", "b32 b64")
    yield from snippets("cvt.rn.f32.<s8|u8|s16|u16> %d, %a;", "f32 = T", "b32 b64")
    yield from forms("cvt.pack.sat.<u16|s16>.s32", "b32 = T T")
    yield from snippets(
        "cvt.pack.sat.<u2|s2|u4|s4|u8|s8>.s32.b32 %d, %a, %b, %c;", "b32 = s32 count b32"
    )


def _convert_float():
    yield from forms(f"cvt.{ROUND}<|.ftz><|.sat>.<f16.f32|f32.f64>", "S = T")
    yield from forms(f"cvt.{ROUND}.<bf16.f32|ftz.bf16.f32|f16.f64|sat.f16.f64|bf16.f64>", "S = T")
    yield from forms("cvt<|.ftz><|.sat>.<f32.f16|f32.f32|f64.f32>", "S = T")
    yield from forms("cvt<|.sat>.<f16.f16|f64.f16|f64.f64>", "S = T")
    yield from forms("cvt.<f32|ftz.f32|f64|bf16>.bf16", "S = T")
    yield from forms("cvt<|.rn|.rz|.rm|.rp>.<f16.bf16|bf16.f16>", "S = T")
    yield from forms(f"cvt.{INTEGRAL}.<f16.f16|bf16.bf16|f32.f32|ftz.f32.f32|f64.f64>", "S = T")
    yield from forms("cvt.rni.sat.<f16.f16|f32.f32|f64.f64>", "S = T")
    yield from forms("cvt.<rn|rz>.<relu|satfinite|relu.satfinite>.<f16|bf16>.f32", "S = T")
    yield from forms("cvt.<rn|rz><|.relu><|.satfinite>.<f16x2|bf16x2>.f32", "S = T T")
    yield from forms("cvt.<rna|rna.satfinite|rn|rz|rn.relu|rz.relu>.tf32.f32", "S = T")
    yield from forms("cvt.rn.satfinite<|.relu>.<e4m3x2|e5m2x2>.f32", "S = T T")
    yield from forms("cvt.rn.satfinite<|.relu>.<e4m3x2|e5m2x2>.f16x2", "S = T")
    yield from forms("cvt.rn<|.relu>.f16x2.<e4m3x2|e5m2x2>", "S = T")


def _move():
    yield from forms("mov.<pred|b16|u32|s64|f32|f64>", "T = T")
    yield from snippets("@<|!>%b mov.T %d, %a;", "T = T pred", "pred b16 b32 b64")
    yield from snippets("mov.T %d, <-1|0x7F|017|0b101|5U>;", "T =", "b16 s32 u64")
    yield from snippets("add.T %d, %a, <0.1|-1e-3|0d3FB999999999999A>;", "T = T", "f32 f64")
    for whole, half in ("b16", "b8"), ("b32", "b16"), ("b64", "b32"):
        yield from snippets(f"mov.{whole} %d, {{%a, %b}};", f"{whole} = {half} {half}")
        yield from snippets(f"mov.{whole} {{<%d|_>, %e}}, %a;", f"{half} {half} = {whole}")
    for whole, part in ("b32", "b8"), ("b64", "b16"):
        yield from snippets(f"mov.{whole} %d, {{%a, %b, %c, %f}};", f"{whole} = T T T T", part)
        yield from snippets(f"mov.{whole} {{_, %d, _, %e}}, %a;", f"T T = {whole}", part)
    wide = ".reg .b128 %x, %y; mov.b128 %x, {%a, %b};"
    yield from snippets(wide + " mov.b128 %y, %x; mov.b128 {%e, %d}, %y;", "T T = T T", "b64")
    yield from snippets("mov.v2.T {%d, %e}, {%b, %a};", "T T = T T", "b16 b32 b64")
    for space, address in ("global", "%global"), ("shared", "tile"), ("local", "%local"):
        yield from snippets(
            f".reg .b64 %x; cvta.{space}.u64 %x, {address};"
            " isspacep.<global|shared|shared::cluster|local> %d, %x;",
            "pred =",
        )
    for space in "global", "shared", "local":
        at = f"[%{space}]"
        fill = f"st.{space}.v2.b64 {at}, {{%a, %b}};"
        loads = f"{fill} ld.{space}.<s8|u8|s16|b16|s32|u32> %d, [%{space}+4];"
        yield from snippets(loads, "T = b64 b64", "b32 b64")
        vectors = f"{fill} ld.{space}.v4.<s8|u16|s32> {{_, %d, _, %e}}, {at};"
        yield from snippets(vectors, "b32 b32 = b64 b64")
        stores = f"{fill} st.{space}.<b8|u16|s32> [%{space}+4], %c; ld.{space}.b64 %d, {at};"
        yield from snippets(stores, "b64 = b64 b64 b32")
        yield from snippets(
            f"{wide} st.{space}.b128 {at}, %x; ld.{space}.b128 %y, {at}; mov.b128 {{%e, %d}}, %y;",
            "b64 b64 = b64 b64",
        )
    yield from snippets(
        "st<|.weak|.volatile|.relaxed.cta|.release.sys|.cs|.L1::no_allocate>.b32 [%global], %a;"
        " ld<.volatile|.acquire.gpu|.cv.L2::128B>.b32 %d, [%global];",
        "b32 = b32",
    )
    yield from snippets("<ld.global.nc|ld.global.nc.L1::evict_last>.T %d, [%in];", "T =", "b16 b64")
    yield from snippets(
        ".reg .b64 %x; createpolicy.fractional.L2::evict_last.b64 %x, 0.5; prefetch.L2 [%global];"
        " st.L2::cache_hint.b32 [%global], %a, %x; ld.L2::cache_hint.b32 %d, [%global], %x;",
        "b32 = b32",
    )


def _atomic():
    scalars = {
        "<and|or|xor>": "b32 b64",
        "<add|min|max>": "u32 s32 u64",
        "<min|max>": "s64",
        "<inc|dec>": "u32",
        "add": "f32 f64",
        "add.noftz": "f16 f16x2 bf16 bf16x2",
    }
    for space in "global", "shared":
        for ops, kinds in scalars.items():
            for kind in kinds.split():
                for update in f"atom.{space}.{ops}.T %e,", f"red.{space}.{ops}.T":
                    yield from _updates(space, kind, f"{update} [%{space}], %b;")
        for kind in "b32", "b64":
            yield from _updates(space, kind, f"atom.{space}.exch.T %e, [%{space}], %b;")
        for kind in "b16", "b32", "b64":
            yield from _updates(space, kind, f"atom.{space}.cas.T %e, [%{space}], %b, %c;")
        yield from snippets(
            f".reg .b128 %x, %y; st.{space}.v2.b64 [%{space}], {{%a, %b}};"
            " mov.b128 %x, {%b, %a}; mov.b128 %y, {%c, %f};"
            f" atom.{space}.<exch.b128 %x, [%{space}]|cas.b128 %x, [%{space}], %x>, %y;"
            f" <mov.b128 {{%d, %e}}, %x|ld.{space}.v2.b64 {{%d, %e}}, [%{space}]>;",
            "b64 b64 = b64 b64 b64 b64",
        )
    for kind in "f32", "f16", "bf16", "f16x2", "bf16x2":
        ops, bits = "add" if kind == "f32" else "<add|min|max>.noftz", f"b{width(kind)}"
        fill = f"st.global.v4.{bits} [%global], {{%a, %c, %f, %a}};"
        read = f"ld.global.v4.{bits} {{%d, _, _, _}}, [%global];"
        for update in (
            f"atom.global.{ops}.v2.T {{%d, %e}}, [%global], {{%b, %f}};",
            f"red.global.{ops}.v4.T [%global], {{%b, %f, %c, %b}}; ld.{bits} %e, [%global+4];",
        ):
            yield from snippets(f"{fill} {update} {read}", "T T = T T T T", kind)


def _updates(space, kind, update):
    access = f"{space}.b{width(kind)}"
    code = f"st.{access} [%{space}], %a; {update} ld.{access} %d, [%{space}];"
    return snippets(code, "T T = T T T", kind)


def _collective():
    shuffle = "shfl.sync.<up|down|bfly|idx>.b32 %d|%e, %a, %b"
    yield from snippets(shuffle + ", <%c|0|31|0x181F|0x1800>, -1;", "b32 pred = b32 count b32")
    # The whole warp, then three groups of lanes that each name only themselves.
    thirds = "rem.u32 %bit, %lane, 3; shl.b32 %bit, 0x49249249, %bit;"
    for members in "mov.b32 %bit, -1;", thirds:
        # Most warps of edge values agree on the second operand.
        agree = f"{members} setp.gt.s32 %c, %b, 2;"
        yield from snippets(
            agree + " vote.sync.<all|any|uni>.pred %d, <|!>%c, %bit;", "pred = b32 b32 pred"
        )
        for code, signature, types in (
            ("vote.sync.ballot.b32 %d, <|!>%a, %bit;", "b32 = pred", ""),
            ("match.any.sync.T %d, %b, %bit;", "b32 = T T", "b32 b64"),
            ("match.all.sync.T %d|%e, %b, %bit;", "b32 pred = T T", "b32 b64"),
            ("redux.sync.<add|min|max>.T %d, <%a|%b>, %bit;", "T = T T", "u32 s32"),
            ("redux.sync.<and|or|xor>.b32 %d, %b, %bit;", "b32 = b32 b32", ""),
        ):
            yield from snippets(f"{members} {code}", signature, types)
    yield from snippets("elect.sync %d|%e, -1;", "b32 pred =")
    yield from snippets("bar.warp.sync -1; <|@%a >activemask.b32 %d;", "b32 = pred")


def _control():
    yield from snippets(
        "mov.u32 %d, %<tid|ntid|ctaid|nctaid|clusterid|nclusterid|cluster_ctaid|cluster_nctaid>"
        ".<x|z>;",
        "b32 =",
    )
    yield from snippets(
        "mov.u32 %d, %<lanemask_eq|lanemask_lt|lanemask_le|lanemask_gt|lanemask_ge"
        "|cluster_ctarank|cluster_nctarank|dynamic_smem_size|total_smem_size|nwarpid>;",
        "b32 =",
    )
    yield from snippets("mov.pred %d, %is_explicit_cluster;", "pred =")
    yield from snippets(
        "rem.u32 %a, %a, 3; table: .branchtargets one, two, four; brx.idx %a, table;"
        " one: add.u32 %d, %d, 1; two: add.u32 %d, %d, 2; four: add.u32 %d, %d, 4;",
        "b32 = b32",
    )
    # Whole blocks of edge values agree on the second operand.
    few = "setp.gt.s32 %c, %b, 2; bar.warp.sync -1;"
    for barrier in "bar.red", "barrier.red":
        for op, kind in ("popc.u32", "b32"), ("<and|or>.pred", "pred"):
            code = f"{few} {barrier}.{op} %d, <0|3, 128>, <|!>%c;"
            yield from snippets(code, f"{kind} = b32 b32 pred")
    yield from snippets(
        "mapa.shared::cluster.u32 %bit, %shared, 0; getctarank.shared::cluster.u32 %e, %bit;"
        " st.shared::cluster.b32 [%bit+8], %a; ld.shared.b32 %d, [%shared+8];",
        "b32 b32 = b32",
    )


def _mbarrier():
    """Each thread has a barrier of its own that expects 3 arrivals. %a is 1 or 2."""
    at = "shared.b64 %state, [%shared]"
    arrive, parity = f"mbarrier.arrive.{at}", "mbarrier.test_wait.parity.shared.b64"
    both = f"{parity} %d, [%shared], 0; {parity} %e, [%shared], 1;"
    bytes_ = "shl.b32 %a, %a, 4; mbarrier.complete_tx.relaxed.cta.shared.b64 [%shared], %a;"
    for steps, outputs in (
        (both, "pred pred"),
        (f"<|{arrive}, 3; >{arrive}, %a; {arrive}; {both}", "pred pred"),
        (f"{arrive}, %a; {arrive}; mbarrier.test_wait.shared.b64 %d, [%shared], %state;", "pred"),
        (f"mbarrier.arrive_drop.{at}; {arrive}, 2; {arrive}, %a; {both}", "pred pred"),
        (f"mbarrier.arrive.expect_tx.{at}, 32; {arrive}, 2; {bytes_} {both}", "pred pred"),
        (
            f"{bytes_} {arrive}; mbarrier.expect_tx.relaxed.cta.shared.b64 [%shared], 32;"
            f" {arrive}, 2; {both}",
            "pred pred",
        ),
        (
            f"mbarrier.arrive.noComplete.{at}, <1|%a>; mbarrier.pending_count.b64 %d, %state;",
            "b32",
        ),
        (f"{arrive}, 3; mbarrier.try_wait.parity.shared.b64 %d, [%shared], 0;", "pred"),
    ):
        yield from snippets(
            ".reg .b64 %state; and.b32 %a, %a, 1; add.u32 %a, %a, 1;"
            f" mbarrier.init.shared.b64 [%shared], 3; {steps} mbarrier.inval.shared.b64 [%shared];",
            f"{outputs} = b32",
        )


FAMILIES = {
    family.__name__[1:]: list(family())
    for family in (
        *(_integer, _bitwise, _video, _float, _half, _approximate, _compare),
        *(_convert_integer, _convert_float, _move, _atomic, _collective, _control, _mbarrier),
    )
}
