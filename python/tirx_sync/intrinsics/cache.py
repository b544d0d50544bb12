"""Cache hints, which loads, stores, atomics and copies share."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ..arch import SM75, SM80
from ..compiler.expansion import BrokenRule, Expr, require
from ..compiler.operands import choice, integer

Hint = Literal["", "evict_normal", "evict_first", "evict_last"]

# Each policy applied to all accesses, in the encoding that TVM uses.
_POLICIES = {"evict_normal": 0x10 << 56, "evict_first": 0x12F << 52, "evict_last": 0x14F << 52}


class Policy(NamedTuple):
    """An instruction's L2 modifier and the operand that goes with it. Both may be empty."""

    modifier: str
    operands: list[Expr]


NO_POLICY = Policy("", [])


def policy(cache_hint: str, cache_policy: Expr) -> Policy:
    named = choice("cache_hint", cache_hint, ("", *_POLICIES))
    if cache_policy is None and not named:
        return NO_POLICY
    if cache_policy is not None and named:
        raise BrokenRule(f"give cache_hint or cache_policy, got {cache_hint!r} and a policy too")
    require(SM80, "a cache hint")
    bits = integer("cache_policy", _POLICIES[named] if named else cache_policy, "uint64")
    return Policy("L2::cache_hint", [bits])


def prefetch(size: str) -> str:
    if choice("prefetch_size", size, ("", "L2::64B", "L2::128B", "L2::256B")):
        require(SM80 if size == "L2::256B" else SM75, f"prefetch_size={size!r}")
    return size
