"""Compares the race detector with the reference on random programs, and shrinks what differs."""

from __future__ import annotations

import argparse
import gc
import sys
import time
from collections import Counter

from .compare import KINDS, Mismatch, compare
from .generate import generate
from .mutate import shrink
from .program import Program
from .simulate import Launcher


def explain(program: Program, seed: int, mismatch: Mismatch) -> tuple[Program, str]:
    """The shortest program found with the same kind of mismatch, and an account of it."""
    verdicts = {program: (seed, compare(program, seed))}

    def still_fails(smaller: Program) -> bool:
        # A shorter program is scheduled differently, so it gets a second chance.
        for schedule in (seed, 0):
            verdict = compare(smaller, schedule)
            found = verdict.mismatch
            if found and found.kind.split()[0] == mismatch.kind.split()[0]:
                if found.signature == mismatch.signature:
                    verdicts[smaller] = schedule, verdict
                    return True
            if found and found.kind == "fault":
                break
        return False

    program = shrink(program, still_fails)
    schedule, verdict = verdicts[program]
    kind, _, detail = verdict.mismatch
    found = sorted({f"{f.rule} at line {f.lines[0] + 1} ({f.severity})" for f in verdict.findings})
    heading = f"== {kind}: shrunk from seed {seed}, on schedule {schedule}"
    return program, f"{heading}\n{program}\n{detail}\nfindings: {', '.join(found) or 'none'}\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m oracle", description=__doc__)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="how many programs")
    parser.add_argument("--shrink", type=int, default=2, help="how many of each like mismatch")
    parser.add_argument("--show", action="store_true", help="print every program and its findings")
    parser.add_argument("--ptx", action="store_true", help="print the PTX of what is printed")
    options = parser.parse_args()

    def show(program: Program, text: str) -> None:
        print(text, *(Launcher(program).ptx.values() if options.ptx else ()), sep="\n", flush=True)

    gc.freeze()  # Events are many and short-lived, and each collection would walk the imports.
    gc.set_threshold(50_000)
    counts, alike, printed = Counter(), Counter(), set()
    started = time.process_time()
    for seed in range(options.start, options.start + options.count):
        program = generate(seed)
        verdict = compare(program, seed)
        counts["racy" if verdict.races else "sound" if verdict.judged else "not judged"] += 1
        if options.show:
            pairs = sorted({(race.first.line + 1, race.second.line + 1) for race in verdict.races})
            lines = [f"== seed {seed}", program, f"racing lines: {pairs}", *verdict.findings]
            show(program, "\n".join(map(str, lines)))
        if mismatch := verdict.mismatch:
            counts[mismatch.kind] += 1
            alike[mismatch[:2]] += 1
            if alike[mismatch[:2]] <= options.shrink:
                program, text = explain(program, seed, mismatch)
                if (shape := tuple((each.op, each.sem) for each in program.code)) not in printed:
                    printed.add(shape)
                    show(program, text)
    for (kind, signature), count in sorted(alike.items()):
        print(f"{count:7}  {kind}: {signature}")
    names = ("racy", "sound", "not judged", *KINDS)
    summary = ", ".join(f"{counts[name]} {name}" for name in names)
    print(f"{options.count} programs in {time.process_time() - started:.1f} CPU s: {summary}")
    return int(bool(alike))


if __name__ == "__main__":
    sys.exit(main())
