"""Assert which instructions a kernel compiles to, in what order and how often."""

from __future__ import annotations

import difflib
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeAlias

from . import listing

if TYPE_CHECKING:
    import tvm

    from .._emit import Emitted

    Kernel: TypeAlias = tvm.tirx.PrimFunc | tvm.IRModule

Pattern = str | re.Pattern[str]

_SHOWN = 5


def assert_ptx(
    func: Kernel,
    arch: str,
    *,
    in_order: Iterable[Pattern] = (),
    absent: Iterable[Pattern] = (),
    count: Mapping[Pattern, int] | None = None,
) -> None:
    """Assert on the instructions in a kernel's PTX, and that ptxas accepts them.

    A pattern is a compiled regular expression, or literal text. Text matches within one
    instruction, from the start of a word: ``"red."`` does not match ``ld.shared.u32``. It does not
    end inside a number: ``"x1"`` does not match ``x16``. Comments, labels and directives never
    match.

    Parameters
    ----------
    func
        The kernel, or a module of kernels.
    arch
        The target, such as ``"sm_100a"``.
    in_order
        Each must match an instruction that stands after the match of the one before.
    absent
        None may match any instruction.
    count
        Each must match exactly so many instructions.

    Raises
    ------
    AssertionError
        With each expectation that failed, and the nearest instructions.
    SyncError
        If the kernel does not compile.

    Examples
    --------
    >>> assert_ptx(
    ...     kernel,
    ...     "sm_100a",
    ...     in_order=["tcgen05.alloc", "bar.sync", "tcgen05.dealloc"],
    ...     absent=["ld.global.nc"],
    ...     count={"tcgen05.mma": 4},
    ... )
    """
    __tracebackhide__ = True
    code = _emit(func, arch)
    _expect(f"PTX for {arch}", listing.ptx(code.ptx), in_order, absent, count)
    code.cubin  # noqa: B018


def assert_cuda(
    func: Kernel,
    arch: str,
    *,
    in_order: Iterable[Pattern] = (),
    absent: Iterable[Pattern] = (),
    count: Mapping[Pattern, int] | None = None,
) -> None:
    """Like :func:`assert_ptx`, on the lines of the CUDA kernel. Nothing is compiled further.

    The lines of a helper function count at each place that calls it.
    """
    __tracebackhide__ = True
    _expect(f"CUDA for {arch}", listing.cuda(_emit(func, arch).cuda), in_order, absent, count)


def assert_sass(
    func: Kernel,
    arch: str,
    *,
    in_order: Iterable[Pattern] = (),
    absent: Iterable[Pattern] = (),
    count: Mapping[Pattern, int] | None = None,
) -> None:
    """Like :func:`assert_ptx`, on the machine instructions."""
    __tracebackhide__ = True
    _expect(f"SASS for {arch}", listing.sass(_emit(func, arch).sass), in_order, absent, count)


def _emit(func: Kernel, arch: str) -> Emitted:
    from .._emit import emit  # pytest imports this module in every run, and TVM is slow to load.

    return emit(func, arch)


def _expect(
    what: str,
    code: list[str],
    in_order: Iterable[Pattern],
    absent: Iterable[Pattern],
    count: Mapping[Pattern, int] | None,
) -> None:
    __tracebackhide__ = True
    failures = [
        *_check_order(code, _as_list(in_order)),
        *_check_counts(code, [(pattern, 0) for pattern in _as_list(absent)]),
        *_check_counts(code, (count or {}).items()),
    ]
    if failures:
        raise AssertionError("\n".join(f"in the {what}, {failure}" for failure in failures))


def _as_list(patterns: Iterable[Pattern] | Pattern) -> list[Pattern]:
    return [patterns] if isinstance(patterns, str | re.Pattern) else list(patterns)


def _check_order(code: list[str], patterns: list[Pattern]) -> Iterator[str]:
    previous = -1
    for step, pattern in enumerate(patterns):
        matches = _find(code, pattern)
        if not matches:
            yield _missing(code, pattern)
        elif matches[-1] > previous:
            previous = next(index for index in matches if index > previous)
        else:
            shown = sorted({*matches[1 - _SHOWN :], previous})
            yield f"no {pattern!r} comes after {patterns[step - 1]!r}:{_show(code, shown)}"
            return


def _check_counts(code: list[str], counts: Iterable[tuple[Pattern, int]]) -> Iterator[str]:
    for pattern, expected in counts:
        if not isinstance(expected, numbers.Integral) or expected < 0:
            raise ValueError(f"the count of {pattern!r} must be an int >= 0, got {expected!r}")
        matches = _find(code, pattern)
        if matches and len(matches) != expected:
            wanted = expected or "none"
            yield f"expected {wanted} of {pattern!r}, found {len(matches)}:{_show(code, matches)}"
        elif expected and not matches:
            yield f"expected {expected} of {pattern!r}, but {_missing(code, pattern)}"


def _find(code: list[str], pattern: Pattern) -> list[int]:
    regex = pattern if isinstance(pattern, re.Pattern) else _literal(pattern)
    return [index for index, instruction in enumerate(code) if regex.search(instruction)]


def _literal(text: str) -> re.Pattern[str]:
    if not isinstance(text, str):
        raise TypeError(f"a pattern must be a str or a compiled regular expression, got {text!r}")
    words = " ".join(text.split()).removesuffix(";").rstrip()
    if not words:
        raise ValueError(f"a pattern must not be blank, got {text!r}")
    start = "(?<![A-Za-z0-9])" if words[0].isalnum() else ""
    end = "(?![0-9])" if words[-1].isdigit() else ""
    return re.compile(start + re.escape(words) + end)


def _missing(code: list[str], pattern: Pattern) -> str:
    text = (pattern.pattern if isinstance(pattern, re.Pattern) else pattern).lower()
    matcher = difflib.SequenceMatcher(b=text, autojunk=False)
    # One instruction stands for all that differ from it in their registers alone.
    kinds = {re.sub(r"(%[a-z]+|\bU?[RP])\d+", "", code[i]): i for i in reversed(range(len(code)))}

    def likeness(kind: str) -> tuple[int, int]:
        matcher.set_seq1(kind.lower())
        return sum(block.size**2 for block in matcher.get_matching_blocks()), -len(kind)

    nearest = [kinds[kind] for kind in sorted(kinds, key=likeness, reverse=True)[:_SHOWN]]
    return f"nothing matches {pattern!r}; the nearest instructions are:{_show(code, nearest)}"


def _show(code: list[str], indices: list[int]) -> str:
    lines = [f"\n{index + 1:6}  {code[index]}" for index in indices[:_SHOWN]]
    if len(indices) > _SHOWN:
        lines.append(f"\n        and {len(indices) - _SHOWN} more")
    return "".join(lines)
