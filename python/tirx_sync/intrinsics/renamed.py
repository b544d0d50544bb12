"""The calls of TVM 0.26 that are not restored, and how TVM 0.27 spells each."""

from __future__ import annotations

from ..compiler.registry import RENAMED

_MMA = 'T.ptx["mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"](*d, *a, *b, *c)'
_LDMATRIX = 'T.ptx["ldmatrix.sync.aligned.m8n8.x1.shared.b16"](d, smem_ptr)'

RENAMED.update(
    {
        f"{op}_{dtype}": f'T.ptx["{op}.rn.{dtype}"](d, a, b{", c" * (op == "fma")})'
        for op in ("add", "sub", "mul", "fma")
        for dtype in ("f32", "f32x2", "f64")
    },
    add_rn_f32_bf16='T.ptx["add.rn.f32.bf16"](d, x, acc)',
    any_sync="T.cuda.any_sync(mask, pred)",
    cvt='T.ptx["cvt.rn.f16x2.f32"](d, a, b)',
    exp2='T.ptx["ex2.approx.ftz.f32"](d, x)',
    fetch_register='T.cuda.mov_sreg(32, "laneid")',
    fns_b32='T.ptx["fns.b32"](d, mask, base, offset)',
    ldg32="T.s_tir.ldg32(reg, guard, addr, local_addr)",
    ldmatrix_legacy=_LDMATRIX,
    mapa='T.ptx["mapa.u64"](d, ptr, rank)',
    max_f32='T.ptx["max.f32"](d, a, b)',
    mma=_MMA,
    rcp='T.ptx["rcp.approx.ftz.f32"](d, x)',
    reduce3_max_f32='T.ptx["max.f32"](d, a, b, c)',
    reduce3_min_f32='T.ptx["min.f32"](d, a, b, c)',
)
RENAMED["mma.legacy"] = _MMA
RENAMED["mma.sp"] = (
    'T.ptx["mma.sp.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"](*d, *a, *b, *c, metadata, 0)'
)
RENAMED["cp_async.bulk"] = (
    'T.ptx["cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"](dst, src, size, bar)'
)
