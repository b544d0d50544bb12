"""Simulated GPUs as CUDA's runtime presents them. Every client shares this one model."""

from ...core.host_work import Access, Origin
from .graph import CaptureError, Graph
from .host import Device, Host
from .memory import Block, user_location
from .runtime import Runtime
from .stream import Event, Stream

__all__ = [
    "Access",
    "Block",
    "CaptureError",
    "Device",
    "Event",
    "Graph",
    "Host",
    "Origin",
    "Runtime",
    "Stream",
    "user_location",
]
