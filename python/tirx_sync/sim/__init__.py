"""Run the PTX that NVRTC emits on the CPU: one GPU or several, with no timing."""

from .launch import run, run_ptx
from .machine import Machine, Multicast
from .report import Report

__all__ = ["Machine", "Multicast", "Report", "run", "run_ptx"]
