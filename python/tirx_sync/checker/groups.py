"""Asynchronous work that completes in groups, as wgmma and bulk stores do."""

from __future__ import annotations

from typing import NamedTuple

from .outline.model import Kind, Loop, Op
from .paths import Arrival

GROUP_KINDS = (Kind.COMMIT_GROUP, Kind.WAIT_GROUP)


class InFlight(NamedTuple):
    """Work that ``threads`` have started, and how many groups they have committed since."""

    op: Op
    threads: int
    commits: int = 0

    def after(self, op: Op, family: str) -> InFlight | None:
        """What is left once ``op``, a commit or a wait, has run. ``family`` is its modifier."""
        if family not in op.modifiers or not op.threads & self.threads:
            return self
        if op.kind is Kind.COMMIT_GROUP:
            return self._replace(commits=self.commits + 1)
        if self.commits <= (op.number("pending") or 0):
            return self
        left = self.threads & ~op.threads
        return self._replace(threads=left) if left else None

    def lacks(self, stem: str) -> str:
        return f"{stem}.wait_group that covers it" if self.commits else f"{stem}.commit_group"


def loops_around(first: Op, arrival: Arrival) -> list[Loop] | None:
    """The loops that hold both ``first`` and the arrival, if the path went around one.

    None if it may be that no later trip gets there, as when ``first`` runs in the last trip only.
    """
    if not arrival.trail.looped:
        return []
    loops = [loop for loop in arrival.loops if first.order in loop.span]
    turns = {*arrival.trail.guards, *arrival.around, *arrival.op.guards}.difference(first.guards)
    leaves = [leaf for guard in first.guards for leaf in guard.test.leaves]
    varies = any(leaf.loop in loop.span for leaf in leaves for loop in loops)
    return None if varies or not all(guard.decidable for guard in turns) else loops
