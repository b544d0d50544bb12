"""Tests that are written for a GPU. cli/test_run.py runs them under ``tirx-sync run``."""

import contextlib

import pytest

from tirx_sync import SyncError
from tirx_sync.sim.emulation import process as emulation


@pytest.fixture
def simulated():
    """For a test of what a real GPU does not report or refuse."""
    if emulation.installed is None:
        pytest.skip("needs `tirx-sync run`")
    return emulation.installed


@pytest.fixture
def reports():
    """``with reports("data-race") as found:`` expects exactly these rules from the block.

    A real GPU runs a block that expects none, and skips the rest of a test at one that does.
    """

    @contextlib.contextmanager
    def expect(*rules):
        if (simulated := emulation.installed) is None:
            if rules:
                pytest.skip("a real GPU reports nothing")
            yield []
            return
        with simulated.log.collect() as found, contextlib.suppress(SyncError):
            yield found
            simulated.finish()
        assert {finding.rule for finding in found} == set(rules), found

    return expect
