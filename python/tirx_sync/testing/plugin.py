"""The pytest plugin: the ``requires_gpu`` marker and the ``--tirx-gpu`` option.

pytest loads this in every run, so it imports neither TVM nor CUDA until a test needs them.
"""

from __future__ import annotations

from collections.abc import Sequence

import pytest

from ..arch import Arch
from ..toolchain import gpu

pytest_plugins = ["tirx_sync.testing.sim_plugin", "tirx_sync.testing.run_plugin"]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tirx_sync").addoption(
        "--tirx-gpu",
        action="store_true",
        help="run only the tests marked requires_gpu, and fail if there is no GPU",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "requires_gpu(*archs, count=1, multicast=False): skip unless that many GPUs can run one "
        "of the targets; 'sm_90' admits later GPUs too, 'sm_100f' its family, 'sm_90a' one chip",
    )
    if config.getoption("tirx_gpu") and not gpu.visible():
        raise pytest.UsageError("--tirx-gpu needs a GPU and found none; see `tirx-sync doctor`")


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
