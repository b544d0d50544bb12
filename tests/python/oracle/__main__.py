"""Holds the race detector, or the search, against its judges on random programs."""

from __future__ import annotations

import argparse
import gc
import sys
import time
from collections import Counter
from collections.abc import Iterator

from . import proofs
from .compare import Mismatch, compare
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
    heading = f"== {kind}: shrunk, on schedule {schedule}"
    return program, f"{heading}\n{program}\n{detail}\nfindings: {', '.join(found) or 'none'}\n"


def check_detector(
    seeds: range, options: argparse.Namespace
) -> Iterator[tuple[str, Mismatch | None]]:
    def show(program: Program, text: str) -> None:
        print(text, *(Launcher(program).ptx if options.ptx else ()), sep="\n", flush=True)

    alike = Counter()
    for seed in seeds:
        program = generate(seed)
        schedule = seed if options.schedule is None else options.schedule
        verdict = compare(program, schedule)
        if options.show:
            pairs = sorted({(race.first.line + 1, race.second.line + 1) for race in verdict.races})
            lines = [f"== seed {seed}", program, f"racing lines: {pairs}", *verdict.findings]
            show(program, "\n".join(map(str, lines)))
        if mismatch := verdict.mismatch:
            print(f"seed {seed}: {mismatch.kind}: {mismatch.signature}", flush=True)
            alike[mismatch[:2]] += 1
            if alike[mismatch[:2]] <= options.shrink:
                show(*explain(program, schedule, mismatch))
        yield "racy" if verdict.races else "sound" if verdict.judged else "not judged", mismatch


def check_search(
    seeds: range, options: argparse.Namespace
) -> Iterator[tuple[str, Mismatch | None]]:
    families, alike = options.verify or list(proofs.FAMILIES), Counter()
    for seed in seeds:
        case = proofs.FAMILIES[family := families[seed % len(families)]](seed)
        verdict, mismatch = proofs.compare_search(case, seed)
        if mismatch:
            print(f"seed {seed} of {family}: {mismatch.kind}: {mismatch.signature}", flush=True)
            alike[family, mismatch.kind] += 1
        if options.show or (mismatch and alike[family, mismatch.kind] <= options.shrink):
            print(case.text, mismatch.detail if mismatch else verdict, sep="\n", flush=True)
        yield verdict, mismatch


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m oracle", description=__doc__)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="how many programs")
    parser.add_argument(
        "--verify", nargs="*", choices=proofs.FAMILIES, help="check the search, on these or on all"
    )
    parser.add_argument("--schedule", type=int, help="of every program, in place of its own seed")
    parser.add_argument("--shrink", type=int, default=2, help="how many of each mismatch to print")
    parser.add_argument("--show", action="store_true", help="print every program and its findings")
    parser.add_argument("--ptx", action="store_true", help="print the PTX of what is printed")
    options = parser.parse_args()

    gc.freeze()  # Events are many and short-lived, and each collection would walk the imports.
    gc.set_threshold(50_000)
    check = check_detector if options.verify is None else check_search
    seeds = range(options.start, options.start + options.count)
    verdicts, mismatches, started = Counter(), Counter(), time.process_time()
    for done, (verdict, mismatch) in enumerate(check(seeds, options), 1):
        verdicts[verdict] += 1
        mismatches.update([mismatch.kind] if mismatch else [])
        if done == options.count or done % (5000 if options.verify is None else 500) == 0:
            counts = [*sorted(verdicts.items()), ("mismatches", mismatches.total())]
            summary = ", ".join(f"{n} {name}" for name, n in [*counts, *mismatches.items()])
            print(
                f"{done} programs in {time.process_time() - started:.1f} CPU s: {summary}",
                flush=True,
            )
    return int(bool(mismatches))


if __name__ == "__main__":
    sys.exit(main())
