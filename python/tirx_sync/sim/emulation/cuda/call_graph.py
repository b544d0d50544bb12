"""Which of a native program's functions can lead to a call of CUDA."""

from __future__ import annotations

import functools
import re
import subprocess
from collections import defaultdict

_FUNCTION = re.compile(r"^([0-9a-f]+) <(.+)>:\n((?:.+\n)*)", re.M)
_REFERENCE = re.compile(r"<([^>+]+)[^>]*>")
_INDIRECT = re.compile(r"\b(call|jmp)q?\s+\*|\tbl?r\s")
# CUDA's functions, and those that run code which the caller need not name.
_LEADS_ON = re.compile(r"(__cuda|cuda|cu)[A-Z]|dl(open|sym)|pthread_create|_ZNSt6thread15_M_start")


def may_call_cuda(library: str, offset: int) -> bool:
    """For the function at ``offset``. A call through a pointer may lead anywhere."""
    names, bodies = _disassemble(library)
    if offset not in names:
        return True
    pending, seen = [names[offset]], set()
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        body = "" if name.endswith("@plt") else bodies.get(name, "")
        if _LEADS_ON.match(name) or _INDIRECT.search(body):
            return True
        pending += _REFERENCE.findall(body)
    return False


@functools.cache
def _disassemble(library: str) -> tuple[dict[int, str], dict[str, str]]:
    """The name of each function by its offset, and its code by its name."""
    command = ["objdump", "--disassemble", "--no-show-raw-insn", library]
    text = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    names, bodies = {}, defaultdict[str, str](str)
    for offset, name, body in _FUNCTION.findall(text):
        names[int(offset, 16)] = name
        bodies[name] += body
    return names, bodies
