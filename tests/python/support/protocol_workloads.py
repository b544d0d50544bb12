"""Kernels that pass stamped payloads through each protocol, with NumPy's answer for each.

A reader folds all that it reads into one word, in order, so one stale, early or torn payload in a
million rounds changes the result. The simulator and the GPU run the same kernels.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm.script import tirx as T

from tirx_sync import (
    Channel,
    FanIn,
    GridBarrier,
    MBarriers,
    NamedBarrier,
    TileCounters,
    TmemAllocator,
    sim,
)

ROUND, WRITER, FOLD = 0x9E3779B1, 0x85EBCA6B, 31
NEAR_WRAP = 2**32 - 3
ROUNDS = 6


def stamp(step, writer):
    return T.uint32(step) * T.uint32(ROUND) + T.uint32(writer) * T.uint32(WRITER)


def fold(total, value):
    return total * T.uint32(FOLD) + value


def folded(writers, steps):
    """The fold of the stamps of ``writers``, over ``steps`` steps."""
    weights = np.full(steps, FOLD, np.uint32)
    weights[0] = 1
    weights = np.cumprod(weights, dtype=np.uint32)[::-1]
    of_steps = np.dot(weights, np.arange(steps, dtype=np.uint32) * np.uint32(ROUND))
    return of_steps + np.uint32(writers) * np.uint32(WRITER) * weights.sum(dtype=np.uint32)


@T.inline
def dawdle(step, who):
    """Hold up a changing few of the warps, by up to two microseconds."""
    noise = stamp(step, who) * stamp(who + 1, step + 1) >> T.uint32(12)
    if noise % T.uint32(256) == 0:
        T.cuda.nano_sleep(noise >> T.uint32(9))


@dataclass
class Workload:
    """A kernel over ``(state, seen, rounds)``, in which each reader reads one writer."""

    func: Any
    state: np.ndarray
    writers: np.ndarray
    world: int = 1

    def explore(self, schedules, rounds=ROUNDS):
        """The findings of many schedules. A result that differs from NumPy's is one."""
        options = {"gpus": self.world, "schedules": schedules, "progress": False}
        return sim.explore(self._scenario, rounds, **options).findings

    def verify(self, rounds):
        return sim.verify(self._scenario, rounds, gpus=self.world, progress=False)

    def _scenario(self, machine, rounds):
        seen = np.zeros(self.writers.shape, np.uint32)
        self._queue(machine, seen, rounds)
        machine.synchronize()
        np.testing.assert_array_equal(seen, folded(self.writers, rounds))

    def run(self, device, rounds):
        """Run on the ``device`` fixture twice, with no reset between, and compare with NumPy."""
        state = self.state.copy()
        for _ in range(2):
            seen = np.zeros(self.writers.shape, np.uint32)
            device.run(self.func, state, seen, rounds)
            np.testing.assert_array_equal(seen, folded(self.writers, rounds))

    def _queue(self, machine, seen, rounds):
        machine.launch(self.func, self.state.copy(), seen, rounds)


def grid_barrier(ctas, threads, split=False, named=False):
    """Every thread reads a thread of another warp in the next CTA. The counter starts high."""
    total = ctas * threads

    @T.prim_func
    def kernel(
        state: T.Buffer((32 + 2 * total,), "uint32"),
        seen: T.Buffer((total,), "uint32"),
        rounds: T.int32,
    ):
        T.device_entry()
        cta = T.cta_id([ctas])
        tid = T.thread_id([threads + 32 * named])
        grid = GridBarrier(state, group=members(threads, named))
        me = cta * threads + tid - 32 * named
        if tid >= 32 * named:
            result = T.uint32(0)
            for step in range(rounds):
                dawdle(step, me // 32)
                state[32 + step % 2 * total + me] = stamp(step, me)
                if split:
                    grid.arrive()
                    dawdle(step, cta)
                    grid.wait()
                else:
                    grid.sync()
                other = (me + threads + 33) % total
                result = fold(result, state[32 + step % 2 * total + other])
            seen[me] = result

    state = np.full(32 + 2 * total, 1 << 31, np.uint32)
    return Workload(kernel, state, (np.arange(total) + threads + 33) % total)


def members(threads, named):
    return NamedBarrier(threads) if named else "cta"


def fan_in(tiles, parties, threads=64, named=False):
    """The last of a tile's parties reads every party's row. A grid barrier parts the rounds.

    In even rounds all write before ``wait``. In odd ones they write after it, all but the last.
    """
    start, total = 32 + FanIn.state_bytes(tiles) // 4, tiles * parties * threads

    @T.prim_func
    def kernel(
        state: T.Buffer((start + total,), "uint32"),
        seen: T.Buffer((total,), "uint32"),
        rounds: T.int32,
    ):
        T.device_entry()
        cta = T.cta_id([tiles * parties])
        tid = T.thread_id([threads + 32 * named])
        team = T.meta_var(members(threads, named))
        grid = GridBarrier(state, group=team)
        fan = FanIn(state.ptr_to([32]), parties, tiles=tiles, group=team)
        me = cta * threads + tid - 32 * named
        if tid >= 32 * named:
            for step in range(rounds):
                dawdle(step, cta)
                fan.draw(cta // parties)
                dawdle(step, tiles * parties + me // 32)
                if step % 2 == 0:
                    state[start + me] = stamp(step, me)
                fan.wait()
                if fan.last:
                    for party in range(parties):
                        row = (cta - cta % parties + party) * threads
                        writer = row + (me + 33) % threads
                        theirs = stamp(step, writer)
                        if step % 2 == 0 or party != cta % parties:
                            theirs = state[start + writer]
                        seen[row + me % threads] = fold(seen[row + me % threads], theirs)
                elif step % 2 == 1:
                    state[start + me] = stamp(step, me)
                fan.signal()
                grid.sync()  # scaffolding

    writers = np.roll(np.arange(total).reshape(-1, threads), -33, axis=1).ravel()
    return Workload(kernel, np.zeros(start + total, np.uint32), writers)


def tile_ring(tiles, producers, threads=64, named=False):
    """Each tile's CTAs wait for the next tile alone, so they may run ``tiles`` rounds ahead."""
    start = TileCounters.state_bytes(tiles * tiles) // 4
    total, ahead = tiles * producers * threads, producers * threads

    @T.prim_func
    def kernel(
        state: T.Buffer((start + tiles * total,), "uint32"),
        seen: T.Buffer((total,), "uint32"),
        rounds: T.int32,
    ):
        T.device_entry()
        cta = T.cta_id([tiles * producers])
        tid = T.thread_id([threads + 32 * named])
        ready = TileCounters(state, tiles * tiles)
        team = T.meta_var(members(threads, named))
        me, tile = cta * threads + tid - 32 * named, cta // producers
        other = (tile + 1) % tiles * ahead + (me + 33) % ahead
        if tid >= 32 * named:
            result = T.uint32(0)
            for step in range(rounds):
                stage, uses = step % tiles, step // tiles + 1
                dawdle(step, me // 32)
                state[start + stage * total + me] = stamp(step, me)
                ready.signal(stage * tiles + tile, group=team)
                ready.wait(stage * tiles + (tile + 1) % tiles, uses * producers, group=team)
                result = fold(result, state[start + stage * total + other])
            seen[me] = result

    writers = np.roll(np.arange(total).reshape(tiles, ahead), (-1, -33), axis=(0, 1)).ravel()
    return Workload(kernel, np.zeros(start + tiles * total, np.uint32), writers)


def named_barriers(ctas):
    """Warp 0 feeds warp 1 through one slot, while warp 2 feeds warp 3 through another."""

    @T.inline
    def feed(state, seen, rounds, pair, tid):
        full, empty = NamedBarrier(64), NamedBarrier(64)
        me = pair * 32 + tid % 32
        result = T.uint32(0)
        for step in range(rounds):
            dawdle(step, pair * 2 + tid // 32)
            if tid < 32:
                empty.sync()
                state[me] = stamp(step, me)
                full.arrive()
            else:
                empty.arrive()
                full.sync()
                result = fold(result, state[me])
        if tid >= 32:
            seen[me] = result

    @T.prim_func
    def kernel(
        state: T.Buffer((ctas * 64,), "uint32"),
        seen: T.Buffer((ctas * 64,), "uint32"),
        rounds: T.int32,
    ):
        T.device_entry()
        cta = T.cta_id([ctas])
        tid = T.thread_id([128])
        if tid < 64:
            feed(state, seen, rounds, 2 * cta, tid)
        else:
            feed(state, seen, rounds, 2 * cta + 1, tid - 64)

    return Workload(kernel, np.zeros(ctas * 64, np.uint32), np.arange(ctas * 64))


def mbarrier_ring(ctas, scope, cluster=1):
    """Warp 0 feeds warp 1 through two stages: in its own CTA, or in the cluster's next."""
    local = scope == "cta"

    @T.prim_func
    def kernel(
        state: T.Buffer((2, ctas * 32), "uint32"),
        seen: T.Buffer((ctas * 32,), "uint32"),
        rounds: T.int32,
    ):
        T.device_entry()
        rank = T.cta_id_in_cluster([cluster])
        cta = T.cta_id([ctas])
        tid = T.thread_id([64])
        words = T.alloc_buffer((2,), "uint64", scope="shared")
        full = MBarriers(2, count=32, scope=scope, storage=words)
        empty = MBarriers(2, count=32, scope=scope)
        MBarriers.init(full, empty)
        before = (rank + cluster - 1) % cluster
        result = T.uint32(0)
        for step in range(rounds):
            dawdle(step, cta * 2 + tid // 32)
            if tid < 32:
                empty[step % 2].wait((step // 2 + 1) % 2, pred=step >= 2)
                state[step % 2, cta * 32 + tid] = stamp(step, cta * 32 + tid)
                arrive(full[step % 2], local, (rank + 1) % cluster)
            else:
                full[step % 2].wait(step // 2 % 2)
                result = fold(result, state[step % 2, (cta - rank + before) * 32 + tid - 32])
                arrive(empty[step % 2], local, before)
        MBarriers.invalidate(full, empty)
        if tid == 32:
            words[0] = T.uint64(result)
            T.ptx["ld.volatile.shared.u32"](result, words.ptr_to([0]))
        if tid >= 32:
            seen[cta * 32 + tid - 32] = result

    writers = np.roll(np.arange(ctas * 32).reshape(-1, cluster, 32), 1, axis=1).ravel()
    return Workload(kernel, np.zeros((2, ctas * 32), np.uint32), writers)


def arrive(barrier, local, rank):
    barrier.arrive(rank=None if local else rank)


def mbarrier_pairs(ctas, cluster):
    """Warp 0 of both CTAs of a pair feeds two warps of the even CTA, which holds ``full``."""

    @T.prim_func
    def kernel(
        state: T.Buffer((ctas * 32,), "uint32"),
        seen: T.Buffer((ctas * 32,), "uint32"),
        rounds: T.int32,
    ):
        T.device_entry()
        rank = T.cta_id_in_cluster([cluster])
        cta = T.cta_id([ctas])
        tid = T.thread_id([96])
        full, empty = MBarriers(count=64, scope="pair"), MBarriers(count=64, scope="cluster")
        MBarriers.init(full, empty)
        result = T.uint32(0)
        for step in range(rounds):
            dawdle(step, cta * 3 + tid // 32)
            if tid < 32:
                state[cta * 32 + tid] = stamp(step, cta * 32 + tid)
                full.arrive()
                empty.wait(step % 2)
            else:
                full.wait(step % 2)
                if rank % 2 == 0:
                    result = fold(result, state[cta * 32 + tid - 32])
                    empty.arrive(rank=rank)
                    empty.arrive(rank=rank + 1)
        if tid >= 32 and rank % 2 == 0:
            seen[cta * 32 + tid - 32] = result

    return Workload(kernel, np.zeros(ctas * 32, np.uint32), np.arange(ctas * 32))


def channel_ring(ctas, count=1, depth=4):
    """Warp 0 of each CTA sends as fast as it may to warp 1 of the next. Counts start high."""
    link = Channel("uint32", lanes=32, count=count, depth=depth)

    @T.prim_func
    def kernel(
        state: T.Buffer((ctas, link.state_bytes // 4), "uint32"),
        seen: T.Buffer((ctas * 32, count), "uint32"),
        rounds: T.int32,
    ):
        T.device_entry()
        cta = T.cta_id([ctas])
        tid = T.thread_id([64])
        if tid < 32:
            send_all(link.sender(state.ptr_to([(cta + 1) % ctas, 0]), tid), cta, tid, rounds, count)
        else:
            inbox = link.receiver(state.ptr_to([cta, 0]), tid - 32)
            receive_all(inbox, seen, cta * 32 + tid - 32, rounds, count)

    state = np.full((ctas, link.state_bytes // 4), NEAR_WRAP, np.uint32)
    return Workload(
        kernel, state, np.roll(np.arange(ctas * 32 * count), 32 * count).reshape(-1, count)
    )


@T.inline
def send_all(outbox, who, lane, rounds, count):
    message = T.alloc_local([count], "uint32")
    for step in range(rounds):
        dawdle(step, 2 * who)
        for i in T.unroll(count):
            message[i] = stamp(step, (who * 32 + lane) * count + i)
        outbox.send(message)


@T.inline
def receive_all(inbox, seen, me, rounds, count):
    message, result = T.alloc_local([count], "uint32"), T.alloc_local([count], "uint32")
    for i in T.unroll(count):
        result[i] = T.uint32(0)
    for step in range(rounds):
        dawdle(step, me // 32 * 2 + 1)
        inbox.recv(message)
        for i in T.unroll(count):
            result[i] = fold(result[i], message[i])
    for i in T.unroll(count):
        seen[me, i] = result[i]


def tmem_rounds(cta_group, named=False):
    """One warpgroup feeds another through a block, ordered only by allocating and freeing a second.

    The reader's load, and its store to the second block, are still in flight when that is freed.
    """
    threads = 256 + 32 * named

    @T.prim_func
    def kernel(
        state: T.Buffer((1,), "uint32"),
        seen: T.Buffer((2, 128), "uint32"),
        rounds: T.int32,
    ):
        T.device_entry()
        T.cta_id_in_cluster([cta_group])
        cta = T.cta_id([2])
        tid = T.thread_id([threads])
        tmem = TmemAllocator(cta_group=cta_group, warp=2)
        team = T.meta_var(members(256, named))
        if tid < 256:
            me, row = cta * 128 + tid % 128, tid // 32 % 4 * 32
            value, result = T.uint32(0), T.uint32(0)
            kept = tmem.allocate(64, group=team)  # scaffolding
            for step in range(rounds):
                sent = stamp(step, me)
                if tid < 128:
                    T.ptx.tcgen05.st(kept.addr, sent, shape="32x32b", num=1, row=row)
                    T.ptx.tcgen05.wait.st()
                passing = tmem.allocate(32, group=team)
                if tid >= 128:
                    T.ptx.tcgen05.ld(kept.addr, value, shape="32x32b", num=1, row=row)
                    T.ptx.tcgen05.st(passing.addr, sent, shape="32x32b", num=1, row=row)
                tmem.free(passing, group=team)
                result = fold(result, value)
            tmem.relinquish()
            tmem.free(group=team)  # scaffolding
            if tid >= 128:
                seen[cta, tid - 128] = result

    return Workload(kernel, np.zeros(1, np.uint32), np.arange(256).reshape(2, 128))
