"""Finished kernels, built on the intrinsics and protocols. They take torch CUDA tensors."""

from .gemm import gemm_sm100, gemm_sm100_plan
from .gemm_kernel import TileStore
from .gemm_mainloop import GemmMainloop
from .gemv import splitk_gemv
from .reduction import all_reduce, all_reduce_bytes
from .symmetric import SymmetricMemory

__all__ = [
    "GemmMainloop",
    "SymmetricMemory",
    "TileStore",
    "all_reduce",
    "all_reduce_bytes",
    "gemm_sm100",
    "gemm_sm100_plan",
    "splitk_gemv",
]
