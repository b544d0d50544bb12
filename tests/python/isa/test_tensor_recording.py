"""Copies, matrix moves and matrix multiplies give the bits that an H100 gave."""

import json
from pathlib import Path

import pytest

from differential.record_tensor import CASES, FAULT, RECORDING, digest, run_all
from tirx_sync import SyncError, sim
from tirx_sync.toolchain import gpu

RECORDED = json.loads((Path(__file__).parents[1] / "differential" / RECORDING).read_text())[
    "sha256"
]


@pytest.mark.filterwarnings("ignore:.*(swizzle pattern|after each row)")
@pytest.mark.parametrize("name", CASES)
def test_the_simulator_matches_the_recording(name):
    try:
        result = CASES[name](sim.run_ptx, sim.TensorMap)
    except SyncError:
        if RECORDED[name] != FAULT:
            raise
    else:
        assert digest(result) == RECORDED[name]


@pytest.mark.requires_gpu("sm_90a")
def test_the_gpu_matches_the_recording():
    if not gpu.visible():
        pytest.skip("raw PTX needs the real driver")
    assert {name: digest(result) for name, result in run_all()[1].items()} == RECORDED
