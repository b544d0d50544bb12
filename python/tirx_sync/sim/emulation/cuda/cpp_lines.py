"""The user's line in a C++ program, for a PTX instruction and for a call on the host."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import subprocess
import threading
from collections.abc import Iterable

from ....diagnostics import Location

_FILE = re.compile(r'\.file\s+(\d+) "(.*?)"')
_LOC = re.compile(r"\.loc\s+(\d+ \d+ \d+)(?:, function_name \S+, inlined_at (\d+ \d+ \d+))?")
_SYSTEM = re.compile(
    r"^/usr/(include|lib)/|/targets/[^/]+/include/|/cu13/(bin/\.\./)?include/|\.stub\.c$|^\?"
)
_DEPTH = 48  # Of the stack, where Python's own frames come first.


class Sources:
    """Ranks files: those in the program's folder, then other headers, then the system's."""

    def __init__(self, program: str) -> None:
        self._folder = os.path.dirname(os.path.abspath(program)) + os.sep

    def best(self, chain: Iterable[Location]) -> Location | None:
        """Of a line and then its callers, the first in the best kind of file."""

        def rank(where: Location) -> int:
            return 2 if _SYSTEM.search(where.file) else int(not where.file.startswith(self._folder))

        return min((where for where in chain if where.line), key=rank, default=None)

    def relocate(self, ptx: str) -> str:
        """Give inlined code the best line among its own and those of its calls."""
        files = dict(_FILE.findall(ptx))
        indices = {name: index for index, name in files.items()}
        chosen: dict[str, Location | None] = {}

        def rewrite(match: re.Match[str]) -> str:
            index, line, _ = match[1].split()
            here = Location(files.get(index, "?"), int(line))
            where = chosen[match[1]] = self.best(filter(None, (here, chosen.get(match[2]))))
            return f".loc {indices.get(where.file, index)} {where.line} 0" if where else match[0]

        return _LOC.sub(rewrite, ptx)


class _Symbol(ctypes.Structure):
    """``Dl_info``."""

    _fields_ = (("path", ctypes.c_char_p), ("base", ctypes.c_uint64), ("rest", ctypes.c_uint64 * 2))


class HostLines:
    """Asks binutils' addr2line, which comes with the linker that nvcc needs.

    Attributes
    ----------
    path
        By which the program's library was loaded. Calls have no line before it is set.
    """

    def __init__(self, sources: Sources) -> None:
        self.path = ""
        self._sources = sources
        self._libc = ctypes.CDLL(None)
        self._lock = threading.Lock()
        self._chains: dict[int, list[Location]] = {}

    def of_caller(self) -> Location | None:
        return self.of_stack(self.stack(_DEPTH))

    def stack(self, depth: int) -> list[int]:
        """The calling thread's return addresses, innermost first."""
        frames = (ctypes.c_uint64 * depth)()
        return frames[: self._libc.backtrace(frames, depth)]

    def of_stack(self, stack: Iterable[int]) -> Location | None:
        # A return address may be the start of the next line.
        return self._sources.best(where for at in stack for where in self._chain(at - 1))

    def offset_of(self, address: int) -> int:
        """Where an address lies in the program's library, or zero."""
        symbol = _Symbol()
        self._libc.dladdr(ctypes.c_void_p(address), ctypes.byref(symbol))
        return address - symbol.base if symbol.path == os.fsencode(self.path) else 0

    def _chain(self, address: int) -> list[Location]:
        """The line of one of the program's instructions, and those of the calls that inlined it."""
        if address not in self._chains and self.path:
            offset = self.offset_of(address)
            self._chains[address] = self._ask(offset) if offset else []
        return self._chains.get(address, [])

    def _ask(self, offset: int) -> list[Location]:
        with self._lock:
            tool = self._tool
            assert tool.stdin and tool.stdout
            # The answer for address zero, which has no line, ends the one before it.
            tool.stdin.write(f"{offset:#x}\n0\n")
            tool.stdin.flush()
            tool.stdout.readline()
            answers = []
            while (line := tool.stdout.readline()) and not line.startswith("0x"):
                answers.append(line)
            tool.stdout.readline()
        found = (re.match(r"(.*):(\d+)", answer) for answer in answers)
        return [Location(match[1], int(match[2])) for match in found if match]

    @functools.cached_property
    def _tool(self) -> subprocess.Popen[str]:
        command = ["addr2line", "--addresses", "--inlines", "--exe", self.path]
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            errors="surrogateescape",
        )
