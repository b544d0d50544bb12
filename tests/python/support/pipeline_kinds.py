"""One kernel for each pair of a Pipeline's kinds, and what NumPy says it must give.

A step's tile is 128 x 16 halves. Threads add up its first column. An MMA multiplies it by its own
first 16 rows, and adds that to an accumulator. Warps 0 to 3 consume, and warps 4 to 7 produce.
"""

from typing import NamedTuple

import numpy as np
from tvm.backend.cuda.tile_primitive.tma_utils import SwizzleMode
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

from support.protocol_workloads import dawdle
from tirx_sync import MBarriers, Pipeline, TmemAllocator

SWIZZLE = SwizzleMode.SWIZZLE_32B_ATOM
TYPES = {"d_dtype": "float32", "a_dtype": "float16", "b_dtype": "float16"}
WGMMA = {"M": 64, "N": 16, "K": 16, "in_dtype": "float16", "out_dtype": "float32"}
WGMMA |= {"transA": False, "transB": False, "scaleA": 1, "scaleB": 1}


class Kinds(NamedTuple):
    producer: str
    consumer: str
    reach: str = "cta"  # Or "cluster" or "pair", of two CTAs.
    memory: str = "shared"

    def __str__(self):
        return "-".join(self)

    @property
    def ctas(self):
        return 1 if self.reach == "cta" else 2

    @property
    def needs_tail(self):
        return self.ctas > 1 or self.consumer == "tcgen05"

    @property
    def arch(self):
        return "sm_100a" if "tcgen05" in self or self.memory == "tensor" else "sm_90a"


_READERS = ("threads", "wgmma", "threads+wgmma", "tcgen05")
EVERY = [
    *(Kinds(p, c) for p in ("tma", "cp.async", "threads") for c in _READERS),
    *(Kinds("tma", c, "cluster") for c in _READERS),
    *(Kinds(p, "tcgen05", "pair") for p in ("tma", "threads")),
    Kinds("threads", "threads", "cta", "tensor"),
    *(
        Kinds(p, c, reach, "tensor")
        for p, c in (("tcgen05", "threads"), ("threads", "tcgen05"), ("tcgen05", "tcgen05"))
        for reach in ("cta", "pair")
    ),
]


def kernel(kinds, stages=2, steps=5, *, clusters=1, skewed=False):
    """Each cluster takes ``rounds`` steps, through X's tiles again and again.

    ``omitted`` is for a test that makes each of the ring's fences and waits depend on it.
    """
    producer, consumer, reach, memory = kinds
    ctas, group, tensor = kinds.ctas, 2 if reach == "pair" else 1, memory == "tensor"
    counts = {"tma": 1, "tcgen05": 1}
    producers, consumers = counts.get(producer, 128), counts.get(consumer, 128)
    blackwell, issuer = kinds.arch == "sm_100a", "tcgen05"
    options = {"cluster": 2 if reach == "cluster" else 1, "cta_group": group, "memory": memory}
    options |= {"producers": producers, "consumers": consumers}
    shape = {"M": 128 * group, "N": 16 * group, "K": 16, "trans_a": False, "trans_b": False}

    @T.inline
    def multiply(d, a, tile, descs, accumulate):
        idesc = T.local_scalar("uint32")
        T.ptx.tcgen05.encode_instr_descriptor(idesc, **TYPES, **shape, n_cta_groups=group)
        T.ptx.tcgen05.encode_matrix_descriptor(descs[0], tile)
        T.ptx.tcgen05.mma(
            d, a, descs[0], idesc, **TYPES,
            use_a_tmem=tensor, cta_group=group, enable_input_d=accumulate,
        )  # fmt: skip

    @T.prim_func
    def ring_kernel(
        X: T.Buffer((ctas, steps, 128, 16), "float16"),
        out: T.Buffer((clusters * ctas, 128)),
        rounds: T.int32,
        omitted: T.int32,
    ):
        T.device_entry()
        rank = T.cta_id_in_cluster([ctas])
        cta = T.cta_id([clusters * ctas])
        tid = T.thread_id([256])
        t, lanes = T.meta_var((tid % 128, tid % 128 // 32 * 32))
        pool = T.SMEMPool()
        tiles = pool.alloc_tcgen05_mma_AB(
            (steps if tensor else stages, 128, 16), "float16", SWIZZLE
        )
        ring = Pipeline(stages, producer=producer, consumer=consumer, **options, pool=pool)
        done = MBarriers(scope="cta" if group == 1 else "cluster", pool=pool)
        tmem = T.meta_var(_tmem(blackwell, pool, group))
        pool.commit()
        words, descs = T.alloc_local((8,), "uint32"), T.alloc_local((2,), "uint64")
        acc = T.alloc_local((8,), "float32")
        if tensor:  # The MMAs' other operands never change.
            for step in range(steps):
                for i in range(8):
                    tiles[step, t, tid // 128 * 8 + i] = X[rank, step, t, tid // 128 * 8 + i]
            T.ptx.fence.proxy_async("shared::cta")
            if group == 2:
                T.cuda.cluster_sync()
        ring.init(done)
        base = T.meta_var(_columns(tmem))
        total: T.float32 = 0.0

        if tid >= 128:
            if t < producers and (rank == 0 if producer == issuer else True):
                for turn in T.serial(rounds, unroll=False):
                    step: T.let = turn % steps
                    with ring.produce() as s:
                        if skewed:
                            dawdle(turn, 8 * cta + tid // 32)
                        if producer == "tma":
                            mine = T.meta_var(0 if reach == "cluster" else rank)
                            ring.copy(tiles[s, :, :], X[mine, step, :, :], multicast=True)
                        elif producer == "cp.async":
                            for i in T.unroll(2):
                                ends = T.meta_var(
                                    (tiles.ptr_to([s, t, 8 * i]), X.ptr_to([rank, step, t, 8 * i]))
                                )
                                T.ptx.cp_async(*ends, 16)
                        elif producer == "tcgen05":
                            T.ptx.tcgen05.encode_matrix_descriptor(
                                descs[0], tiles.ptr_to([step, 0, 0])
                            )
                            T.ptx.tcgen05.cp(
                                base + 32 + 8 * s, descs[0], shape="128x256b", cta_group=group
                            )
                        elif tensor:
                            Tx.copy(words.view("float16")[:], X[rank, step, t, :])
                            T.ptx.tcgen05.st(
                                base + 32 + 8 * s, words, shape="32x32b", num=8, row=lanes
                            )
                        else:
                            for i in range(16):
                                tiles[s, t, i] = X[rank, step, t, i]
                if kinds.needs_tail or skewed:
                    ring.tail()
                    if not tensor:  # The stages are the kernel's again.
                        T.ptx["st.shared.b32"](tiles.ptr_to([0, t, 0]), T.uint32(0))
        else:
            if t < consumers and (rank % group == 0 if consumer == issuer else True):
                for turn in T.serial(rounds, unroll=False):
                    step: T.let = turn % steps
                    with ring.consume() as s:
                        if skewed:
                            dawdle(turn, 8 * cta + tid // 32)
                        if tensor and consumer == "threads":
                            T.ptx.tcgen05.ld(
                                base + 32 + 8 * s, words[0], shape="32x32b", num=1, row=lanes
                            )
                        elif consumer.startswith("threads"):
                            total += T.float32(tiles[s, t, 0])
                        if consumer.endswith("wgmma"):
                            T.ptx.wgmma.encode_matrix_descriptor(descs[0], tiles.ptr_to([s, 0, 0]))
                            T.ptx.wgmma.mma_async.ss(
                                descs[0], descs[0], acc, scaleD=turn > 0, **WGMMA
                            )
                        elif consumer == "tcgen05" and tensor:
                            multiply(
                                base, base + 32 + 8 * s, tiles.ptr_to([step, 0, 0]), descs, turn > 0
                            )
                        elif consumer == "tcgen05":
                            multiply(base, descs[0], tiles.ptr_to([s, 0, 0]), descs, turn > 0)
                    if tensor and consumer == "threads":
                        total += T.float32(words.view("float16")[0])
                if consumer.endswith("wgmma"):
                    ring.drain(acc)
                    total += acc[0]
                elif consumer == "tcgen05":
                    T.ptx.tcgen05.commit(done.ptr, cta_group=group, cta_mask=3 * (group - 1))
            if consumer == "tcgen05":
                done.wait(0)
                T.cuda.warp_sync()
                T.ptx.tcgen05.fence.after_thread_sync()
                T.ptx.tcgen05.ld(base, total, shape="32x32b", num=1, row=lanes)
                T.ptx.tcgen05.wait.ld()
            out[cta, t] = total
        if blackwell:
            T.cuda.warp_sync()
            tmem.free()

    return ring_kernel


def _tmem(needed, pool, group):
    return TmemAllocator(pool, cta_group=group) if needed else ()


def _columns(tmem):
    return tmem.allocate(64).addr if tmem else 0


def arguments(kinds, steps=5, *, clusters=1, rounds=None):
    X = np.random.default_rng(0).integers(-3, 4, (kinds.ctas, steps, 128, 16)).astype("float16")
    return X, np.zeros((clusters * kinds.ctas, 128), "float32"), rounds or steps, -1


def expected(kinds, X, rounds):
    visits = np.bincount(np.arange(rounds) % X.shape[1], minlength=X.shape[1])
    return sum(count * _of_steps(kinds, X[:, [step]]) for step, count in enumerate(visits))


def _of_steps(kinds, X):
    X = (X[[0, 0]] if kinds.reach == "cluster" else X).astype("float32")
    total = X[..., 0].sum(1) * kinds.consumer.startswith("threads")
    if kinds.consumer == "tcgen05":  # A pair takes the first columns of its product from rank 0.
        B = X[[0, 0]] if kinds.reach == "pair" else X
        total += np.einsum("csmk,csk->cm", X, B[:, :, 0])
    elif kinds.consumer.endswith("wgmma"):  # Each thread's first element of the accumulator.
        t = np.arange(128)
        total += (X @ X.swapaxes(2, 3)).sum(1)[:, t // 32 * 16 + t % 32 // 4, t % 4 * 2]
    return total
