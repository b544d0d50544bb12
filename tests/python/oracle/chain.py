"""Programs with no race, in which data passes along a chain of sound hand-overs."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence

from .program import (
    FLAGS,
    GRID_WAIT,
    MBARRIERS,
    MULTICAST,
    SCOPES,
    TRIGGER,
    Address,
    Instruction,
    Launch,
    Program,
    Thread,
    lanes_by_warp,
)

Group = tuple[Thread, ...]

_MULTIMEM_FORMS = {("ld", ""), ("st", ""), ("st", "relaxed"), ("st", "release")}


class Chain:
    """Builds a program with no race. Its code is in an order in which it can run.

    At each step one group of threads holds all the data, and it hands that to the next group.
    """

    LAYOUTS = ("branches", "predicates", "paths")
    LONGEST = 9  # In hand-overs.

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.code: list[Instruction] = []
        self.launches: list[Launch] = []
        self.live: list[Thread] = []
        self.reuses = False  # Whether a flag or an mbarrier serves twice, so that waits must stay.
        self._used = self._looping = self._reduced = False
        self._fits_in_turns = True  # Whether no cluster waits for another.
        self._mbarriers = itertools.count(MBARRIERS, 8)
        self._flags = itertools.count(FLAGS, 8)
        self._private_bytes = itertools.count(FLAGS - 1, -1)
        self._tags = itertools.cycle(range(1, 256))
        self._barriers = itertools.count(1)
        self._spent_flags: list[tuple[Address, int, int]] = []
        self._spent_mbarriers: list[tuple[Address, int, int, Thread]] = []
        self._blocks = rng.choice([[0], [0], [0, 16], [0, 112]])
        self._copies = rng.choice([0, 0, 0.4])
        self._shared = rng.choice([0.5, 0.8] if self._copies else [0, 0, 0.5, 1])
        self._inits = int(self._shared and self._chance(0.1))
        self._strong = rng.choice([0, 0, 0.2, 0.7])
        self._writers_fence = self._copies and self._chance(0.4)
        self._relaunches = rng.choice([0.05] * 4 + [0.6])
        self._replicas = 0
        self._begin()
        holders = self._group(self.live)
        self._use(holders)
        steps = rng.randint(1, self.LONGEST if self._chance(0.08) else min(4, self.LONGEST))
        loop = rng.randrange(steps) if self._chance(0.2) else None
        for step in range(steps):
            holders = self._loop(holders) if step == loop else self._pass_on(holders)
        self._end(holders)
        widest = max(launch.cluster for launch in self.launches)
        self.program = Program(
            tuple(self.launches),
            tuple(self.code),
            layout=rng.choice(self.LAYOUTS),
            resident=widest if self._fits_in_turns and self._chance(0.4) else None,
        )

    def _begin(self) -> None:
        gpus = self.rng.choice([1, 1, 1, 2])
        if gpus > 1 and self._chance(0.5):
            self._replicas, self._copies, self._writers_fence = gpus, 0, False
        for gpu in range(gpus):
            self._launch(gpu=gpu)
        if self._chance(0.07):
            self._launch(stream=1)

    def _end(self, holders: Group) -> None:
        self._use(holders)
        self._retire(self.live)

    def _pass_on(self, holders: Group, receivers: Group = ()) -> Group:
        holders = self._hand_over(holders, receivers)
        self._used = self._reduced = False
        if self._chance(0.75):
            self._use(holders)
        self._distract(holders)
        return holders

    def _loop(self, first: Group) -> Group:
        """The data goes round a few groups and back, several times."""
        if len(first) > 3:
            return self._pass_on(first)
        start, holders = len(self.code), first
        self._looping = self._used = self.reuses = True
        for _ in range(self.rng.choice([1, 1, 2])):
            holders = self._pass_on(holders)
        self._pass_on(holders, first)
        rounds, self._looping = self.rng.choice([2, 3]), False
        self.code[start:] = [each._replace(rounds=rounds) for each in self.code[start:]]
        return first

    def _chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def _add(self, op: str, threads: Sequence[Thread], *args: object, **fields: object) -> None:
        self.code.append(Instruction(op, tuple(threads), *args, **fields))

    def _launch(self, *, overlaps: bool = False, **order: object) -> list[Thread]:
        """Unless it ``overlaps`` them, the threads of the launches before it do no more."""
        rng, index, launch = self.rng, len(self.launches), Launch(**order)
        ctas, cluster = rng.choice([(1, 1), (1, 1), (2, 1), (2, 2), (2, 2), (4, 2), (3, 3)])
        warps = rng.randint(1, 3)
        if crowd := self._chance(0.015):
            ctas, cluster, warps = rng.choice([(12, 1, 1), (10, 2, 4), (2, 2, 20)])
        places = list(itertools.product(range(ctas), range(warps)))
        gpu, threads = launch.gpu, []
        for cta, warp in (
            places if crowd else rng.sample(places, min(len(places), rng.randint(2, 4)))
        ):
            lanes = rng.sample([0, 1, 2, 7, 31], 1 if crowd else rng.choice([1, 2, 2, 3]))
            if not crowd and len(threads) < 32 and self._chance(0.02):
                lanes = range(32)
            threads += [Thread(gpu, index, cta // cluster, cta, warp, lane) for lane in lanes]
        self.launches.append(launch._replace(ctas=ctas, warps=warps, cluster=cluster))
        streams = {self._stream(other) for other in (index, *launch.after) if not overlaps}
        self._retire(
            [t for t in self.live if launch.after_all or self._stream(t.launch) in streams]
        )
        self.live += sorted(threads)
        return sorted(threads)

    def _stream(self, launch: int) -> tuple[int, int]:
        return self.launches[launch].gpu, self.launches[launch].stream

    def _retire(self, threads: list[Thread]) -> None:
        """They exit, after a cluster barrier if any has used another CTA's shared memory."""
        self.live = [thread for thread in self.live if thread not in threads]
        for cluster, group in itertools.groupby(threads, key=lambda thread: thread[:3]):
            if any(
                address and address.cta not in (None, thread.cta)
                for each in self.code
                for thread in each.threads
                if thread[:3] == cluster
                for address in (each.address, each.mbarrier)
            ):
                members = tuple(group)
                self._add("barrier.cluster.arrive", members, sem="release")
                self._add("barrier.cluster.wait", members)

    def _group(self, candidates: Sequence[Thread]) -> Group:
        """One thread, or the lanes of a warp, or threads from all over a CTA or a launch."""
        one = self.rng.choice(candidates)
        if self._chance(0.6 if len(candidates) < 12 else 0.3):
            return (one,)
        depth, share = self.rng.choice([5, 5, 4, 2]), self.rng.choice([0.6, 1])
        near = [
            t for t in candidates if t[:depth] == one[:depth] and (t == one or self._chance(share))
        ]
        return tuple(near[:3] if self._looping else near)  # A round has eight bits of each flag.

    def _scope(self, threads: Sequence[Thread], widest: int = 3) -> str:
        needed = max(threads[0].distance(thread) for thread in threads)
        return SCOPES[needed if self._chance(0.6) else self.rng.randint(needed, widest)]

    # What the holders do with the data.

    def _home(self, threads: Group) -> int | None:
        """A CTA whose shared memory they can all reach, or None for global memory."""
        if len({thread[:3] for thread in threads}) > 1 or not self._chance(self._shared):
            return None
        own = self._chance(0.7 if self._copies else 0.3)
        return threads[0].cta if own else self._around(threads, 3)[0].cta

    def _cluster_size(self, thread: Thread) -> int:
        return self.launches[thread.launch].cluster

    def _place(self, size: int, cta: int | None) -> Address:
        address = Address(self.rng.choice(self._blocks) + self.rng.randrange(0, 16, size), cta)
        if self._replicas and cta is None:
            return address.on(self.rng.randrange(self._replicas))
        return address

    def _take_turn(self, holders: Group) -> None:
        """Lanes that use the data twice between hand-overs meet in between."""
        if self._used and len(holders) > 1 and len(lanes_by_warp(holders)) == 1:
            self._add("bar.warp.sync", holders)
        self._used = True

    def _use(self, holders: Group) -> None:
        if self._reduced:
            return  # Each holder has waited for its own reduction alone.
        fresh, one_warp = not self._used, len(lanes_by_warp(holders)) == 1
        self._take_turn(holders)
        if one_warp and self._chance(self._copies):
            self._copy_and_wait(holders)
        elif fresh and 1 < len(holders) < 12 and self._chance(self._copies):
            self._reduce_together(holders)
        elif len(holders) == 1 and self._inits and self._chance(0.5):
            self._inits -= 1
            self._add("mbarrier.init", holders, self._place(8, holders[0].cta), value=1, size=8)
        else:
            for _ in range(self.rng.choice([1, 1, 2]) if len(holders) == 1 else 1):
                self._access(holders)
        if self._writers_fence:
            self._add("fence.proxy", holders, proxy="async")

    def _access(self, holders: Group) -> None:
        rng = self.rng
        size, vector = rng.choice([(1, 1), (2, 1), (4, 1), (4, 1), (8, 1), (4, 2), (4, 4), (8, 2)])
        one_warp = len(lanes_by_warp(holders)) == 1
        op = rng.choice(["ld", "st", "st"]) if one_warp else "ld"
        apart = one_warp and len(holders) > 1 and (op == "st" or self._chance(0.5))
        sem = scope = ""
        if self._chance(self._strong):
            size, vector = rng.choice([(4, 1), (4, 1), (4, 1), (8, 1), (4, 2)])
            sem = rng.choice(
                ["relaxed", "relaxed", "volatile", "acquire" if op == "ld" else "release"]
            )
            scope = "" if sem == "volatile" else rng.choice(SCOPES)
            if op == "st" and scope and vector == 1 and self._chance(0.3):
                op = "atom.exch"
        value = 0 if op == "ld" else int.from_bytes(bytes([next(self._tags)] * size))
        address = self._place(size * vector, self._home(holders))
        if self._replicas:
            self._add("fence.proxy", holders, proxy="alias")
        # A sum over the replicas would not tell which write a strong load read.
        has_multimem = size >= 4 and vector == 1 and (op, sem) in _MULTIMEM_FORMS
        if self._replicas and address.cta is None and has_multimem and self._chance(0.7):
            address = Address(address.word[0], alias=MULTICAST)
        stride = size * vector * apart
        self._add(op, holders, address, sem, scope, value, size=size, vector=vector, stride=stride)

    def _copy(self, op: str, holders: Group, to: int | None, source: int | None, **fields) -> None:
        size = self.rng.choice([4, 8, 16] if op == "cp.async" else [16, 16, 32])
        if len(holders) > 1:
            size = fields["stride"] = min(size, 16)
        if op == "cp.reduce.async.bulk":
            size = 16  # The reference compares whole locations.
        if op != "cp.async" and not self._writers_fence:
            self._add("fence.proxy", holders, proxy="async")
        source, to = self._place(min(size, 16), source), self._place(min(size, 16), to)
        self._add(op, holders, to, source=source, size=size, **fields)

    def _copy_and_wait(self, holders: Group) -> None:
        op, cta = self.rng.choice(["cp.async", "cp.async.bulk"]), holders[0].cta
        if op == "cp.async":
            self._copy(op, holders, cta, None)
        else:
            self._copy(self.rng.choice([op, op, "cp.reduce.async.bulk"]), holders, None, cta)
        self._commit_and_wait(op, holders)

    def _reduce_together(self, holders: Group) -> None:
        """Bulk reductions of one place need no order among themselves."""
        self._add("fence.proxy", holders, proxy="async")
        to, self._reduced = self._place(16, None), True
        for cta, threads in itertools.groupby(holders, lambda thread: thread.cta):
            self._add("cp.reduce.async.bulk", threads, to, source=self._place(16, cta), size=16)
        self._commit_and_wait("cp.async.bulk", holders)

    def _commit_and_wait(self, op: str, holders: Group) -> None:
        self._add(f"{op}.commit_group", holders)
        for _ in range(younger := self.rng.choice([0, 0, 1, 2])):
            self._add(f"{op}.commit_group", holders)
        self._add(f"{op}.wait_group", holders, value=younger)

    def _distract(self, holders: Group) -> None:
        """What some other thread may do meanwhile without a race."""
        rng, other = self.rng, self.rng.choice(self.live)
        if self._chance(0.15):
            sem = rng.choice(["sc", "acq_rel", "acquire", "release"])
            self._add("fence", [other], sem=sem, scope=rng.choice(SCOPES))
        if self._chance(0.1):
            address = Address(next(self._private_bytes), self._home((other,)))
            self._add("st", [other], address, value=next(self._tags), size=1)
        if self._chance(0.2) and other not in holders and self._may_exit(other):
            # What it did to another CTA's shared memory must be over before that CTA exits.
            if self._cluster_size(other) == 1 or not (self._shared or self._uses_mbarriers(other)):
                self.live.remove(other)

    def _may_exit(self, thread: Thread) -> bool:
        return not self._looping and len(self._around((thread,), 4)) > 1

    def _uses_mbarriers(self, thread: Thread) -> bool:
        return any(each.mbarrier and thread in each.threads for each in self.code)

    # Hand-overs: all that the senders did comes to precede all that the receivers will do.

    def _hand_over(self, senders: Group, receivers: Group) -> Group:
        rng, first = self.rng, senders[0]
        if not self._looping and self._chance(self._relaunches):
            return self._launch_after(senders)
        depth = rng.choice([0, 0, 0, 3, 4, 4, 5])
        others = [t for t in self.live if (t,) != senders]
        receivers = receivers or self._group(
            [t for t in others if t[:depth] == first[:depth]] or others or [first]
        )
        everyone = senders + receivers
        spread = {depth: len({t[:depth] for t in everyone}) for depth in (3, 4, 5)}
        ways = [self._flag] * 3
        if spread[3] == 1:
            ways += [self._cluster_barrier]
            ways += [self._mbarrier] * 3 * (len({t.cta for t in receivers}) == 1)
        ways += [self._cta_barrier, self._named_barrier] * (spread[4] == 1)
        ways += [self._warp_barrier] * 2 * (spread[5] == 1)
        rng.choice(ways)(senders, receivers)
        return receivers

    def _launch_after(self, senders: Group) -> Group:
        rng, launch = self.rng, senders[0].launch
        gpu, stream = self._stream(launch)
        gpus = self._replicas or 2
        way = rng.choice(["stream", "host", "event", "wait", "wait", "overlap", "two waits"])
        if way == "stream":
            return self._group(self._launch(gpu=gpu, stream=stream))
        if way == "host":
            return self._group(self._launch(gpu=rng.randrange(gpus), after_all=True))
        if way == "event":
            order = {"after": (launch,), "host_waits": self._chance(0.3)}
            return self._group(self._launch(gpu=rng.randrange(gpus), stream=1 - stream, **order))
        primary = max(n for n in range(len(self.launches)) if self._stream(n) == (gpu, stream))
        if way == "overlap" or self._chance(0.7):
            threads = {t for each in self.code for t in each.threads} | {*self.live}
            if triggering := sorted(t for t in threads if t.launch == primary):
                self.code.insert(0, Instruction(TRIGGER, tuple(triggering)))
        order = {"gpu": gpu, "stream": stream, "dependent": True}
        threads = self._launch(overlaps=way == "overlap", **order)
        receivers = self._group(threads)
        if way == "overlap":
            self._flag(senders, receivers)
        elif way == "wait":
            self._add(GRID_WAIT, self._around(receivers, 5))
        else:  # The launch after that begins only once this one has waited.
            self._add(GRID_WAIT, threads)
            if self._chance(0.7):
                self._add(TRIGGER, threads)
            return self._group(self._launch(**order))
        return receivers

    def _around(self, threads: Group, depth: int) -> list[Thread]:
        """The live threads of their clusters (3), CTAs (4) or warps (5)."""
        units = {thread[:depth] for thread in threads}
        return [thread for thread in self.live if thread[:depth] in units]

    def _warp_barrier(self, senders: Group, receivers: Group) -> None:
        lanes = self._around(senders, 5) if self._chance(0.5) else sorted({*senders, *receivers})
        self._add("bar.warp.sync", lanes)

    def _cta_barrier(self, senders: Group, receivers: Group) -> None:
        self._add("barrier.sync", self._around(senders, 4))

    def _named_barrier(self, senders: Group, receivers: Group) -> None:
        number, waiting = next(self._barriers), self._around(receivers, 5)
        arriving = [thread for thread in self._around(senders, 5) if thread not in waiting]
        if arriving and self._chance(0.6):
            self._add("barrier.arrive", arriving, value=number)
            arriving = []
        self._add("barrier.sync", sorted(arriving + waiting), value=number)

    def _cluster_barrier(self, senders: Group, receivers: Group) -> None:
        sem = self._release(senders, self._scope(senders + receivers))
        self._add("barrier.cluster.arrive", self._around(senders, 3), sem=sem)
        self._add("barrier.cluster.wait", self._around(senders, 3))

    def _release(self, threads: Group, scope: str) -> str:
        """The semantics for their signal: release, or relaxed after a fence that this adds."""
        if self._chance(0.6):
            return "release"
        self._add("fence", threads, sem=self.rng.choice(["sc", "acq_rel", "release"]), scope=scope)
        return "relaxed"

    def _acquire_fence(self, threads: Group, scope: str) -> None:
        self._add("fence", threads, sem=self.rng.choice(["sc", "acq_rel", "acquire"]), scope=scope)

    def _mbarrier(self, senders: Group, receivers: Group) -> None:
        rng, cta, everyone = self.rng, receivers[0].cta, senders + receivers
        copy = len(lanes_by_warp(senders)) == 1 and self._chance(2 * self._copies)
        tracked = copy and senders[0].cta == cta and self._chance(0.3)
        count = len(senders) * (1 + tracked)
        on = {"mbarrier": Address(next(self._mbarriers), cta), "value": 0}
        for spent in () if self._looping else self._spent_mbarriers:
            if spent[2:] == (count, receivers[0]) and len(receivers) == 1:
                on, self.reuses = {"mbarrier": spent[0], "value": spent[1] + 1}, True
                self._spent_mbarriers.remove(spent)
                break
        if len(receivers) == 1 and not self._looping:
            self._spent_mbarriers.append((on["mbarrier"], on["value"], count, receivers[0]))
        if copy:
            self._take_turn(senders)
        if tracked:
            self._copy("cp.async", senders, cta, None)
            self._add("cp.async.mbarrier.arrive", senders, **on)
        elif copy and (peers := self._peers(receivers)) and len(senders) == 1 and not on["value"]:
            self._multicast(senders, receivers, (rng.choice(peers),), on)
        elif copy:
            source = senders[0].cta if senders[0].cta != cta and self._chance(0.5) else None
            self._copy("cp.async.bulk", senders, cta, source, **on)
        sem = self._release(senders, self._scope(everyone))
        self._add("mbarrier.arrive", senders, sem=sem, scope=self._scope(everyone, 1), **on)
        sem = rng.choice(["acquire", "acquire", "relaxed"])
        self._add("mbarrier.wait", receivers, sem=sem, scope=self._scope(everyone, 1), **on)
        if sem == "relaxed":
            self._acquire_fence(receivers, self._scope(everyone))
        if copy and self._writers_fence:
            self._add("fence.proxy", receivers, proxy="async")

    def _peers(self, threads: Group) -> list[Thread]:
        return [thread for thread in self._around(threads, 3) if thread.cta != threads[0].cta]

    def _multicast(self, sender: Group, receivers: Group, peer: Group, on: dict) -> None:
        """A copy to the CTAs of both. The peer waits for its own part, and tells the receivers."""
        size, first = self._cluster_size(sender[0]), receivers[0]
        mask = 1 << first.cta % size | 1 << peer[0].cta % size
        self._copy("cp.async.bulk", sender, first.cta, None, other=mask, **on)
        there = {"mbarrier": on["mbarrier"]._replace(cta=peer[0].cta), "scope": "cluster"}
        self._add("mbarrier.arrive", sender, sem="relaxed", **there)
        self._add("mbarrier.wait", peer, sem="acquire", **there)
        self._flag(peer, receivers)

    def _flag(self, senders: Group, receivers: Group) -> None:
        """Each write to a flag has its own bit, so a value tells which writes made it."""
        rng, everyone = self.rng, senders + receivers
        if len(senders) > 48:
            return self._gather(senders, receivers)
        relay = rng.choice(self.live) if self._chance(0.25) else None
        everyone += (relay,) if relay else ()
        address = Address(next(self._flags), self._home(everyone))
        size, bit = 8 if len(senders) > 8 or self._chance(0.2) else 4, 0
        replicated = self._replicas and address.cta is None
        if replicated:
            address = address.on(receivers[0].gpu)
        elif self._spent_flags and len(senders) == 1 and not relay and not self._looping:
            earlier = [each for each in self.code if each.address == self._spent_flags[-1][0]]
            users = everyone + tuple(thread for each in earlier for thread in each.threads)
            reach = SCOPES[max(users[0].distance(thread) for thread in users) :]
            if all(each.scope in reach or each.sem == "volatile" for each in earlier):
                (address, size, bit), everyone, self.reuses = self._spent_flags.pop(), users, True

        self._fits_in_turns &= len({thread[:3] for thread in everyone}) == 1

        def access(op: str, threads: Group, sem: str, **fields: object) -> None:
            scope = self._scope(everyone)
            if replicated and op in ("st", "red.add"):
                every = Address(address.word[0], alias=MULTICAST)
                return self._add(op, threads, every, sem, scope, size=size, **fields)
            if op in ("st", "poll") and sem == "relaxed" and self._chance(0.2):
                sem, scope = "volatile", ""
            return self._add(op, threads, address, sem, scope, size=size, **fields)

        sem, awaited = self._release(senders, self._scope(everyone)), 0
        op = rng.choice(["atom.add", "red.add"] + ["st", "st", "atom.exch"] * (len(senders) == 1))
        if len(senders) > 1 and len(lanes_by_warp(senders)) == 1 and not self._looping:
            access(op, senders, sem, value=1, by_lane=True)
            size, awaited, bit = 8, sum(1 << sender.lane for sender in senders), 32
            self.code[-1] = self.code[-1]._replace(size=size)
        else:
            for sender in senders:
                access(op, (sender,), sem, value=1 << bit)
                awaited, bit = awaited | 1 << bit, bit + 1
        if len(senders) == 1 and sem == "release" and self._chance(0.15):
            access("st", senders, "relaxed", value=1 << bit)  # The second kind of release pattern.
            awaited, bit = 1 << bit, bit + 1
        if relay:  # An atomic carries the release on, whenever it comes.
            if op in ("st", "atom.exch") or self.code[-1].op == "st" or self._chance(0.5):
                access("poll", (relay,), "relaxed", value=awaited, other=awaited)
            sem = rng.choice(["relaxed", "relaxed", "release"])
            access(rng.choice(["atom.add", "red.add"]), (relay,), sem, value=1 << bit)
            awaited, bit = awaited | 1 << bit, bit + 1
        way = rng.choice(
            ["acquire"] * 4 + ["fence"] * 3 + ["ld"] + ["atom.add"] * (len(receivers) == 1)
        )
        sem = "acquire" if way == "acquire" else "relaxed"
        access("poll", receivers, sem, value=awaited, other=awaited)
        if way == "fence":
            self._acquire_fence(receivers, self._scope(everyone))
        elif way == "ld":  # Or a compare-and-swap that fails, and so only reads.
            access(rng.choice(["ld", "atom.cas"]), receivers, "acquire")
        elif way == "atom.add":
            access(way, receivers, rng.choice(["acquire", "acq_rel"]), value=1 << bit)
            bit += 1
        if len(receivers) == 1 and not relay and not replicated:
            if self._chance(0.1):  # The flag is data now.
                op = rng.choice(["ld", "st"])
                self._add(op, receivers, address, value=(op == "st") << bit, size=size)
                bit += 1
            if address.cta is None and bit < 24 and not self._looping:
                self._spent_flags.append((address, size, bit))
        return None

    def _gather(self, senders: Group, receivers: Group) -> None:
        """For more senders than a flag has bits."""
        half = len(senders) // 2
        spent, self._spent_flags = self._spent_flags, []
        self._flag(senders[:half], receivers)
        self._flag(senders[half:], receivers)
        self._spent_flags = spent
