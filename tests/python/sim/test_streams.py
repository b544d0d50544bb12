"""Streams, events and dependent launches."""

import pytest
from tvm.script import tirx as T

from support.small_kernels import ints, launch, rules
from tirx_sync import sim
from tirx_sync.diagnostics import Location
from tirx_sync.sim.core.host_work import Access, Kind, Origin, Pointer

RACE = ["data-race"]
seeds = pytest.mark.parametrize("seed", range(3))


@seeds
@pytest.mark.parametrize("gpu", [0, 1])
@pytest.mark.parametrize("order", ["event", "relay", "stream", "host event", "early event", None])
def test_launches_on_two_streams_race_unless_something_orders_them(order, gpu, seed):
    machine, data = sim.Machine(2, seed=seed), ints(32)
    first, second, between = machine.stream(), machine.stream(gpu), machine.stream()
    early = first.record()
    launch(machine, "bump", data, block=32, stream=first)
    if order == "event":
        second.wait(first.record())
    elif order == "relay":
        between.wait(first.record())
        second.wait(between.record())
    elif order == "early event":
        second.wait(early)
    elif order:
        launch(machine, "bump", ints(1), stream=between)
        (first if order == "stream" else first.record()).synchronize()
        assert (data == 1).all()
    launch(machine, "bump", data, block=32, stream=second)
    if order in (None, "early event"):
        assert rules(machine) == RACE
    else:
        assert rules(machine) == [] and (data == 2).all()


@seeds
def test_synchronizing_one_stream_hides_no_race_with_another(seed):
    machine, data, count = sim.Machine(seed=seed), ints(32), ints(1)
    forgotten, waited = machine.stream(), machine.stream()
    launch(machine, "bump", data[:8], block=8, stream=forgotten)
    launch(machine, "bump", count, grid=1, stream=waited)
    machine._system.run(order=False)
    assert rules(waited) == []
    launch(machine, "bump", data, block=32, stream=waited)
    assert rules(machine) == RACE


@seeds
def test_a_stream_can_be_synchronized_while_another_waits_for_a_later_launch(seed):
    machine, count, data = sim.Machine(seed=seed), ints(1), ints(1)
    launch(machine, "wait", count, 1, stream=machine.stream())
    launch(machine, "bump", data)
    machine.default_stream().synchronize()
    assert data[0] == 1
    launch(machine, "signal", count)
    assert rules(machine) == []


def test_streams_compete_for_the_same_room():
    def meet(resident_ctas):
        machine, count = sim.Machine(resident_ctas=resident_ctas), ints(1)
        for _ in range(2):
            launch(machine, "meet", count, 4, grid=2, stream=machine.stream())
        return rules(machine)

    assert meet(4) == [] and meet(3) == ["deadlock"]


@seeds
@pytest.mark.parametrize("waits", [0, 1])
def test_only_its_wait_orders_a_dependent_launch(waits, seed):
    machine, data = sim.Machine(seed=seed), ints(32)
    for _ in range(3):
        launch(machine, "bump_early", data, waits, block=32, dependent=True)
    assert rules(machine) == ([] if waits else RACE)


@seeds
def test_a_dependent_launch_follows_what_its_primary_did_and_is_followed_with_it(seed):
    machine, a, b = sim.Machine(seed=seed), ints(1), ints(1)
    launch(machine, "bump", a)
    launch(machine, "bump_early", b, 0)
    launch(machine, "bump_early", a, 0, dependent=True)
    launch(machine, "bump", b)
    assert rules(machine) == [] and (a[0], b[0]) == (2, 2)


def test_a_launch_is_not_dependent_on_one_that_the_host_has_waited_for():
    machine, data = sim.Machine(), ints(1)
    launch(machine, "bump", ints(1), stream=machine.stream())
    launch(machine, "bump_early", data, 0)
    machine.default_stream().synchronize()
    launch(machine, "bump_early", data, 0, dependent=True)
    assert rules(machine) == []


@pytest.mark.parametrize("dependent", [False, True])
def test_tvms_attribute_makes_a_launch_dependent(dependent):
    @T.prim_func
    def bump(data: T.Buffer((1,), "int32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        data[0] = data[0] + 1

    tags = ["tirx.use_programtic_dependent_launch"] * dependent
    machine, data = sim.Machine(arch="sm_90a"), ints(1)
    machine.launch(bump, data)
    machine.launch(bump.with_attr("tirx.kernel_launch_params", tags) if tags else bump, data)
    assert rules(machine) == (RACE if dependent else [])


@pytest.mark.parametrize("stream, last", [(0, 7), (1, 6), (1, 7)])
def test_an_operation_of_the_host_takes_its_place_in_a_stream(stream, last):
    machine, data = sim.Machine(), ints(8)
    system, address = machine._system, machine.address(data)
    system.new_stream()
    launch(machine, "bump", data[7:])
    reads = Access(Pointer(address), 4 * (last - 6), 4, shape=(4,), strides=(8,))
    accesses = [reads, Access(Pointer(address), 0, 4, write=True)]
    system.submit(stream, Kind.IN_STREAM, Origin("aten::sum", Location(__file__, 1)), accesses)
    assert rules(machine) == (RACE if (stream, last) == (1, 7) else [])
    assert data.tolist() == [0] * 7 + [1]


def test_a_stream_and_an_event_belong_to_their_machine_and_gpu():
    machine, other = sim.Machine(2), sim.Machine()
    with pytest.raises(ValueError, match="on GPU 1, but gpu=0"):
        launch(machine, "bump", ints(1), stream=machine.stream(1), gpu=0)
    with pytest.raises(ValueError, match="another Machine"):
        launch(machine, "bump", ints(1), stream=other.stream())
    with pytest.raises(ValueError, match="another Machine"):
        machine.stream().wait(other.stream().record())
    with pytest.raises(TypeError, match=r"Stream\.record"):
        machine.stream().wait(machine.stream())
    with pytest.raises(TypeError, match=r"Machine\.stream"):
        launch(machine, "bump", ints(1), stream=0)


def test_a_machine_dropped_with_launches_queued_warns(recwarn):
    finished, dropped = sim.Machine(), sim.Machine()
    for machine in finished, dropped:
        launch(machine, "bump", ints(1))
    finished.synchronize()
    del finished, machine
    assert not recwarn
    del dropped
    assert [warning.message.finding.rule for warning in recwarn] == ["unchecked-launch"]
