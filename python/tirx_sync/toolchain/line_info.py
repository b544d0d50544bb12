"""Carry the user's Python lines through CUDA source into PTX.

They travel as comments in the CUDA, so they cannot change the instructions that NVRTC emits.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator

from ..diagnostics import Location

SOURCE_NAME = "tvm_kernels.cu"
NOTES_MARK = "//@notes "
"""The start of a CUDA comment that tells the simulator more about its kernel."""

_MARK = re.compile(r' *//@ (".*"):(\d+) ')
_ANY_MARK = re.compile(f"{_MARK.pattern}| *{NOTES_MARK}")
_FILE = re.compile(r'^[ \t]*\.file\s+(\d+) "(.*)".*\n', re.MULTILINE)
_LOC = re.compile(r"\.loc\s+(\d+ \d+ \d+)(?:, function_name \S+, inlined_at (\d+ \d+ \d+))?")
_INLINED_NAMES = re.compile(r"\s*\.section\s+\.debug_str\s*\{[^}]*\}")


def mark_for(where: Location) -> str:
    """The start of a CUDA comment which says that the lines after it came from ``where``."""
    return f"//@ {json.dumps(where.file)}:{where.line} "


def read_marks(cuda: str) -> dict[int, Location]:
    """The Python line for each line of CUDA that has one. A mark lasts until its function ends."""
    origins = {}
    current = None
    for number, line in enumerate(cuda.split("\n"), 1):
        if match := _MARK.match(line):
            current = Location(json.loads(match[1]), int(match[2]))
        elif line.startswith("}"):
            current = None
        if current is not None:
            origins[number] = current
    return origins


def erase_marks(cuda: str) -> str:
    """``cuda`` with an empty line in place of each mark."""
    return "\n".join("" if _ANY_MARK.match(line) else line for line in cuda.split("\n"))


def _resolve(ptx: str, cuda: str) -> Iterator[tuple[int, Location | None]]:
    """The offset and the Python line of each ``.loc``. Inlined code takes the line of its call."""
    origins = read_marks(cuda)
    cuda_files = {index for index, path in _FILE.findall(ptx) if path.endswith(SOURCE_NAME)}
    resolved: dict[str, Location | None] = {}
    for match in _LOC.finditer(ptx):
        position, caller = match.groups()
        file, line, _ = position.split()
        if caller is not None:
            resolved[position] = resolved.get(caller)
        else:
            resolved[position] = origins.get(int(line)) if file in cuda_files else None
        yield match.start(), resolved[position]


def locate(offset: int, ptx: str, cuda: str) -> Location | None:
    """The Python line of the instruction at ``offset`` in ``ptx``, which was made from ``cuda``."""
    earlier = [where for start, where in _resolve(ptx, cuda) if start < offset]
    return earlier[-1] if earlier else None


def relocate(ptx: str, cuda: str) -> str:
    """Make each ``.loc`` in ``ptx`` name the Python line that is marked in ``cuda``, or line 0."""
    lines = dict(_resolve(ptx, cuda))
    names = dict.fromkeys(where.file for where in lines.values() if where) or {SOURCE_NAME: None}
    indices = {name: index for index, name in enumerate(names, 1)}

    def rewrite(match: re.Match[str]) -> str:
        where = lines[match.start()]
        return f".loc\t{indices[where.file]} {where.line} 0" if where else ".loc\t1 0 0"

    code = _INLINED_NAMES.sub("", _FILE.sub("", _LOC.sub(rewrite, ptx)))
    files = (f'\t.file\t{index} "{escape(name)}"\n' for name, index in indices.items())
    return code.rstrip() + "\n" + "".join(files)


def escape(name: str) -> str:
    """``name`` as it stands between the quotes of a C or PTX string."""
    return "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}"
        for byte in os.fsencode(name)
    )
