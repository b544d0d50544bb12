import functools
import itertools

import numpy as np
import pytest
from tvm.script import tirx as T

import tirx_sync
from tirx_sync import FanIn, NamedBarrier, ShareSum, StreamK, SyncError, sim
from tirx_sync.protocols._divisors import Divisor

FIELDS = "worker", "order", "share", "shares"


@functools.cache
def walker(whole_is_given):
    """Marks each step that it is dealt with FIELDS. The host makes the schedule."""

    @T.prim_func
    def walk(marks: T.handle, workers: T.int32, whole: T.int32, splits: T.int32):
        tiles, steps = T.int32(), T.int32()
        out = T.match_buffer(marks, (tiles, steps, 1 + len(FIELDS)), "int32", align=4)
        given = T.meta_var({"whole": whole} if whole_is_given else {})
        work = StreamK(tiles, steps, workers=workers, splits=splits, **given)
        T.device_entry()
        cta = T.cta_id([workers])
        T.thread_id([1])
        work.init(cta)
        order: T.int32 = 0
        while work.valid():
            for k in range(work.first_step, work.first_step + work.steps):
                out[work.tile, k, 0] += 1
                out[work.tile, k, 1] = cta
                out[work.tile, k, 2] = order
                out[work.tile, k, 3] = work.share
                out[work.tile, k, 4] = work.shares
            order += 1
            work.next_tile()

    return walk


def deal(tiles, steps, workers, whole=None, splits=0):
    marks = np.zeros((tiles, steps, 1 + len(FIELDS)), "int32")
    sim.run(walker(whole is not None), marks, workers, whole or 0, splits, arch="sm_90")
    visits, worker, order, share, shares = np.moveaxis(marks, -1, 0)
    assert (visits == 1).all()
    starts = (np.diff(worker) != 0) | (np.diff(order) != 0)
    assert (share[:, 0] == 0).all() and (np.diff(share) == starts).all()
    assert (shares == share[:, -1:] + 1).all()
    assert shares[shares[:, 0] > 1, 0].sum() <= StreamK.slots(
        tiles, workers, whole=whole, splits=splits
    )
    return worker, shares[:, 0]


def test_every_step_is_dealt_once_and_no_worker_has_two_more_than_another():
    for tiles, steps, workers in itertools.product((1, 7, 12, 23), (1, 2, 16), (1, 6, 11)):
        worker, shares = deal(tiles, steps, workers)
        assert np.ptp(np.bincount(worker.ravel(), minlength=workers)) <= 1
        waves = tiles // workers if tiles % workers == 0 else max(tiles // workers - 1, 0)
        assert (shares[: waves * workers] == 1).all()


def test_splits_cut_each_later_tile_into_equal_shares():
    for steps, whole, splits in itertools.product((1, 7, 8), (0, 4, 9), (1, 2, 3, 10)):
        _, shares = deal(9, steps, 4, whole, splits)
        assert shares.tolist() == [1] * whole + [min(splits, steps)] * (9 - whole)


def test_the_hosts_reciprocals_divide_exactly_up_to_the_largest_int32():
    @T.prim_func
    def divide(totals: T.Buffer((32,), "int32"), size: T.int32):
        divisor = T.meta_var(Divisor(size))
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([32])
        totals[tid] = divisor.into(totals[tid])

    for size in 1, 3, 7, 641, 2**16, 2**30 + 1, 2**31 - 1:
        multiples = np.linspace(size, 2**31 - 1, 16, dtype="int64") // size * size
        totals = np.concatenate([multiples, multiples - 1]).astype("int32")
        sim.run(divide, quotients := totals.copy(), size)
        np.testing.assert_array_equal(quotients, totals // size)


def summer(tiles, steps, workers, size=8, teams=2, threads=32, spare=0, **cut):
    slots = StreamK.slots(tiles, workers, **cut) * teams

    @T.prim_func
    def add_steps(
        X: T.Buffer((tiles, steps, teams * threads, size)),
        Y: T.Buffer((tiles, teams * threads, size)),
        state: T.Buffer((FanIn.state_bytes(slots),), "uint8"),
        scratch: T.Buffer((slots * threads * size + spare,)),
    ):
        T.device_entry()
        cta = T.cta_id([workers])
        tid = T.thread_id([teams * threads])
        work = StreamK(tiles, steps, workers=workers, **cut)
        work.init(cta)
        group = T.meta_var(group_of(threads, teams, tid))
        sums = ShareSum(work, state, scratch, size, group=group, teams=teams, team=tid // threads)
        acc = T.alloc_local((size,), "float32")
        while work.valid():
            for i in T.unroll(size):
                acc[i] = 0.0
                for k in range(work.first_step, work.first_step + work.steps):
                    acc[i] += X[work.tile, k, tid, i]
            sums.reduce(acc)
            if sums.last:
                for i in T.unroll(size):
                    Y[work.tile, tid, i] = acc[i]
            work.next_tile()

    X = np.random.default_rng(0).standard_normal((tiles, steps, teams * threads, size), "float32")
    state = np.zeros(FanIn.state_bytes(slots), "uint8")
    return add_steps, X, np.zeros_like(X[:, 0]), state, np.zeros(slots * threads * size, "float32")


def group_of(threads, teams, tid):
    return "thread" if threads == 1 else NamedBarrier(threads, groups=teams, index=tid // threads)


@pytest.mark.parametrize("size", [8, 44])
def test_shares_are_added_in_the_order_of_k_at_any_residency_with_no_reset(size):
    func, X, Y, *workspace = summer(2, 7, 5, size, splits=7)
    assert tirx_sync.check(func, "sm_90") == []
    expected = functools.reduce(np.add, X.swapaxes(0, 1))
    assert not np.array_equal(expected, functools.reduce(np.add, X.swapaxes(0, 1)[::-1]))
    for seed in range(6):
        Y.fill(np.nan)
        report = sim.run(func, X, Y, *workspace, arch="sm_90", seed=seed, resident_ctas=1 + seed)
        assert not report.findings and not report.notes
        np.testing.assert_array_equal(Y, expected)


def test_three_workers_sharing_two_tiles_are_proved():
    func, X, Y, *workspace = summer(2, 3, 3, size=4, teams=1, threads=1)

    def scenario(machine):
        machine.launch(func, X, result := Y.copy(), *(each.copy() for each in workspace))
        machine.synchronize()
        np.testing.assert_allclose(result, X.sum(1), atol=1e-6)

    report = sim.verify(scenario, arch="sm_90", progress=False)
    assert report.verdict == "proved", report


def test_stream_k_gives_the_same_bits_every_time(device):
    tiles, steps, workers, runs = (7, 9, 5, 2) if device.simulated else (301, 64, 132, 60)
    func, X, Y, *workspace = summer(tiles, steps, workers)
    results = []
    for _ in range(runs):
        device.run(func, X, result := np.full_like(Y, np.nan), *workspace)
        results.append(result)
    np.testing.assert_allclose(results[0], X.sum(1), atol=1e-4)
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"spare": -4}, "scratch needs 12288 bytes"),
        ({"size": 6}, "size must be a multiple of 4"),
        ({"whole": 5}, "whole must be from 0 to 4, got 5"),
    ],
)
def test_bad_arguments_are_refused(options, words):
    with pytest.raises(SyncError, match=words):
        summer(4, 8, 3, **options)
