"""Where every finding goes under ``tirx-sync run`` and ``pytest --tirx-sim``.

Each process has a :class:`Sink`. All of them append to one :class:`Journal`, from which the exit
status is read, so no warning filter, handler or early exit can lose an error.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .diagnostics import Finding, warn

_SOURCE_LINE = re.compile(r"[^\s:]+:\d+")


@dataclasses.dataclass(frozen=True)
class Entry:
    """A finding in the journal.

    Attributes
    ----------
    key
        The same for each repetition of one fault.
    severity
        The finding's, or ``"ignored"``, or ``"generated"`` for one of ``Report.generated``.
    shown
        Whether the process that found it has shown it to the user.
    tester
        The id of the pytest process whose test started that process, or 0.
    """

    key: str
    rule: str
    severity: str
    text: str
    shown: bool
    tester: int


class Journal:
    """A file of JSON lines. The attributes sum up the lines that :meth:`read` has returned.

    Attributes
    ----------
    launches
        How many kernels have run.
    busy
        How many processes have work queued.
    left_out
        How many configurations of autotuned kernels were not run.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.launches = self.busy = self.left_out = 0
        self._entries: dict[str, Entry] = {}
        self._offset = 0

    def append(self, **fields: Any) -> None:
        with contextlib.suppress(FileNotFoundError):  # This process has outlived the run.
            file = os.open(self.path, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(file, json.dumps(fields).encode() + b"\n")
            finally:
                os.close(file)

    def read(self) -> list[Entry]:
        """The findings since the last call."""
        with open(self.path, "rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        entries = []
        for fields in map(json.loads, lines):
            self.launches += fields.get("launches", 0)
            self.busy += fields.get("busy", 0)
            self.left_out += fields.get("left_out", 0)
            if "entry" in fields:
                entries.append(entry := Entry(**fields["entry"]))
                self._entries[entry.key] = entry
        return entries

    def distinct(self, severity: str) -> list[Entry]:
        return [entry for entry in self._entries.values() if entry.severity == severity]


class Sink:
    """Takes the findings of the checker, ptxas and the simulator, and records each fault once.

    Parameters
    ----------
    ignore, tolerate
        The rules whose findings are dropped, and those whose errors count as warnings.
    prints
        Whether this process shows its findings. If not, the journal's reader does.

    Attributes
    ----------
    tester
        See :class:`Entry`.
    warns
        Whether a warning is shown as a ``SyncWarning``, which pytest gathers for its summary.
    busy, on_busy
        Whether this process has work queued, and who is told when that changes.
    collected
        The findings of the innermost :meth:`collect`, if there is one.
    """

    def __init__(
        self,
        journal: Journal,
        *,
        ignore: Iterable[str] = (),
        tolerate: Iterable[str] = (),
        prints: bool = True,
    ) -> None:
        self.journal = journal
        self.prints = prints
        self.tester = 0
        self.warns = False
        self.on_busy: Callable[[bool], object] = lambda busy: None
        self.busy = False
        self._launches = 0  # Since nothing was last queued.
        self._terminal = os.dup(2)  # pytest would hold back what goes to sys.stderr.
        self._ignore, self._tolerate = frozenset(ignore), frozenset(tolerate)
        self._seen: set[object] = set()
        self.collected: list[Finding] | None = None
        self._collections: dict[int, list[Finding]] = {}  # Of each block under way, in any rank.

    def add(self, finding: Finding, *, fatal: bool = False) -> None:
        """A ``fatal`` finding is raised as well, and so can be neither ignored nor tolerated."""
        if finding.rule in self._ignore and not fatal:
            self._append(finding, "ignored", shown=True)
            return
        if finding.rule in self._tolerate and not fatal:
            finding = dataclasses.replace(finding, severity="warning")
        if self.collected is None:
            if self._append(finding, finding.severity, self.prints) and self.prints:
                self.write(str(finding))
        elif _identity(finding) not in map(_identity, self.collected):
            self.collected.append(finding)
            if self.warns and finding.severity == "warning":
                warn(finding)

    def add_generated(self, finding: Finding) -> None:
        """Take an idiom of a compiler's own code, which the journal's reader sums up."""
        self._append(finding, "generated", shown=True)

    @contextlib.contextmanager
    def collect(self) -> Iterator[list[Finding]]:
        """Hand the findings of a block to the caller, who then answers for them."""
        found: list[Finding] = []
        outer, self.collected = self.collected, found
        self._collections[id(found)] = found
        try:
            yield found
        finally:
            self.collected = outer
            self._collections.pop(id(found), None)

    def stop_collecting(self) -> None:
        """The process ends inside the blocks that collect, so nobody will answer for them."""
        collections, self._collections, self.collected = self._collections, {}, None
        for found in collections.values():
            for finding in found:
                self.add(finding, fatal=finding.severity == "error")

    def forked(self) -> None:
        """The parent answers for what it had queued and collected."""
        self.busy, self._launches, self.prints = False, 0, False
        self._collections, self.collected = {}, None

    def count(self, finding: Finding) -> None:
        """Record a collected finding that the caller shows."""
        self._append(finding, finding.severity, shown=True)

    def queued(self, launches: int = 0) -> None:
        """There is work to check. Until :meth:`checked`, the run cannot end well."""
        self._launches += launches
        if not self.busy:
            self.busy = True
            self.journal.append(busy=1)
            self.on_busy(True)

    def checked(self) -> None:
        """Nothing is queued any more."""
        if self.busy:
            self.journal.append(busy=-1, launches=self._launches)
            self.busy, self._launches = False, 0
            self.on_busy(False)

    def leave_out(self, configurations: int) -> None:
        self.journal.append(left_out=configurations)

    def note(self, text: str) -> None:
        """Say, once, how the run differs from one on a GPU."""
        if self._first(text):
            self.tell(f"note: {text}")

    def tell(self, text: str) -> None:
        """Show a line of progress."""
        self.write(f"tirx-sync: {text}")

    def write(self, text: str) -> None:
        """Show text at once, even while the output is captured."""
        with contextlib.suppress(OSError, ValueError):  # The program may have closed it.
            sys.stdout.flush()
        os.write(self._terminal, f"{text}\n".encode(errors="backslashreplace"))

    def _append(self, finding: Finding, severity: str, shown: bool) -> bool:
        if new := self._first(key := f"{severity} {_identity(finding)}"):
            entry = Entry(key, finding.rule, severity, str(finding), shown, self.tester)
            self.journal.append(entry=dataclasses.asdict(entry))
        return new

    def _first(self, key: object) -> bool:
        first = key not in self._seen
        self._seen.add(key)
        return first


def _identity(finding: Finding) -> object:
    """The rule and the lines of a fault. Threads and addresses vary from launch to launch."""
    if finding.location is None:
        return finding.rule, finding.severity, re.sub(r"\b(0x[0-9a-f]+|\d+)\b", "", finding.message)
    lines = [f"{finding.location}", *_SOURCE_LINE.findall(finding.message)]
    return finding.rule, finding.severity, sorted({line.rpartition("/")[2] for line in lines})
