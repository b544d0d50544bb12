"""One simulated GPU as CUDA's runtime presents it. The front ends share it."""

from .gpu import Device
from .graph import Graph
from .memory import Access, Origin, user_location
from .stream import Event, Stream

__all__ = ["Access", "Device", "Event", "Graph", "Origin", "Stream", "user_location"]
