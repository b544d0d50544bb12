"""What a TIRx kernel's source says that its PTX does not: its buffers, and the rules to ignore.

``compiler/buffer_marks.py`` leaves them in a comment of the CUDA.
"""

from __future__ import annotations

import json
import os
import re
from typing import Any

from ...diagnostics import SyncError
from ...toolchain.line_info import NOTES_MARK
from ..core.native import core, unwrap
from ..core.program import Program

_KERNEL = re.compile(r'^extern "C" __global__ void .*?(\w+)\(([^()]*)\) \{$', re.MULTILINE)
_NOTES = re.compile(re.escape(NOTES_MARK) + r"(\{.*\})")


def load(ptx: str, cuda: str) -> dict[str, Program]:
    """The program of each kernel in ``ptx``, which was compiled from ``cuda``."""
    shared = Program(ptx, "tirx")
    programs = dict.fromkeys(shared.kernels, shared)
    heads = list(_KERNEL.finditer(cuda))
    for head, end in zip(heads, [*(head.start() for head in heads[1:]), len(cuda)], strict=False):
        if not (found := _NOTES.search(cuda, head.end(), end)) or head[1] not in programs:
            continue
        notes = json.loads(found[1])
        # A program reports a rule once for each line, which its kernels may have in common.
        if notes["ignore"] and len(programs) > 1:
            programs[head[1]] = Program(ptx, "tirx")
        _annotate(programs[head[1]], head[1], re.findall(r"(\w+)(?:,|$)", head[2]), notes)
    return programs


def _annotate(program: Program, kernel: str, parameters: list[str], notes: dict[str, Any]) -> None:
    def buffer(entry: dict[str, Any]) -> list[Any]:
        name, base = entry["name"].encode(), entry["base"]
        region = [name, *(entry[key] for key in ("start", "size", "bits", "shape", "strides"))]
        if not entry["shared"]:
            base = parameters.index(base) if base in parameters else len(parameters)
        return [region, base, entry["table_size"], entry["is_view"], entry["may_move"]]

    if unchecked := notes.get("unchecked"):
        program.notes[kernel] = (
            f"{kernel}: indices into {', '.join(unchecked)} were not checked against the declared "
            "shape, since the buffer's place or size is not known before the launch"
        )
    buffers = list(map(buffer, notes["buffers"]))
    lines = [[os.fsencode(file), *rest] for file, *rest in notes["lines"]]
    rest = notes["any_may_move"], notes["ignore"]
    try:
        unwrap(core().annotate(program.handle, kernel, buffers, lines, *rest))
    except SyncError:
        pass  # The kernel is refused again if it is launched.
