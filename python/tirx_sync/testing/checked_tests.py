"""pytest in a checked run: an error fails the test that caused it."""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import Any

import pytest

from .._run.expecting import able_to_expect, findings_of
from .._run.member import Member
from ..diagnostics import Finding, SyncError, SyncWarning
from ..sink import Journal


class CheckedTests:
    """The hooks that the plugin adds under ``tirx-sync run`` and with ``--tirx-sim``."""

    def __init__(self, member: Member, config: pytest.Config) -> None:
        self._member, self._sink = member, member.sink
        self._journal = Journal(member.settings.journal)
        self._found: list[Finding] = []  # In the phase of a test that has just ended.
        member.become_tester()
        patch = pytest.MonkeyPatch()
        patch.setattr(pytest, "raises", able_to_expect(member, pytest.raises, SyncError))
        patch.setattr(pytest, "warns", able_to_expect(member, pytest.warns, SyncWarning))
        config.add_cleanup(patch.undo)

    def pytest_report_header(self) -> str:
        settings = self._member.settings
        name = "tvm.cuda(0)" if settings.tvm_only else "cuda:0"
        return f"tirx_sync: {name} is a simulated {settings.arch}"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, Any, Any]:
        if (device := self._member.device) is not None:
            # A test then follows the same schedule whichever others ran before it.
            device.system.reseed(self._member.settings.seed)
        with self._member.collecting() as self._found:
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        with self._member.collecting() as self._found:
            return (yield)

    pytest_runtest_teardown = pytest_runtest_call

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """This comes after ``xfail`` and ``skip`` have had their say, and overrules them."""
        report = yield
        found = self._found.copy()
        self._found.clear()  # After a subtest's report, its test goes on collecting into this.
        raised = findings_of(call.excinfo and call.excinfo.value)
        if any(mark.kwargs.get("raises") is SyncError for mark in item.iter_markers("xfail")):
            found = [finding for finding in found if finding not in raised]
        for finding in found:
            self._sink.count(finding)
        shown = raised if report.failed else ()
        errors = [str(each) for each in found if each.severity == "error" and each not in shown]
        errors += [
            entry.text
            for entry in self._journal.read()
            if entry.severity == "error" and entry.tester == os.getpid() and not entry.shown
        ]
        if errors:
            earlier = f"\n\nThe test also failed:\n{report.longrepr}" if report.failed else ""
            report.outcome, report.longrepr = "failed", "\n".join(errors) + earlier
            vars(report).pop("wasxfail", None)
        return report

    def pytest_sessionfinish(self) -> None:
        """A test that calls ``pytest.exit`` gets no report."""
        for finding in self._found:
            self._sink.add(finding, fatal=finding.severity == "error")
