"""The little of ELF that it takes to point a library's symbols at other functions."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_SYMBOL = struct.Struct("<IBBHQ8x")
_GLOBAL_FUNCTION, _EXPORTED, _HIDDEN, _UNDEFINED, _ABSOLUTE = 0x12, 0, 2, 0, 0xFFF1


class Section(NamedTuple):
    offset: int
    size: int


def sections(image: Any) -> dict[str, Section]:
    """Those of a 64-bit file, by name."""
    (table,) = struct.unpack_from("<Q", image, 0x28)
    stride, count, names = struct.unpack_from("<3H", image, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", image, table + i * stride) for i in range(count)]
    strings = _read(image, Section(*headers[names][1:]))
    return {_string(strings, name): Section(offset, size) for name, offset, size in headers}


def imports(image: bytearray) -> list[str]:
    """The symbols that a shared library needs from others."""
    return [name for _, name, defined in _symbols(image) if not defined]


def rebind(image: bytearray, address_of: Callable[[str], int | None]) -> None:
    """Define each dynamic symbol for which ``address_of`` has an address as that address.

    One that was imported is hidden, so the loader does not look for it in other libraries.
    """
    for at, name, defined in list(_symbols(image)):
        if address := address_of(name):
            scope = _EXPORTED if defined else _HIDDEN
            struct.pack_into("<BBHQ", image, at + 4, _GLOBAL_FUNCTION, scope, _ABSOLUTE, address)


def replace_dependency(image: bytearray, old: str, new: str) -> None:
    """Need the library ``new``, whose name is no longer, in place of ``old``."""
    offset, size = sections(image)[".dynstr"]
    if (at := image.find(b"\0%b\0" % old.encode(), offset, offset + size)) >= 0:
        image[at + 1 : at + 1 + len(old)] = new.encode().ljust(len(old), b"\0")


def _symbols(image: bytearray) -> Iterator[tuple[int, str, bool]]:
    """The offset and name of each dynamic symbol, and whether the file defines it."""
    found = sections(image)
    strings, (start, size) = _read(image, found[".dynstr"]), found[".dynsym"]
    for at in range(start + _SYMBOL.size, start + size, _SYMBOL.size):
        name, _, _, section, _ = _SYMBOL.unpack_from(image, at)
        yield at, _string(strings, name), section != _UNDEFINED


def _read(image: Any, section: Section) -> bytes:
    return bytes(image[section.offset : section.offset + section.size])


def _string(strings: bytes, at: int) -> str:
    return strings[at : strings.index(0, at)].decode(errors="replace")
