"""Assertions on generated code. They need no GPU."""

from .assertions import assert_cuda, assert_ptx, assert_sass

__all__ = ["assert_cuda", "assert_ptx", "assert_sass"]
