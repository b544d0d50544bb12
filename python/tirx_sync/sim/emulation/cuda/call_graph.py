"""What a native program's functions and loops can call, by their machine code."""

from __future__ import annotations

import functools
import re
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

_FUNCTION = re.compile(r"^([0-9a-f]+) <(.+)>:\n((?:.+\n)*)", re.M)
_REFERENCE = re.compile(r"<([^>+]+)[^>]*>")
_INDIRECT = re.compile(r"\b(call|jmp)q?\s+\*|\tbl?r\s")
_INSTRUCTION = re.compile(r"^ *([0-9a-f]+):\t(.*)", re.M)
_JUMP = re.compile(r"(?:bnd )?(?:j\w+|b|b\.\w+|[ct]bn?z)\s.*?([0-9a-f]+) <")
_COMPUTED_JUMP = re.compile(r"\bjmpq?\s+\*|^br\s")
_NO_NEXT = re.compile(r"(bnd |repz )?(jmpq?|retq?|b)(\s|$)")
_CALLS_CUDA = re.compile(r"<(__cuda|cuda|cu)[A-Z]\w*@plt>")
# What brings a value from outside the program: a counter, the kernel, or nearly any library.
_OPEN = re.compile(
    r"\b(rdtscp?|rdrand|rdseed|rdpmc|syscall|svc|mrs)\b|<(?!__tsan_|(u|nano)?sleep@|sched_yield@"
    r"|__errno_location@|__stack_chk_fail@|__assert_fail@|_Unwind_Resume@)[^>]*@plt>"
)
# CUDA's functions, and those that run code which the caller need not name.
_LEADS_ON = re.compile(r"(__cuda|cuda|cu)[A-Z]|dl(open|sym)|pthread_create|_ZNSt6thread15_M_start")


def may_call_cuda(library: str, offset: int) -> bool:
    """For the function at ``offset``. A call through a pointer may lead anywhere."""
    names, bodies = _disassemble(library)
    if offset not in names:
        return True
    return _reaches(bodies, [names[offset]], lambda name, _: _LEADS_ON.match(name))


@functools.cache
def loops_are_closed(library: str, returns: tuple[int, ...]) -> bool:
    """Whether only memory steers the loops that come back to a stack and do not call CUDA.

    ``returns`` has the offsets of the stack's return addresses, innermost first.
    """
    names, bodies = _disassemble(library)
    text, after, before = _control_flow(library)
    if not (returns and text.keys() >= {*returns}):
        return False
    for offset in returns:
        later = _closure(after, offset)
        if any(_COMPUTED_JUMP.search(text[at]) for at in later):
            return False
        loop = "\n".join(text[at] for at in later & _closure(before, offset))
        calls = [line for line in loop.splitlines() if not _JUMP.match(line)]
        if _OPEN.search(loop) or _INDIRECT.search(loop):
            return False
        if _reaches(bodies, _REFERENCE.findall("\n".join(calls)), lambda _, b: _OPEN.search(b)):
            return False
        entry = max(at for at in names if at < offset)
        earlier = _closure(after, entry)
        is_known = ".cold" not in names[entry] and not any(
            _COMPUTED_JUMP.search(text[at]) for at in earlier
        )
        if is_known and offset not in earlier:
            break  # A loop in its callers would call CUDA on the way here.
    return True


def _reaches(
    bodies: Mapping[str, str], roots: Iterable[str], is_goal: Callable[[str, str], object]
) -> bool:
    """``is_goal`` is given a function's name and code."""
    pending, seen = list(roots), set()
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        body = "" if name.endswith("@plt") else bodies.get(name, "")
        if is_goal(name, body) or _INDIRECT.search(body):
            return True
        pending += _REFERENCE.findall(body)
    return False


def _closure(edges: Mapping[int, list[int]], start: int) -> set[int]:
    pending, seen = [start], {start}
    while pending:
        fresh = set(edges.get(pending.pop(), ())) - seen
        seen |= fresh
        pending += fresh
    return seen


@functools.cache
def _control_flow(
    library: str,
) -> tuple[dict[int, str], dict[int, list[int]], dict[int, list[int]]]:
    """Each instruction by its offset, and those after and before it. A call of CUDA ends a path."""
    text: dict[int, str] = {}
    after, before = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
    for body in _disassemble(library)[1].values():
        listed = [(int(at, 16), line) for at, line in _INSTRUCTION.findall(body)]
        text.update(listed)
        for index, (at, line) in enumerate(listed):
            if _CALLS_CUDA.search(line):
                continue
            if (jump := _JUMP.match(line)) and "@plt>" not in line:
                after[at].append(int(jump[1], 16))
            if not _NO_NEXT.match(line):
                after[at] += [following for following, _ in listed[index + 1 : index + 2]]
            for to in after[at]:
                before[to].append(at)
    return defaultdict(str, text), after, before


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
