"""A kernel that stands for an operation on the host, so that the race detector sees its bytes."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Sequence

from ...diagnostics import Location
from ...toolchain.line_info import escape
from .program import Program

Range = tuple[int, int]
"""A device address and a count of bytes."""

# The list holds the ranges to read, then those to write. A size of zero ends each.
_KERNEL = """
.version 8.0
.target sm_90
.address_size 64
.visible .entry {name}(.param .align 8 .b8 list[{size}]) {{
  .reg .b64 %next, %address, %size;
  .reg .pred %more;
  {loc}
  mov.b64 %next, list;
{loops}
  ret;
}}
{file}
"""
_LOOP = """
{verb}:
  ld.param.b64 %address, [%next];
  ld.param.b64 %size, [%next+8];
  add.s64 %next, %next, 16;
  setp.ne.b64 %more, %size, 0;
  @%more host.{verb} [%address], %size;
  @%more bra {verb};
"""


@functools.lru_cache(maxsize=4096)
def _program(label: str, location: Location | None, size: int) -> Program:
    return Program(
        _KERNEL.format(
            name="host_" + re.sub(r"\W", "_", label, flags=re.ASCII),
            size=size,
            loc=f".loc 1 {location.line} 0" if location else "",
            loops=_LOOP.format(verb="read") + _LOOP.format(verb="write"),
            file=f'.file 1 "{escape(location.file)}"' if location else "",
        )
    )


def kernel(
    label: str, location: Location | None, reads: Sequence[Range], writes: Sequence[Range]
) -> tuple[Program, bytes]:
    """A program of one kernel, and that kernel's argument."""
    packed = b"".join(
        struct.pack("<2Q", *each)
        for ranges in (reads, writes)
        for each in (*(each for each in ranges if each[1]), (0, 0))
    )
    size = max(256, 1 << (len(packed) - 1).bit_length())
    return _program(label, location, size), packed.ljust(size, b"\0")
