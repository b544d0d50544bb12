"""The pytest plugin's simulator: the ``--tirx-sim`` option and the ``device`` fixture."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from ..arch import Arch
from ..toolchain import gpu
from .device import Device, find_device

if TYPE_CHECKING:
    from ..sim.core.system import System

_SYSTEM: pytest.StashKey[System] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tirx_sync")
    group.addoption(
        "--tirx-sim",
        metavar="ARCH",
        help="make tvm.cuda(0) a simulated GPU of this architecture, such as sm_100a",
    )
    group.addoption(
        "--tirx-sim-strict",
        action="store_true",
        help="with --tirx-sim, fail on the hazards that are otherwise warnings",
    )
    group.addoption(
        "--tirx-sim-seed",
        metavar="SEED",
        type=int,
        default=0,
        help="the schedule that --tirx-sim and the device fixture follow (default: 0)",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "device_arch(*archs): the targets on which the device fixture may run the test, spelled "
        "as for requires_gpu; the simulator takes the first (default: sm_100a or its family)",
    )
    if not 0 <= config.getoption("tirx_sim_seed") < 2**63:
        raise pytest.UsageError("--tirx-sim-seed must be in 0..2**63 - 1")
    if config.getoption("tirx_sim") is None:
        if config.getoption("tirx_sim_strict"):
            raise pytest.UsageError("--tirx-sim-strict needs --tirx-sim=ARCH")
        return
    from ..sim.emulation import device
    from ..sim.emulation.tvm import device as tvm_device

    try:
        strict = config.getoption("tirx_sim_strict")
        simulated = device.Device(config.getoption("tirx_sim"), strict=strict, blocking=True)
        tvm_device.install(simulated)
        config.stash[_SYSTEM] = simulated.system
    except (ValueError, RuntimeError) as error:
        raise pytest.UsageError(f"--tirx-sim: {error}") from None


def pytest_report_header(config: pytest.Config) -> str | None:
    arch = config.getoption("tirx_sim")
    return arch and f"tirx_sync: tvm.cuda(0) is a simulated {arch}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Iterator[None]:
    if _SYSTEM not in item.config.stash:
        return (yield)
    from ..compiler import source_lines

    # A test then follows the same schedule whichever others ran before it.
    item.config.stash[_SYSTEM].reseed(item.config.getoption("tirx_sim_seed"))
    with source_lines.marked():
        return (yield)


@pytest.fixture(params=["sim", pytest.param("gpu", marks=pytest.mark.requires_gpu)])
def device(request: pytest.FixtureRequest) -> Device:
    """Runs a test twice: on the simulator, and on the GPU if there is one that is capable."""
    marker = request.node.get_closest_marker("device_arch")
    archs = marker.args if marker else ("sm_100a", "sm_100f")
    if request.param == "sim":
        return Device(str(Arch.parse(archs[0])), True, request.config.getoption("tirx_sim_seed"))
    if request.config.getoption("tirx_sim"):
        pytest.skip("needs a real GPU, which --tirx-sim hides")
    if (found := find_device(*archs)).simulated:
        pytest.skip(f"needs a GPU for {' or '.join(archs)}; found {gpu.visible()[0]}")
    return found
