"""Assert which instructions a kernel compiles to, in what order and how often."""

from __future__ import annotations

import difflib
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeAlias

from ..diagnostics import report
from . import listing, loops

if TYPE_CHECKING:
    import tvm

    from .._emit import Emitted

    Kernel: TypeAlias = tvm.tirx.PrimFunc | tvm.IRModule

Pattern = str | re.Pattern[str]
Count = int | range

_Code = dict[int, str]  # Instructions, by their positions in the whole kernel.
_SHOWN = 5


def assert_ptx(
    func: Kernel,
    arch: str,
    *,
    within: Pattern | None = None,
    in_order: Iterable[Pattern] = (),
    absent: Iterable[Pattern] = (),
    count: Mapping[Pattern, Count] | None = None,
) -> None:
    """Assert on the instructions in a kernel's PTX, and that ptxas accepts them.

    Whatever ptxas advises becomes a ``SyncWarning``.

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
    within
        Look only at the innermost loops that hold a match of this. There must be one. A loop
        is read from its entry on.
    in_order
        Each must match an instruction that stands after the match of the one before.
    absent
        None may match any instruction.
    count
        Each must match so many instructions: a number, or one in a ``range``.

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
    code = listing.ptx(assembled(func, arch).ptx)
    _expect(f"PTX for {arch}", code, within, in_order, absent, count)


def assert_cuda(
    func: Kernel,
    arch: str,
    *,
    within: Pattern | None = None,
    in_order: Iterable[Pattern] = (),
    absent: Iterable[Pattern] = (),
    count: Mapping[Pattern, Count] | None = None,
) -> None:
    """Like :func:`assert_ptx`, on the lines of the CUDA kernel. Nothing is compiled further.

    The lines of a helper function count at each place that calls it.
    """
    __tracebackhide__ = True
    code = listing.cuda(_emit(func, arch).cuda)
    _expect(f"CUDA for {arch}", code, within, in_order, absent, count)


def assert_sass(
    func: Kernel,
    arch: str,
    *,
    within: Pattern | None = None,
    in_order: Iterable[Pattern] = (),
    absent: Iterable[Pattern] = (),
    count: Mapping[Pattern, Count] | None = None,
) -> None:
    """Like :func:`assert_ptx`, on the machine instructions."""
    __tracebackhide__ = True
    code = listing.sass(assembled(func, arch).sass)
    _expect(f"SASS for {arch}", code, within, in_order, absent, count)


def assert_resources(
    func: Kernel,
    arch: str,
    *,
    registers: int | None = None,
    shared_bytes: int | None = None,
    spill_bytes: int | None = None,
    stack_bytes: int | None = None,
) -> None:
    """Assert that each kernel stays within a budget. What is left out is not checked.

    Parameters
    ----------
    func, arch
        As for :func:`assert_ptx`.
    registers
        The most registers per thread, at launch.
    shared_bytes
        The most static and dynamic shared memory per CTA.
    spill_bytes
        The most bytes that spills store, and that they load.
    stack_bytes
        The most local memory per thread.

    Examples
    --------
    >>> assert_resources(gemm, "sm_90a", registers=168, spill_bytes=0, shared_bytes=227 * 1024)
    """
    __tracebackhide__ = True
    budget = {
        "registers": registers,
        "shared_bytes": shared_bytes,
        "spill_bytes": spill_bytes,
        "stack_bytes": stack_bytes,
    }
    limits = {name: limit for name, limit in budget.items() if limit is not None}
    if not limits:
        raise ValueError(f"a budget must have one of {', '.join(budget)}")
    for name, limit in limits.items():
        if not isinstance(limit, numbers.Integral) or limit < 0:
            raise ValueError(f"{name} must be an int >= 0, got {limit!r}")
    failures = []
    for kernel, use in assembled(func, arch).resources_by_kernel.items():
        dynamic = use.dynamic_shared_bytes
        used = {
            "registers": use.registers,
            "shared_bytes": None if dynamic is None else use.shared_bytes + dynamic,
            "spill_bytes": max(use.spill_store_bytes, use.spill_load_bytes),
            "stack_bytes": use.stack_bytes,
        }
        for name, limit in limits.items():
            if (amount := used[name]) is None or amount > limit:
                has = "not known before the launch" if amount is None else amount
                failures.append(f"{kernel} for {arch}: {name} is {has}, and the budget is {limit}")
    if failures:
        raise AssertionError("\n".join(failures))


def assembled(func: Kernel, arch: str) -> Emitted:
    """The kernel, once ptxas has accepted it and its advice has been reported."""
    from ..compiler import options

    findings = (code := _emit(func, arch)).findings
    report(findings if options.current().check != "off" else (), strict=False)
    return code


def _emit(func: Kernel, arch: str) -> Emitted:
    from .._emit import emit  # pytest imports this module in every run, and TVM is slow to load.

    return emit(func, arch)


def _expect(
    what: str,
    whole: listing.Listing,
    within: Pattern | None,
    in_order: Iterable[Pattern],
    absent: Iterable[Pattern],
    count: Mapping[Pattern, Count] | None,
) -> None:
    __tracebackhide__ = True
    code = dict(enumerate(whole))
    if within is not None:
        matches = _find(code, within)
        if not (found := loops.innermost(loops.around(whole.successors, matches))):
            why = f"no loop holds {within!r}; was it unrolled?{_show(code, matches)}"
            raise AssertionError(f"in the {what}, {why if matches else _missing(code, within)}")
        code = {index: whole[index] for loop in found for index in loop.in_order()}
        what += f", within the loop{'s' * (len(found) > 1)} of {within!r}"
    failures = [
        *_check_order(code, _as_list(in_order)),
        *_check_counts(code, [(pattern, 0) for pattern in _as_list(absent)]),
        *_check_counts(code, (count or {}).items()),
    ]
    if failures:
        raise AssertionError("\n".join(f"in the {what}, {failure}" for failure in failures))


def _as_list(patterns: Iterable[Pattern] | Pattern) -> list[Pattern]:
    return [patterns] if isinstance(patterns, str | re.Pattern) else list(patterns)


def _check_order(code: _Code, patterns: list[Pattern]) -> Iterator[str]:
    ranks, previous = {index: rank for rank, index in enumerate(code)}, -1
    for step, pattern in enumerate(patterns):
        if not (matches := _find(code, pattern)):
            yield _missing(code, pattern)
        elif later := [index for index in matches if ranks[index] > ranks.get(previous, -1)]:
            previous = later[0]
        else:
            shown = [*dict.fromkeys([*matches[1 - _SHOWN :], previous])]
            yield f"no {pattern!r} comes after {patterns[step - 1]!r}:{_show(code, shown)}"
            return


def _check_counts(code: _Code, counts: Iterable[tuple[Pattern, Count]]) -> Iterator[str]:
    for pattern, count in counts:
        allowed = range(count, count + 1) if isinstance(count, numbers.Integral) else count
        if not isinstance(allowed, range) or not allowed or min(allowed[0], allowed[-1]) < 0:
            raise ValueError(
                f"the count of {pattern!r} must be an int >= 0 or a range of them, got {count!r}"
            )
        if len(matches := _find(code, pattern)) in allowed:
            continue
        wanted = f"{allowed[0]} to {allowed[-1]}" if allowed[1:] else allowed[0] or "none"
        wanted = f"{wanted} in steps of {allowed.step}" if allowed.step != 1 else wanted
        if matches:
            yield f"expected {wanted} of {pattern!r}, found {len(matches)}:{_show(code, matches)}"
        else:
            yield f"expected {wanted} of {pattern!r}, but {_missing(code, pattern)}"


def _find(code: _Code, pattern: Pattern) -> list[int]:
    regex = pattern if isinstance(pattern, re.Pattern) else _literal(pattern)
    return [index for index, instruction in code.items() if regex.search(instruction)]


def _literal(text: str) -> re.Pattern[str]:
    if not isinstance(text, str):
        raise TypeError(f"a pattern must be a str or a compiled regular expression, got {text!r}")
    words = " ".join(text.split()).removesuffix(";").rstrip()
    if not words:
        raise ValueError(f"a pattern must not be blank, got {text!r}")
    start = "(?<![A-Za-z0-9])" if words[0].isalnum() else ""
    end = "(?![0-9])" if words[-1].isdigit() else ""
    return re.compile(start + re.escape(words) + end)


def _missing(code: _Code, pattern: Pattern) -> str:
    text = (pattern.pattern if isinstance(pattern, re.Pattern) else pattern).lower()
    matcher = difflib.SequenceMatcher(b=text, autojunk=False)
    # One instruction stands for all that differ from it in their registers alone.
    kinds = {re.sub(r"(%[a-z]+|\bU?[RP])\d+", "", code[i]): i for i in reversed(code)}

    def likeness(kind: str) -> tuple[int, int]:
        matcher.set_seq1(kind.lower())
        return sum(block.size**2 for block in matcher.get_matching_blocks()), -len(kind)

    nearest = [kinds[kind] for kind in sorted(kinds, key=likeness, reverse=True)[:_SHOWN]]
    return f"nothing matches {pattern!r}; the nearest instructions are:{_show(code, nearest)}"


def _show(code: _Code, indices: list[int]) -> str:
    lines = [f"\n{index + 1:6}  {code[index]}" for index in indices[:_SHOWN]]
    if len(indices) > _SHOWN:
        lines.append(f"\n        and {len(indices) - _SHOWN} more")
    return "".join(lines)
