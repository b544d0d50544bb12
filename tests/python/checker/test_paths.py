"""Random programs, judged by running them in Python for every small input."""

import itertools
import operator
import os
import random
import re

import pytest
from tvm import tirx
from tvm.script import tirx as T
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script.builder.ir import add_to_parent, prim_func

import tirx_sync
from support.checking import alloc, dealloc, relinquish

PROGRAMS = int(os.environ.get("TIRX_SYNC_CHECKER_PROGRAMS", "400"))
INPUTS = range(6)
COMPARE = [operator.lt, operator.ge, operator.eq, operator.ne]
STEPS = {
    "lifetime": ["alloc", "alloc", "free", "free", "relinquish"],
    "wait": ["store", "wait", "wait"],
}


LAST = {"lifetime": "free", "wait": "wait"}
WAYS = ["store", "view", "st", "atom"]
WORDS = ["a0", "a1", "b0"]  # Elements of the global buffers a and b.


def assignment(rng, word, names):
    return ("set", word, rng.choice([0, 1, 2, *names]), rng.choice(WAYS))


def block(rng, steps, names, depth, words=()):
    def statement():
        roll, name = rng.random(), rng.choice([*names, *words])
        if words and rng.random() < 0.15:
            return assignment(rng, rng.choice(words), names)
        if roll < 0.5 or depth == 0:
            return [rng.choice(steps)]
        test = (rng.choice(COMPARE), name, rng.randrange(3))
        if roll < 0.6:
            jump = rng.choice(["break", "continue", "return"] if len(names) > 2 else ["return"])
            return ("if", test, [[jump]], [])
        if roll < 0.8:
            sides = [block(rng, steps, names, depth - 1, words) for _ in range(2)]
            return ("if", test, sides[0], sides[1] if rng.random() < 0.5 else [])
        trips, counter = rng.choice([1, 2, "m", "n"]), f"i{depth}"
        return (
            rng.choice(["for", "while"]),
            counter,
            trips,
            block(rng, steps, [*names, counter], depth - 1, words),
        )

    return [statement() for _ in range(rng.randint(1, 3))]


def interpret(program, env, trace, ran):
    """Append the steps that run to ``trace``. Give the jump that ends the program, if one does."""
    for statement in program:
        kind, *rest = statement
        ran.add(id(statement))
        if kind == "if":
            (compare, name, number), then, otherwise = rest
            if jump := interpret(
                then if compare(env[name], number) else otherwise, env, trace, ran
            ):
                return jump
        elif kind == "set":
            env[rest[0]] = env.get(rest[1], rest[1])
        elif kind in ("for", "while"):
            counter, trips, body = rest
            for trip in range(env.get(trips, trips)):
                env[counter] = trip
                jump = interpret(body, env, trace, ran)
                if jump == "return":
                    return jump
                if jump == "break":
                    break
        elif kind in ("break", "continue", "return"):
            return kind
        else:
            trace.append(kind)
    return None


def size(program):
    blocks = (part for statement in program for part in statement if isinstance(part, list))
    return len(program) + sum(map(size, blocks))


def reads_what_it_writes(program):
    written = set(re.findall(r"'set', '([ab])", str(program)))
    return bool(written.intersection(re.findall(r">, '([ab])", str(program))))


def real_faults(program):
    """The rules that some input breaks. None if it has dead code, which the checker trusts."""
    faults, ran = set(), set()
    names = ["m", "n", *(word for word in WORDS if word in str(program))]
    for numbers in itertools.product(INPUTS, INPUTS, *[range(4)] * (len(names) - 2)):
        interpret(program, dict(zip(names, numbers, strict=True)), trace := [], ran)
        faults |= faults_of(trace)
    return faults if len(ran) == size(program) else None


def faults_of(trace):
    faults, live, permit, stored = set(), 0, True, False
    for step in trace:
        if step == "alloc":
            faults |= {"tmem-overflow"} if live >= 2 else set()
            faults |= set() if permit else {"tmem-alloc-after-relinquish"}
        if step == "free" and not live:
            faults.add("tmem-double-free")
        live = max(0, live + (step == "alloc") - (step == "free"))
        permit = permit and step != "relinquish"
        stored = step == "store" or (stored and step != "wait")
    return faults | {rule for rule, bad in (("tmem-leak", live), ("tcgen05-wait", stored)) if bad}


def write(word, value, way):
    """One thread writes, between two barriers."""
    T.evaluate(T.cuda.cta_sync())
    with T.If(T.cuda.thread_rank() == 0), T.Then():
        if way == "st":
            T.evaluate(T.ptx["st.global.s32"](T.address_of(word), value))
        elif way == "atom":
            old = T.alloc_local((1,), "int32")[0]
            T.evaluate(T.ptx.atom(old, T.address_of(word), value, op="exch"))
        else:
            view = word.source.view("uint32") if way == "view" else word.source
            T.buffer_store(view, value.astype(view.dtype), list(word.indices))
    T.evaluate(T.cuda.cta_sync())


def emit(program, env, slot):
    for kind, *rest in program:
        if kind == "if":
            (compare, name, number), then, otherwise = rest
            with T.If(compare(env[name], number)):
                with T.Then():
                    emit(then, env, slot)
                if otherwise:
                    with T.Else():
                        emit(otherwise, env, slot)
        elif kind == "for":
            counter, trips, body = rest
            with T.serial(env.get(trips, trips)) as trip:
                emit(body, {**env, counter: trip}, slot)
        elif kind == "while":
            counter, trips, body = rest
            done = T.alloc_local((1,), "int32")
            T.buffer_store(done, 0, [0])
            with T.While(done[0] < env.get(trips, trips)):
                T.buffer_store(done, done[0] + 1, [0])
                emit(body, {**env, counter: done[0] - 1}, slot)
        elif kind == "set":
            word, value, way = rest
            write(env[word], T.int32(value) if isinstance(value, int) else env[value], way)
        elif kind == "return":
            add_to_parent(tirx.Return(T.int32(0)))
        else:
            calls = {
                "alloc": lambda: alloc(slot, 256),
                "free": lambda: dealloc(slot, 256),
                "relinquish": relinquish,
                "store": lambda: T.ptx["tcgen05.st.sync.aligned.32x32b.x1.b32"](slot, T.uint32(0)),
                "wait": T.ptx["tcgen05.wait::st.sync.aligned"],
                "break": tirx.break_loop,
                "continue": tirx.continue_loop,
            }
            T.evaluate(calls[kind]())


def kernel_of(program):
    with IRBuilder() as builder, prim_func():
        env = {name: T.arg(name, T.int32()) for name in "mn"}
        buffers = {name: T.arg(name, T.Buffer((2,), "int32")) for name in "ab"}
        env |= {word: buffers[word[0]][int(word[1])] for word in WORDS}
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        emit(program, env, T.alloc_buffer((1,), "uint32", scope="shared")[0])
    return builder.get()


@pytest.mark.parametrize("family", STEPS)
@pytest.mark.parametrize("words", [(), WORDS], ids=["scalars", "memory"])
def test_what_is_reported_happens_for_some_input_and_little_is_missed(family, words):
    faulty = caught = 0
    for seed in range(PROGRAMS):
        rng = random.Random(seed)
        program = [assignment(rng, word, ["m", "n"]) for word in words if rng.random() < 0.4]
        program += block(rng, STEPS[family], ["m", "n"], 2, words)
        if words:  # Most programs have a fault anyway. These may lose it by a test of memory.
            program += [("if", (rng.choice(COMPARE), rng.choice(words), 1), [[LAST[family]]], [])]
        if (real := real_faults(program)) is None:
            continue
        kernel = kernel_of(program)
        reported = {finding.rule for finding in tirx_sync.check(kernel, "sm_100a")}
        assert reported <= real, f"seed {seed}\n{kernel.script()}"
        if not reads_what_it_writes(program):
            faulty, caught = faulty + bool(real), caught + bool(reported)
    print(f"{caught} of {faulty} faulty programs were reported")
    assert caught > (0.85 if words else 0.95) * faulty
