"""A ring needs each of its fences and waits, and loses nothing in many rounds on a GPU."""

import os
import traceback

import numpy as np
import pytest
from tvm.script import tirx as T
from tvm.tirx.script.builder.frame import PrimFuncFrame

from support import pipeline_kinds
from support.pipeline_kinds import EVERY, Kinds
from support.protocol_workloads import ROUND, WRITER, dawdle, stamp
from tirx_sync import NamedBarrier, StoreRing, sim
from tirx_sync.compiler import tracing
from tirx_sync.protocols import _build, _threads, pipeline, store_ring
from tirx_sync.testing import find_device

EXHAUSTIVE = bool(os.environ.get("TIRX_SYNC_EXHAUSTIVE"))
# Between them, these emit every line that the others do.
SAMPLE = [
    Kinds("tma", "threads"),
    Kinds("cp.async", "wgmma"),
    Kinds("tma", "threads+wgmma", "cluster"),
    Kinds("threads", "tcgen05", "pair"),
    Kinds("threads", "threads", "cta", "tensor"),
]
STEPS = ("acquire", "copy", "commit", "tail", "wait", "_free", "release", "drain")
ROUNDS = 50_000  # The sums stay below 2**23, where an MMA adds integers exactly.


@pytest.fixture
def sites(monkeypatch):
    """The fences and waits that are traced. A kernel skips the one that its last argument names."""
    found = []

    def emit(*calls):
        files = pipeline.__file__, store_ring.__file__
        callers = [each.name for each in traceback.extract_stack()[::-1] if each.filename in files]
        step = next((name for name in callers if name in STEPS), None)
        func = next(each for each in tracing.place().frames if isinstance(each, PrimFuncFrame))
        for call in calls:
            name = call.op.name.rpartition(".")[2].removeprefix("sync_")
            if not step or not any(word in name for word in ("fence", "wait", "_sync")):
                _build.emit(call)
                continue
            if (site := f"{name} in {step}") not in found:
                found.append(site)
            with _build.when(T.NE(func.args[-1], found.index(site))):
                _build.emit(call)

    for module in pipeline, store_ring, _threads:
        monkeypatch.setattr(module, "emit", emit)
    return found


def needless(sites, func, *args, arch):
    """The sites whose loss no schedule shows. What CUTLASS also omits gets only a note."""

    def is_clean(omitted):
        options = {"arch": arch, "progress": False}
        runs = (sim.explore(func, *args, omitted, schedules=n, **options) for n in (2, 20))
        return not any(report.findings or report.notes for report in runs)

    assert len(sites) >= 3 and is_clean(-1)
    return [site for number, site in enumerate(sites) if is_clean(number)]


@pytest.mark.parametrize("kinds", EVERY if EXHAUSTIVE else SAMPLE, ids=str)
def test_a_pipeline_needs_each_of_its_fences_and_waits(kinds, sites):
    *args, _ = pipeline_kinds.arguments(kinds)
    found = needless(sites, pipeline_kinds.kernel(kinds), *args, arch=kinds.arch)
    # The ISA wants each lane's tcgen05 fence ahead of the arrival, and the simulator tracks warps.
    # Before it frees tensor memory, the kernel itself waits for all that the tail does.
    unseen = [site for site in sites if "warp_sync" in site or site.endswith("in tail")]
    assert found == (unseen if kinds.memory == "tensor" else [])


def adding_stores(ctas):
    """Each of two groups adds a row of stamps to ``sums`` in each round, and then reads the sum."""

    @T.prim_func
    def kernel(
        sums: T.Buffer((2 * ctas, 64), "uint32"),
        seen: T.Buffer((2 * ctas, 64), "uint32"),
        rounds: T.int32,
        omitted: T.int32,
    ):
        T.device_entry()
        cta = T.cta_id([ctas])
        tid = T.thread_id([128])
        team, t, row = T.meta_var((tid // 64, tid % 64, 2 * cta + tid // 64))
        rows = T.alloc_shared((2, 2, 64), "uint32", align=128)
        stores = StoreRing(2, group=NamedBarrier(64, groups=2, index=team))
        for turn in T.serial(rounds, unroll=False):
            with stores.produce() as stage:
                dawdle(turn, 4 * cta + tid // 32)
                rows[team, stage, t] = stamp(turn, t)
                stores.copy(sums[row, :], rows[team, stage, :], use_tma_reduce="add")
        stores.tail()
        seen[row, t] = sums[row, t]

    return kernel


def test_a_store_ring_needs_each_of_its_fences_and_waits(sites):
    sums, seen = np.zeros((2, 2, 64), "uint32")
    assert needless(sites, adding_stores(1), sums, seen, 5, arch="sm_90a") == []


def device_and_sizes(arch, on_gpu, monkeypatch):
    """Where to run, in how many clusters and for how many rounds."""
    if not on_gpu:
        monkeypatch.setattr("tirx_sync.toolchain.gpu.visible", tuple)
    return find_device(arch), *((132, ROUNDS) if on_gpu else (2, 13))


def on_a_gpu(arch, *args):
    marks = pytest.mark.requires_gpu(arch), pytest.mark.timeout(30, method="thread")
    return pytest.param(*args, True, marks=marks)


@pytest.mark.parametrize(
    ("kinds", "on_gpu"),
    [
        *((kinds, False) for kinds in (EVERY if EXHAUSTIVE else SAMPLE[2:3])),
        *(on_a_gpu(kinds.arch, kinds) for kinds in EVERY),
    ],
    ids=str,
)
def test_a_pipeline_with_stalling_warps_loses_no_stage(kinds, on_gpu, monkeypatch):
    device, clusters, rounds = device_and_sizes(kinds.arch, on_gpu, monkeypatch)
    X, out, *_ = args = pipeline_kinds.arguments(kinds, clusters=clusters, rounds=rounds)
    device.run(pipeline_kinds.kernel(kinds, stages=3, clusters=clusters, skewed=True), *args)
    expected = pipeline_kinds.expected(kinds, X, rounds)
    np.testing.assert_array_equal(out, np.tile(expected, (clusters, 1)))


@pytest.mark.parametrize("on_gpu", [False, on_a_gpu("sm_90a")])
def test_a_store_ring_with_stalling_warps_loses_no_stage(on_gpu, monkeypatch):
    device, ctas, rounds = device_and_sizes("sm_90a", on_gpu, monkeypatch)
    sums, seen = (np.zeros((2 * ctas, 64), "uint32") for _ in range(2))
    device.run(adding_stores(ctas), sums, seen, rounds, -1)
    turns, writers = np.ogrid[:rounds, :64]
    expected = (turns * ROUND + writers * WRITER).sum(0).astype("uint32")
    np.testing.assert_array_equal(seen, np.tile(expected, (2 * ctas, 1)))
