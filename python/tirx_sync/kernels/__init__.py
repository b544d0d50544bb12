"""Finished kernels, built on the intrinsics and protocols. They take torch CUDA tensors."""

from ._collective import all_reduce_bytes
from .collectives import all_gather, all_reduce, all_reduce_rms_norm, reduce_scatter
from .gemm import gemm_sm100, gemm_sm100_plan
from .gemm_collective import gemm_all_reduce
from .gemm_kernel import TileStore
from .gemm_mainloop import GemmMainloop
from .gemv import splitk_gemv
from .symmetric import SymmetricMemory

__all__ = [
    "GemmMainloop",
    "SymmetricMemory",
    "TileStore",
    "all_gather",
    "all_reduce",
    "all_reduce_bytes",
    "all_reduce_rms_norm",
    "gemm_all_reduce",
    "gemm_sm100",
    "gemm_sm100_plan",
    "reduce_scatter",
    "splitk_gemv",
]
