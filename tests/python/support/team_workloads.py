"""The workloads of ``protocol_workloads`` that span several GPUs."""

from dataclasses import dataclass

import numpy as np
from tvm.script import tirx as T

from support.protocol_workloads import (
    NEAR_WRAP,
    Workload,
    dawdle,
    fold,
    receive_all,
    send_all,
    stamp,
)
from tirx_sync import Channel, PeerGroup


@dataclass
class TeamWorkload(Workload):
    """A kernel over ``(peers, multicast, first_rank, seen, rounds)``.

    ``state`` is one rank's symmetric allocation. A launch runs ``local`` ranks, so one GPU can
    stand for all of them, and its ``seen`` is the rows of those ranks.
    """

    multicast: bool = False

    def _queue(self, machine, seen, rounds):
        states = [self.state.copy() for _ in range(self.world)]
        peers = np.array([machine.address(state, gpu) for gpu, state in enumerate(states)])
        multicast = machine.multicast(states).address if self.multicast else 0
        for _ in range(2):  # A fast rank starts the second launch while others are in the first.
            for rank, rows in enumerate(np.split(seen, self.world)):
                machine.launch(self.func, peers.copy(), multicast, rank, rows, rounds, gpu=rank)


def peer_rounds(world, local=1, slots=1, ring=False, multicast=False):
    """Every thread reads the next rank's memory, after a barrier or after that rank's signal.

    With a multicast address the payloads are written through it.
    """
    start = PeerGroup.state_bytes(world, slots)
    width = slots * 64
    stages = world if ring else 2  # In a ring, a rank may run that far ahead of its reader.
    shape = (stages, world * width)

    @T.prim_func
    def kernel(
        peers: T.Buffer((world,), "int64"),
        multicast: T.int64,
        first_rank: T.int32,
        seen: T.Buffer((local, width), "uint32"),
        rounds: T.int32,
    ):
        T.device_entry()
        slot, here = T.cta_id([slots, local])
        tid = T.thread_id([64])
        rank = first_rank + here
        team = PeerGroup(peers, rank, multicast=multicast, slot=slot)
        me, after = rank * width + slot * 64 + tid, (rank + 1) % world
        mine = team.buffer(rank, shape, "uint32", offset=start)
        theirs = team.buffer(after, shape, "uint32", offset=start)
        everyones = team.multicast_buffer(shape, "uint32", offset=start)
        result = T.uint32(0)
        for step in range(rounds):
            dawdle(step, me // 32)
            if multicast == 0:
                mine[step % stages, me] = stamp(step, me)
            else:
                T.ptx.multimem.st(
                    everyones.ptr_to([step % stages, me]), stamp(step, me), sem="weak"
                )
            if ring:
                team.signal((rank + world - 1) % world)
                team.wait(after)
            else:
                team.barrier()
            result = fold(result, theirs[step % stages, after * width + slot * 64 + 63 - tid])
        seen[here, slot * 64 + tid] = result

    writers = np.roll(np.arange(world * width).reshape(world, slots, 64), -1, axis=0)[..., ::-1]
    state = np.full(start // 4 + stages * world * width, NEAR_WRAP, np.uint32)
    return TeamWorkload(kernel, state, writers.reshape(world, width), world, multicast)


def channel_between_gpus(world, local=1, count=2):
    """The ring of ``channel_ring``, with a GPU for each CTA."""
    link = Channel("uint32", lanes=32, count=count, depth=2)

    @T.prim_func
    def kernel(
        peers: T.Buffer((world,), "int64"),
        multicast: T.int64,
        first_rank: T.int32,
        seen: T.Buffer((local * 32, count), "uint32"),
        rounds: T.int32,
    ):
        T.device_entry()
        here = T.cta_id([local])
        tid = T.thread_id([64])
        rank = first_rank + here
        if tid < 32:
            outbox = link.sender(peers[rank], tid, peer=peers[(rank + 1) % world])
            send_all(outbox, rank, tid, rounds, count)
        else:
            inbox = link.receiver(peers[rank], tid - 32, peer=peers[(rank + world - 1) % world])
            receive_all(inbox, seen, here * 32 + tid - 32, rounds, count)

    writers = np.roll(np.arange(world * 32 * count), 32 * count).reshape(-1, count)
    return TeamWorkload(
        kernel, np.full(link.state_bytes // 4, NEAR_WRAP, np.uint32), writers, world
    )


def all_gather(world, local=1, count=2):
    """Every lane gathers from every rank, back to back."""
    link = Channel("uint32", lanes=32, count=count, depth=2)
    size = world * count

    @T.prim_func
    def kernel(
        peers: T.Buffer((world,), "int64"),
        multicast: T.int64,
        first_rank: T.int32,
        seen: T.Buffer((local, 32, size), "uint32"),
        rounds: T.int32,
    ):
        T.device_entry()
        here = T.cta_id([local])
        tid = T.thread_id([32])
        rank = first_rank + here
        exchange = link.exchange(peers, rank, tid)
        message = T.alloc_local([count], "uint32")
        gathered = T.alloc_local([world, count], "uint32")
        for i in T.unroll(size):
            seen[here, tid, i] = T.uint32(0)
        for step in range(rounds):
            dawdle(step, rank)
            for i in T.unroll(count):
                message[i] = stamp(step, tid * size + rank * count + i)
            exchange.all_gather(gathered, message)
            for i in T.unroll(size):
                seen[here, tid, i] = fold(seen[here, tid, i], gathered[i // count, i % count])

    writers = np.tile(np.arange(32 * size).reshape(32, size), (world, 1, 1))
    state = np.full(world * link.state_bytes // 4, NEAR_WRAP, np.uint32)
    return TeamWorkload(kernel, state, writers, world)
