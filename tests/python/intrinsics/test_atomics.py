"""red, atom and ld_bypass under contention: in the simulator, and on a GPU where there is one."""

import functools

import ml_dtypes  # noqa: F401  (it gives NumPy its bfloat16)
import numpy as np
import pytest
from tvm.script import tirx as T

pytestmark = pytest.mark.device_arch("sm_90")

THREADS = 64
REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
CASES = {
    "int32": (1, "add min max and or xor"),
    "uint32": (1, "add min max"),
    "int64": (1, "min max xor"),
    "uint64": (1, "add min max and or"),
    "float64": (1, "add"),
    "float32": (4, "add"),
    "float16": (8, "add min max"),
    "bfloat16": (2, "add min max"),
}


def ctas_for(device):
    return 3 if device.simulated else 264


@pytest.mark.parametrize("dtype", CASES)
def test_red_loses_no_update(device, dtype):
    width, ops, ctas = CASES[dtype][0], CASES[dtype][1].split(), ctas_for(device)

    def reduce(out, value):
        for i, op in enumerate(ops):
            T.evaluate(T.ptx.red(out.ptr_to([i, 0]), value, op=op))

    @T.prim_func
    def kernel(
        A: T.Buffer((ctas * THREADS, width), dtype), out: T.Buffer((len(ops), width), dtype)
    ):
        T.device_entry()
        cta = T.cta_id([ctas])
        tid = T.thread_id([THREADS])
        value = T.alloc_local((width,), dtype)
        T.ptx.ld_bypass(value, A.ptr_to([cta * THREADS + tid, 0]))
        reduce(out, value)

    rng, shape = np.random.default_rng(0), (ctas * THREADS, width)
    if "int" in dtype:
        A = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    else:  # Few enough small integers that every order of adding is exact.
        A = (rng.integers(-3, 4, shape) * (rng.random(shape) < 60 / shape[0])).astype(dtype)
    out = np.tile(A[0], (len(ops), 1))
    expected = [functools.reduce(REDUCTIONS[op], A, A[0]) for op in ops]
    device.run(kernel, A, out)
    np.testing.assert_array_equal(out, expected)


def test_atom_gives_each_thread_its_own_old_value(device):
    ctas = ctas_for(device)
    n = ctas * THREADS

    @T.prim_func
    def kernel(words: T.Buffer((4,), "uint32"), old: T.Buffer((4, n), "uint32")):
        T.device_entry()
        cta = T.cta_id([ctas])
        tid = T.thread_id([THREADS])
        me: T.let = cta * THREADS + tid
        seen = T.alloc_local((4,), "uint32")
        T.ptx.atom(seen[0], words.ptr_to([0]), 1)
        T.ptx.atom(seen[1], words.ptr_to([1]), me + 1, op="exch")
        T.ptx.atom(seen[2], words.ptr_to([2]), me + 1, op="cas", compare=0)
        T.ptx.atom(seen[3], words.ptr_to([3]), 15, op="inc")
        for i in T.unroll(4):
            old[i, me] = seen[i]

    words, old = np.zeros(4, "uint32"), np.zeros((4, n), "uint32")
    device.run(kernel, words, old)
    assert sorted(old[0]) == list(range(n))
    assert sorted([*old[1], words[1]]) == list(range(n + 1))
    assert np.flatnonzero(old[2] != words[2]).tolist() == [words[2] - 1]
    assert np.bincount(old[3]).tolist() == [n // 16] * 16


def test_a_128_bit_swap_moves_both_halves_together(device):
    @T.prim_func
    def kernel(pair: T.Buffer((2,), "uint64"), old: T.Buffer((THREADS, 2), "uint64")):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([THREADS])
        seen = T.alloc_local((2,), "uint64")
        T.ptx.atom(seen, pair.ptr_to([0]), (tid + 1, 3 * (tid + 1)), op="exch")
        old[tid, 0] = seen[0]
        old[tid, 1] = seen[1]

    pair, old = np.zeros(2, "uint64"), np.zeros((THREADS, 2), "uint64")
    device.run(kernel, pair, old)
    assert sorted([*old.tolist(), pair.tolist()]) == [[i, 3 * i] for i in range(THREADS + 1)]


def test_red_reaches_shared_memory_across_the_cluster_under_a_predicate(device):
    @T.prim_func
    def kernel(out: T.Buffer((2, 2), "float16")):
        T.device_entry()
        T.cluster_id([1])
        rank = T.cta_id_in_cluster([2])
        tid = T.thread_id([THREADS])
        sums = T.alloc_shared((2,), "float16")
        if tid < 2:
            sums[tid] = T.float16(0)
        T.cuda.cluster_sync()
        T.ptx.red(sums.ptr_to([0]), 0.5, scope="cta", pred=tid < 10 + rank)
        theirs: T.let = T.ptx.map_shared_rank(sums.ptr_to([1]), 1 - rank)
        T.ptx.red(theirs, T.cast(rank + 1, "float16"), scope="cluster")
        T.cuda.cluster_sync()
        if tid < 2:
            out[rank, tid] = sums[tid]

    out = np.zeros((2, 2), "float16")
    device.run(kernel, out)
    assert out.tolist() == [[5, 2 * THREADS], [5.5, THREADS]]
