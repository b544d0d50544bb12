"""Which bytes an op reads and writes. An op with indices touches only the items that they name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..device import Access, Block
from .state import tensors_in
from .storage import access_of, allocation_of
from .traits import INDEXING, READ_NO_DATA, Call

Indices = Sequence[Tensor | None]
"""For each leading dimension, the integers that select from it, or None for all of it."""

# These do not read `self`.
_OVERWRITING = frozenset(
    "copy_ fill_ zero_ _foreach_copy_ _foreach_zero_ bernoulli_ cauchy_ exponential_ geometric_ "
    "log_normal_ normal_ random_ uniform_ fill_diagonal_ index_copy_ index_fill_ index_put_ "
    "_index_put_impl_ masked_fill_ masked_scatter_ put_ scatter_ copy fill zero".split()
)
# These return `self` with some items replaced, which may be just those that are unwritten.
_REPLACING = frozenset(
    "index_copy index_fill index_put masked_scatter put scatter select_scatter slice_scatter "
    "tril tril_ triu triu_".split()
)
# These read and write every item, but only the selected ones reach the result.
_MASKED = frozenset(("masked_fill", "masked_fill_", "where"))


def reads(call: Call, *, exact: bool = True) -> list[Access]:
    """Without ``exact``, the values of the indices are not looked at."""
    if call.name in READ_NO_DATA:
        return []
    skipped = (*call.traits.outs, *(() if _reads_self(call) else ("self",)))
    return _accesses(call, [name for name in call.named if name not in skipped], False, exact)


def writes(call: Call, *, exact: bool = True) -> list[Access]:
    return _accesses(call, call.written, True, exact)


def whole(tensors: Iterable[Tensor], *, write: bool) -> list[Access]:
    return [access_of(t, write=write) for t in tensors if t.numel() and allocation_of(t)]


def needs_written(call: Call, read: list[Access]) -> list[Access]:
    """Those of the op's reads whose every item reaches its result."""
    if call.name not in _REPLACING:
        return read
    partly_used = whole([call["self"]], write=False)
    return [access for access in read if access not in partly_used]


def _reads_self(call: Call) -> bool:
    if call.name in _OVERWRITING:
        return bool(call["accumulate"] or call["reduce"])
    return not (call.name.startswith(("add", "badd")) and call["beta"] == 0)


def _accesses(call: Call, names: Iterable[str], write: bool, exact: bool) -> list[Access]:
    found = []
    for name in names:
        accesses = whole(tensors_in([call[name]]), write=write)
        select = _SELECTORS.get((call.name, name)) if exact and accesses else None
        if select and (call.name not in _MASKED or _is_poisoned(accesses[0])):
            accesses = _narrow(accesses[0], call, name, select)
        found += accesses
    return found


def _is_poisoned(access: Access) -> bool:
    return isinstance(access.buffer, Block) and access.buffer.poisoned


def _narrow(access: Access, call: Call, name: str, select: Callable[..., Indices]) -> list[Access]:
    starts, kept = torch.zeros((), dtype=torch.int64), list(range(len(access.shape)))
    try:
        for dim, index in enumerate(select(call, call[name])):
            if index is not None:
                starts = starts + index.long().remainder(access.shape[dim]) * access.strides[dim]
                kept.remove(dim)
    except (
        IndexError,
        RuntimeError,
    ):  # A scalar, or bad arguments, for which the op itself raises.
        return [access]
    narrowed = access._replace(
        shape=tuple(access.shape[dim] for dim in kept),
        strides=tuple(access.strides[dim] for dim in kept),
        starts=starts.unique().numpy().tobytes(),
    )
    return [narrowed] if narrowed.starts else []


def _by_indices(call: Call, _tensor: Tensor) -> Indices:
    indices: list[Tensor | None] = []
    for index in call["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        indices += index.nonzero(as_tuple=True) if is_mask else [index]
    return indices


def _along_dim(call: Call, tensor: Tensor) -> Indices:
    return [*[None] * range(tensor.ndim)[call["dim"]], call["index"]]


def _item_by_item(call: Call, tensor: Tensor) -> Indices:
    index = call["index"]
    grid = list(torch.meshgrid(*map(torch.arange, index.shape), indexing="ij"))
    grid[range(tensor.ndim)[call["dim"]]] = index
    return grid


def _flat(call: Call, tensor: Tensor) -> Indices:
    return torch.unravel_index(call["index"].remainder(tensor.numel()), tensor.shape)


def _masked(mask: str, keep: bool) -> Callable[[Call, Tensor], Indices]:
    def select(call: Call, tensor: Tensor) -> Indices:
        chosen, _ = torch.broadcast_tensors(call[mask].bool() == keep, tensor)
        return chosen.nonzero(as_tuple=True)[chosen.ndim - tensor.ndim :]

    return select


def _each(names: str, argument: str, select: Any) -> dict[tuple[str, str], Any]:
    return {(name, argument): select for name in names.split()}


_SELECTORS: dict[tuple[str, str], Callable[[Call, Tensor], Indices]] = {
    **_each(" ".join(INDEXING - {"index_put"}), "self", _by_indices),
    **_each("index_select index_add_ index_copy_ index_fill_ index_reduce_", "self", _along_dim),
    **_each("gather scatter_ scatter_add_ scatter_reduce_", "self", _item_by_item),
    **_each("take put_", "self", _flat),
    **_each("masked_select masked_scatter_ masked_fill_", "self", _masked("mask", True)),
    **_each(
        "embedding _embedding_bag _embedding_bag_forward_only",
        "weight",
        lambda call, _: [call["indices"]],
    ),
    ("masked_fill", "self"): _masked("mask", False),
    ("where", "self"): _masked("condition", True),
    ("where", "other"): _masked("condition", False),
}
