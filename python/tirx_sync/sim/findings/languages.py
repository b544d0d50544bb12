"""The languages that kernels are written in, and how each spells what a fix asks for."""

from __future__ import annotations

import re
from typing import Literal

Language = Literal["tirx", "cuda", "triton", "gluon", "cute", "ptx"]

_PTX = {
    "warp_barrier": "bar.warp.sync",
    "cta_barrier": "bar.sync",
    "cluster_barrier": "barrier.cluster.arrive and .wait",
    "release": "release semantics",
    "acquire": "acquire semantics",
    "fence": "fence.acq_rel",
    "system_fence": "fence.acq_rel.sys",
    "sc_fence": "fence.sc",
    "proxy_fence": "fence.proxy.async",
    "alias_fence": "fence.proxy.alias",
    "grid_wait": "griddepcontrol.wait",
    "coherent_load": "drop .nc",
    "source_wait": "cp.async.bulk.wait_group.read",
    "store_wait": "cp.async.bulk.wait_group",
    "last_wait": "cp.async.bulk.commit_group and wait_group.read",
    "tensor_waits": "tcgen05.wait::ld, wait::st",
    "fence_before": "tcgen05.fence::before_thread_sync",
    "fence_after": "tcgen05.fence::after_thread_sync",
}
_TRITON = {
    "warp_barrier": "tl.debug_barrier()",
    "cta_barrier": "tl.debug_barrier()",
    "release": 'a tl.atomic_* with sem="release"',
    "acquire": 'a tl.atomic_* with sem="acquire"',
    "fence": "fence.acq_rel.gpu in tl.inline_asm_elementwise",
    "proxy_fence": "fence.proxy.async, in tl.inline_asm_elementwise,",
    "grid_wait": "tl.extra.cuda.gdc_wait()",
}
SPELLINGS: dict[Language, dict[str, str]] = {
    "ptx": _PTX,
    "tirx": _PTX
    | {
        "warp_barrier": "T.cuda.warp_sync()",
        "cta_barrier": "T.cuda.cta_sync()",
        "cluster_barrier": "T.cuda.cluster_sync()",
        "release": 'sem="release"',
        "acquire": 'sem="acquire"',
        "fence": "T.cuda.thread_fence()",
        "sc_fence": "T.cuda.thread_fence()",
        "proxy_fence": "T.ptx.fence.proxy_async(space)",
        "alias_fence": "T.ptx.fence.proxy_alias()",
        "coherent_load": "TVM marks every pointer __restrict__, so load with T.ptx.ld",
        "source_wait": "T.ptx.cp_async.bulk.wait_group(0)",
        "store_wait": "T.ptx.cp_async.bulk.wait_group(0, read=False)",
        "last_wait": "T.ptx.cp_async.bulk.commit_group() and wait_group(0)",
        "tensor_waits": "T.ptx.tcgen05.wait.ld(), wait.st()",
        "fence_before": "T.ptx.tcgen05.fence.before_thread_sync()",
        "fence_after": "T.ptx.tcgen05.fence.after_thread_sync()",
    },
    "cuda": _PTX
    | {
        "warp_barrier": "__syncwarp()",
        "cta_barrier": "__syncthreads()",
        "cluster_barrier": "cooperative_groups::this_cluster().sync()",
        "release": "cuda::memory_order_release",
        "acquire": "cuda::memory_order_acquire",
        "fence": "__threadfence()",
        "system_fence": "__threadfence_system()",
        "sc_fence": "__threadfence()",
        "proxy_fence": "cuda::ptx::fence_proxy_async()",
        "grid_wait": "cudaGridDependencySynchronize()",
        "coherent_load": "drop __ldg, or the __restrict__ that lets the compiler choose it",
    },
    "triton": _PTX | _TRITON,
    "gluon": _PTX
    | _TRITON
    | {
        "warp_barrier": "gl.barrier()",
        "cta_barrier": "gl.barrier()",
        "cluster_barrier": "gl.barrier(cluster=True)",
        "proxy_fence": "fence_async_shared()",
        "global_proxy_fence": "fence.proxy.async, in gl.inline_asm_elementwise,",
        "release": 'a gl.atomic_* with sem="release"',
        "acquire": 'a gl.atomic_* with sem="acquire"',
        "fence": "fence.acq_rel.gpu in gl.inline_asm_elementwise",
        "source_wait": "tma.store_wait(0)",
        "store_wait": "tma.store_wait(0, read_only=False)",
        "last_wait": "tma.store_wait(0)",
    },
    "cute": _PTX
    | {
        "warp_barrier": "cute.arch.sync_warp()",
        "cta_barrier": "cute.arch.sync_threads()",
        "cluster_barrier": "cute.arch.cluster_arrive() and cluster_wait()",
        "fence": "cute.arch.fence_acq_rel_gpu()",
        "system_fence": "cute.arch.fence_acq_rel_sys()",
        "release": 'sem="release"',
        "acquire": 'sem="acquire"',
        "proxy_fence": 'cute.arch.fence_proxy("async")',
        "alias_fence": 'cute.arch.fence_proxy("alias")',
        "source_wait": "cute.arch.cp_async_bulk_wait_group(0, read=True)",
        "store_wait": "cute.arch.cp_async_bulk_wait_group(0)",
        "last_wait": "cute.arch.cp_async_bulk_commit_group() and cp_async_bulk_wait_group(0)",
        "tensor_waits": "cute.arch.fence_view_async_tmem_load(), fence_view_async_tmem_store()",
        "grid_wait": "cute.arch.griddepcontrol_wait()",
    },
}

_PYTHON_SOURCE = re.compile(rb'\.file\s+\d+\s+"[^"]*\.py"')


def language_of(ptx: bytes) -> Language:
    """What a module was compiled from, by its compiler's banner and the files that it names."""
    banner, python = ptx[:400], _PYTHON_SOURCE.search(ptx)
    if b"NVIDIA NVVM Compiler" in banner:
        return "tirx" if python else "cuda"
    if b"LLVM NVPTX Back-End" in banner:
        return "triton" if python else "cuda"
    return "ptx"
