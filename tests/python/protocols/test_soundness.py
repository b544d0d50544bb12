"""Every protocol is clean under many schedules, and needs each of its barriers and fences."""

import dataclasses
import functools
import itertools
import linecache
import os
import re

import pytest
import tvm
import tvm_ffi
from tvm import tirx

import tirx_sync
from support import protocol_workloads as workloads
from support import team_workloads
from tirx_sync.compiler import source_lines
from tirx_sync.sim.search import verification

EXHAUSTIVE = bool(os.environ.get("TIRX_SYNC_EXHAUSTIVE"))
SCHEDULES = 200
# A schedule of eight ranks is slow.
FEWER = {} if EXHAUSTIVE else {"all-gather": 8, "peer-barrier": 30, "peer-barrier-multicast": 30}

WORKLOADS = {
    "named-barriers": lambda: workloads.named_barriers(1),
    "mbarriers-cta": lambda: workloads.mbarrier_ring(1, "cta"),
    "mbarriers-cluster": lambda: workloads.mbarrier_ring(4, "cluster", 4),
    "mbarriers-pair": lambda: workloads.mbarrier_pairs(4, 4),
    "tmem": lambda: workloads.tmem_rounds(1),
    "tmem-pair": lambda: workloads.tmem_rounds(2, named=True),
    "grid": lambda: workloads.grid_barrier(3, 64),
    "grid-split": lambda: workloads.grid_barrier(3, 64, split=True, named=True),
    "fan-in": lambda: workloads.fan_in(1, 3),
    "fan-in-named": lambda: workloads.fan_in(2, 2, named=True),
    "tile-counters": lambda: workloads.tile_ring(2, 2),
    "tile-counters-named": lambda: workloads.tile_ring(3, 1, named=True),
    "channel": lambda: workloads.channel_ring(2, count=3, depth=2),
    "channel-between-gpus": lambda: team_workloads.channel_between_gpus(2),
    "all-gather": lambda: team_workloads.all_gather(8, count=1),
    "all-gather-wide": lambda: team_workloads.all_gather(2, count=3),
    "peer-barrier": lambda: team_workloads.peer_rounds(8),
    "peer-barrier-multicast": lambda: team_workloads.peer_rounds(8, multicast=True),
    "peer-signals": lambda: team_workloads.peer_rounds(3, slots=2, ring=True),
    "peer-signals-multicast": lambda: team_workloads.peer_rounds(3, ring=True, multicast=True),
}
# The others add no barrier or fence to these.
MUTATED = [
    *("named-barriers", "mbarriers-cta", "mbarriers-cluster", "tmem-pair", "grid", "channel"),
    *("fan-in", "tile-counters", "peer-barrier-multicast", "peer-signals-multicast"),
]


@functools.cache
def workload(name):
    return WORKLOADS[name]()


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_checker_and_every_schedule_find_nothing(name):
    assert tirx_sync.check(workload(name).func, "sm_100a") == []
    assert workload(name).explore(FEWER.get(name, SCHEDULES)) == []


@pytest.mark.parametrize(
    "name", ["tmem-pair", "grid", "fan-in", "tile-counters", "channel", "peer-barrier"]
)
def test_a_kernel_prints_and_parses_back(name):
    script = workload(name).func.script()
    assert tvm.script.from_source(script).script() == script


SYNCHRONIZING = re.compile(r"cta_sync|bar_sync|bar_arrive|barrier_cluster|fence|wait")
WEAKER = {"release": "relaxed", "acquire": "relaxed", "sys": "gpu"}


def weakenings(stmt):
    """Each way to take one barrier, fence, wait or ordering out of a statement, and its name."""
    if isinstance(stmt, tirx.While):
        if "clock" not in str(stmt):
            yield "the polling loop", tirx.Evaluate(0)
        return
    call = stmt.value
    if not isinstance(call, tvm.ir.Call):
        return
    words = [arg.value if isinstance(arg, tvm.ir.StringImm) else "" for arg in call.args]
    name = ".".join(filter(None, [call.op.name.rpartition(".")[2], *words]))
    if SYNCHRONIZING.search(call.op.name):
        yield name, tirx.Evaluate(0)
        if "wait_until" not in name:
            return
    for position, word in enumerate(words):
        if word in WEAKER and "relaxed" not in words:
            args = [
                *call.args[:position],
                tvm.ir.StringImm(WEAKER[word]),
                *call.args[position + 1 :],
            ]
            weaker = tvm.ir.Call(call.op, args, call.attrs, call.ty_args, call.span, call.ty)
            yield f"{word} of {name}", tirx.Evaluate(weaker)


def is_scaffolding(stmt):
    """Whether a workload marks the line as only repeating a call that it tests on another."""
    where = source_lines.location(stmt.span)
    return where and linecache.getline(where.file, where.line).endswith("# scaffolding\n")


def mutants(func):
    lowered, sites = tirx_sync.lower(func, "sm_100a"), []
    kinds = (tirx.Evaluate, tirx.While)
    tvm_ffi.structural_walk(lowered.body, [(kind, sites.append) for kind in kinds])
    for site in itertools.filterfalse(is_scaffolding, sites):
        for name, replacement in weakenings(site):

            def swap(stmt, site=site, replacement=replacement):
                return replacement if stmt.same_as(site) else stmt

            body = tvm_ffi.structural_map(
                lowered.body, [(kind, swap) for kind in kinds], order="pre"
            )
            yield name, lowered.with_body(body)


def variants(sound, func):
    """``sound`` with ``func`` as its kernel, with multicast or without."""
    yield dataclasses.replace(sound, func=func)
    if getattr(sound, "multicast", False):
        yield dataclasses.replace(sound, func=func, multicast=False)


def objections(sound, func):
    """The rules that ``func`` breaks in place of ``sound.func``."""
    runs = (each.explore(schedules) for schedules in (2, 30) for each in variants(sound, func))
    return {finding.rule for finding in next(filter(None, runs), [])}


@pytest.mark.parametrize("name", MUTATED)
def test_the_simulator_objects_to_the_loss_of_any_barrier_fence_or_ordering(name):
    sound = workload(name)
    assert sound.explore(2) == []
    verdicts = [(removed, objections(sound, func)) for removed, func in mutants(sound.func)]
    assert verdicts
    assert [removed for removed, rules in verdicts if not rules] == []


# Each on two or three parties, with enough rounds to reuse its state.
PROVED = {
    "named-barriers": (lambda: workload("named-barriers"), 3),
    "mbarriers-cta": (lambda: workload("mbarriers-cta"), 5),
    "mbarriers-cluster": (lambda: workloads.mbarrier_ring(2, "cluster", 2), 5),
    "tmem": (lambda: workload("tmem"), 2),
    "grid": (lambda: workloads.grid_barrier(2, 64), 3),
    "all-gather-wide": (lambda: workload("all-gather-wide"), 3),
    "peer-signals-multicast": (lambda: workload("peer-signals-multicast"), 3),
}


@pytest.mark.parametrize("name", PROVED)
def test_the_search_proves_a_protocol(name):
    make, rounds = PROVED[name]
    report = make().verify(rounds)
    assert report.verdict == "proved", report


@pytest.mark.parametrize("name", MUTATED)
def test_the_search_alone_proves_no_protocol_that_has_lost_what_it_needs(name, monkeypatch):
    if name not in ("named-barriers", "grid") and not EXHAUSTIVE:
        pytest.skip("set TIRX_SYNC_EXHAUSTIVE")
    monkeypatch.setattr(verification, "_SAMPLES", 0)
    sound = workload(name)
    for removed, func in mutants(sound.func):
        for mutant in variants(sound, func):
            if (report := mutant.verify(workloads.ROUNDS)).findings:
                break
        # The loss of a fence that production kernels also omit is a warning.
        errors = [finding for finding in report.findings if finding.severity == "error"]
        assert report.findings and (report.verdict == "faulty") == bool(errors), removed


def test_a_pair_that_skips_its_handshake_frees_before_the_peer_has_allocated(monkeypatch):
    monkeypatch.setattr(tirx_sync.TmemAllocator, "_meet_peer", lambda self: None)
    findings = workloads.tmem_rounds(2).explore(10)
    assert "tmem-free-before-peer" in {finding.rule for finding in findings}
