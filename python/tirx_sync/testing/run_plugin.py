"""The pytest plugin under ``tirx-sync run``: an error fails the test that caused it."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import warnings
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from ..diagnostics import SyncError, SyncWarning

if TYPE_CHECKING:
    from ..sim.emulation.device import Device

_EMULATION = "tirx_sync.sim.emulation.process"
_SEED: pytest.StashKey[int] = pytest.StashKey()


def _device() -> Device | None:
    return getattr(sys.modules.get(_EMULATION), "installed", None)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests() -> None:
    """pytest-xdist's workers are new processes, which need a GPU of their own."""
    settings = os.environ.get("TIRX_SYNC_RUN")
    if settings and "PYTEST_XDIST_WORKER" in os.environ and _device() is None:
        from ..sim.emulation import process as emulation

        emulation.install(*json.loads(settings))


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if (device := _device()) is None:
        return
    if config.getoption("tirx_sim"):
        raise pytest.UsageError("--tirx-sim and `tirx-sync run` each simulate the GPU; use one")
    config.stash[_SEED] = device.system.seed


def pytest_report_header() -> str | None:
    device = _device()
    return None if device is None else f"tirx_sync: cuda:0 is a {device.name}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, Any, Any]:
    if (device := _device()) is not None:
        # A test then follows the same schedule whichever others ran before it.
        device.system.reseed(item.config.stash[_SEED])
    return (yield from _answer_for_findings())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, Any, Any]:
    return (yield from _answer_for_findings())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown() -> Generator[None, Any, Any]:
    return (yield from _answer_for_findings())


def _answer_for_findings() -> Generator[None, Any, Any]:
    """Wraps one phase of a test, and runs the launches that it leaves queued."""
    __tracebackhide__ = True
    if (device := _device()) is None or device.log is None:
        return (yield)
    result, failure = None, None
    with device.log.collect() as findings:
        try:
            result = yield
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
            failure = error
        with contextlib.suppress(SyncError):  # The log has it.
            device.finish()
    for finding in findings:
        if device.log.count(finding) and finding.severity != "error":
            warnings.warn_explicit(SyncWarning(finding), SyncWarning, "tirx-sync", 0)
    raised = getattr(failure, "findings", ()) if isinstance(failure, SyncError) else ()
    if errors := [f for f in findings if f.severity == "error" and f not in raised]:
        raise pytest.fail.Exception(str(SyncError(*errors)), failure is not None) from failure
    if failure is not None:
        raise failure
    return result
