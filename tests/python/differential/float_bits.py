"""Seeded bit patterns that are the same under every version of NumPy."""

import zlib

import numpy as np

# The exponent and fraction bits of each float format.
FORMATS = {
    "e4m3": (4, 3),
    "e5m2": (5, 2),
    "f16": (5, 10),
    "bf16": (8, 7),
    "tf32": (8, 23),
    "f32": (8, 23),
    "f64": (11, 52),
}


def raw(seed, count):
    return np.random.PCG64(zlib.crc32(seed.encode())).random_raw(count)


def random_bytes(seed, size):
    return raw(seed, (size + 7) // 8).view(np.uint8)[:size].copy()


def elements(seed, kind, size, spread="edges"):
    """``size`` bytes of ``kind``: random bits, or floats whose exponents ``spread`` picks."""
    if kind not in FORMATS:
        return random_bytes(seed, size)
    exponent_bits, fraction_bits = FORMATS[kind]
    width = (1 + exponent_bits + fraction_bits) // 8
    bits, dice = (raw(seed + part, size // width) for part in "bd")
    top = 2**exponent_bits - 1
    low, high = {
        "near": (top // 2 - 2, top // 2 + 2),
        "wide": (max(top // 2 - 14, 0), top // 2 + 5),
        "tiny": (0, 2),
        "huge": (top - 3, top - 1),
        "edges": (top // 2 - 2, top // 2 + 2),
        "zeros": (0, 0),
        "any": (0, top - 1),
        # For 8-bit exponents: the limits within which the simulator multiplies in f32.
        "low": (top // 2 - 48, top // 2 - 47),
        "high": (top // 2 + 47, top // 2 + 48),
        "least": (top // 2 - 96, top // 2 - 94),
    }[spread]
    exponent = low + dice % np.uint64(high - low + 1)
    fraction = bits & np.uint64(2**fraction_bits - 1)
    if spread == "zeros":
        fraction[dice >> np.uint64(58) > 0] = 0
    if spread == "edges":
        roll = dice >> np.uint64(58)
        exponent[roll < 24] = 0
        exponent[roll == 24] = top
        fraction[dice >> np.uint64(40) & np.uint64(3) == 0] = 0
        # Clearing the low bits makes ties for a conversion to tf32.
        fraction[dice >> np.uint64(44) & np.uint64(3) == 0] &= ~np.uint64(0xFFF)
    sign = bits >> np.uint64(63) << np.uint64(exponent_bits)
    value = (sign | exponent) << np.uint64(fraction_bits) | fraction
    return value.astype(f"u{width}").view(np.uint8)


def bits_of(kind):
    return 8 if kind[0] == "e" else int(kind.lstrip("bfstu"))


def factors_and_sums(seed, kinds, sizes, spreads):
    """A, B and C, with ``sizes`` bytes of each for every row of ``spreads``."""
    arrays = [
        np.concatenate([elements(f"{seed}{i}{row}", kind, size, row[i]) for row in spreads])
        for i, (kind, size) in enumerate(zip(kinds, sizes, strict=True))
    ]
    if kinds[2] == "s32":  # Half of the accumulators start close enough to a limit to pass it.
        near_limit = arrays[2].view(np.uint32)[::2]
        near_limit[:] = (near_limit & 0xFFFF) + 0x7FFF8000
    return arrays


def metadata(seed, words, kind, ordered=False):
    """Words of valid sparsity codes."""
    codes = [c for c in range(16) if c % 4 < c // 4 or (c % 4 > c // 4 and not ordered)]
    codes = np.uint8([0b0100, 0b1110] if kind == "tf32" else codes)
    nibbles = codes[raw(seed, 8 * words) % np.uint64(len(codes))]
    return nibbles[::2] | nibbles[1::2] << 4
