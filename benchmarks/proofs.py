"""Prove the protocols and the finished kernels with ``sim.verify``, and print the manual's table.

Each scenario asserts its result. Arguments select rows by part of their name. It needs no GPU.
"""

import functools
import pathlib
import sys
import time

import numpy as np
import torch
from tvm.script import tirx as T

from tirx_sync import (
    Channel,
    FanIn,
    GridBarrier,
    MBarriers,
    NamedBarrier,
    PeerGroup,
    TileCounters,
    TmemAllocator,
    kernels,
    sim,
)
from tirx_sync.kernels.gemv import kernel as gemv_kernel
from tirx_sync.kernels.gemv.tiling import Tiling

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests" / "python"))
from support import proof_kernels


def relay(func, parties, rounds, state_words=1024):
    """A scenario in which party ``p`` must read ``100 * step + (p + 1) % parties`` at each step."""
    expected = 100 * np.arange(1, rounds + 1)[:, None] + (np.arange(parties) + 1) % parties

    def scenario(machine):
        seen = np.zeros((rounds, parties), "uint32")
        machine.launch(func, np.zeros(state_words, "uint32"), seen)
        machine.synchronize()
        np.testing.assert_array_equal(seen, expected)

    return scenario


def semaphore_turns(n, rounds):
    @T.prim_func
    def kernel(state: T.Buffer((1024,), "uint32"), seen: T.Buffer((rounds, n), "uint32")):
        T.device_entry()
        cta = T.cta_id([n])
        tid = T.thread_id([64])
        for step in range(rounds + 1):
            T.ptx.semaphore.wait(state.ptr_to([0]), T.uint32(step * n + cta))
            if tid == 33:
                if step > 0:
                    seen[step - 1, cta] = state[32 + (step - 1) % 2 * n + (cta + 1) % n]
                state[32 + step % 2 * n + cta] = T.uint32(100 * (step + 1) + cta)
            T.ptx.semaphore.release(state.ptr_to([0]), T.uint32(step * n + cta + 1))

    return relay(kernel, n, rounds), 1


def named_barrier(n, rounds):
    @T.prim_func
    def kernel(state: T.Buffer((1024,), "uint32"), seen: T.Buffer((rounds, n), "uint32")):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([32 * n + 32])
        team = NamedBarrier(32 * n)
        if tid < 32 * n:
            for step in range(rounds):
                if tid % 32 == 1:
                    state[step % 2 * n + tid // 32] = T.uint32(100 * (step + 1) + tid // 32)
                team.sync()
                if tid % 32 == 2:
                    seen[step, tid // 32] = state[step % 2 * n + (tid // 32 + 1) % n]

    return relay(kernel, n, rounds), 1


def mbarriers(n, rounds):
    @T.prim_func
    def kernel(state: T.Buffer((1024,), "uint32"), seen: T.Buffer((rounds, n), "uint32")):
        T.device_entry()
        rank = T.cta_id_in_cluster([n])
        T.cta_id([n])
        tid = T.thread_id([64])
        full, empty = (
            MBarriers(2, count=32, scope="cluster"),
            MBarriers(2, count=32, scope="cluster"),
        )
        MBarriers.init(full, empty)
        for step in range(rounds):
            if tid < 32:
                empty[step % 2].wait((step // 2 + 1) % 2, pred=step >= 2)
                if tid == 1:
                    state[step % 2 * n + rank] = T.uint32(100 * (step + 1) + rank)
                full[step % 2].arrive(rank=(rank + n - 1) % n)
            else:
                full[step % 2].wait(step // 2 % 2)
                if tid == 34:
                    seen[step, rank] = state[step % 2 * n + (rank + 1) % n]
                empty[step % 2].arrive(rank=(rank + 1) % n)
        MBarriers.invalidate(full, empty)

    return relay(kernel, n, rounds), 1


def tmem_allocator(n, rounds):
    @T.prim_func
    def kernel(seen: T.Buffer((rounds, n, 32), "uint32")):
        T.device_entry()
        T.cta_id_in_cluster([n])
        cta = T.cta_id([n])
        tid = T.thread_id([64])
        tmem = TmemAllocator(cta_group=n, warp=1)
        value = T.uint32(0)
        for step in range(rounds):
            block = tmem.allocate(32)
            if tid < 32:
                T.ptx.tcgen05.st(block.addr, T.uint32(step + tid), shape="32x32b", num=1)
                T.ptx.tcgen05.wait.st()
                T.ptx.tcgen05.ld(block.addr, value, shape="32x32b", num=1)
                T.ptx.tcgen05.wait.ld()
                seen[step, cta, tid] = value
            tmem.free(block)

    def scenario(machine):
        machine.launch(kernel, seen := np.zeros((rounds, n, 32), "uint32"))
        machine.synchronize()
        assert (seen == np.arange(rounds)[:, None, None] + np.arange(32)).all()

    return scenario, 1


def grid_barrier(n, rounds, split):
    @T.prim_func
    def kernel(state: T.Buffer((1024,), "uint32"), seen: T.Buffer((rounds, n), "uint32")):
        T.device_entry()
        cta = T.cta_id([n])
        tid = T.thread_id([64])
        grid = GridBarrier(state)
        for step in range(rounds):
            if tid == 33:
                state[32 + step % 2 * n + cta] = T.uint32(100 * (step + 1) + cta)
            if split:
                grid.arrive()
                grid.wait()
            else:
                grid.sync()
            if tid == 34:
                seen[step, cta] = state[32 + step % 2 * n + (cta + 1) % n]

    return relay(kernel, n, rounds), 1


def fan_in(n, launches):
    @T.prim_func
    def kernel(state: T.Buffer((1024,), "uint32"), total: T.Buffer((1,), "uint32")):
        T.device_entry()
        cta = T.cta_id([n])
        tid = T.thread_id([64])
        fan = FanIn(state, n)
        fan.draw()
        if tid == 33:
            state[32 + cta] += T.uint32(cta + 1)
        fan.wait()
        if fan.last and tid == 34:
            for party in range(n):
                total[0] += state[32 + party]
        fan.signal()

    def scenario(machine):
        state, totals = np.zeros(1024, "uint32"), np.zeros((launches, 1), "uint32")
        for total in totals:
            machine.launch(kernel, state, total)
        machine.synchronize()
        assert (totals[:, 0] == np.arange(1, launches + 1) * n * (n + 1) // 2).all()

    return scenario, 1


def tile_counters(n, launches):
    @T.prim_func
    def kernel(state: T.Buffer((1024,), "uint32"), seen: T.Buffer((n,), "uint32")):
        T.device_entry()
        cta = T.cta_id([n])
        tid = T.thread_id([64])
        ready = TileCounters(state, n)
        if tid == 33:
            state[512 + cta] += T.uint32(cta + 1)
        ready.signal(cta)
        ready.wait((cta + 1) % n)
        if tid == 34:
            seen[cta] = state[512 + (cta + 1) % n]

    def scenario(machine):
        state, seen = np.zeros(1024, "uint32"), np.zeros((launches, n), "uint32")
        for row in seen:
            machine.launch(kernel, state, row)
        machine.synchronize()
        assert (seen == np.outer(np.arange(1, launches + 1), (np.arange(n) + 1) % n + 1)).all()

    return scenario, 1


def channel(n, rounds):
    link = Channel("uint32", lanes=1, depth=2)
    words = link.state_bytes // 4

    @T.prim_func
    def kernel(state: T.Buffer((n * words,), "uint32"), seen: T.Buffer((rounds, n), "uint32")):
        T.device_entry()
        cta = T.cta_id([n])
        T.thread_id([1])
        outbox = link.sender(state.ptr_to([(cta + n - 1) % n * words]), 0)
        inbox = link.receiver(state.ptr_to([cta * words]), 0)
        message = T.alloc_local([1], "uint32")
        for step in range(rounds):
            outbox.send(T.uint32(100 * (step + 1) + cta))
            inbox.recv(message)
            seen[step, cta] = message[0]

    return relay(kernel, n, rounds, n * words), 1


def across_gpus(func, n, rounds, nbytes, multicast=False):
    def scenario(machine):
        states = [np.zeros(nbytes // 4, "uint32") for _ in range(n)]
        peers = np.array([machine.address(state, gpu) for gpu, state in enumerate(states)])
        address = machine.multicast(states).address if multicast else 0
        seen = np.zeros((n, rounds), "uint32")
        for rank in range(n):
            machine.launch(func, peers, address, rank, seen[rank], gpu=rank)
        machine.synchronize()
        assert (seen.T == 100 * np.arange(1, rounds + 1)[:, None] + (np.arange(n) + 1) % n).all()

    return scenario, n


def exchange(n, rounds):
    link = Channel("uint32", lanes=32, depth=2)

    @T.prim_func
    def kernel(
        peers: T.Buffer((n,), "int64"),
        multicast: T.int64,
        rank: T.int32,
        seen: T.Buffer((rounds,), "uint32"),
    ):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([32])
        ends = link.exchange(peers, rank, tid)
        gathered = T.alloc_local([n], "uint32")
        for step in range(rounds):
            ends.all_gather(gathered, T.uint32(100 * (step + 1) + rank))
            for peer in T.unroll(n):
                if tid == 5 and peer == (rank + 1) % n:
                    seen[step] = gathered[peer]

    return across_gpus(kernel, n, rounds, n * link.state_bytes)


def peer_group(n, rounds, multicast):
    start = PeerGroup.state_bytes(n)

    @T.prim_func
    def kernel(
        peers: T.Buffer((n,), "int64"),
        address: T.int64,
        rank: T.int32,
        seen: T.Buffer((rounds,), "uint32"),
    ):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([64])
        team = PeerGroup(peers, rank, multicast=address)
        mine = team.buffer(rank, (2,), "uint32", offset=start)
        theirs = team.buffer((rank + 1) % n, (2,), "uint32", offset=start)
        for step in range(rounds):
            if tid == 33:
                mine[step % 2] = T.uint32(100 * (step + 1) + rank)
            team.barrier()
            if tid == 34:
                seen[step] = theirs[step % 2]

    return across_gpus(kernel, n, rounds, start + 16, multicast)


def integers(*shape, dtype=torch.bfloat16):
    return torch.randint(-2, 3, shape).to(dtype)


def gemv(launches):
    W, x = integers(8, 3072), integers(3072)
    func = gemv_kernel.gemv_kernel(Tiling(8, 32, 1, 4, split=True), True)
    expected = (W.float() @ x.float()).to(W.dtype)

    def scenario(machine):
        state = torch.zeros(gemv_kernel.STATE_WORDS, dtype=torch.int32)
        outputs = [torch.zeros_like(expected) for _ in range(launches)]
        for y in outputs:
            machine.launch(func, W, x, y, state, 3)
        machine.synchronize()
        assert all(torch.equal(y, expected) for y in outputs)

    return scenario, 1


def collective(call, calls=3):
    """``call(rank, memory)`` queues it, and returns its result and what that must be."""

    def scenario(machine):
        memories = kernels.SymmetricMemory.simulate(machine, kernels.all_reduce_bytes(2, 0))
        pairs = [call(memory.rank, memory) for memory in memories for _ in range(calls)]
        machine.synchronize()
        for result, expected in pairs:
            torch.testing.assert_close(result, expected)

    return scenario, 2


def all_reduce(algorithm):
    parts = integers(2, 64)

    def call(rank, memory):
        kernels.all_reduce(x := parts[rank].clone(), memory, algorithm=algorithm)
        return x, parts.sum(0)

    return collective(call)


def all_gather():
    parts = integers(2, 64)

    def call(rank, memory):
        kernels.all_gather(out := torch.zeros_like(parts), parts[rank], memory)
        return out, parts

    return collective(call)


def reduce_scatter():
    parts = integers(2, 2, 64)

    def call(rank, memory):
        kernels.reduce_scatter(out := torch.zeros_like(parts[0, 0]), parts[rank], memory)
        return out, parts.sum(0)[rank]

    return collective(call)


def all_reduce_rms_norm():
    parts, weight = integers(2, 1, 64), integers(64)
    expected = torch.rms_norm(parts.sum(0).float(), (64,), weight.float(), 1e-6).to(parts.dtype)

    def call(rank, memory):
        x = parts[rank].clone()
        kernels.all_reduce_rms_norm(x, torch.zeros_like(x), weight, memory)
        return x, expected

    return collective(call)


def gemm_all_reduce():
    A, B = integers(2, 8, 16), integers(2, 8, 16)
    expected = (A.float() @ B.float().mT).sum(0).to(A.dtype)
    return collective(lambda r, memory: (kernels.gemm_all_reduce(A[r], B[r], memory), expected), 1)


def gemm(ctas):
    """Three tiles wrap the two accumulators, and their twelve steps along K the nine stages."""
    A, B = integers(128 * ctas, 256), integers(3 * 64, 256)
    expected = (A.float() @ B.float().T).to(A.dtype)

    def scenario(machine):
        func, args = kernels.gemm_sm100_plan(A, B, cta_group=ctas, tile_n=64, sm_count=ctas)
        machine.launch(func, *args)
        machine.synchronize()
        assert torch.equal(args[2][:, : len(B)], expected)

    return scenario, 1


def hopper_gemm():
    A, B = integers(12 * 128, 384), integers(11 * 256, 384)
    expected = (A.float() @ B.float().T).to(A.dtype)

    def scenario(machine):
        func, args = kernels.gemm_sm90_plan(A, B, cta_group=2, tile_n=256, sm_count=132, split_k=1)
        machine.launch(func, *args)
        machine.synchronize()
        assert torch.equal(args[2][:, : len(B)], expected)

    return scenario, 1


def rows():
    for name, size, make in [
        ("Elementwise", "4,000 CTAs, of which 1,056 fit", lambda: proof_kernels.elementwise(4000)),
        ("A last-block reduction", "132 CTAs", lambda: proof_kernels.last_block(132)),
        (
            "A grid barrier as in cooperative groups",
            "132 CTAs",
            lambda: proof_kernels.grid_sync(132),
        ),
        ("A histogram in global memory", "132 CTAs", lambda: proof_kernels.global_histogram(132)),
        ("A histogram in shared memory", "132 CTAs", lambda: proof_kernels.shared_histogram(132)),
        ("A look-back scan", "3 CTAs", lambda: proof_kernels.look_back(3)),
        ("Triton's layer-norm lock", "3 CTAs", lambda: proof_kernels.layer_norm_lock(3)),
    ]:
        yield name, size, lambda make=make: (make(), 1)
    yield "`GridBarrier.sync`", "132 CTAs, 1 round", lambda: grid_barrier(132, 1, split=False)
    yield "`gemm_sm90`", "132 CTAs, 1536 x 2816 x 384", hopper_gemm
    yield "`FanIn`", "132 CTAs, 1 launch", lambda: fan_in(132, 1)
    for name, parties, rounds, make in [
        ("`semaphore.wait` and `release`", "CTAs", 3, semaphore_turns),
        ("`NamedBarrier`", "warps", 3, named_barrier),
        ("`MBarriers`, a ring of 2 stages", "CTAs of a cluster", 5, mbarriers),
        ("`GridBarrier.arrive` and `wait`", "CTAs", 3, functools.partial(grid_barrier, split=True)),
        ("`GridBarrier.sync`", "CTAs", 3, functools.partial(grid_barrier, split=False)),
        ("`Channel`, one lane of depth 2", "CTAs", 3, channel),
        ("`Channel.exchange`, 32 lanes", "GPUs", 3, exchange),
        ("`PeerGroup.barrier`", "GPUs", 3, functools.partial(peer_group, multicast=False)),
        ("The same with multicast", "GPUs", 3, functools.partial(peer_group, multicast=True)),
    ]:
        yield name, f"3 {parties}, {rounds} rounds", functools.partial(make, 3, rounds)
    for name, make in ("`FanIn`", fan_in), ("`TileCounters`", tile_counters):
        yield name, "3 CTAs, 3 launches", functools.partial(make, 3, 3)
    yield "`TmemAllocator`", "A pair, 2 rounds", lambda: tmem_allocator(2, 2)
    yield "`splitk_gemv`", "8 x 3072 in 3 shares", lambda: gemv(1)
    message = "2 GPUs, 3 calls"
    for algorithm in "one_shot", "two_shot", "multimem":
        yield f"`all_reduce`, `{algorithm}`", message, functools.partial(all_reduce, algorithm)
    for make in all_gather, reduce_scatter, all_reduce_rms_norm:
        yield f"`{make.__name__}`", message, make
    yield "`gemm_all_reduce`", "2 GPUs, 8 x 8 x 16, 1 call", gemm_all_reduce
    yield "`gemm_sm100`", "1 CTA, 128 x 192 x 256: 3 tiles of 4 steps", lambda: gemm(1)
    yield "`gemm_sm100`", "A pair, 256 x 192 x 256", lambda: gemm(2)


def main(wanted):
    print("| What | Size | Verdict | Executions | CPU seconds |\n|---|---|---|---|---|")
    unproved = 0
    for name, size, make in rows():
        if wanted and not any(part in f"{name} {size}" for part in wanted):
            continue
        torch.manual_seed(0)
        scenario, gpus = make()
        options = {"gpus": gpus, "arch": "sm_90a" if "sm90" in name else "sm_100a"}
        sim.explore(scenario, schedules=1, progress=False, **options)  # Compiles it.
        start = time.process_time()
        report = sim.verify(scenario, progress=False, **options)
        seconds = time.process_time() - start
        row = f"| {name} | {size} | {report.verdict} | {report.executions:,} | {seconds:.2f} |"
        print(row, flush=True)
        if report.verdict != "proved":
            unproved += 1
            print(report, file=sys.stderr)
    return unproved


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:])))
