"""What the emulation needs to know about each ATen op."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .state import tensors_in

UNINITIALIZED = frozenset(
    "empty empty_like empty_permuted empty_strided new_empty new_empty_strided".split()
)
READ_NO_DATA = UNINITIALIZED | frozenset(
    "full_like ones_like zeros_like rand_like randn_like randint_like new_full new_ones new_zeros"
    .split()
)  # fmt: skip
INDEXING = frozenset("index _unsafe_index index_put index_put_ _index_put_impl_".split())
RESIZING = frozenset(("resize_", "resize_as_"))
_METADATA = frozenset("_unsafe_view is_same_size is_set_to unsafe_split".split())


@dataclass(frozen=True)
class Traits:
    name: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]  # The arguments that it changes.
    outs: tuple[str, ...]  # Those of them that are only its results.
    custom: bool
    composite: bool  # It is only other ops. Autograd takes it apart, except where that is off.
    metadata: bool  # It touches no data.
    synchronizes: bool  # The host needs its result to go on.


class Call:
    """An op with its arguments. ``call["self"]`` is one by its name in the schema, or None."""

    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.traits = traits_of(op)
        self.name = self.traits.name
        self.named = {**dict(zip(self.traits.arguments, args, strict=False)), **kwargs}
        self.operands = list(tensors_in(self.named.values()))

    def __getitem__(self, name: str) -> Any:
        return self.named.get(name)

    @property
    def written(self) -> tuple[str, ...]:
        """In training, batch norm updates its statistics, though its schema does not say so."""
        updates = self.name == "native_batch_norm" and self["training"]
        return (*self.traits.written, *(("running_mean", "running_var") if updates else ()))

    @property
    def targets(self) -> list[torch.Tensor]:
        return list(tensors_in(map(self.named.get, self.written)))

    def on_twins(self, device: str) -> tuple[Any, dict[int, torch.Tensor]]:
        """The results for blank twins of the operands, and each operand by the id of its twin."""
        twins = {
            id(t): torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device)
            for t in self.operands
        }
        if device != "meta":
            for twin in twins.values():
                twin.untyped_storage().fill_(0)
        args, kwargs = tree_map_only(torch.Tensor, lambda t: twins[id(t)], (self.args, self.kwargs))
        if "device" in self.traits.arguments:
            kwargs["device"] = torch.device(device)
        return self.op(*args, **kwargs), {id(twins[id(t)]): t for t in self.operands}


@functools.cache
def traits_of(op: Any) -> Traits:
    name, tags, arguments = op._schema.name.partition("::")[2], op.tags, op._schema.arguments
    written = [each for each in arguments if each.alias_info and each.alias_info.is_write]
    reshapes = torch.Tag.inplace_view in tags and name not in RESIZING
    dynamic = torch.Tag.dynamic_output_shape in tags and name not in INDEXING
    has_kernel = functools.partial(_has_kernel, op)
    return Traits(
        name=name,
        arguments=tuple(each.name for each in arguments),
        written=tuple(each.name for each in written),
        outs=tuple(each.name for each in written if each.is_out),
        custom=is_custom(op),
        composite=has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"),
        metadata=op.is_view or reshapes or name in _METADATA or op.namespace == "prim",
        synchronizes=dynamic or torch.Tag.data_dependent_output in tags,
    )


def is_custom(op: Any) -> bool:
    """Whether a program or a library defined the op, whose code may then launch kernels."""
    return op.namespace not in ("aten", "prim", "prims", "profiler", "c10d", "quantized")


def _has_kernel(op: Any, key: str) -> bool:
    known = torch._C._dispatch_has_kernel(op.name())
    return known and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
