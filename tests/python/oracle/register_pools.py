"""Random kernels whose warpgroups trade registers, and whether some order leaves one stuck."""

from __future__ import annotations

import random
from typing import NamedTuple

from support.snippet import only, source

from .snippets import until

INITIAL = 168  # What 384 threads begin with.
WARPS = 4, 4, 1  # Of each warpgroup.


class Trade(NamedTuple):
    """A step is a count of registers, or "signal" or "wait" on one counter."""

    groups: tuple[tuple[int | str, ...], ...]
    ends_in_barrier: bool

    @property
    def ptx(self) -> str:
        body = "shr.u32 %r2, %warp, 2; setp.eq.u32 %p1, %lane, 0;"
        for number, steps in enumerate(self.groups):
            lines = (_line(step, _held(steps[:at])) for at, step in enumerate(steps))
            body += only(f"eq %r2, {number}", "".join(lines))
        body += "bar.sync 0;" * self.ends_in_barrier
        return source(body, arch="sm_90a", directives=".maxntid 384, 1, 1 .minnctapersm 1")

    def can_hang(self) -> bool:
        """A state has the sorted positions of each group's warps."""
        pending, seen = [tuple((0,) * warps for warps in WARPS)], set()
        while pending:
            following = set(self._following(state := pending.pop()))
            if not following and any(
                min(at) < len(steps) for at, steps in zip(state, self.groups, strict=True)
            ):
                return True
            pending += following - seen
            seen |= following
        return False

    def _following(self, state):
        warps = [(steps, at) for steps, ats in zip(self.groups, state, strict=True) for at in ats]
        live = [(steps, at) for steps, at in warps if at < len(steps) or self.ends_in_barrier]
        free = INITIAL * len(warps) - sum(_held(steps[:at]) for steps, at in live)
        signalled = any("signal" in steps[:at] for steps, at in warps)
        for number, (steps, ats) in enumerate(zip(self.groups, state, strict=True)):
            for at in set(ats) - {len(steps)}:
                fits = _held(steps[: at + 1]) - _held(steps[:at]) <= free
                if fits and (signalled or steps[at] != "wait"):
                    moved = list(ats)
                    moved[ats.index(at)] += 1
                    yield (*state[:number], tuple(sorted(moved)), *state[number + 1 :])


def _held(steps) -> int:
    return next((step for step in reversed(steps) if isinstance(step, int)), INITIAL)


def _line(step: int | str, held: int) -> str:
    if step == "signal":
        return "@%p1 red.or.b32 [%memory], 1;"
    if step == "wait":
        return until("ld.relaxed.gpu.u32 %r0, [%memory];", "ne.u32 %p0, %r0, 0;")
    return f"setmaxnreg.{'inc' if step > held else 'dec'}.sync.aligned.u32 {step};"


def generate_trade(seed: int) -> Trade:
    rng = random.Random(seed)
    groups = [rng.sample([40, 104, 168, 200, 232], rng.randint(1, 2)) for _ in WARPS]
    if rng.random() < 0.4:  # Only the lone warp signals, so that the search stays short.
        for steps, step in (groups[2], "signal"), (rng.choice(groups[:2]), "wait"):
            steps.insert(rng.randint(0, len(steps)), step)
    return Trade(tuple(map(tuple, groups)), rng.random() < 0.7)
