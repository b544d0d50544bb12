import re

import numpy as np
import pytest
from tvm.script import tirx as T

import tirx_sync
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


def beside(by_hand):
    @T.prim_func
    def kernel(n: T.int32):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([256])
        first = NamedBarrier(64)
        second = NamedBarrier(96)
        stage: T.int32 = 0
        for i in range(3):
            if tid < 64:
                first.sync()
            elif tid < 160:
                T.ptx.bar.sync(*second)
            else:
                T.ptx.bar.sync(by_hand(tid // 32 - 5, i, stage), 32)
            stage = (stage + n) % 4

    text = tirx_sync.lower(kernel, "sm_90").script()
    return [int(re.search(rf"(\d+)\)?, T.uint32\({n}\)", text)[1]) for n in (64, 96)]


@pytest.mark.parametrize(
    ("by_hand", "written"),
    [
        (lambda warp, i, stage: 1 + warp, {1, 2, 3}),
        (lambda warp, i, stage: 7, {7}),
        (lambda warp, i, stage: 5 + warp, {5, 6, 7}),
        (lambda warp, i, stage: 7 - i, {5, 6, 7}),
        (lambda warp, i, stage: 4 + stage, {4, 5, 6, 7}),
    ],
)
def test_it_keeps_off_the_ids_that_the_kernel_writes_later_by_hand(by_hand, written):
    ids = beside(by_hand)
    assert len({*ids} - written - {0, 8}) == 2
    assert ids == [7, 6] or written & {7, 6}


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ('asm volatile("bar.sync 7, 32;");', {7}),
        (r'asm volatile("barrier.cta.arrive.aligned\t0x7, 32; bar.sync 6, 32;");', {6, 7}),
        ('asm volatile("{.reg .pred p; bar.red.or.pred p, 7, 32, p;}");', {7}),
        ('asm volatile("bar.sync %0, 32;" :: "n"(7));', {7}),
        ('asm volatile("bar.sync %0, 32;" :: "r"(id));', {6, 7}),
        ("__barrier_sync_count(7, 32);", {7}),
    ],
)
def test_it_keeps_off_the_ids_in_inline_cuda(text, written):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([160])
        if tid < 64:
            source = T.meta_var(f"__device__ void meet(int id) {{ {text} }}")
            T.cuda.func_call("meet", 6 + tid // 32, source_code=source)
        else:
            NamedBarrier(96).sync()

    lowered = tirx_sync.lower(kernel, "sm_90").script()
    assert int(re.search(r"(\d+)\)?, T.uint32\(96\)", lowered)[1]) not in written


@pytest.mark.parametrize(
    "meet",
    [
        lambda id: T.ptx.bar.arrive(id, 128),
        lambda id: T.ptx["bar.sync"](T.uint32(id), T.uint32(128)),
        lambda id: T.ptx["bar.sync"](id, 128),
        lambda id: T.cuda.warpgroup_sync(id),
    ],
)
def test_an_id_that_is_given_to_an_instruction_still_moves(meet):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([160])
        team = NamedBarrier(128)
        kept: T.int32 = team.id
        if tid < 32:
            team.sync()
        elif tid < 64:
            T.ptx.bar.sync(kept, 128)
        elif tid < 128:
            meet(team.id)
        else:
            T.ptx.bar.sync(7, 32)

    assert tirx_sync.sim.explore(kernel, arch="sm_90", schedules=4, progress=False).findings == []


def test_an_id_that_python_has_read_stays_the_same_barrier():
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([96])
        pair = NamedBarrier(96)
        kept = pair.id
        if tid < 32:
            pair.sync()
        elif tid < 64:
            T.ptx.bar.sync(kept, 96)
        else:
            T.ptx.bar.arrive(int(f"{pair.id}"), 96)

    assert tirx_sync.sim.run(kernel, arch="sm_90").findings == []


def inline(text):
    return T.cuda.func_call("meet", source_code=f'__device__ void meet() {{ asm("{text};"); }}')


@pytest.mark.parametrize(
    ("first_warp", "by_hand", "collides"),
    [
        (2, lambda: T.ptx.bar.sync(7, 64), True),  # Other threads.
        (1, lambda: T.ptx.bar.sync(7, 96), True),  # Another count.
        (0, lambda: T.ptx.bar.arrive(7, 64), True),  # A round that can overtake.
        (2, lambda: inline("bar.sync 7, 64"), True),
        (0, lambda: T.ptx.bar.sync(7, 64), False),  # The same barrier again.
        (0, lambda: inline("bar.sync 7, 64"), False),
        (2, lambda: T.ptx.bar.sync(6, 64), False),
    ],
)
def test_an_id_that_python_has_read_is_refused_to_another_barrier(first_warp, by_hand, collides):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([128])
        pair = NamedBarrier(64)
        _number = T.meta_var(int(pair.id))
        if tid < 64:
            pair.sync()
        if tid >= 32 * first_warp and tid < 32 * first_warp + 64:
            by_hand()

    findings = tirx_sync.check(kernel, "sm_90")
    assert [finding.rule for finding in findings] == ["named-barrier-id"] * collides
    assert all("by_hand()" in str(finding) for finding in findings)


def test_an_id_that_python_has_read_serves_warps_that_are_picked_at_run_time():
    @T.prim_func
    def kernel(roles: T.Buffer((4,), "int32")):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([128])
        pair = NamedBarrier(64)
        number = T.meta_var(int(pair.id))
        if roles[tid // 32] == 1:
            T.ptx.bar.sync(number, 64)
        if roles[tid // 32] == 2:
            pair.arrive()

    assert tirx_sync.check(kernel, "sm_90") == []
    assert tirx_sync.sim.run(kernel, np.int32([0, 1, 2, 0]), arch="sm_90").findings == []


def test_the_ids_of_several_groups_move_together():
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([160])
        pairs = NamedBarrier(64, groups=2, index=tid // 64)
        if tid < 128:
            pairs.sync()
        else:
            T.ptx.bar.sync(7, 32)

    assert tirx_sync.sim.explore(kernel, arch="sm_90", schedules=4, progress=False).findings == []
