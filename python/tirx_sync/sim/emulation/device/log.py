"""What a whole program's launches have found."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator

from ....diagnostics import Finding

_SOURCE_LINE = re.compile(r"[^\s:]+:\d+")


class Log:
    """Prints each finding once, however many launches repeat it."""

    def __init__(self, ignore: Iterable[str] = ()) -> None:
        self.failed = False  # Whether there was an error that nobody collected.
        self.findings: list[Finding] = []
        self.ignored = 0
        self._terminal = os.dup(2)  # pytest would hold back what goes to sys.stderr.
        self._ignore = frozenset(ignore)
        self._seen: set[object] = set()
        self._collected: list[Finding] | None = None

    def add(self, finding: Finding, *, fatal: bool = False) -> None:
        """A ``fatal`` finding stopped a kernel, and cannot be ignored."""
        if finding.rule in self._ignore and not fatal:
            self.ignored += self._first(("ignored", _identity(finding)))
            return
        if self._collected is not None:
            if _identity(finding) not in map(_identity, self._collected):
                self._collected.append(finding)
            return
        self.failed |= finding.severity == "error"
        if self.count(finding):
            self.write(str(finding))

    def count(self, finding: Finding) -> bool:
        """Add to ``findings`` without printing. Returns whether the finding is new."""
        if new := self._first(_identity(finding)):
            self.findings.append(finding)
        return new

    def note(self, text: str) -> None:
        """Say, once, how the run differs from one on a GPU."""
        if self._first(text):
            self.tell(f"note: {text}")

    def tell(self, text: str) -> None:
        """Show a line at once, even while the output is captured."""
        os.write(self._terminal, f"tirx-sync: {text}\n".encode(errors="backslashreplace"))

    def write(self, text: str) -> None:
        sys.stdout.flush()
        print(text, file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def collect(self) -> Iterator[list[Finding]]:
        """Hand the findings of a block to the caller, who then answers for them."""
        outer, self._collected = self._collected, []
        try:
            yield self._collected
        finally:
            self._collected = outer

    def _first(self, key: object) -> bool:
        first = key not in self._seen
        self._seen.add(key)
        return first


def _identity(finding: Finding) -> object:
    """The rule and the lines of a fault. Threads and addresses vary from launch to launch."""
    if finding.location is None:
        return finding.rule, re.sub(r"\b(0x[0-9a-f]+|\d+)\b", "", finding.message)
    lines = [f"{finding.location}", *_SOURCE_LINE.findall(finding.message)]
    return finding.rule, finding.severity, frozenset(line.rpartition("/")[2] for line in lines)
