"""Seeds that spell out a schedule. Those below 2**63 draw one at random instead."""

from __future__ import annotations

import zlib

FIRST_RECORDED = 2**63
_MAX_BYTES = 1 << 26
_MARK = b"\x01"  # The highest byte, which keeps the zeros below it.


class RecordedSeed(int):
    """Prints in hexadecimal, since Python refuses to print or to parse very long decimals."""

    def __repr__(self) -> str:
        return hex(self)

    __str__ = __repr__


def encode(recording: bytes) -> RecordedSeed:
    return RecordedSeed.from_bytes(_MARK + zlib.compress(recording, 9), "big")


def decode(seed: int) -> bytes | None:
    """The recording, if ``seed`` is one that ``encode`` has made."""
    if not isinstance(seed, int) or seed < FIRST_RECORDED:
        return None
    packed = seed.to_bytes((seed.bit_length() + 7) // 8, "big")
    stream = zlib.decompressobj()
    try:
        recording = stream.decompress(packed.removeprefix(_MARK), _MAX_BYTES)
    except zlib.error:
        return None
    return recording if stream.eof else None
