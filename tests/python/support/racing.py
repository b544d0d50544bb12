"""Assertions on what the simulator finds in a kernel that has a switch."""

import linecache
import os
from unittest import mock

import tirx_sync
from tirx_sync import sim
from tirx_sync.sim.search import verification

SCHEDULES = 30
SEARCHES = bool(os.environ.get("TIRX_SYNC_EXHAUSTIVE"))


def findings(program, *args, **options):
    with tirx_sync.options(check="off"):
        return sim.explore(program, *args, progress=False, **options).findings


def verdict(program, *args, **options):
    """That of the search alone, with no random schedules beside it."""
    with tirx_sync.options(check="off"), mock.patch.object(verification, "_SAMPLES", 0):
        return sim.verify(program, *args, progress=False, **options).verdict


def assert_silent(program, *args, schedules=SCHEDULES, **options):
    found = findings(program, *args, schedules=schedules, **options)
    assert not found, "\n".join(map(str, found))
    assert not SEARCHES or verdict(program, *args, schedules=3, **options) != "faulty"


def assert_reported(program, *args, rule, text="", on="", severity="error", **options):
    """Some finding has ``rule`` and ``text``, on a line that has ``on``.

    Every schedule must also show that something is wrong, however lucky it is.
    """
    runs = [findings(program, *args, schedules=1, seed=s, **options) for s in range(SCHEDULES)]
    assert [seed for seed, found in enumerate(runs) if not found] == []
    found = [finding for run in runs for finding in run]

    def matches(finding):
        where = finding.location
        line = linecache.getline(where.file, where.line) if where else ""
        return (
            (finding.rule, finding.severity) == (rule, severity)
            and text in finding.message
            and on in line
            and finding.fix
        )

    assert any(map(matches, found)), "\n".join(map(str, found[:6]))
    if SEARCHES and severity == "error":
        assert verdict(program, *args, **options) == "faulty"


def assert_switch(program, *args, gpus=1, fault=1, **expected):
    """The last argument of ``program`` is zero for the sound form, or ``fault`` for the broken."""
    assert_silent(program, *args, 0, gpus=gpus)
    assert_reported(program, *args, fault, gpus=gpus, **expected)
