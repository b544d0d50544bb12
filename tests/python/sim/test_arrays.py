"""The caller's arrays: which are one memory, and how long the machine holds them."""

import weakref

import numpy as np
import pytest
import torch
from tvm.script import tirx as T

from support.small_kernels import errors, ints, launch, rules
from tirx_sync import sim


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def foreign(array):
    """A view from which the array that owns its memory cannot be told."""
    return torch.from_numpy(array)


@pytest.mark.parametrize("wrap", [np.asarray, foreign])
@pytest.mark.parametrize(
    "views", [lambda x: (x[1:], x), lambda x: (x, x[1:]), lambda x: (x[:-1], x[1:])]
)
def test_arguments_that_overlap_are_one_memory(views, wrap):
    machine = sim.Machine()
    launch(machine, "copy", *map(wrap, views(ints(9))), grid=8)
    assert rules(machine) == ["data-race"]


@pytest.mark.parametrize("wrap", [np.asarray, foreign])
@pytest.mark.parametrize("rows_first", [False, True])
@pytest.mark.parametrize("count, expected", [(8, []), (17, ["data-race"])])
def test_rows_and_their_array_are_one_memory_across_launches(count, expected, rows_first, wrap):
    machine, data = sim.Machine(), ints(3, 8)
    launches = [(data[1], 8), (data[2], 8), (data, count)]
    for array, threads in launches if rows_first else launches[::-1]:
        launch(machine, "bump", wrap(array), block=threads, stream=machine.stream())
    assert rules(machine) == expected


def test_a_read_only_view_is_the_same_memory_and_stays_read_only():
    machine, data = sim.Machine(), ints(1)
    launch(machine, "copy", read_only(data), ints(1), stream=machine.stream())
    launch(machine, "bump", data)
    assert rules(machine) == ["data-race"]
    launch(machine := sim.Machine(), "bump", read_only(data))
    assert rules(machine) == ["read-only"]


def test_a_row_keeps_its_own_bounds_beside_the_next():
    machine, data = sim.Machine(), ints(2, 8)
    launch(machine, "bump", data[1], block=8)
    launch(machine, "bump", data[0], block=9)
    assert rules(machine) == ["out-of-bounds"]


def test_a_merge_that_loses_history_is_noted():
    machine, data = sim.Machine(), ints(8)
    launch(machine, "bump", foreign(data[:4]), stream=machine.stream())
    launch(machine, "bump", ints(1))
    machine.default_stream().synchronize()
    launch(machine, "bump", foreign(data[2:]))
    assert "races with later launches are not seen" in machine.synchronize().notes[0]


@pytest.mark.parametrize("make", [ints, lambda n: torch.zeros(n, dtype=torch.int32)])
def test_a_machine_holds_an_argument_only_while_a_launch_is_queued(make):
    machine, source, out = sim.Machine(), make(4), ints(4)
    source += 7
    storage = weakref.ref(source.untyped_storage() if torch.is_tensor(source) else source)
    launch(machine, "copy", source, out, block=4)
    del source
    machine.synchronize()
    assert (out == 7).all() and storage() is None


def test_arrays_with_an_address_stay():
    machine, data, replica = sim.Machine(), ints(4), ints(4)
    table = np.array([machine.address(data)], "int64")
    machine.multicast([replica])
    held = weakref.ref(data), weakref.ref(replica)
    del data, replica
    for _ in range(2):
        launch(machine, "follow", table, block=4)
        machine.synchronize()
    assert (held[0]() == 2).all() and held[1]() is not None


def test_arrays_that_reuse_the_memory_of_dropped_ones_get_their_own_bounds():
    machine = sim.Machine()
    for size in [8, 7] * 20:
        launch(machine, "bump", ints(size), block=8)
        assert rules(machine) == ([] if size == 8 else ["out-of-bounds"])
    assert len(machine._system._mappings._wholes) == 0


@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, lambda x: x.resize_(1 << 16)])
def test_storage_that_moves_while_queued_is_an_error(move):
    machine, data = sim.Machine(), torch.zeros(8, dtype=torch.int32)
    launch(machine, "bump", data, block=8)
    move(data)
    (error,) = errors(machine)
    assert "the storage of bump_param_0 moved" in error.message
    launch(machine, "bump", data, block=8)
    assert errors(machine) == [] and data[:8].tolist() == [1] * 8


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("mode, expected", [("r", ["read-only"]), ("r+", [])])
def test_a_tensor_over_a_file_that_is_mapped_for_reading_is_read_only(tmp_path, mode, expected):
    np.arange(8, dtype="int32").tofile(tmp_path / "data")
    data = torch.from_numpy(np.memmap(tmp_path / "data", "int32", mode))
    machine, out = sim.Machine(), ints(8)
    launch(machine, "copy", data, out, block=8)
    launch(machine, "bump", data, block=8)
    assert rules(machine) == expected and out.tolist() == list(range(8))


@T.prim_func
def fill(rows: T.handle, value: T.int32):
    n = T.int32()
    A = T.match_buffer(rows, (n, 4), "int32")
    T.device_entry()
    T.cta_id([1])
    tid = T.thread_id([32])
    if tid < n:
        A[tid, 0] = value


@pytest.mark.parametrize(
    "empty", [ints(0, 4), ints(3, 4)[:0], torch.zeros(0, 4, dtype=torch.int32)]
)
def test_an_empty_array_is_an_argument(empty):
    assert sim.run(fill, empty, 1).findings == []
    launch(machine := sim.Machine(), "bump", empty)
    assert rules(machine) == ["out-of-bounds"]


@pytest.mark.parametrize("value", [2**32 + 5, 2**31, np.int64(-(2**31) - 1), 2**70])
def test_a_number_must_fit_its_parameter(value):
    with pytest.raises(ValueError, match=f"value has the type int32, which cannot hold {value}"):
        sim.run(fill, ints(1, 4), value)


def test_options_may_be_numpy_integers():
    one, data = np.int64(1), ints(4)
    machine = sim.Machine(one, seed=one, sm_count=one, resident_ctas=one, max_steps=1000 * one)
    launch(machine, "bump", data, grid=np.array([2, 1]), block=np.uint8(2), gpu=one - one)
    assert errors(machine) == [] and data.all()


def test_an_array_that_becomes_read_only_between_launches_is_not_written():
    machine, data = sim.Machine(), ints(4)
    launch(machine, "bump", data)
    machine.synchronize()
    before, data.flags.writeable = data.copy(), False
    launch(machine, "bump", data)
    assert "read-only" in errors(machine)[0].message
    np.testing.assert_array_equal(data, before)
