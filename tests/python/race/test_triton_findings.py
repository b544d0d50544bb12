"""A Triton kernel's findings are those that its author can mend, in Triton's words."""

import contextvars

import numpy as np
import pytest
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tirx_sync import SyncError
from tirx_sync.sim.triton_driver import simulate

pytestmark = pytest.mark.filterwarnings("error::tirx_sync.SyncWarning")


def launch(kernel, programs, *arrays, seed=0, **constants):
    with simulate("sm_90a", seed=seed) as gpu:
        kernel[(programs,)](*map(gpu.place, arrays), **constants)


@triton.jit
def normalize_rows(x, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    places = x + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(places)
    tl.store(places, values / tl.sum(values * values, 1)[:, None])


@pytest.mark.parametrize("rows, columns", [(1, 2), (2, 8), (1, 64), (4, 32)])
def test_a_small_tile_is_normalized_in_place_by_one_program_and_not_by_two(rows, columns):
    given = np.random.default_rng(0).normal(size=(rows, columns)).astype("float32")
    for seed in range(4):
        launch(normalize_rows, 1, x := given.copy(), seed=seed, ROWS=rows, COLUMNS=columns)
        np.testing.assert_allclose(x, given / (given * given).sum(1, keepdims=True), rtol=1e-5)
    with pytest.raises(SyncError, match="No barrier joins two blocks"):
        launch(normalize_rows, 2, given, ROWS=rows, COLUMNS=columns)


@triton.jit
def count_down(counter):
    left = tl.load(counter)
    if left > 0:
        tl.store(counter, left - 1)


def test_a_scalar_is_updated_under_a_condition_on_itself():
    launch(count_down, 1, counter := np.array([3], "int32"))
    assert counter == 2


@triton.jit
def rework(x, n, HOW: tl.constexpr):
    places = x + tl.arange(0, 8)
    values = tl.load(places)
    if HOW == "sine":  # libdevice's has a loop, a table and a local array.
        values = tl.sin(values)
    elif HOW == "power":
        values = libdevice.pow(values, values)
    elif tl.sum(values) > 0:
        for _ in range(n):
            values = values * 0.5 + 1
    if tl.program_id(0) < n:  # The compiler repeats the test for replicas in both arms.
        tl.store(places, values)
    tl.store(places + 8 + 8 * tl.program_id(0), 1.0)


@pytest.mark.parametrize("how", ["sine", "power", "loop"])
def test_replicas_may_branch_and_loop_on_a_value_that_they_drop(how):
    def run(programs):
        with simulate("sm_90a") as gpu:
            rework[(programs,)](gpu.place(np.ones(32, "float32")), 3, how)

    run(1)
    with pytest.raises(SyncError, match="No barrier joins two blocks"):
        run(2)


@triton.jit
def look_up(x, table, HOW: tl.constexpr, N: tl.constexpr):
    index = tl.arange(0, N)
    values = tl.load(x + index, volatile=HOW == "volatile")
    if HOW == "address":
        values = tl.load(table + values)
    elif HOW == "mask":
        values = tl.load(table + index, values > 2, 0)
    elif HOW == "gather":
        values = tl.gather(values, tl.load(table + index) % N, 0)
    elif HOW == "branch":
        if tl.max(values) > 0:
            values = tl.sum(values) - values
    elif HOW == "cosine":  # libdevice's calls a function.
        values = (tl.cos(values.to(tl.float64)) > 0).to(tl.int32)
    else:
        values += 1
    tl.store(x + index, values)


@pytest.mark.parametrize("how", ["address", "mask", "gather", "branch", "cosine", "volatile"])
@pytest.mark.parametrize("size, warps", [(8, 4), (32, 8)])
def test_a_replica_may_steer_work_whose_result_it_drops(how, size, warps):
    given, table = (
        np.arange(size, dtype="int32") * 3 % 8,
        np.arange(size, dtype="int32")[::-1].copy(),
    )
    expected = {
        "address": table[given],
        "mask": table * (given > 2),
        "gather": given[table],
        "branch": given.sum() - given,
        "cosine": np.cos(given) > 0,
        "volatile": given + 1,
    }[how]
    for seed in range(3):
        launch(look_up, 1, x := given.copy(), table, seed=seed, HOW=how, N=size, num_warps=warps)
        np.testing.assert_array_equal(x, expected)
    with pytest.raises(SyncError, match="No barrier joins two blocks"):
        launch(look_up, 2, given, table, HOW=how, N=size, num_warps=warps)


@triton.jit
def hand_out(counter, out):
    ticket = tl.load(counter)
    tl.store(counter, ticket + 1)
    tl.store(out + tl.arange(0, 128), ticket)


def test_replicas_that_use_a_value_race_with_its_update_unless_they_are_one_warp():
    launch(hand_out, 1, np.array([5], "int32"), out := np.zeros(128, "int32"), num_warps=1)
    assert (out == 5).all()
    with pytest.raises(SyncError, match=r"tl\.debug_barrier"):
        launch(hand_out, 1, np.array([5], "int32"), out, num_warps=4)


@triton.jit
def divide_by_first(x, SUM: tl.constexpr):
    places = x + tl.arange(0, 32)
    first, values = tl.load(x), tl.load(places)
    tl.store(places, values / (first + tl.sum(values) if SUM else first))


def test_a_reduction_lies_between_a_load_and_a_store_whatever_the_number_of_warps():
    for warps in 1, 4:
        launch(divide_by_first, 1, x := np.ones(32, "float32"), SUM=True, num_warps=warps)
        np.testing.assert_allclose(x, 1 / 33, rtol=1e-5)
        with pytest.raises(SyncError, match="data-race"):
            launch(divide_by_first, 1, x, SUM=False, num_warps=warps)


@triton.jit
def moments(x, out):
    values = tl.load(x + tl.program_id(0) * 64 + tl.arange(0, 64))
    squares = values * values
    tl.store(out + tl.program_id(0), tl.sum(squares * squares) + tl.sum(squares))


def test_a_product_is_summed_and_is_also_a_factor_in_another_sum():
    x = np.random.default_rng(2).normal(size=(16, 64)).astype("float32")
    launch(moments, 16, x, out := np.zeros(16, "float32"))
    np.testing.assert_allclose(out, (x**4 + x**2).sum(1), rtol=1e-5)


@triton.jit(noinline=True)
def move_tile(source, target):
    target.store([0, 0], source.load([0, 0]))


@triton.jit
def copy_by_maps(x, out):
    source = tl.make_tensor_descriptor(x, [8, 32], [32, 1], [8, 32])
    move_tile(source, tl.make_tensor_descriptor(out, [8, 32], [32, 1], [8, 32]))


def test_a_tile_is_loaded_where_its_map_was_made():
    x, out = np.arange(256, dtype="float32"), np.zeros(256, "float32")
    with simulate("sm_90a") as gpu:
        scratch = gpu.place(np.zeros(1024, "uint8"))

        def run():
            triton.set_allocator(lambda *_: scratch)
            copy_by_maps[(1,)](gpu.place(x), gpu.place(out))

        contextvars.copy_context().run(run)
    np.testing.assert_array_equal(out, x)


@triton.jit
def dots(a, b, out, N: tl.constexpr):
    row = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(a + row) * tl.load(b + row)))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_sum_of_products_is_no_race(dtype):
    a, b = np.random.default_rng(1).normal(size=(2, 32, 64)).astype(dtype)
    launch(dots, 32, a, b, out := np.zeros(32, dtype), N=64)
    np.testing.assert_allclose(out, (a.astype(float) * b).sum(1), atol=0.05)


@triton.jit
def column_dots(a, b, out):
    places = tl.arange(0, 4)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + tl.arange(0, 16), tl.sum(tl.load(a + places) * tl.load(b + places), 0))


def test_replicas_pass_their_roundings_of_one_sum_through_stmatrix():
    pytest.importorskip("triton", "3.8", reason="Triton 3.6 does not use stmatrix here")
    a, b = np.random.default_rng(3).normal(size=(2, 4, 16)).astype("float32")
    with simulate("sm_90a") as gpu:
        out = np.zeros(16, "float32")
        kernel = column_dots[(1,)](*map(gpu.place, (a, b, out)), num_warps=8)
    assert "stmatrix" in kernel.asm["ptx"]
    np.testing.assert_allclose(out, (a * b).sum(0), atol=1e-5)


@triton.jit
def reverse(x, out, BARRIER: tl.constexpr):
    index = tl.arange(0, 128)
    tl.store(x + index, index)
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + index, tl.load(x + 127 - index))


def test_the_barrier_that_is_advised_mends_the_race():
    x, out = np.zeros((2, 128), "int32")
    with pytest.raises(SyncError, match=r"fix: Put tl.debug_barrier\(\) between them.\n"):
        launch(reverse, 1, x, out, BARRIER=False)
    launch(reverse, 1, x, out, BARRIER=True)
    assert out.tolist() == list(range(127, -1, -1))
