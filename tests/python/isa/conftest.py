import functools

import numpy as np
import pytest

from support import ptxas, snippet
from tirx_sync import sim
from tirx_sync.toolchain import gpu

# A signal cannot interrupt a wait for the GPU, and a kernel spins until its process ends.
_ENDS_THE_PROCESS = pytest.mark.timeout(60, method="thread")


def _on_gpu():
    if not gpu.visible():
        pytest.skip("raw PTX needs the real driver")
    from support import cuda_driver

    return cuda_driver.run_ptx


@pytest.fixture(
    params=["simulator", pytest.param("gpu", marks=pytest.mark.requires_gpu("sm_100a"))]
)
def run_sm100(request):
    """Runs sm_100a PTX, with the arguments of ``sim.run_ptx``."""
    return sim.run_ptx if request.param == "simulator" else _on_gpu()


@pytest.fixture(
    params=[
        "simulator",
        pytest.param("gpu", marks=[pytest.mark.requires_gpu("sm_90"), _ENDS_THE_PROCESS]),
    ]
)
def run_sound(request):
    """``snippet.run`` for a correct sm_90 kernel: on a GPU, or assembled and under many seeds."""

    def simulate(ptx, *arrays, **shape):
        ptxas.assemble(ptx, "sm_90")
        outcomes = []
        for seed in snippet.SEEDS:
            outcomes.append([array.copy() for array in arrays])
            assert sim.run_ptx(ptx, *outcomes[-1], seed=seed, **shape).findings == []
            np.testing.assert_array_equal(outcomes[-1][0], outcomes[0][0], f"seed {seed}")
        arrays[0][...] = outcomes[0][0]

    launch = simulate if request.param == "simulator" else _on_gpu()
    return functools.partial(snippet.run, launch=launch)
