"""Finished kernels, built on the intrinsics and protocols. They take torch CUDA tensors."""

from .gemv import splitk_gemv
from .reduction import all_reduce, all_reduce_bytes
from .symmetric import SymmetricMemory

__all__ = ["SymmetricMemory", "all_reduce", "all_reduce_bytes", "splitk_gemv"]
