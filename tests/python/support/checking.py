"""Assertions on the checker's findings, and stock instructions with short names."""

import linecache

from tvm.script import tirx as T

import tirx_sync


def expect(kernel, rule, text="", *, on="", severity="error", arch="sm_100a"):
    """The checker reports ``rule`` and no other, on a line that has ``on``. None means silence."""
    findings = tirx_sync.check(kernel, arch)
    assert {finding.rule for finding in findings} == {rule} - {None}, "\n".join(map(str, findings))
    for finding in findings[:1]:
        assert text in finding.message
        assert finding.severity == severity
        assert finding.fix
        assert on in linecache.getline(finding.location.file, finding.location.line)


def alloc(slot, columns=64, group=1):
    opcode = f"tcgen05.alloc.cta_group::{group}.sync.aligned.shared::cta.b32"
    return T.ptx[opcode](T.address_of(slot), T.uint32(columns))


def dealloc(slot, columns=64, group=1):
    return T.ptx[f"tcgen05.dealloc.cta_group::{group}.sync.aligned.b32"](slot, T.uint32(columns))


def relinquish(group=1):
    return T.ptx[f"tcgen05.relinquish_alloc_permit.cta_group::{group}.sync.aligned"]()


def init(bar, count=1):
    return T.ptx["mbarrier.init.shared.b64"](bar, T.uint32(count))


def arrive(bar, space="shared", **pred):
    return T.ptx[f"mbarrier.arrive.{space}.b64"](bar, **pred)
