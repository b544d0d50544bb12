"""A kernel's synchronization as a short text, to keep in a snapshot."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from . import listing, loops
from .assertions import assembled

if TYPE_CHECKING:
    from .assertions import Kernel

_SYNCHRONIZES = re.compile(
    r"(bar|barrier|mbarrier|fence|membar|wgmma|tcgen05|cp|multimem|red|atom|griddepcontrol"
    r"|setmaxnreg|clusterlaunchcontrol|tensormap)\."
    r"|(ld|st)\.(\S+\.)?(async|bulk|acquire|release|relaxed|volatile|mmio)\."
)
_MOVES_MATRICES = re.compile(r"wgmma\.mma|tcgen05\.(mma|ld|st|cp)\.")
_OPERAND = re.compile(r"\[.*?\]|\{.*?\}|[^,\s]+")
_NUMBER = re.compile(r"-?\d\w*")


def skeleton(func: Kernel, arch: str) -> str:
    """The barriers, fences, waits, atomics and asynchronous work in a kernel's PTX.

    Each line has an opcode and its constant operands, indented under the loops around it. There
    are no registers, addresses or arithmetic, so most edits leave the text as it is. A loop that
    NVRTC unrolls in full is gone, and one that it unrolls evenly shows its body once.

    Examples
    --------
    With syrupy's ``snapshot`` fixture, which ``pytest --snapshot-update`` rewrites:

    >>> def test_synchronization(snapshot):
    ...     assert skeleton(kernel, "sm_90a") == snapshot
    """
    code = listing.ptx(assembled(func, arch).ptx)
    lines = []
    for name, indices in code.functions.items():
        parts = {index: _split(code[index]) for index in indices}
        constants = _constants(list(parts.values()))
        shown = {
            index: _describe(opcode, operands, constants)
            for index, (opcode, operands) in parts.items()
            if _SYNCHRONIZES.match(opcode)
        }
        if shown:
            lines += [
                f"{name}:",
                *_nest(shown, loops.around(code.successors, shown), repeats=False),
            ]
    return "\n".join(lines)


def _split(instruction: str) -> tuple[str, list[str]]:
    opcode, _, operands = re.sub(r"^@\S+ ", "", instruction).partition(" ")
    return opcode, _OPERAND.findall(operands)


def _constants(instructions: Sequence[tuple[str, list[str]]]) -> dict[str, str]:
    """The registers that only ever hold one number."""
    plain = [each for each in instructions if each[1] and not _SYNCHRONIZES.match(each[0])]
    writes = Counter(name for _, operands in plain for name in re.findall(r"%\w+", operands[0]))
    return {
        operands[0]: operands[1]
        for opcode, operands in plain
        if opcode.startswith("mov.") and writes[operands[0]] == 1 and _NUMBER.fullmatch(operands[1])
    }


def _describe(opcode: str, operands: list[str], constants: Mapping[str, str]) -> str:
    values = (constants.get(operand, operand) for operand in operands)
    shown = [value if _NUMBER.fullmatch(value) else "_" for value in values]
    if _MOVES_MATRICES.match(opcode) or set(shown) <= {"_"}:
        return opcode
    return f"{opcode} {', '.join(shown)}"


def _nest(shown: Mapping[int, str], inner: list[loops.Loop], repeats: bool) -> Iterator[str]:
    """The lines of ``shown`` in the order of the text, with each run of equal ones as one."""
    looped = {index for loop in inner for index in loop.body}
    blocks = {index: [text] for index, text in shown.items() if index not in looped}
    for loop in inner:
        own = {index: text for index, text in shown.items() if index in loop.body}
        blocks[min(own)] = ["loop:", *_nest(own, loop.inner, repeats=True)]
    body = [blocks[index] for index in sorted(blocks)]
    if repeats:  # How often NVRTC unrolls a loop depends on its version.
        periods = (body[:length] for length in range(1, len(body) + 1))
        body = next(period for period in periods if period * (len(body) // len(period)) == body)
    for (head, *rest), run in itertools.groupby(body):
        times = len(list(run))
        yield f"  {head}  (x{times})" if times > 1 else f"  {head}"
        yield from (f"  {line}" for line in rest)
