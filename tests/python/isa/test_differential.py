"""The simulator computes what an H100 does: against a recording, and live where there is a GPU."""

import ml_dtypes
import numpy as np
import pytest

from differential import harness, recording
from differential.cases import FAMILIES
from tirx_sync import sim

EXACT = [family for family in FAMILIES if family != "approximate"]
DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}


# Some mbarrier cases let a phase go by with no wait, which is worth a warning in a real kernel.
pytestmark = pytest.mark.filterwarnings("ignore:.*passes phase:tirx_sync.SyncWarning")


@pytest.fixture(scope="module")
def recorded():
    with np.load(recording.PATH) as arrays:
        yield arrays


def elements(bits, kind):
    """The floats in ``bits``, one row for each element of ``kind``."""
    name, _, count = kind.partition("x")
    size = np.dtype(DTYPES[name]).itemsize
    rows = np.array([bits >> 8 * size * index for index in range(int(count or 1))])
    with np.errstate(invalid="ignore"):
        return rows.astype(f"u{size}").view(DTYPES[name]).astype(np.float64)


def assert_within_the_error_bound(case, simulated, real, threads=slice(None)):
    """The ISA's bounds, and one more unit in the last place for the simulator's own rounding."""
    opcode, kind = case.code.split()[0], case.outputs[0]
    simulated, real = elements(simulated, kind), elements(real, kind)
    info = ml_dtypes.finfo(DTYPES[kind.partition("x")[0]])
    relative, absolute = 3 * float(info.eps), 3 * float(info.smallest_subnormal)
    if opcode.startswith(("sin", "cos")):
        defined = ~(np.abs(elements(case.operands()[0][threads], kind)) > 100 * np.pi)
        simulated, real, absolute = simulated[defined], real[defined], 2**-14.7
    elif opcode.startswith("lg2"):
        absolute = 2**-22
    elif opcode == "tanh.approx.f32":
        relative = 2**-11
    elif opcode.endswith("ftz.f64"):
        relative = 2**-19
    np.testing.assert_allclose(simulated, real, relative, absolute, err_msg=case.code)


@pytest.mark.parametrize("family", EXACT)
def test_results_are_bit_exact_with_the_recording(family, recorded):
    cases = FAMILIES[family]
    digests = recording.summary(family, harness.run(sim.run_ptx, cases))
    pairs = zip(cases, digests, recorded[family], strict=True)
    assert [case.code for case, simulated, real in pairs if simulated != real] == []


def test_approximate_results_are_near_the_recording(recorded):
    cases = FAMILIES["approximate"]
    results = recording.summary("approximate", harness.run(sim.run_ptx, cases))
    for case, simulated, real in zip(cases, results, recorded["approximate"], strict=True):
        assert_within_the_error_bound(case, simulated, real, recording.SAMPLED)


def assert_agree(family, simulated, real):
    for case, ours, theirs in zip(FAMILIES[family], simulated, real, strict=True):
        if family == "approximate":
            assert_within_the_error_bound(case, ours[0], theirs[0])
            continue
        ours, theirs = recording.settled(case, ours), recording.settled(case, theirs)
        differences = [
            [[hex(row[thread]) for row in rows] for rows in (case.operands(), ours, theirs)]
            for thread in np.flatnonzero((ours != theirs).any(axis=0))[:5]
        ]
        assert not differences, f"{case.code} (operands, simulator, GPU)"


@pytest.mark.requires_gpu("sm_90a")
@pytest.mark.timeout(120)
@pytest.mark.parametrize("family", FAMILIES)
def test_results_agree_with_the_gpu(family, pytestconfig):
    if pytestconfig.getoption("tirx_sim", None):
        pytest.skip("needs the real GPU, not the simulated one")
    from support import cuda_driver

    cases = FAMILIES[family]
    assert_agree(family, harness.run(sim.run_ptx, cases), harness.run(cuda_driver.run_ptx, cases))
