"""Our tables against ptxas, both ways. Everything here is assembled, and nothing is run."""

import functools
import os
import random
import re

import pytest
import tvm

import tirx_sync
from support import async_forms, intrinsic_forms, ptxas
from support.scaffold import kernel_of
from tirx_sync import SyncError
from tirx_sync.arch import Arch
from tirx_sync.compiler.expansion import Expansion
from tirx_sync.compiler.registry import INTRINSICS

FAMILIES = intrinsic_forms.FAMILIES | async_forms.FAMILIES
EXHAUSTIVE = os.environ.get("TIRX_SYNC_EXHAUSTIVE")
ARCHS = ("sm_80", "sm_90a", "sm_100a", "sm_100f", "sm_103a", "sm_120a")
SAMPLE = None if EXHAUSTIVE else 25
TARGETS = [
    (family, arch)
    for family in FAMILIES
    for arch in ARCHS
    if EXHAUSTIVE or family not in async_forms.FAMILIES or arch in ("sm_80", "sm_90a", "sm_100a")
]

# ptxas lets these through, but the ISA forbids them.
LAX = re.compile(
    r"multimem\.red\S*(min|max)\.v"
    r"|fence\.(acquire|release)\.\S+ +on sm_80"
    r"|dealloc\S* r7, (0|1024) "
    r"|kind::i8 .*, 3 on"
    r"|tensormap::generic\.acq_rel"
)


@functools.cache
def traced(family):
    """The call of each form that tracing accepts."""
    calls = {}

    def attempt(operands):
        for form in FAMILIES[family]:
            try:
                calls[form] = form.call(operands)
            except SyncError:
                continue

    kernel_of(attempt)
    return calls


@functools.cache
def accepted(family, arch):
    def lowers(call):
        try:
            INTRINSICS[call.op.name].expand(call.args, Expansion(Arch.parse(arch)))
        except ValueError:
            return False
        return True

    return [form for form, call in traced(family).items() if lowers(call)]


def ptxas_accepts(form, arch):
    ptx = f"""
        .version 9.0
        .target {arch}
        .address_size 64
        .visible .entry k() {{
            .reg .pred p<1>; .reg .b16 h<16>; .reg .b32 r<512>; .reg .b64 l<16>; .reg .b128 q<1>;
            {form.opcode} {form.operands};
        }}"""
    try:
        ptxas.assemble(ptx, arch)
    except SyncError:
        return False
    return True


@pytest.mark.parametrize(
    ("family", "arch"),
    [
        (family, arch)
        for family, arch in TARGETS
        if not (family.startswith("tcgen05") and not arch.startswith("sm_10"))
        and (family, arch) != ("multimem", "sm_80")
        and (family != "wgmma" or arch == "sm_90a")
    ],
)
def test_every_accepted_form_assembles_as_the_isa_spells_it(family, arch):
    forms = accepted(family, arch)
    assert len(forms) > 20
    with tirx_sync.options(check="off"):
        code = tirx_sync.emit(kernel_of(*(form.call for form in forms)), arch)
    assert [form for form in forms if form.opcode not in code.ptx] == []
    assert ptxas.assemble(code.ptx, arch)


@pytest.mark.parametrize(("family", "arch"), TARGETS)
def test_ptxas_refuses_what_we_refuse(family, arch):
    ours = set(accepted(family, arch))
    refused = [
        form
        for form in FAMILIES[family]
        if form not in ours and not LAX.search(f"{form.opcode} {form.operands} on {arch}")
    ]
    sample = random.Random(arch).sample(refused, min(SAMPLE or len(refused), len(refused)))
    assert sample
    assert [form for form in sample if ptxas_accepts(form, arch)] == []


@pytest.mark.parametrize("family", FAMILIES)
def test_the_handwritten_spelling_of_a_legal_form_assembles(family):
    """Otherwise a refusal by ptxas could be a mistake in the table of spellings."""
    arch = "sm_90a" if family == "wgmma" else "sm_100a"
    forms = [
        form
        for form in accepted(family, arch)
        if form.operands and "block_scale" not in form.opcode and "multimem.st" not in form.opcode
    ]
    sample = random.Random(0).sample(forms, SAMPLE or len(forms))
    assert [form for form in sample if not ptxas_accepts(form, arch)] == []


@pytest.mark.parametrize("family", FAMILIES)
def test_every_form_prints_and_parses_back(family):
    forms = list(traced(family))
    kernel = kernel_of(*(form.call for form in forms))
    assert kernel.script().count("T.ptx.sync_") == len(forms)
    tvm.ir.assert_structural_equal(tvm.script.from_source(kernel.script()), kernel)
