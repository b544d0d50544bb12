"""Run the PTX that NVRTC emits on the CPU: one GPU or several, with no timing."""

from .launch import run, run_ptx
from .machine import Machine, Multicast
from .report import Report
from .search.exploration import explore
from .search.verification import verify
from .streams import Event, Stream
from .tensor_map import TensorMap

__all__ = [
    "Event",
    "Machine",
    "Multicast",
    "Report",
    "Stream",
    "TensorMap",
    "explore",
    "run",
    "run_ptx",
    "verify",
]
