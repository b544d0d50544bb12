"""A form that does not exist, or is not modelled, is refused by name."""

import re

import pytest

from differential import harness
from differential.harness import snippets
from support import ptxas
from tirx_sync import SyncError, sim

REGISTERS = ".reg .b16 %h; .reg .b32 %r; .reg .b64 %x; .reg .pred %p;"

# Each with the words that its message must hold.
INVALID = {
    "add.sat.u32 %r, %r, %r": ".sat",
    "add.rz.f16 %h, %h, %h": ".rz",
    "add.ftz.f64 %x, %x, %x": ".ftz",
    "sub.u16x2 %r, %r, %r": ".u16x2",
    "mul.s32 %r, %r, %r": ".lo",
    "mul.wide.u64 %x, %x, %x": ".hi",
    "mad.lo.sat.s32 %r, %r, %r, %r": ".sat needs .hi",
    "fma.f32 %r, %r, %r, %r": ".rn",
    "div.f32 %r, %r, %r": ".rn",
    "div.rn.f16 %h, %h, %h": ".f16",
    "neg.u32 %r, %r": "signed",
    "min.xorsign.f32 %r, %r, %r": ".abs",
    "setp.lt.b32 %p, %r, %r": ".eq",
    "setp.ltu.s32 %p, %r, %r": ".ge",
    "set.eq.f16x2.f32 %r, %r, %r": "cannot hold",
    "cvt.f32.s32 %r, %r": ".rn",
    "cvt.rn.s32.f32 %r, %r": ".rni",
    "cvt.rn.e4m3x2.f32 %h, %r, %r": ".satfinite",
    "cvt.rn.f32.e4m3x2 %r, %h": "no conversion",
    "mov.b32 %r, {%h, %h, %h}": "3 registers",
    "ld.acquire.global.b32 %r, [%x]": "scope",
    "ld.shared.nc.b32 %r, [%r]": ".nc",
    "ld.global.v8.b64 {%x, %x, %x, %x, %x, %x, %x, %x}, [%x]": "512 bits",
    "st.acquire.gpu.b32 [%x], %r": ".acquire",
    "red.add.s64 [%x], %x": ".s64",
    "red.max.f32 [%x], %r": ".f32",
    "red.exch.b32 [%x], %r": ".add",
    "atom.add.f16 %h, [%x], %h": ".noftz",
    "atom.global.add.v2.u32 {%r, %r}, [%x], {%r, %r}": "vector",
    "multimem.st.v4.b32 [%x], {%r, %r, %r, %r}": "no vectors of .b32",
    "multimem.st.f16 [%x], %h": "not 16",
    "multimem.ld_reduce.max.f32 %r, [%x]": ".add",
    "multimem.ld_reduce.add.acc::f16.bf16x2 %r, [%x]": ".acc::f16",
    "multimem.red.add.e4m3x4 [%x], %r": "fp8",
    "shfl.idx.b32 %r, %r, 0, 31": ".sync",
}

NOT_MODELLED = {
    "cvt.rs.satfinite.e4m3x4.f32 %r, {%r, %r, %r, %r}, %r": ".e4m3x4",
    "vmad.u32.u32.u32 %r, %r, %r, %r": "vmad",
    "vadd4.u32.u32.u32 %r, %r.b0123, %r, %r": "%r.b0123",
    "isspacep.const %p, %x": "constant memory",
}


@pytest.mark.parametrize(("code", "words"), [*INVALID.items(), *NOT_MODELLED.items()])
def test_the_message_names_the_instruction_and_what_is_wrong(code, words):
    cases = snippets(f"{REGISTERS} {code};", "=")
    with pytest.raises(SyncError, match=re.escape(words)) as refusal:
        harness.run(sim.run_ptx, cases, "sm_100a")
    assert code.split()[0] in str(refusal.value)

    ptx = harness.kernel(cases, "sm_100a")
    if code in INVALID:
        with pytest.raises(SyncError):
            ptxas.assemble(ptx, "sm_100a")
    else:
        assert ptxas.assemble(ptx, "sm_100a")
