"""Finished kernels, built on the intrinsics and protocols. They take torch CUDA tensors."""

from .collectives.api import all_gather, all_reduce, all_reduce_rms_norm, reduce_scatter
from .collectives.calls import all_reduce_bytes
from .collectives.gemm_all_reduce import gemm_all_reduce
from .collectives.symmetric import SymmetricMemory
from .gemm.api import gemm_sm90, gemm_sm90_plan, gemm_sm100, gemm_sm100_plan
from .gemm.mainloop import GemmMainloop, TileStore
from .gemv.api import splitk_gemv

__all__ = [
    "GemmMainloop",
    "SymmetricMemory",
    "TileStore",
    "all_gather",
    "all_reduce",
    "all_reduce_bytes",
    "all_reduce_rms_norm",
    "gemm_all_reduce",
    "gemm_sm90",
    "gemm_sm90_plan",
    "gemm_sm100",
    "gemm_sm100_plan",
    "reduce_scatter",
    "splitk_gemv",
]
