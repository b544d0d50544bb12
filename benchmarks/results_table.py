"""A table with a line for each program of a long run, which can be interrupted and resumed."""

import os
import re
from collections import Counter
from pathlib import Path

import tirx_sync
from tirx_sync.toolchain import cache


class Table:
    """The lines gather in NAME.partial, and count only for the code that made them."""

    def __init__(self, script: str) -> None:
        self._final = Path(script).resolve().with_suffix(".txt")
        self._partial = self._final.with_suffix(".partial")
        files = (file for folder in tirx_sync.__path__ for file in Path(folder).rglob("*.[ps][yo]"))
        version = cache.fingerprint([Path(script).resolve(), *sorted(files)])
        if not (self._partial.exists() and self._partial.read_text().startswith(version)):
            self._partial.write_text(f"{version}\n")

    def lines(self) -> dict[str, str]:
        return dict(line.split(": ", 1) for line in self._partial.read_text().splitlines()[1:])

    def add(self, name: str, outcome: str) -> None:
        with self._partial.open("a") as file:
            file.write(f"{name}: {outcome}\n")
        print(f"{name}: {outcome}", flush=True)

    def finish(self, groups: dict[str, list[str]]) -> None:
        """Write NAME.txt, with counts for each group, if every program has its line."""
        lines, text = self.lines(), ""
        if any(name not in lines for names in groups.values() for name in names):
            return
        for title, names in groups.items():
            kinds = Counter(re.match(r"too large|not run|\w+", lines[name])[0] for name in names)
            kinds["with errors"] = sum("error:" in lines[name] for name in names)
            counts = ", ".join(f"{kind} {count}" for kind, count in kinds.items())
            print(heading := f"# {title}, {len(names)} in all: {counts}")
            text += "".join([f"{heading}\n", *(f"{name}: {lines[name]}\n" for name in names)])
        self._final.write_text(text)
        os.remove(self._partial)
