"""The kernels by which ranks wait for each other. Findings name each after the program's call."""

from __future__ import annotations

import functools
import re
import struct

from .....diagnostics import Location
from .....toolchain.line_info import escape
from ....core.program import Program
from ....core.system import LaunchShape
from ...device import Stream, user_location

# Thread `peer` deals with that rank.
_KERNEL = """
.version 8.0
.target sm_80
.address_size 64
.visible .entry {name}(.param .u64 pointer, .param .u64 rank, .param .u64 a, .param .u64 b) {{
  .reg .b64 %pointer, %rank, %a, %b, %peer, %at, %t;
  .reg .b32 %round, %seen;
  .reg .pred %p;
  {loc}
  ld.param.u64 %pointer, [pointer];
  ld.param.u64 %rank, [rank];
  ld.param.u64 %a, [a];
  ld.param.u64 %b, [b];
  mov.u32 %seen, %tid.x;
  cvt.u64.u32 %peer, %seen;
{body}
  ret;
}}
{file}
"""

# `pointer` has a count of rounds for each rank, and `a` has a bit for each rank that sends to this
# one. A collective ends only when all have joined it, but only the data's paths order memory.
MEET = """
  mad.lo.u64 %at, %rank, 4, %pointer;
  ld.relaxed.sys.u32 %round, [%at];
  add.u32 %round, %round, 1;
  bar.sync 0;
  setp.eq.u64 %p, %peer, %rank;
  @%p red.release.sys.add.u32 [%at], 1;
  @%p ret;
  mad.lo.u64 %at, %peer, 4, %pointer;
  shr.u64 %t, %a, %seen;
  and.b64 %t, %t, 1;
  setp.ne.u64 %p, %t, 0;
  @%p bra ordered;
unordered:
  ld.relaxed.sys.u32 %seen, [%at];
  setp.lt.u32 %p, %seen, %round;
  @%p bra unordered;
  ret;
ordered:
  ld.acquire.sys.u32 %seen, [%at];
  setp.lt.u32 %p, %seen, %round;
  @%p bra ordered;
"""

# torch's protocol on signal pads, which programs' own kernels also follow: a sender turns its word
# in the receiver's pad from 0 to 1, and the receiver turns it back. `pointer` lists the pads, `a`
# is the channel's offset in bytes, and `b` has a bit for each peer.
PEERS = """
  shr.u64 %t, %b, %seen;
  and.b64 %t, %t, 1;
  setp.eq.u64 %p, %t, 0;
  @%p ret;
"""
_EXCHANGE = """
  mad.lo.u64 %at, {owner}, 8, %pointer;
  ld.global.u64 %at, [%at];
  add.u64 %at, %at, %a;
  mad.lo.u64 %at, {sender}, 4, %at;
{order}:
  atom.{order}.sys.cas.b32 %seen, [%at], {old}, {new};
  setp.ne.u32 %p, %seen, {old};
  @%p bra {order};
"""
PUT = _EXCHANGE.format(owner="%peer", sender="%rank", order="release", old=0, new=1)
TAKE = _EXCHANGE.format(owner="%rank", sender="%peer", order="acquire", old=1, new=0)

# Stores `a` at `pointer`, after the stream's earlier work.
WRITE = """
  cvt.u32.u64 %seen, %a;
  st.release.sys.u32 [%pointer], %seen;
"""


def launch(stream: Stream, name: str, body: str, threads: int, *words: int) -> None:
    """``words`` are ``pointer``, ``rank``, ``a`` and ``b``."""
    code = _program(name, body, user_location())
    args = [struct.pack("<Q", word) for word in (*words, 0, 0, 0)[:4]]
    stream.launch(code, code.kernels[0], LaunchShape(1, threads), args)


@functools.lru_cache(maxsize=1024)
def _program(name: str, body: str, location: Location | None) -> Program:
    return Program(
        _KERNEL.format(
            name=re.sub(r"\W+", "_", name, flags=re.ASCII),
            loc=f".loc 1 {location.line} 0" if location else "",
            body=body,
            file=f'.file 1 "{escape(location.file)}"' if location else "",
        )
    )
