import pytest

from tirx_sync import gpu, sim


@pytest.fixture(
    params=["simulator", pytest.param("gpu", marks=pytest.mark.requires_gpu("sm_100a"))]
)
def run_sm100(request):
    """Runs sm_100a PTX, with the arguments of ``sim.run_ptx``."""
    if request.param == "simulator":
        return sim.run_ptx
    if not gpu.visible():
        pytest.skip("raw PTX needs the real driver")
    import cuda_driver

    return cuda_driver.run_ptx
