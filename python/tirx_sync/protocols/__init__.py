"""Synchronization protocols for use inside a prim_func, built on the intrinsics."""

from .channel import Channel
from .fan_in import FanIn
from .grid_barrier import GridBarrier
from .layout import PeerFlags, SymmetricLayout
from .mbarriers import MBarriers
from .named_barrier import NamedBarrier
from .peer_group import PeerGroup
from .pipeline import Pipeline
from .store_ring import StoreRing
from .stream_k import ShareSum, StreamK
from .tile_counters import TileCounters
from .tmem_allocator import TmemAllocator

__all__ = [
    "Channel",
    "FanIn",
    "GridBarrier",
    "MBarriers",
    "NamedBarrier",
    "PeerFlags",
    "PeerGroup",
    "Pipeline",
    "ShareSum",
    "StoreRing",
    "StreamK",
    "SymmetricLayout",
    "TileCounters",
    "TmemAllocator",
]
