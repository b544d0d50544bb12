import numpy as np
import pytest
from tvm.script import tirx as T

from tirx_sync import SyncError, sim


@T.prim_func
def first_come(ticket: T.Buffer((1,), "int32"), order: T.Buffer((4,), "int32"), loser: T.int32):
    """Each warp takes a ticket. Warp ``loser`` hangs if it comes first."""
    T.device_entry()
    cta = T.cta_id([2])
    tx = T.thread_id([64])
    mine = T.local_scalar("int32")
    if tx % 32 == 0:
        T.ptx.atom(mine, ticket.ptr_to([0]), 1)
        order[mine] = cta * 2 + tx // 32
        if mine == 0 and cta * 2 + tx // 32 == loser:
            T.ptx.semaphore.wait(ticket.ptr_to([0]), 9, group="thread")


def arguments(loser=-1):
    return np.zeros(1, "int32"), np.zeros(4, "int32"), loser


def test_arguments_are_left_alone():
    ticket, order, loser = arguments()
    report = sim.explore(first_come, ticket, order, loser, schedules=5)
    assert report.findings == []
    assert not ticket.any() and not order.any()
    assert report.steps == sum(sim.run(first_come, *arguments(), seed=s).steps for s in range(5))


def test_arguments_that_overlap_still_do():
    @T.prim_func
    def kernel(whole: T.Buffer((8,), "int32"), part: T.Buffer((4,), "int32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        T.ptx.semaphore.release(whole.ptr_to([4]), 1)
        T.ptx.semaphore.wait(part.ptr_to([0]), 1)

    memory = np.zeros(12, "int32")
    assert sim.explore(kernel, memory[:8], memory[4:8], schedules=1).findings == []
    assert sim.explore(kernel, memory[:8], memory[8:], schedules=1).findings[0].rule == "deadlock"


def test_a_fault_becomes_one_finding_whose_seed_replays_it():
    (finding,) = sim.explore(first_come, *arguments(3)).findings
    assert finding.rule == "deadlock"
    with pytest.raises(SyncError) as replay:
        sim.run(first_come, *arguments(3), seed=finding.seed)
    assert replay.value.findings == [finding]
    for seed in range(finding.seed):
        assert sim.run(first_come, *arguments(3), seed=seed).findings == []


def test_any_warp_of_any_gpu_can_come_first_or_last():
    @T.prim_func
    def kernel(ticket: T.Buffer((1,), "int32"), place: T.Buffer((2, 2), "int32")):
        T.device_entry()
        cta = T.cta_id([2])
        tx = T.thread_id([64])
        mine = T.local_scalar("int32")
        if tx % 32 == 0:
            T.ptx.atom(mine, ticket.ptr_to([0]), 1, scope="sys")
            place[cta, tx // 32] = mine

    seen = set()

    def program(machine):
        ticket, places = np.zeros(1, "int32"), np.zeros((2, 2, 2), "int32")
        for gpu in range(2):
            machine.launch(kernel, ticket, places[gpu], gpu=gpu)
        machine.synchronize()
        seen.update(enumerate(places.flat))

    assert sim.explore(program, gpus=2, schedules=200).findings == []
    assert seen == {(warp, place) for warp in range(8) for place in range(8)}


def test_a_failed_assertion_is_a_finding_with_its_seed():
    def program(machine, ticket, order, loser):
        machine.launch(first_come, ticket, order, loser)
        machine.synchronize()
        assert order[0] != 2, "warp 2 came first"

    (finding,) = sim.explore(program, *arguments()).findings
    assert (finding.rule, finding.location.file) == ("assertion-failed", __file__)
    assert "warp 2 came first" in finding.message
    ticket, order, loser = arguments()
    sim.run(first_come, ticket, order, loser, seed=finding.seed)
    assert order[0] == 2


def test_progress_goes_to_standard_error_or_to_a_function(capsys):
    sim.explore(first_come, *arguments(), schedules=3)
    assert capsys.readouterr().err.endswith("explored 3/3 schedules, findings: 0\n")
    calls = []
    sim.explore(first_come, *arguments(), schedules=2, progress=lambda *done: calls.append(done))
    sim.explore(first_come, *arguments(), schedules=2, progress=False)
    assert calls == [(1, 2), (2, 2)]
    assert capsys.readouterr() == ("", "")


def test_a_refusal_or_a_limit_ends_the_search():
    calls = []
    options = {"progress": lambda *done: calls.append(done)}
    refused = sim.explore(
        lambda machine: machine.launch_ptx("nonsense", grid=1, block=1), **options
    )
    limited = sim.explore(first_come, *arguments(), max_steps=1, **options)
    assert [finding.severity for finding in refused.findings] == ["error"]
    assert [finding.rule for finding in limited.findings] == ["step-limit"]
    assert calls == [(1, 100), (1, 100)]


@pytest.mark.parametrize(
    "options, error, text",
    [
        ({"schedules": 0}, ValueError, "schedules must be in 1"),
        ({"schedules": 1.5}, TypeError, "schedules must be an integer"),
        ({"gpus": 2}, ValueError, "pass a function"),
        ({"strict": True}, TypeError, "takes no strict"),
    ],
)
def test_bad_options_are_refused(options, error, text):
    with pytest.raises(error, match=text):
        sim.explore(first_come, *arguments(), **options)
