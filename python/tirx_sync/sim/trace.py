"""A run's timeline, in the JSON trace format that Perfetto opens."""

from __future__ import annotations

import json
import os
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..diagnostics import Finding

_WAIT, _SIGNAL, _ASYNC = range(3)
_CATEGORIES = ("wait", "signal", "async")
_UPDATE = re.compile(r"(atom|red|multimem\.red)\.(?!async)")
_LAYOUT = struct.Struct("=3Q7I3B?")  # `Timeline::Span` in src/analysis/timeline/timeline.h.


class _Span(NamedTuple):
    start: int
    end: int
    found: int
    x: int
    y: int
    z: int
    inst: int
    target: int
    phase: int
    lanes: int
    gpu: int
    warp: int
    kind: int
    unfinished: bool


class Site(NamedTuple):
    """Which warp a finding is about, and when."""

    gpu: int
    x: int
    y: int
    z: int
    warp: int
    step: int


@dataclass(frozen=True)
class Timeline:
    """The core's spans, still packed. Time counts warp instructions."""

    spans: bytes
    names: Sequence[bytes]
    dropped: int
    end: int
    findings: Sequence[tuple[Finding, Site | None]]

    def save(self, path: str | os.PathLike[str]) -> None:
        trace = {
            "traceEvents": list(self._events()),
            "otherData": {"unit": "1 us is one warp instruction", "dropped_events": self.dropped},
        }
        with open(path, "w", encoding="utf-8") as file:
            json.dump(trace, file)

    def unpack(self) -> tuple[list[_Span], list[str]]:
        """The spans in the order in which they began, and the names that they index."""
        names = [bytes(name).decode(errors="backslashreplace") for name in self.names]
        return [_Span(*fields) for fields in _LAYOUT.iter_unpack(self.spans)], names

    def _events(self) -> Iterator[dict[str, Any]]:
        spans, names = self.unpack()
        tracks = _Tracks()
        for span in spans:
            opcode, _, place = names[span.inst].partition(" ")
            end = self.end if span.unfinished else span.end
            details: dict[str, Any] = {"source": place, "lanes": f"{span.lanes:#010x}"}
            if span.target:
                details["on"] = names[span.target]
            if opcode.startswith(("bar", "mbarrier")) or span.phase:
                details["phase"] = span.phase
            if span.kind == _SIGNAL and _UPDATE.match(opcode):
                details["found"] = f"{span.found:#x}"
            event = {
                "name": f"{opcode} (unfinished)" if span.unfinished else opcode,
                "cat": _CATEGORIES[span.kind],
                "ts": span.start,
                "args": details,
                **tracks.place(span, span.kind, span.start, end),
            }
            if span.kind == _SIGNAL:
                yield event | {"ph": "i", "s": "t"}
            else:
                yield event | {"ph": "X", "dur": end - span.start}
        marks = []
        for finding, site in self.findings:
            event = _banner(finding.rule, self.end, {"finding": str(finding)}) | {"cat": "finding"}
            if site := site or self._stuck_at(finding, spans, names):
                event |= {"s": "t", "ts": site.step, **tracks.place(site, _SIGNAL, 0, 0)}
            marks.append(event)
        yield from tracks.labels
        yield from marks
        if self.dropped:
            yield _banner(f"{self.dropped} earlier events were dropped", spans[0].start, {})

    def _stuck_at(self, finding: Finding, spans: list[_Span], names: list[str]) -> Site | None:
        """For a deadlock, the warp of the first unfinished wait that its message lists."""
        listed = [
            (at, span)
            for span in spans
            if span.unfinished and span.kind == _WAIT
            if (at := finding.message.find(f" at {names[span.inst].partition(' ')[2]} (")) >= 0
        ]
        if not listed:
            return None
        _, span = min(listed, key=lambda item: (item[0], item[1].gpu, item[1].x, item[1].warp))
        return Site(span.gpu, span.x, span.y, span.z, span.warp, self.end)


def _banner(name: str, time: int, details: dict[str, str]) -> dict[str, Any]:
    return {"name": name, "ph": "i", "s": "g", "ts": time, "pid": 0, "tid": 0, "args": details}


class _Tracks:
    """A process for each CTA, and for each warp as many rows as keep its spans from overlapping."""

    def __init__(self) -> None:
        self.labels: list[dict[str, Any]] = []
        self._processes: dict[str, int] = {}
        self._rows: dict[tuple[int, str], list[int]] = {}
        self._busy_until: list[int] = [0]

    def place(self, at: _Span | Site, kind: int, start: int, end: int) -> dict[str, int]:
        block = f"GPU {at.gpu}, block ({at.x}, {at.y}, {at.z})"
        if block not in self._processes:
            self._processes[block] = len(self._processes) + 1
            self._label("process_name", block, self._processes[block], 0)
        pid = self._processes[block]
        name = f"warp {at.warp}" + (", asynchronous" if kind == _ASYNC else "")
        rows = self._rows.setdefault((pid, name), [])
        usable = (r for r in rows if kind == _SIGNAL or self._busy_until[r] <= start)
        row = next(usable, None)
        if row is None:
            rows.append(row := len(self._busy_until))
            self._busy_until.append(0)
            self._label("thread_name", name, pid, row)
        if kind != _SIGNAL:
            self._busy_until[row] = end
        return {"pid": pid, "tid": row}

    def _label(self, kind: str, name: str, pid: int, tid: int) -> None:
        self.labels.append(
            {"name": kind, "ph": "M", "pid": pid, "tid": tid, "args": {"name": name}}
        )
