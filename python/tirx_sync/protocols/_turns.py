"""Refusing, while a kernel is traced, the calls that certainly come out of turn."""

from __future__ import annotations

from dataclasses import dataclass

from ..compiler import tracing
from ..compiler.expansion import BrokenRule
from ..compiler.registry import TraceError, trace_error

RULE = "pipeline-order"


@dataclass(frozen=True)
class _Call:
    place: tracing.Place
    holds: bool  # Whether the role holds a stage afterwards.
    unanswered: TraceError  # To raise if the other call of the two is missing.


class Turns:
    """The calls of one role, which takes a stage and gives it up, in turn."""

    def __init__(self, owner: str, take: str, give: str) -> None:
        self._owner, self._take, self._give = owner, take, give
        self._calls: list[_Call] = []
        self._owed: TraceError | None = None
        self._settled: list[tracing.Place] = []
        tracing.check_at_end(self._unfinished)

    def take(self) -> None:
        self.between(self._take)
        self._record(True, f"{self._take}: no {self._give}() follows it")

    def give(self) -> None:
        self.within(self._give)
        self._record(False, f"{self._give}: no {self._take}() comes before it")

    def within(self, call: str) -> None:
        """Refuse ``call`` unless the role may hold a stage."""
        if True not in self._states():
            raise BrokenRule(f"{call}() must follow {self._take}()", RULE)

    def between(self, call: str) -> None:
        """Refuse ``call`` unless the role may hold no stage."""
        if False not in self._states():
            raise BrokenRule(f"{self._give}() must come between {self._take}() and {call}()", RULE)

    def owe(self, call: str, reason: str) -> None:
        """Refuse the kernel unless :meth:`settle` can follow: later, or on another trip."""
        if any(place.may_follow_on_a_later_trip(tracing.place()) for place in self._settled):
            return
        self._owed = trace_error(f"{self._owner}: no {call}() follows, so {reason}", RULE)

    def settle(self, call: str) -> None:
        self.between(call)
        self._settled.append(tracing.place())
        self._owed = None

    def _record(self, holds: bool, problem: str) -> None:
        error = trace_error(f"{self._owner}.{problem}", RULE)
        self._calls.append(_Call(tracing.place(), holds, error))

    def _states(self) -> set[bool]:
        """Whether the role may hold a stage when it first comes to the line being traced."""
        here, states, later = tracing.place(), set[bool](), list[tracing.Place]()
        start = tracing.Place(())
        for call in reversed(self._calls):
            if call.place.excludes(here) or any(place.encloses(call.place) for place in later):
                continue
            states.add(call.holds)
            later.append(call.place)
            if call.place.is_passed_before(here):
                start = call.place
                break
        else:
            states.add(False)
        return {False, True} if here.may_skip_a_trip(start) else states

    def _unfinished(self) -> TraceError | None:
        calls = self._calls
        if calls and (calls[-1].holds or not any(call.holds for call in calls)):
            return calls[-1].unanswered
        for call in calls:  # The next trip of a loop would repeat a call.
            body = [other for other in calls if call.place.encloses(other.place)]
            whole = body[0] is call and body[-1].place == call.place
            if call.place.is_loop() and whole and body[-1].holds == call.holds:
                return body[-1].unanswered if call.holds else call.unanswered
        return self._owed
