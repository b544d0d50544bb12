"""Seeded operands with edge values. They depend on no library's random numbers.

A kind is a PTX type, ``pred``, or ``count`` for a shift amount or a bit position.
"""

import functools
import hashlib
import re

import numpy as np

THREADS = 4096

# Exponent and mantissa bits.
FLOATS = {"f16": (5, 10), "bf16": (8, 7), "f32": (8, 23), "f64": (11, 52)}


def width(kind):
    """The bits of a register that holds ``kind``."""
    if kind in ("pred", "count"):
        return 1 if kind == "pred" else 32
    element, _, count = kind.partition("x")
    if narrow := re.fullmatch(r"u?e(\d)m(\d)", element):
        return (4 if narrow[0] == "e2m1" else 8) * int(count or 1)
    return int(re.sub(r"\D", "", element)) * int(count or 1)


@functools.cache
def operand(kind, position):
    """A uint64 for each thread. The first two positions start with every pair of edge values."""
    element, _, count = kind.partition("x")
    if count and element in FLOATS:
        low, high = operand(element, position), np.roll(operand(element, position), 1500)
        return low | high << np.uint64(width(element))
    if kind == "pred":
        return _random(kind, position) & np.uint64(1)
    bits = width(kind)
    edges = _float_edges(kind) if kind in FLOATS else _COUNTS if kind == "count" else _edges(bits)
    edges = np.array([edge % 2**bits for edge in edges], np.uint64)
    choice, noise = _random(bits, position, "choice"), _random(bits, position, "noise")
    if kind in FLOATS:
        values = _random_floats(kind, choice, noise)
    else:
        values = noise % 70 if kind == "count" else noise >> (64 - bits) >> (choice % 3 * bits // 3)
    values = np.where(choice >> 60 < 2, edges[(choice >> 40) % len(edges)], values)
    pairs = np.arange(min(len(edges) ** 2, THREADS * 5 // 8))
    index = pairs // len(edges) ** position if position < 2 else choice[pairs]
    values[pairs] = edges[index % len(edges)]
    return values


def _random(*seed):
    return np.frombuffer(hashlib.shake_128(repr(seed).encode()).digest(8 * THREADS), "<u8")


_COUNTS = [0, 1, 2, 7, 8, 15, 16, 17, 24, 30, 31, 32, 33, 48, 63, 64, 65, 128, 255, 256, 257, 288]
_COUNTS += [2**31, -1, -2, -31]


def _edges(bits):
    corners = [2**power for power in (7, 8, 15, 16, 23, 24, 31, 32, 53, 63) if power < bits]
    near = [corner + step for corner in corners for step in (-1, 0, 1)]
    return [0, 1, 2, 3, -1, -2, *near, *(-corner for corner in corners), 0x7FF7_7EFF]


def _float_edges(kind):
    exponent, mantissa = FLOATS[kind]
    bias, least = 2 ** (exponent - 1) - 1, 1 << mantissa
    one, infinity, sign = bias << mantissa, (2 * bias + 1) << mantissa, least << exponent
    quiet, half = infinity | least >> 1, least >> 1
    both = [0, 1, least - 1, least, one - 1, one, one - least, one + least + (half >> 1)]
    both += [infinity - 1, infinity, quiet]
    positive = [half, least + 1, one - 2, one + 1, one + half, 2 * one, infinity + 1, sign - 1]
    if exponent + mantissa == 15:
        positive += [0x7FF7, 0x7EFF]  # NaNs with which copies fill what is out of bounds.
    if exponent >= 8:
        # Where .ftz decides: just under the least normal f32, and a number with that reciprocal.
        positive += [((bias + 126) << mantissa) + 1]
        steps = [mantissa - digits for digits in (23, 24, 25) if digits <= mantissa]
        positive += [((bias - 126) << mantissa) - (1 << step) for step in steps]
    # The ends of the integer types, and the least that overflows each narrower float.
    ends = [(bias + power) << mantissa for power in (7, 8, 15, 16, 31, 32, 63, 64) if power <= bias]
    limits = [(8, 0xD, 4), (15, 0x7, 3), (15, 0x7FF, 11), (127, 0xFF, 8), (127, 0xFFFFFF, 24)]
    positive += [
        (bias + power) << mantissa | digits << (mantissa - length)
        for power, digits, length in limits
        if power <= bias and length <= mantissa
    ]
    return [*both, *(value | sign for value in both), *positive, *ends, ends[-2] | sign]


def _random_floats(kind, choice, noise):
    """Any exponent, one near 1, or one near a format's subnormals. Short mantissas make ties."""
    exponent, mantissa = FLOATS[kind]
    bias = 2 ** (exponent - 1) - 1
    spread = (choice >> 8 & 0xFFFF).astype(np.int64)
    centres = [spread % 2**exponent, bias - 3 + spread % 7, bias - 26 + spread % 60]
    centres += [bias - 3 + spread % 12, max(bias - 150, 0) + spread % 28]
    biased = np.choose((choice % 5).astype(int), centres).clip(0, 2 * bias).astype(np.uint64)
    dropped = np.where(choice >> 24 & 1, (choice >> 25) % mantissa, np.uint64(0))
    fraction = noise % 2**mantissa >> dropped << dropped
    return (noise >> 63 << exponent | biased) << mantissa | fraction
