"""What ptxas says of a kernel that it accepts, as findings."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from .. import rules
from ..diagnostics import Finding
from . import line_info, nvidia

_REMARK = re.compile(
    r"^ptxas (?:.*?, line (?P<line>\d+); )?(?P<level>info|warning) *: "
    r"(?P<code>\(C\d+\) )?(?P<advisory>Potential Performance Loss: |Advisory: )?(?P<text>.*)",
    re.MULTILINE,
)
_FUNCTION = re.compile(r"(?: in| for)(?: the)? function '([^']*)'")
_LINE = re.compile(r" in (?:around )?line (\d+)")
_PTX_FUNCTION = re.compile(r"^(?:\.\w+ )*\.(entry|func)\s+(?:\(.*?\)\s*)?([\w$]+)", re.MULTILINE)
_CALL = r"\bcall(?:\.uni)?\s+(?:\(\w+\),\s*)?"

# Words of a remark, its rule, and the instruction that it is about if it names no line.
_RULES = (
    ("serialized.*call", "wgmma-serialized", _CALL),
    ("serialized", "wgmma-serialized", r"wgmma\.mma_async"),
    ("is injected", "wgmma-wait-injected", r"wgmma\.mma_async"),
    ("'setmaxnreg' ignored", "setmaxnreg-ignored", r"setmaxnreg\."),
    ("", "ptxas-advice", ""),
)
# These repeat the figures that each function's properties give.
_FIGURES = ("Local memory used", "Registers are spilled")
_SPILLS = re.compile(
    r"Function properties for (\S+)\n.*?(\d+) bytes spill stores, (\d+) bytes spill loads"
)


class Advice(NamedTuple):
    """A warning, and the kernel that it concerns if that is known."""

    finding: Finding
    kernel: str | None


class _Remark(NamedTuple):
    rule: str
    message: str
    function: str | None
    line: int | None = None  # In the PTX.
    instruction: str = ""


def read(
    log: str, cuda: str, arch: str, marked: Callable[[], str], options: Sequence[str] = ()
) -> list[Advice]:
    """The advice in the log of ``cuda``, which NVRTC compiled with these extra ``options``.

    ``marked`` gives that source with the user's lines.
    """
    if not (remarks := list(_remarks(log))):
        return []
    source = marked()
    ptx = nvidia.raw_ptx(source, arch, *options, "--generate-line-info")
    heads = list(_PTX_FUNCTION.finditer(ptx))
    ends = [*(head.start() for head in heads[1:]), len(ptx)]
    functions = {head[2]: (head.start(), end) for head, end in zip(heads, ends, strict=True)}
    kernels = {head[2]: functions[head[2]] for head in heads if head[1] == "entry"}
    # Relocatable code keeps every function of a header such as NVSHMEM's, called or not.
    unused = functions.keys() - _called_from(kernels, functions, ptx)

    def places(remark: _Remark) -> Iterator[int]:
        """The offsets in ``ptx`` that the remark may be about, the likeliest first."""
        if remark.function and remark.function not in kernels:
            yield from (m.start() for m in re.finditer(_CALL + re.escape(remark.function), ptx))
        elif remark.line:
            yield from _same_line(nvidia.raw_ptx(cuda, arch, *options), remark.line, ptx)
        if remark.instruction:
            spans = [kernels[remark.function]] if remark.function in kernels else kernels.values()
            found = [
                m for span in spans if (m := re.compile(remark.instruction).search(ptx, *span))
            ]
            if len(found) == 1:
                yield found[0].start()

    def explain(remark: _Remark) -> Advice:
        kernel, where = remark.function if remark.function in kernels else None, None
        for offset in places(remark):
            kernel = next(
                (name for name, span in kernels.items() if offset in range(*span)), kernel
            )
            if where := line_info.locate(offset, ptx, source):
                break
        if len(kernels) == 1:
            (kernel,) = kernels
        return Advice(rules.finding(remark.rule, remark.message, where), kernel)

    return list(dict.fromkeys(explain(each) for each in remarks if each.function not in unused))


def _called_from(roots: Iterable[str], functions: dict[str, tuple[int, int]], ptx: str) -> set[str]:
    """``roots``, and each of ``functions`` that they name, at any depth."""
    reached, pending = set(), set(roots)
    while pending:
        reached.add(name := pending.pop())
        code = re.sub(r"//.*", "", ptx[slice(*functions[name])])
        pending |= (set(re.findall(r"[\w$]+", code)) & functions.keys()) - reached
    return reached


def _remarks(log: str) -> Iterator[_Remark]:
    for match in _REMARK.finditer(log):
        text = match["text"]
        is_advice = match["level"] == "warning" or match["code"] or match["advisory"]
        if not is_advice or text.startswith(_FIGURES):
            continue
        function, line = _FUNCTION.search(text), _LINE.search(text)
        number = line[1] if line else match["line"]
        _, rule, instruction = next(entry for entry in _RULES if re.search(entry[0], text))
        words = " ".join(_LINE.sub("", _FUNCTION.sub("", text)).split()).rstrip(".")
        name = function[1] if function else None
        yield _Remark(rule, f"ptxas: {words}", name, int(number) if number else None, instruction)
    for function, stores, loads in _SPILLS.findall(log):
        if int(stores) or int(loads):
            message = f"{function} spills registers: {stores} bytes of stores, {loads} of loads"
            yield _Remark("register-spill", message, function)


def _same_line(plain: str, number: int, ptx: str) -> Iterator[int]:
    """Where line ``number`` of ``plain`` stands in ``ptx``, which also has ``.loc`` lines."""
    lines = plain.split("\n")[:number]
    if text := lines[-1].strip():
        earlier = sum(line.strip() == text for line in lines[:-1])
        matches = re.finditer(rf"(?m)^[ \t]*{re.escape(text)}[ \t]*$", ptx)
        yield from [match.start() for match in matches][earlier : earlier + 1]
