"""Whether some order in which CTAs start leaves a program of ``generate_launches`` stuck."""

from __future__ import annotations

from collections import Counter

from .program import GRID_WAIT, TRIGGER, Program

Cta = tuple[int, int]  # A launch, and an index in its grid.


def can_hang(program: Program) -> bool:
    """Flags only count up, so how far the threads get depends only on which CTAs have started."""
    ctas = {(n, cta) for n, launch in enumerate(program.launches) for cta in range(launch.ctas)}
    pending, seen = [frozenset()], set()
    while pending:
        state = _State(program, started := pending.pop())
        room = len(started - state.exited) < (program.resident or len(ctas))
        following = {started | {cta} for cta in ctas - started if room and state.has_begun(cta[0])}
        if not following and state.exited != ctas:
            return True
        pending += following - seen
        seen |= following
    return False


class _State:
    """What holds once the threads of the ``started`` CTAs have run as far as they can."""

    def __init__(self, program: Program, started: frozenset[Cta]) -> None:
        self._program, self._started = program, started
        self._triggered: set[Cta] = set()
        self._flags: Counter = Counter()
        self._left = {
            thread: [program.unrolled[at][1] for at in steps]
            for thread, steps in program.positions.items()
        }
        while self._step():
            pass

    @property
    def exited(self) -> frozenset[Cta]:
        return self._started - {(t.launch, t.cta) for t, code in self._left.items() if code}

    def has_begun(self, launch: int) -> bool:
        ended, primary = self._program.predecessors(launch)
        released = primary is None or self._grid(primary) <= self._triggered | self.exited
        return released and all(map(self._has_ended, ended))

    def _grid(self, launch: int) -> set[Cta]:
        return {(launch, cta) for cta in range(self._program.launches[launch].ctas)}

    def _has_ended(self, launch: int | None) -> bool:
        return launch is None or (self._grid(launch) <= self.exited and self._primary_ended(launch))

    def _primary_ended(self, launch: int) -> bool:
        return self._has_ended(self._program.predecessors(launch)[1])

    def _step(self) -> bool:
        for thread, code in self._left.items():
            if not code or (cta := (thread.launch, thread.cta)) not in self._started:
                continue
            each = code[0]
            if each.op == "poll" and self._flags[each.address] < each.value:
                continue
            if each.op == GRID_WAIT and not self._primary_ended(thread.launch):
                continue
            if each.op == "red.add":
                self._flags[each.address] += each.value
            if each.op == TRIGGER:
                self._triggered.add(cta)
            del code[0]
            return True
        return False
