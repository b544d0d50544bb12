"""A Triton kernel's findings are those that its author can mend, in Triton's words."""

import numpy as np
import pytest
import triton
import triton.language as tl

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
def dots(a, b, out, N: tl.constexpr):
    row = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(a + row) * tl.load(b + row)))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_sum_of_products_is_no_race(dtype):
    a, b = np.random.default_rng(1).normal(size=(2, 32, 64)).astype(dtype)
    launch(dots, 32, a, b, out := np.zeros(32, dtype), N=64)
    np.testing.assert_allclose(out, (a.astype(float) * b).sum(1), atol=0.05)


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
