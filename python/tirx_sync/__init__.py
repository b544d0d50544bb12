"""The synchronization layer for Apache TVM's TIRx.

``import tvm`` loads the intrinsics through an entry point, which imports this package. Every
public name is therefore resolved on first use, so that programs which never use one pay nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import ptx as ptx
    from ._emit import emit as emit
    from ._plugin import load as load
    from .checker import check as check
    from .compiler.lowering import lower as lower
    from .compiler.options import options as options
    from .diagnostics import Finding as Finding
    from .diagnostics import SyncError as SyncError
    from .diagnostics import SyncWarning as SyncWarning
    from .protocols import Channel as Channel
    from .protocols import FanIn as FanIn
    from .protocols import GridBarrier as GridBarrier
    from .protocols import MBarriers as MBarriers
    from .protocols import NamedBarrier as NamedBarrier
    from .protocols import PeerFlags as PeerFlags
    from .protocols import PeerGroup as PeerGroup
    from .protocols import Pipeline as Pipeline
    from .protocols import ShareSum as ShareSum
    from .protocols import StoreRing as StoreRing
    from .protocols import StreamK as StreamK
    from .protocols import SymmetricLayout as SymmetricLayout
    from .protocols import TileCounters as TileCounters
    from .protocols import TmemAllocator as TmemAllocator

_SUBMODULES = ("distributed", "kernels", "protocols", "ptx", "sim", "testing")
_EXPORTS = {
    "Channel": "protocols",
    "FanIn": "protocols",
    "Finding": "diagnostics",
    "GridBarrier": "protocols",
    "MBarriers": "protocols",
    "NamedBarrier": "protocols",
    "PeerFlags": "protocols",
    "PeerGroup": "protocols",
    "Pipeline": "protocols",
    "ShareSum": "protocols",
    "StoreRing": "protocols",
    "StreamK": "protocols",
    "SymmetricLayout": "protocols",
    "SyncError": "diagnostics",
    "SyncWarning": "diagnostics",
    "TileCounters": "protocols",
    "TmemAllocator": "protocols",
    "check": "checker",
    "emit": "_emit",
    "load": "_plugin",
    "lower": "compiler.lowering",
    "options": "compiler.options",
}

__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    if name in _EXPORTS:
        return getattr(importlib.import_module(f".{_EXPORTS[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_EXPORTS, *_SUBMODULES])
