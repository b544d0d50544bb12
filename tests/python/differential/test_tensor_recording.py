"""Copies, matrix moves and mma.sync give the bits that an H100 gave."""

import json
from pathlib import Path

import pytest

from differential.record_tensor import CASES, RECORDING, digest, run_on_gpu
from tirx_sync import gpu, sim

RECORDED = json.loads((Path(__file__).parent / RECORDING).read_text())["sha256"]


@pytest.mark.filterwarnings("ignore:.*swizzle pattern")
@pytest.mark.parametrize("name", CASES)
def test_the_simulator_matches_the_recording(name):
    assert digest(CASES[name](sim.run_ptx, sim.TensorMap)) == RECORDED[name]


@pytest.mark.requires_gpu("sm_90a")
def test_the_gpu_matches_the_recording():
    if not gpu.visible():
        pytest.skip("raw PTX needs the real driver")
    assert {name: digest(run_on_gpu(name)) for name in CASES} == RECORDED
