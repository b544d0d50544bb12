"""Copies of a scenario's arguments, whose arrays overlap and are aligned as the originals."""

from __future__ import annotations

import copy
import ctypes
import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import arrays

_ALIGNMENT = 256


class Arguments:
    """Arrays are found wherever ``copy.deepcopy`` reaches: in lists, dicts and tensor maps."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.originals = tuple(args)
        self._groups: list[tuple[int, int, list[tuple[Any, arrays.HostArray]]]] = []
        views = [(array, view) for array in _find_arrays(self.originals) if (view := _view(array))]
        for array, view in sorted(views, key=lambda pair: pair[1].address):
            start, end, members = view.address, view.address + view.nbytes, [(array, view)]
            if self._groups and start < self._groups[-1][1]:
                start, known_end, others = self._groups.pop()
                end, members = max(end, known_end), others + members
            self._groups.append((start, end, members))

    def copy(self) -> tuple[Any, ...]:
        memo: dict[int, Any] = {}
        for start, end, members in self._groups:
            storage = np.empty(end - start + _ALIGNMENT, np.uint8)
            skew = (start - storage.ctypes.data) % _ALIGNMENT
            ctypes.memmove(storage.ctypes.data + skew, start, end - start)
            for array, view in members:
                memo[id(array)] = _like(array, view, storage, skew + view.address - start)
        return copy.deepcopy(self.originals, memo)


def _find_arrays(args: tuple[Any, ...]) -> list[Any]:
    # Some arrays that a kernel takes cannot be deep-copied, such as a tensor with a gradient.
    direct = {id(arg): arg for arg in args if arrays.is_array(arg)}
    memo: dict[int, Any] = dict(direct)
    copy.deepcopy(args, memo)
    reached = memo.get(id(memo), [])
    return [*direct.values(), *(x for x in reached if _is_tensor(x) or type(x) is np.ndarray)]


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _view(array: Any) -> arrays.HostArray | None:
    """None for an array that no kernel could take. That is copied plainly."""
    try:
        view = arrays.view(array, "array")
    except (TypeError, ValueError):
        return None
    return view if view.nbytes else None


def _like(array: Any, view: arrays.HostArray, storage: np.ndarray, offset: int) -> Any:
    if isinstance(array, np.ndarray):
        result = np.ndarray(array.shape, array.dtype, storage.data, offset, array.strides)
        result.flags.writeable = array.flags.writeable
        return result.view(type(array))
    if _is_tensor(array):
        flat = sys.modules["torch"].from_numpy(storage[offset : offset + view.nbytes])
        return flat.view(array.dtype).as_strided(array.shape, array.stride())
    return dataclasses.replace(view, owner=storage, address=storage.ctypes.data + offset)
