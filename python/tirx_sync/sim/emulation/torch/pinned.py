"""Races between the CPU's own ops and ``non_blocking`` copies."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from ..device import Origin, Stream, user_location
from ..device.host_copy import HostCopy
from . import state
from .storage import access_of, storage_of

_COPIES = "_tirx_sync_copies"


def start_copy(stream: Stream, origin: Origin, tensor: Tensor, *, write: bool) -> None:
    """``stream`` reads or writes this CPU tensor, and the host has not waited for it."""
    if not tensor.numel() or not tensor.is_contiguous():  # torch may stage it in a temporary.
        return
    start = tensor.storage_offset() * tensor.element_size()
    copy = HostCopy(origin, start, start + tensor.nbytes, write)
    # A copy stands for the earlier ones like it in its stream, which end before it does.
    vars(storage_of(tensor)).setdefault(_COPIES, {})[stream, start, copy.end, write] = copy
    stream.copies.add(copy)


def check(name: str, tensors: Iterable[Tensor], *, write: bool) -> None:
    """Report the copies that race with an access that the CPU is about to make."""
    for tensor in tensors:
        copies = getattr(storage_of(tensor), _COPIES, None)
        if not copies or not tensor.numel() or (log := state.device.log) is None:
            continue
        origin, access = Origin(name, user_location()), access_of(tensor, write=write)
        for key, copy in list(copies.items()):
            if copy.awaited:
                copies.pop(key, None)
            elif race := copy.race_with(origin, access):
                log.add(race)
