"""Finished kernels, built on the intrinsics and protocols. They take torch CUDA tensors."""

from .gemv import splitk_gemv

__all__ = ["splitk_gemv"]
