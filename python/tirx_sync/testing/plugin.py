"""The pytest plugin: its options, its markers and the ``device`` fixture.

pytest loads this in every run, so it imports neither TVM nor CUDA until a test needs them.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pytest

from ..arch import Arch
from ..toolchain import gpu
from .device import Device, find_device

if TYPE_CHECKING:
    from .._run.leader import Leader
    from .._run.member import Member

# Errors that TVM's own Blackwell tests have, and that hardware forgives.
_TOLERATED = ("mbarrier-init-race", "mbarrier-uninitialized", "tmem-free-under-access")
_LEADER: pytest.StashKey[Leader] = pytest.StashKey()
# Registered before any conftest.py is loaded, so it runs after their handlers.
_at_exit = contextlib.ExitStack()
atexit.register(_at_exit.close)


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("tirx_sync").addoption
    add(
        "--tirx-gpu",
        action="store_true",
        help="run only the tests marked requires_gpu, and fail if there is no GPU",
    )
    add(
        "--tirx-sim",
        metavar="ARCH",
        help="make tvm.cuda(0) a simulated GPU of this architecture, such as sm_100a",
    )
    add(
        "--tirx-sim-strict",
        action="store_true",
        help=f"with --tirx-sim, fail on {', '.join(_TOLERATED)} too",
    )
    add(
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
        "requires_gpu(*archs, count=1, multicast=False): skip unless that many GPUs can run one "
        "of the targets; 'sm_90' admits later GPUs too, 'sm_100f' its family, 'sm_90a' one chip",
    )
    config.addinivalue_line(
        "markers",
        "device_arch(*archs): the targets on which the device fixture may run the test, spelled "
        "as for requires_gpu; the simulator takes the first (default: sm_100a or its family)",
    )
    if not 0 <= config.getoption("tirx_sim_seed") < 2**63:
        raise pytest.UsageError("--tirx-sim-seed must be in 0..2**63 - 1")
    # A process that is part of a run has imported this already.
    member = getattr(sys.modules.get("tirx_sync._run.member"), "current", None)
    if config.getoption("tirx_sim") is None:
        if config.getoption("tirx_sim_strict"):
            raise pytest.UsageError("--tirx-sim-strict needs --tirx-sim=ARCH")
    elif member is None:
        member = _lead_run(config)
    elif not member.settings.tvm_only:
        raise pytest.UsageError("--tirx-sim and `tirx-sync run` each simulate the GPU; use one")
    elif any(getattr(member.settings, name) != v for name, v in _chosen(config).items()):
        raise pytest.UsageError("--tirx-sim: this process is simulated already, with other options")
    if member is not None:
        from .checked_tests import CheckedTests

        config.pluginmanager.register(CheckedTests(member, config))
    if config.getoption("tirx_gpu") and not gpu.visible():
        raise pytest.UsageError("--tirx-gpu needs a GPU and found none; see `tirx-sync doctor`")


def _chosen(config: pytest.Config) -> dict[str, Any]:
    return {
        "arch": config.getoption("tirx_sim"),
        "seed": config.getoption("tirx_sim_seed"),
        "tolerate": [] if config.getoption("tirx_sim_strict") else list(_TOLERATED),
    }


def _lead_run(config: pytest.Config) -> Member:
    from .._run import leader, member
    from .._run.settings import Settings

    try:
        Arch.parse(config.getoption("tirx_sim"))
    except ValueError as error:
        raise pytest.UsageError(f"--tirx-sim: {error}") from None
    settings = Settings(
        journal=_at_exit.enter_context(leader.new_journal()),  # pytest.main() may be called again.
        leader=os.getpid(),
        tvm_only=True,
        **_chosen(config),
    )
    leading = config.stash[_LEADER] = leader.Leader(settings)
    _at_exit.callback(leading.fail_on_new_errors)
    joined = member.join(settings)
    joined.has_failed = leading.has_new_errors
    return joined


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    """An error outside any test, as while a module is imported, fails the session."""
    if (leader := session.config.stash.get(_LEADER, None)) and leader.conclude():
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


@pytest.hookimpl(trylast=True)  # Syrupy deletes the snapshots of tests that it never saw.
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("tirx_gpu"):
        others = [item for item in items if not item.get_closest_marker("requires_gpu")]
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if item.get_closest_marker("requires_gpu")]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    for marker in item.iter_markers("requires_gpu"):
        if reason := _unmet(_gpus(item.config), *marker.args, **marker.kwargs):
            item.add_marker(pytest.mark.skip(reason=reason))  # pytest then names the test's line.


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


def _gpus(config: pytest.Config) -> Sequence[gpu.Gpu]:
    if simulated := config.getoption("tirx_sim", None):
        return [gpu.Gpu("a simulated GPU", Arch.parse(simulated))]
    return gpu.visible()


def _unmet(gpus: Sequence[gpu.Gpu], *archs: str, count: int = 1, multicast: bool = False) -> str:
    """Why ``gpus`` do not meet a marker's arguments, or nothing if they do."""
    targets = [Arch.parse(arch) for arch in archs]
    suitable = [
        device
        for device in gpus
        if (not targets or any(map(device.arch.includes, targets)))
        and (device.multicast or not multicast)
    ]
    if len(suitable) >= count:
        return ""
    need = "a GPU" if count == 1 else f"{count} GPUs"
    if targets:
        need += " for " + " or ".join(f"{t}" if t.suffix else f"{t} or later" for t in targets)
    if multicast:
        need += " with multicast"
    return f"needs {need}; found {', '.join(map(str, gpus)) or 'no GPU'}"
