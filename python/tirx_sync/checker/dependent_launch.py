"""The rule that a dependent launch waits for the launch before it, and then uses global memory."""

from __future__ import annotations

from .outline.model import Kernel, Kind
from .paths import Arrival, follow
from .rule import BARRIERS, Fault, hidden, rule

_SYNCHRONIZATIONS = (*BARRIERS, Kind.WARP_BARRIER, Kind.MBARRIER_WAIT, Kind.STRONG)


@rule("dependent-launch-wait")
def early_access(kernel: Kernel) -> list[Fault]:
    faults: list[Fault] = []
    waits = kernel.ops(Kind.GRID_WAIT)

    # The threads of the state are those that surely have neither waited nor heard of a wait.
    def step(threads: int, arrival: Arrival) -> int | None:
        op = arrival.op
        if op.kind is Kind.GLOBAL_ACCESS:
            if op.surely_among(threads) and (when := arrival.condition()) is not None:
                message = f"{op.kind.value} comes before griddepcontrol.wait{when}"
                faults.append(Fault(op, f"{message}, while the launch before may still be running"))
            return threads
        if op.kind in _SYNCHRONIZATIONS:
            if not any(w.order < op.order or not w.threads & op.threads for w in waits):
                return threads
        return threads & ~op.threads or None

    if kernel.ops(Kind.GLOBAL_ACCESS) and not hidden(kernel, "griddepcontrol", "GridDependency"):
        kinds = {Kind.GLOBAL_ACCESS, Kind.GRID_WAIT, *_SYNCHRONIZATIONS}
        follow(kernel, kinds, step, initial=[kernel.threads])
    return faults
