"""Short programs with no plan, like litmus tests."""

from __future__ import annotations

import itertools
import random

from .program import (
    FLAGS,
    GRID_WAIT,
    MULTICAST,
    SCOPES,
    TRIGGER,
    Address,
    Instruction,
    Launch,
    Program,
    Thread,
)


def generate_small(seed: int, *, logs: bool = False) -> Program:
    """Like a litmus test: a few accesses to two words, small enough for ``outcomes``.

    What it reads goes to registers, or with ``logs`` to the log that ``compare`` needs.
    """
    rng = random.Random(seed)
    places = rng.sample(
        list(itertools.product(range(2), range(3), range(2))), rng.choice([2, 2, 3])
    )
    gpus, bits, code = rng.choice([1, 1, 2]), itertools.count(), []
    for number, (warp, cta, lane) in enumerate(places):
        threads = (Thread(number % gpus, number % gpus, cta // 2, cta, warp, lane),)
        first = rng.randrange(2)
        for step in range(rng.choice([2, 2, 3]) if len(places) == 2 else rng.choice([1, 2, 2])):
            if step and rng.random() < 0.5:
                sem = rng.choice(["sc", "sc", "acq_rel", "acquire", "release"])
                code.append(Instruction("fence", threads, None, sem, rng.choice([*SCOPES, "sys"])))
            op = rng.choice(["ld"] * 4 + ["st"] * 4 + ["atom.add", "atom.exch", "red.add"])
            reads, writes = op.startswith(("ld", "atom")), op != "ld"
            sems = ["relaxed"] + ["acquire"] * reads + ["release"] * writes + [""] * ("." not in op)
            sem = rng.choice(sems)
            scope = sem and rng.choice([*SCOPES, "sys", "sys"])
            address, value = Address(4 * ((first + step) % 2)), writes << next(bits)
            register = f"r{step}" * (reads and not logs)
            code.append(Instruction(op, threads, address, sem, scope, value, register=register))
    return Program(tuple(Launch(gpu, 4, 2, 2) for gpu in range(gpus)), tuple(code))


def generate_launches(seed: int) -> Program:
    """Launches that overlap, by streams or as dependents, and that may lack the room to.

    Its flags only count up, as ``residency.can_hang`` needs.
    """
    rng = random.Random(seed)
    launches, threads = [], []
    for index in range(count := rng.choice([2, 2, 3])):
        after = tuple(rng.sample(range(index), index and rng.random() < 0.25))
        stream = rng.choice([0, 0, 1])
        host_waits = rng.random() < 0.3
        if not host_waits:  # An event of its own stream adds nothing.
            after = tuple(other for other in after if launches[other].stream != stream)
        ctas, warps = rng.choice([(1, 1)] * count + [(2, 1), (1, 2)] * (len(threads) <= index))
        dependent = rng.random() < 0.7
        launches.append(Launch(0, ctas, warps, 1, False, stream, dependent, after, host_waits))
        threads += [Thread(0, index, c, c, w, 0) for c in range(ctas) for w in range(warps)]
    bits, code, flag, weak = itertools.count(), [], Address(FLAGS), rng.random() < 0.25
    signallers = rng.sample(threads, rng.choice([0, 1, 1, 2]))
    for thread in threads:
        steps = []
        for step in range(rng.choice([1, 1, 2]) if len(threads) < 4 else 1):
            op = rng.choice(["ld", "st"] * 4 + ["atom.add"] * (not weak))
            sem = "" if weak else "relaxed"
            fields = {"value": (op != "ld") << next(bits), "register": f"r{step}" * (op != "st")}
            address = Address(rng.choice([0, 0, 4]))
            steps.append(Instruction(op, (thread,), address, sem, sem and "gpu", **fields))
        extras = [Instruction(op, (thread,)) for op in (GRID_WAIT, TRIGGER) if rng.random() < 0.45]
        if thread in signallers:
            sem = rng.choice(["relaxed", "release"])
            extras.append(Instruction("red.add", (thread,), flag, sem, "gpu", 1))
        elif signallers and rng.random() < 0.5:
            sem, awaited = rng.choice(["relaxed", "acquire"]), rng.randint(1, len(signallers))
            extras.append(Instruction("poll", (thread,), flag, sem, "gpu", awaited, 3))
        for extra in extras:
            steps.insert(rng.randint(0, len(steps)), extra)
        code += steps
    return Program(tuple(launches), tuple(code), resident=rng.choice([None, None, 1, 2]))


def generate_multimem(seed: int) -> Program:
    """One thread on each GPU, with strong accesses to its own replica and to all at once."""
    rng = random.Random(seed)
    gpus, bits, code = rng.choice([2, 2, 2, 3]), itertools.count(), []
    for gpu in range(gpus):
        threads = (Thread(gpu, gpu, 0, 0, 0, 0),)
        for step in range(rng.choice([1, 2, 2]) if gpus == 2 else rng.choice([1, 1, 2])):
            if step and rng.random() < 0.2:
                code.append(
                    Instruction("fence", threads, None, rng.choice(["sc", "acq_rel"]), "sys")
                )
            writes = sum(each.op in ("st", "red.add") for each in code)
            op = rng.choice(["ld"] * 4 + (["st"] * 4 + ["red.add"]) * (writes < 2))
            sem = rng.choice(["relaxed", "acquire" if op == "ld" else "release"])
            address = Address(rng.choice([0, 0, 0, 4]), alias=MULTICAST)
            if rng.random() < (0.6 if op == "ld" else 0.2):
                address = address.on(rng.choice([gpu, gpu, rng.randrange(gpus)]))
            fields = {"register": f"r{step}"} if op == "ld" else {"value": 1 << 2 * next(bits)}
            code.append(Instruction(op, threads, address, sem, "sys", **fields))
    return Program(tuple(Launch(gpu) for gpu in range(gpus)), tuple(code))


def generate_warps(seed: int) -> Program:
    """Weak accesses by runs of lanes, most of them a small change from the one before.

    They straddle byte 512, where two pages of the detector's shadow memory meet.
    """
    rng = random.Random(seed)
    first, count = rng.choice([(0, 32), (0, 8), (0, 4), (3, 6), (26, 6), (12, 9), (1, 3)])
    warps = [
        tuple(Thread(0, 0, 0, 0, warp, lane) for lane in range(first, first + count))
        for warp in range(2)
    ]
    cta, code = rng.choice([None, 0]), []
    shapes = [(1, 1), (2, 1), (4, 1), (4, 1), (8, 1), (4, 2)] + [(4, 4)] * (count < 10)
    (size, vector), pitch, shift, warp = rng.choice(shapes), rng.choice([1, 1, 1, 2, -1]), 0, 0
    for number in range(rng.randint(2, 3 if count == 32 else 7)):
        match rng.randrange(12):
            case 0:
                size, vector = rng.choice(shapes)
            case 1:
                pitch = rng.choice([1, 2, -1, 0])
            case 2 | 3:
                shift = rng.choice([-1, 0, 1, 2, count - 1, count])
            case 4:
                warp = 1 - warp
        threads = tuple(t for t in warps[warp] if rng.random() < 0.8 or number % 2) or warps[warp]
        width, op = size * vector, rng.choice(["ld", "st"])
        offset = 512 + width * (shift - pitch * (first + count // 2))
        touched = [offset + width * pitch * thread.lane for thread in threads]
        if not 0 <= min(offset, *touched) <= max(offset, *touched) <= FLAGS - width:
            offset, pitch = 0, 1
        value = (op == "st") * int.from_bytes(bytes([rng.choice([number + 1] * 5 + [1])] * size))
        fields = {"value": value, "size": size, "vector": vector, "stride": width * pitch}
        code.append(Instruction(op, threads, Address(offset, cta), **fields))
        if rng.random() < 0.15:
            code.append(Instruction("barrier.sync", warps[0] + warps[1]))
        elif rng.random() < 0.25:
            code.append(Instruction("bar.warp.sync", rng.choice([warps[warp], threads])))
    layout = rng.choice(["branches", "predicates"])
    return Program((Launch(warps=2),), tuple(code), layout=layout)
