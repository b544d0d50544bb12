import pytest
from tvm.script import tirx as T

from support import protocol_workloads as workloads
from support.protocol_errors import refused, traced
from tirx_sync import NamedBarrier, SyncError
from tirx_sync.testing import assert_ptx


@pytest.mark.device_arch("sm_90")
def test_two_pipelines_in_one_cta_do_not_disturb_each_other(device):
    workloads.named_barriers(2).run(device, rounds=9)


def test_each_kernel_hands_out_every_id_that_tvm_leaves_free_once():
    for _ in range(2):
        ids = []
        traced(lambda _, ids=ids: ids.extend(NamedBarrier(32).id for _ in range(14)))
        assert sorted(ids) == [*range(1, 8), *range(9, 16)]


def test_a_reserved_id_is_not_handed_out():
    ids = []
    traced(lambda _: ids.extend(NamedBarrier(32, id=i).id for i in (7, 5, None, None)))
    assert ids == [7, 5, 6, 4]


def test_it_is_a_semaphores_group():
    def body(k):
        T.evaluate(T.ptx.semaphore.signal(k.words, group=NamedBarrier(128)))

    assert_ptx(traced(body), "sm_80", in_order=["bar.sync", "red.release.gpu"])


@pytest.mark.parametrize(
    ("body", "rule", "words"),
    [
        (lambda _: NamedBarrier(48), "named-barrier-count", "multiple of 32"),
        (lambda _: NamedBarrier(0), "named-barrier-count", "got 0"),
        (lambda _: NamedBarrier(32, id=0), "named-barrier-id", "from 1 to 15, got 0"),
        (lambda _: NamedBarrier(32, id=NamedBarrier(64).id), "named-barrier-id", "another"),
        (lambda _: [NamedBarrier(32) for _ in range(15)], "named-barrier-id", "no id is left"),
    ],
)
def test_misuse_is_refused_while_tracing(body, rule, words):
    refused(body, rule, words)


def test_it_belongs_to_a_kernel():
    with pytest.raises(SyncError, match="inside a prim_func"):
        NamedBarrier(32)
