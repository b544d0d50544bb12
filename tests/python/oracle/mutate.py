"""Small changes to a program: those that may bring a race, and those that make it shorter."""

from __future__ import annotations

import dataclasses
import random
from collections import defaultdict
from collections.abc import Callable, Iterator

from .program import (
    ARRIVALS,
    CLUSTER_BARRIERS,
    CTA_BARRIERS,
    GRID_WAIT,
    SCOPES,
    Instruction,
    Launch,
    Program,
)

_WAITS = ("poll", "mbarrier.wait", "bar.warp.sync", *CTA_BARRIERS, *CLUSTER_BARRIERS)


def well_formed(program: Program) -> bool:
    """Whether each barrier gets the threads that it waits for, and so means what it seems to."""
    looped = [line for line, each in enumerate(program.code) if each.rounds > 1]
    if looped and looped[-1] - looped[0] >= len(looped):
        return False
    last = {
        thread: looped[-1] if each.rounds > 1 else line
        for line, each in enumerate(program.code)
        for thread in each.threads
    }
    arrived, pending = defaultdict(set), set()
    for line, each in enumerate(program.code):
        launch = each.threads[0].launch
        if each.op in CTA_BARRIERS + CLUSTER_BARRIERS:
            depth = 3 if each.op in CLUSTER_BARRIERS else 5 if each.value else 4
            units = {thread[:depth] for thread in each.threads}
            due = {thread for thread in last if thread[:depth] in units and last[thread] >= line}
            if due != set(each.threads):
                return False
            if each.op in CLUSTER_BARRIERS:
                if due & pending != (due if each.op == "barrier.cluster.wait" else set()):
                    return False
                pending ^= due
        elif each.op.startswith("wgmma") and len(each.threads) != 4:
            return False
        elif each.mbarrier:
            counts = {program.arrivals[launch, each.mbarrier, n] for n in range(each.value + 1)}
            if 0 in counts or len(counts) > 1:
                return False
            key = launch, each.mbarrier, each.value
            if each.op == "cp.async.bulk":  # Its thread's arrival keeps the phase open for it.
                for part in each.destinations(program.launches[launch].cluster):
                    arrived[launch, part.mbarrier, each.value] |= set(each.threads)
            elif each.op == "mbarrier.arrive":
                arrived[key] -= set(each.threads)
    return not pending and not any(arrived.values())


def _edit(program: Program, line: int, new: list[Instruction], count: int = 1) -> Program:
    code = (*program.code[:line], *(e for e in new if e.threads), *program.code[line + count :])
    return dataclasses.replace(program, code=code)


def weaken(program: Program, rng: random.Random, *, keep_waits: bool, idioms: float) -> Program:
    """One change that cannot hang. With ``keep_waits``, the order of execution stays too.

    ``idioms`` is the chance of a change that leaves one, where the program allows that.
    """
    if not keep_waits and len(program.launches) > 1 and rng.random() < 0.15:
        index = rng.randrange(1, len(program.launches))
        looser = rng.choice(_looser(program.launches[index], index))
        return _with_launch(program, index, looser)
    for _ in range(20):
        line = rng.randrange(len(program.code))
        if (
            fences := [n for n, e in enumerate(program.code) if e.proxy == "async"]
        ) and rng.random() < 0.3:
            line = rng.choice(fences)
        changes = list(_weakenings(program, line, rng, keep_waits))
        if rng.random() < idioms:
            make = rng.choice([_relayed_fences, _relayed_fences, _repeated_stores])
            changes = [change for n in range(len(program.code)) for change in make(program, n)]
        if changes:
            changed = _edit(program, *rng.choice(changes))
            if changed.code and well_formed(changed):
                return changed
    return program


def _looser(launch: Launch, index: int) -> list[Launch]:
    return [
        launch._replace(after=(), after_all=False),
        launch._replace(dependent=True),
        launch._replace(stream=2 + index),
    ]


def _with_launch(program: Program, index: int, launch: Launch) -> Program:
    launches = (*program.launches[:index], launch, *program.launches[index + 1 :])
    return dataclasses.replace(program, launches=launches)


def _weakenings(program: Program, line: int, rng: random.Random, keep_waits: bool) -> Iterator:
    each = program.code[line]
    following = program.code[line + 1] if line + 1 < len(program.code) else None

    def changed(**fields: object) -> tuple[int, list[Instruction]]:
        return line, [each._replace(**fields)]

    some = rng.choice(each.threads)
    fewer = tuple(thread for thread in each.threads if thread != some)
    if each.scope in SCOPES[1:]:
        yield changed(scope=rng.choice(SCOPES[: SCOPES.index(each.scope)]))
    if each.op != "fence" and each.sem in ("release", "acquire", "acq_rel"):
        yield changed(sem="relaxed")
    if each.op in ("st", "poll") and each.sem and rng.random() < 0.3:
        yield changed(sem="", scope="")
    if each.op == "fence":
        yield changed(sem=rng.choice(["acquire", "release"]))
    if each.op.startswith(("fence.proxy", "tcgen05.fence", "tcgen05.wait")):
        yield line, []
    if each.proxy == "async":
        yield changed(scope=rng.choice(["global", "shared::cta", "shared::cluster"]))
    if each.op.startswith("fence") or (each.op.startswith("cp.") and "_group" in each.op):
        yield changed(threads=fewer)
        near = [thread for thread in program.positions if thread[:4] == some[:4]]
        yield changed(threads=tuple(sorted({*fewer, rng.choice(near)})))
    if "wait_group" in each.op and (following or each.op != "wgmma.wait_group"):
        yield changed(value=each.value + 1)
    if each.op == "cp.async.bulk.wait_group":
        yield changed(op="cp.async.bulk.wait_group.read")
    if each.op == "poll" and each.other < 2**32 and _only_stored_to(program, each):
        yield changed(size=12 - each.size)
    if following and following.threads[0].launch == some.launch:
        movable = [
            "fence" in e.op or (e.op in ("ld", "st") and not e.sem) for e in (each, following)
        ]
        if any(movable) and not (_share_word(each, following) or GRID_WAIT == following.op):
            yield line, [following, each], 2
    if each.op == "st" and each.stride and not each.sem and rng.random() < 0.1:
        yield changed(stride=0)
    if keep_waits:
        return
    if each.op in ("bar.warp.sync", "mbarrier.wait"):
        yield changed(threads=fewer)
    if each.op == GRID_WAIT:
        yield changed(threads=tuple(t for t in each.threads if t[:5] != some[:5]))
        yield line, []
    if each.op == "barrier.sync":
        yield line, []
        # A thread or a warp exits instead of joining.
        depth = rng.choice([5, 6])
        yield changed(threads=tuple(t for t in each.threads if t[:depth] != some[:depth]))
    if each.op == "poll" and not _overwritten_later(program, line):
        yield changed(op="ld", value=0, other=0)
        yield changed(value=1)


def _relayed_fences(program: Program, line: int) -> Iterator:
    """The release or acquire on ``line`` gives way to a ``fence.sc`` beyond the next barrier."""
    each = program.code[line]
    if each.sem not in ("release", "acquire"):
        return
    relaxed = [] if each.op == "fence" else [each._replace(sem="relaxed")]
    for at, barrier in enumerate(program.code):
        if barrier.op in ("barrier.sync", "bar.warp.sync") and each.threads[0] in barrier.threads:
            fence = Instruction("fence", barrier.threads, sem="sc", scope="sys", rounds=each.rounds)
            if line - 4 < at < line and each.sem == "release":
                yield at, [fence, *program.code[at:line], *relaxed], line + 1 - at
            if line < at < line + 4 and each.sem == "acquire" and each.op not in CLUSTER_BARRIERS:
                yield line, [*relaxed, *program.code[line + 1 : at + 1], fence], at + 1 - line


def _repeated_stores(program: Program, line: int) -> Iterator:
    """Stores of one value are an idiom, which must not excuse other races at that place."""
    each = program.code[line]
    for store in _other_stores(program, each) if each.op == "st" and not each.sem else ():
        yield line, [each, store._replace(threads=each.threads[:1], rounds=each.rounds)]


def _other_stores(program: Program, store: Instruction) -> list[Instruction]:
    """The weak stores of data that the threads of ``store`` could repeat."""
    strong_reads = (e for e in program.code if e.sem and e.op in ("ld", "atom.exch"))
    if any(not each.address.is_flag for each in strong_reads):
        return []  # The value that one returns must tell which store it read.
    return [
        each
        for each in program.code
        if each.op == "st" and not each.sem and not each.stride and each.threads != store.threads
        if each.address.cta is None or each.threads[0][:4] == store.threads[0][:4]
        if not each.address.is_flag
    ]


def _share_word(a: Instruction, b: Instruction) -> bool:
    return bool(a.address and b.address) and a.address.word == b.address.word


def _only_stored_to(program: Program, poll: Instruction) -> bool:
    return all(e.op in ("st", "ld", "poll") for e in program.code if _share_word(e, poll))


def _overwritten_later(program: Program, line: int) -> bool:
    poll = program.code[line]
    return any(_share_word(e, poll) and e.op not in ("ld", "poll") for e in program.code[line:])


def lengthen(program: Program, rng: random.Random) -> Program:
    """Repeat one access until the detector has to compact its history of that place."""
    lines = [
        line
        for line, each in enumerate(program.code)
        if each.op in ("ld", "poll") or (each.op == "st" and each.sem and not each.address.is_flag)
        if each.rounds == 1
    ]
    if not lines:
        return program
    each = program.code[line := rng.choice(lines)]
    again = each._replace(threads=(rng.choice(each.threads),), other=0)
    if each.op == "st":
        repeats = [again._replace(value=each.value ^ count) for count in range(1, 70)]
    else:
        count = 1030 if not each.sem and each.address.cta is None and rng.random() < 0.2 else 70
        repeats = [again._replace(op="ld", value=0)] * count
    return _edit(program, line, [each, *repeats])


def shrink(program: Program, still_fails: Callable[[Program], bool]) -> Program:
    """A program from which no one line, thread or feature can go while it ``still_fails``."""
    while True:
        for smaller in _reductions(program):
            if (
                smaller.code
                and smaller != program
                and well_formed(smaller)
                and still_fails(smaller)
            ):
                program = smaller
                break
        else:
            return program


def _without(program: Program, unwanted: Callable) -> Program:
    code = [
        e._replace(threads=tuple(t for t in e.threads if not unwanted(t))) for e in program.code
    ]
    return _edit(program, 0, code, len(code))


def _reductions(program: Program) -> Iterator[Program]:
    lines = range(len(program.code))
    for count in (512, 64, 8, 4, 2, 1):
        for line in reversed(lines[:: max(1, count // 2)]):
            yield _edit(program, line, [], count)
    for threads in {each.threads for each in program.code}:
        for part in (threads[1:], threads[::2], threads[1::2]):
            yield _without(program, part.__contains__)
    for thread in program.positions:
        yield _without(program, thread.__eq__)
    for line, each in enumerate(program.code):
        if each.vector > 1:
            yield _edit(program, line, [each._replace(vector=1)])
        if len(each.threads) > 1 and each.op not in _WAITS + ARRIVALS:
            for thread in each.threads[:4]:
                yield _edit(program, line, [each._replace(threads=(thread,))])
    yield _edit(program, 0, [each._replace(rounds=1) for each in program.code], len(lines))
    yield dataclasses.replace(program, resident=None)
    if program.layout != "warps":
        yield dataclasses.replace(program, layout="paths")
