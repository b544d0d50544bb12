"""Assertions on generated code, and a device to run it on. Neither needs a GPU."""

from .assertions import assert_cuda, assert_ptx, assert_resources, assert_sass
from .device import find_device
from .skeletons import skeleton

__all__ = [
    "assert_cuda",
    "assert_ptx",
    "assert_resources",
    "assert_sass",
    "find_device",
    "skeleton",
]
