"""Every lane that holds a result of ``tl.reduce`` stores it, as that lane has rounded it."""

import numpy as np
import pytest
import triton
import triton.language as tl

from tirx_sync.sim.triton_driver import simulate

pytestmark = pytest.mark.filterwarnings("error::tirx_sync.SyncWarning")
ROWS, COLUMNS = 2, 128


@triton.jit
def _merge(mean, squares, count, other_mean, other_squares, other_count):
    gap, total = other_mean - mean, count + other_count
    share = other_count / total
    return mean + gap * share, squares + other_squares + gap * gap * count * share, total


@triton.jit
def _welford(x, means, variances, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    values = tl.load(x + rows[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :])
    zeros = tl.zeros_like(values)
    mean, squares, count = tl.reduce((values, zeros, zeros + 1), 1, _merge)
    tl.store(means + rows, mean)
    tl.store(variances + rows, squares / count)


@pytest.mark.parametrize("odd", [0, np.inf, np.nan])
def test_welfords_replicas_are_no_race(odd):
    x = np.random.default_rng(0).standard_normal((32, COLUMNS), np.float32)
    x[0, 1] = odd
    means, variances = np.zeros((2, len(x)), np.float32)
    with simulate() as gpu:
        arrays = map(gpu.place, (x, means, variances))
        _welford[(len(x) // ROWS,)](*arrays, ROWS, COLUMNS, num_warps=8)
    np.testing.assert_allclose(means[1:], x[1:].mean(1), atol=1e-6)
    np.testing.assert_allclose(variances[1:], x[1:].var(1), rtol=1e-5)
