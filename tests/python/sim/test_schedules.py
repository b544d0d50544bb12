import os
import re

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


def test_a_function_gets_copies_that_overlap_as_its_arguments_do():
    memory = np.arange(512, dtype="float16")
    tiles = sim.TensorMap(memory.reshape(8, 64), box=(8, 64))

    def program(machine, nested, tiles):
        whole, odd = nested["views"]
        machine.launch(first_come, *arguments())
        assert whole[1] == 1 and whole.ctypes.data % 256 == memory.ctypes.data % 256
        whole[1] = -1
        assert odd[0] == tiles.array[0, 1] == -1

    assert not sim.explore(program, {"views": [memory, memory[1::2]]}, tiles, schedules=2).findings
    assert memory[1] == 1


def test_a_function_that_launches_nothing_is_refused():
    with pytest.raises(ValueError, match="nothing was launched"):
        sim.explore(lambda machine: None)


def test_arrays_that_differ_between_schedules_are_noted_with_both_values_and_seeds():
    (note,) = sim.explore(first_come, *arguments(), schedules=10).notes
    index, *pairs = map(
        int,
        re.search(
            r"order\[(.)] ends as (.) under seed (.) and as (.) under seed (.)", note
        ).groups(),
    )
    for value, seed in pairs[:2], pairs[2:]:
        ticket, order, loser = arguments()
        sim.run(first_come, ticket, order, loser, seed=seed)
        assert order[index] == value
    assert pairs[0] != pairs[2]


def test_deterministic_makes_a_difference_an_error_for_the_arrays_that_it_lists():
    args = arguments()

    def rules(deterministic, **options):
        report = sim.explore(
            first_come, *args, schedules=10, deterministic=deterministic, **options
        )
        return [finding.rule for finding in report.findings]

    for covering in True, ["order"], [1], [args[1]]:
        assert rules(covering) == ["nondeterministic-result"]
    assert rules(["ticket"]) == rules([0]) == rules([args[0]]) == []
    assert rules(True, ignore=["nondeterministic-result"]) == []


def test_the_trace_and_the_output_are_of_one_schedule_with_its_own_findings(tmp_path):
    def program(machine, ticket, order, loser):
        machine.launch(first_come, ticket, order, loser)
        machine.synchronize()
        assert order[0] != 2, "warp 2 came first"

    report = sim.explore(program, *arguments(3))
    assert {finding.rule for finding in report.findings} == {"deadlock", "assertion-failed"}
    report.save_trace(path := tmp_path / "trace.json")
    assert "deadlock" in path.read_text() and "warp 2 came first" not in path.read_text()


def test_jobs_change_nothing_in_the_report(tmp_path):
    def program(machine, ticket, order, loser):
        (tmp_path / str(os.getpid())).touch()
        machine.launch(first_come, ticket, order, loser)

    one, three = (sim.explore(program, *arguments(3), schedules=40, jobs=n) for n in (1, 3))
    assert one == three and one.findings and one.notes
    assert len(list(tmp_path.iterdir())) > 1
    for name, report in ("one", one), ("three", three):
        report.save_trace(tmp_path / name)
    assert (tmp_path / "one").read_text() == (tmp_path / "three").read_text()


@pytest.mark.parametrize(
    ("end", "error"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: os._exit(1), RuntimeError)]
)
def test_a_worker_that_raises_or_dies_is_not_a_clean_result(end, error):
    parent = os.getpid()

    def program(machine):
        machine.launch(first_come, *arguments())
        if os.getpid() != parent:
            end()

    with pytest.raises(error):
        sim.explore(program, schedules=10, jobs=2)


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
        ({"jobs": 0}, ValueError, "jobs must be in 1"),
        ({"deterministic": "order"}, TypeError, "True, False or a list"),
        ({"deterministic": [2]}, ValueError, "must list array arguments"),
        ({"deterministic": ["odrer"]}, ValueError, "the buffers are: ticket, order"),
        ({"gpus": 2}, ValueError, "pass a function"),
        ({"strict": True}, TypeError, "takes no strict"),
    ],
)
def test_bad_options_are_refused(options, error, text):
    with pytest.raises(error, match=text):
        sim.explore(first_come, *arguments(), **options)
