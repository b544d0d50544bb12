"""Reads litmus tests in Dat3M's PTX format, and checks the reference against their verdicts."""

from __future__ import annotations

import argparse
import csv
import operator
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tirx_sync import sim

from .outcomes import Outcome, outcomes
from .program import Address, Instruction, Launch, Program, Thread
from .simulate import simulate

_PROXIES = {"tld": "texture", "suld": "surface", "sust": "surface", "cold": "constant"}
_LEAST_SCHEDULES = 50
_KNOWN_DIFFERENCES = {
    "Manual/LB+RMW-a.litmus": "Dat3M splits an atomic in two. In 8.4 it is one operation, so once"
    " it precedes a write in causality order it cannot read from that write (8.10.6)",
}


class Unsupported(Exception):
    """The test uses something that a ``Program`` cannot say."""


@dataclass(frozen=True)
class Litmus:
    """``quantifier`` is "exists", "~exists" or "forall", over the outcomes of ``program``."""

    program: Program
    quantifier: str
    condition: Callable[[Outcome], bool]

    def holds(self, among: Iterable[Outcome]) -> bool:
        if self.quantifier == "forall":
            return all(map(self.condition, among))
        return any(map(self.condition, among)) == (self.quantifier == "exists")


def parse(text: str) -> Litmus:
    """Each of the test's threads becomes lane 0 of a warp, in the one launch of its GPU."""
    text = re.sub(r'"[^"]*"', "", text)
    parts = re.search(r"\{(.*?)\}(.*?)(~?exists|forall)(.*)", text, re.DOTALL)
    state, table, quantifier, condition = parts.groups()
    heading, *rows = (row.split("|") for row in table.split(";") if row.strip())
    parser = _Parser(heading)
    for declaration in filter(str.strip, state.split(";")):
        parser.declare(declaration.strip())
    for row in rows:
        for thread, cell in zip(parser.threads, row, strict=True):
            if cell.strip():
                parser.add(thread, *re.split(r"[\s,]+", cell.strip()))
    return Litmus(parser.program(), quantifier, parser.condition(condition))


class _Parser:
    def __init__(self, heading: list[str]) -> None:
        self.threads: list[Thread] = []
        for cell in heading:
            cta, gpu = map(int, re.search(r"cta (\d+),\s*gpu (\d+)", cell).groups())
            warp = sum((t.gpu, t.cta) == (gpu, cta) for t in self.threads)
            self.threads.append(Thread(gpu, gpu, cta, cta, warp, 0))
        self._addresses: dict[str, Address] = defaultdict(lambda: Address(4 * len(self._addresses)))
        self._initial: list[tuple[int, int]] = []
        self._code: list[Instruction] = []
        self._quorums: list[tuple[Instruction, int]] = []

    def _emit(self, op: str, thread: Thread, *args: object, **fields: object) -> None:
        self._code.append(Instruction(op, (thread,), *args, **fields))

    def declare(self, text: str) -> None:
        if alias := re.fullmatch(r"(\w+)\s*@\s*(\w+) aliases (\w+)", text):
            name, proxy, target = alias.groups()
            address = self._addresses[target]
            self._addresses[name] = address._replace(alias=name) if proxy == "generic" else address
            return
        name, value = map(str.strip, text.split("="))
        if register := re.fullmatch(r"P?(\d+):\s*(\w+)", name):
            if int(value):
                self.add(self.threads[int(register[1])], "ld", register[2], value)
        else:
            self._initial.append((self._addresses[name].offset, int(value)))

    def add(self, thread: Thread, opcode: str, *operands: str) -> None:
        op, *qualifiers = opcode.split(".")
        values = [int(text) if re.fullmatch(r"-?\d+", text) else text for text in operands]
        if opcode.endswith(":"):
            self._emit("label", thread, label=opcode[:-1])
        elif op == "goto":
            self._emit("beq", thread, label=values[0])
        elif op in ("beq", "bne"):
            self._emit(op, thread, value=values[0], other=values[1], label=values[2])
        elif opcode in ("ld", "add"):
            register, value, other = [*values, 0][:3]
            self._emit("add", thread, register=register, value=value, other=other)
        elif op == "fence" and qualifiers[0] == "proxy":
            self._emit("fence.proxy", thread, proxy=qualifiers[1])
        elif op == "fence":
            self._emit(op, thread, None, *qualifiers)
        elif op == "bar":
            self._barrier(thread, f"barrier.{qualifiers[1]}", *values)
        else:
            self._access(thread, op, qualifiers, values)

    def _barrier(self, thread: Thread, op: str, instance: int, name=0, quorum: int = 0) -> None:
        """Threads meet where both the instance and the name, which may be a register, agree."""
        number = 1 + 4 * instance
        if isinstance(name, str):
            self._emit("add", thread, register="barrier", value=name, other=number)
        self._emit(op, thread, value="barrier" if isinstance(name, str) else number + name)
        if quorum:
            self._quorums.append((self._code[-1], quorum))

    def _access(self, thread: Thread, op: str, qualifiers: list[str], values: list) -> None:
        proxy = _PROXIES.get(op, "generic")
        op = op if proxy == "generic" else "st" if op == "sust" else "ld"
        register = values.pop(0) if op in ("ld", "atom") else ""
        address, *operands = values
        if op in ("atom", "red"):
            operation = qualifiers.pop()
            if operation == "sub":
                operation, operands = "add", [-operands[0] % 2**32]
            op = f"{op}.{operation}"
        value, other = [*reversed(operands), 0, 0][:2]
        sem, scope = ("", "") if qualifiers == ["weak"] else qualifiers
        arguments = self._addresses[address], sem, scope, value, other
        self._emit(op, thread, *arguments, proxy=proxy, register=register)

    def program(self) -> Program:
        for barrier, quorum in self._quorums:
            (thread,) = barrier.threads
            same = (e for e in self._code if (e.op, e.value) == (barrier.op, barrier.value))
            if (users := sum(e.threads[0][:4] == thread[:4] for e in same)) != quorum:
                raise Unsupported(f"its barrier waits for {quorum}, and not for its {users} users")
        ctas, warps = (1 + max(thread[field] for thread in self.threads) for field in (3, 4))
        launches = [Launch(gpu, ctas, warps) for gpu in range(1 + max(self.threads).gpu)]
        return Program(tuple(launches), tuple(self._code), tuple(self._initial))

    def condition(self, text: str) -> Callable[[Outcome], bool]:
        tokens = re.findall(r"/\\|\\/|[()]|[!=]=?|P?\d+:\s*\w+|-?\w+", text)

        def term() -> Callable[[Outcome], int]:
            token = tokens.pop(0)
            if register := re.fullmatch(r"P?(\d+):\s*(\w+)", token):
                return lambda o: o.register(self.threads[int(register[1])], register[2])
            if token in self._addresses:
                return lambda o: o.word(self._addresses[token].offset)
            return lambda _, value=int(token) % 2**32: value

        def comparison() -> Callable[[Outcome], bool]:
            if tokens[0] == "(":
                _, inner, _ = tokens.pop(0), disjunction(), tokens.pop(0)
                return inner
            left, test, right = (
                term(),
                operator.ne if tokens.pop(0) == "!=" else operator.eq,
                term(),
            )
            return lambda outcome: test(left(outcome), right(outcome))

        def series(separator: str, combine: Callable, part: Callable) -> Callable[[Outcome], bool]:
            parts = [part()]
            while tokens and tokens[0] == separator:
                tokens.pop(0)
                parts.append(part())
            return lambda outcome: combine(each(outcome) for each in parts)

        def disjunction() -> Callable[[Outcome], bool]:
            return series("\\/", any, lambda: series("/\\", all, comparison))

        whole = disjunction()
        if tokens:
            raise ValueError(f"cannot read the condition from {tokens[0]!r} on: {text.strip()}")
        return whole


def _check(name: str, test: Litmus, expected: bool, schedules: int) -> Iterator[tuple[str, str]]:
    allowed = outcomes(test.program)
    if test.holds(allowed) == expected:
        yield "agree", ""
    elif name in _KNOWN_DIFFERENCES:
        yield "differ by reading", _KNOWN_DIFFERENCES[name]
    else:
        yield "wrong", f"its '{test.quantifier}' should be {expected}"
    if not schedules:
        return
    for form, program in _forms(test.program).items():
        result, why = _sample(program, schedules)
        yield result if result == "wrong" else f"{result} ({form})", why and f"{form}: {why}"


def _forms(program: Program) -> dict[str, Program]:
    def with_accesses(change: Callable[[Instruction], Instruction]) -> Program:
        return replace(program, code=tuple(change(e) if e.address else e for e in program.code))

    return {
        "as written": program,
        "none weak": with_accesses(lambda e: e._replace(sem=e.sem or "relaxed", scope="sys")),
        "all relaxed": with_accesses(lambda e: e._replace(sem="relaxed", scope="sys")),
    }


def _sample(program: Program, schedules: int) -> tuple[str, str]:
    """Simulate until each outcome that needs no load buffering has shown, or there is an error."""
    try:
        first = simulate(program, 0)
    except NotImplementedError:
        return "cannot be simulated", ""
    allowed, missing = outcomes(program), outcomes(program, load_buffering=False)
    flagged = False
    for seed in range(schedules):
        run = simulate(program, seed) if seed else first
        flagged |= any(finding.severity == "error" for finding in run.findings)
        if run.finished and (outcome := run.launcher.outcome()) not in allowed:
            return "wrong", f"the simulator gave the forbidden {outcome}"
        if run.finished:
            missing.discard(outcome)
        if seed >= _LEAST_SCHEDULES and (flagged or not missing):
            break
    if flagged:
        return "flagged", ""
    if not missing:
        return "show every outcome", ""
    launcher = first.launcher

    def scenario(machine: sim.Machine) -> None:
        launcher(machine)
        machine.synchronize()
        missing.discard(launcher.outcome())

    sim.verify(scenario, progress=False, **launcher.options)
    if missing:
        return "wrong", f"neither a seed nor the search gave the allowed {min(missing)}"
    return "show every outcome only in a search", ""


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m oracle.litmus", description=__doc__)
    parser.add_argument("folder", type=Path, help="litmus/PTX, with PTXv7_5-expected.csv in it")
    parser.add_argument("--schedules", type=int, default=0, help="also simulate, at most so often")
    options = parser.parse_args()
    with open(options.folder / "PTXv7_5-expected.csv", newline="") as table:
        verdicts = {path.removeprefix("litmus/PTX/"): v == "1" for path, v in csv.reader(table)}
    counts = Counter()
    for name, expected in verdicts.items():
        try:
            test = parse((options.folder / name).read_text())
            results = list(_check(name, test, expected, options.schedules))
        except Unsupported as reason:
            results = [("skipped", str(reason))]
        for result, why in results:
            counts[result] += 1
            if why:
                print(f"{name}: {result}: {why}", flush=True)
    print(
        f"Of {len(verdicts)} tests:",
        *(f"{n:5} {result}" for result, n in sorted(counts.items())),
        sep="\n",
    )
    print("Verdicts on termination are not checked: the memory model says nothing of progress.")
    return int(bool(counts["wrong"]))


if __name__ == "__main__":
    sys.exit(main())
