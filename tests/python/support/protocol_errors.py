"""A kernel around a few Python statements, for tests of what protocols emit and refuse."""

from types import SimpleNamespace

import pytest
from tvm.script import tirx as T

from tirx_sync import SyncError


def traced(body, cluster=1):
    """A kernel that calls ``body`` with its ``words``, ``peers`` and ``tid``."""

    def call(**names):
        body(SimpleNamespace(**names))

    @T.prim_func
    def kernel(words: T.Buffer((1024,), "uint32"), peers: T.Buffer((4,), "int64")):
        T.device_entry()
        if cluster > 1:
            T.cta_id_in_cluster([cluster])
        T.cta_id([cluster])
        tid = T.thread_id([128])
        call(words=words, peers=peers, tid=tid)

    return kernel


def refused(body, rule, words):
    """Assert that tracing ``body`` breaks ``rule``, in a message with ``words``, at its line."""
    with pytest.raises(SyncError) as caught:
        traced(body)
    (finding,) = caught.value.findings
    assert finding.rule == rule
    assert words in finding.message
    assert "call(words=words" in str(finding)
