"""The simulator against NVRTC on one MMA, and against itself on ten times the CTAs.

The targets are less time than NVRTC takes to compile the MMA, and at most twelve times the time.
Each figure is the best CPU time of several runs, with and without race detection. It needs no GPU.
"""

import functools
import itertools
import time
import timeit

import numpy as np
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

import tirx_sync
from tirx_sync import nvidia, sim

ARCH = "sm_100a"
M, N, K = 128, 128, 64
TYPES = {"d_dtype": "float32", "a_dtype": "float16", "b_dtype": "float16"}


def mma_kernel(tiles):
    """Each CTA multiplies one 128 x 64 tile of A by B, on the tensor core."""
    layout = T.TileLayout(T.S[(M, K // 8, 8) : (8, M * 8, 1)])
    tcgen05 = T.ptx.tcgen05

    @T.prim_func
    def mma(
        A: T.Buffer((tiles, M, K), "float16"),
        B: T.Buffer((N, K), "float16"),
        C: T.Buffer((tiles, M, N), "float32"),
    ):
        T.device_entry()
        tile = T.cta_id([tiles])
        tx = T.thread_id([128])
        a = T.alloc_buffer((M, K), "float16", scope="shared", layout=layout, align=128)
        b = T.alloc_buffer((N, K), "float16", scope="shared", layout=layout, align=128)
        descriptors = T.alloc_local((2,), "uint64")
        shape = T.alloc_local((1,), "uint32")
        row = T.alloc_local((N,), "float32")
        done = tirx_sync.MBarriers(1)
        tmem = tirx_sync.TmemAllocator()
        Tx.cta.copy(a[:, :], A[tile, :, :])
        Tx.cta.copy(b[:, :], B[:, :])
        T.ptx.fence.proxy_async("shared::cta")
        done.init()
        product = tmem.allocate(N)
        if tx == 0:
            tcgen05.encode_instr_descriptor(
                shape.data, **TYPES, M=M, N=N, K=16, trans_a=False, trans_b=False
            )
            for k in T.unroll(K // 16):
                tcgen05.encode_matrix_descriptor(
                    descriptors.ptr_to([0]), a.ptr_to([0, 16 * k]), ldo=128, sdo=8, swizzle=0
                )
                tcgen05.encode_matrix_descriptor(
                    descriptors.ptr_to([1]), b.ptr_to([0, 16 * k]), ldo=128, sdo=8, swizzle=0
                )
                tcgen05.mma(
                    product.addr,
                    descriptors[0],
                    descriptors[1],
                    shape[0],
                    **TYPES,
                    use_a_tmem=False,
                    cta_group=1,
                    enable_input_d=k > 0,
                )
            tcgen05.commit(done.ptr, 1)
        done.wait(0)
        tcgen05.fence.after_thread_sync()
        tcgen05.ld(product.addr, row, shape="32x32b", num=N, row=tx // 32 * 32)
        tcgen05.wait.ld()
        for column in range(N):
            C[tile, tx, column] = row[column]
        tmem.free()

    return mma


def mma_problem(tiles):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype("float16") for shape in ((tiles, M, K), (N, K)))
    expected = a.astype("float32") @ b.astype("float32").T
    return mma_kernel(tiles), [a, b, np.zeros_like(expected)], expected


def elementwise_problem(ctas):
    @T.prim_func
    def double(A: T.Buffer((ctas, 256), "float32"), B: T.Buffer((ctas, 256), "float32")):
        T.device_entry()
        bx = T.cta_id([ctas])
        tx = T.thread_id([256])
        B[bx, tx] = A[bx, tx] * 2

    a = np.random.default_rng(0).standard_normal((ctas, 256), "float32")
    return double, [a, np.zeros_like(a)], 2 * a


def grid_barrier_problem(ctas):
    @T.prim_func
    def rotate(state: T.Buffer((1,), "uint32"), values: T.Buffer((21, ctas), "int32")):
        T.device_entry()
        bx = T.cta_id([ctas])
        tx = T.thread_id([128])
        grid = tirx_sync.GridBarrier(state)
        for step in range(20):
            if tx == 0:
                values[step + 1, bx] = values[step, (bx + 1) % ctas]
            grid.sync()

    expected = ((np.arange(21)[:, None] + np.arange(ctas)) % ctas).astype("int32")
    return rotate, [np.zeros(1, "uint32"), expected * (np.arange(21) == 0)[:, None]], expected


def best_seconds(work, repeat):
    work()
    return min(timeit.repeat(work, timer=time.process_time, repeat=repeat, number=1))


def against_nvrtc():
    kernel, arrays, expected = mma_problem(1)
    code = tirx_sync.emit(kernel, ARCH)
    # This is NVRTC at its fastest: headers precompiled, and no ptxas.
    compiling = best_seconds(lambda: nvidia.compile_ptx(code.cuda, ARCH), 5)
    print(f"{M} x {N} x {K} MMA: NVRTC takes {1e3 * compiling:.1f} ms to make its PTX")
    copies = (f"{code.ptx}// {index}" for index in itertools.count())  # Each is parsed anew.
    for detect in False, True:
        launch = functools.partial(sim.run_ptx, grid=1, block=128, detect=detect)
        seconds = best_seconds(lambda: launch(next(copies), *arrays), 5)  # noqa: B023
        np.testing.assert_allclose(arrays[-1], expected, atol=1e-3)
        print(f"  detect={detect}: {1e3 * seconds:.1f} ms, {seconds / compiling:.2f} of that")


def scaling(problem, ctas):
    problems = [problem(ctas), problem(10 * ctas)]

    def four_seeds(kernel, arrays, detect):
        for seed in range(4):
            sim.run(kernel, *arrays, arch=ARCH, seed=seed, detect=detect)

    print(f"{problem.__name__.removesuffix('_problem')}: {ctas} and {10 * ctas} CTAs")
    for detect in False, True:
        times = []
        for kernel, arrays, expected in problems:
            times.append(best_seconds(functools.partial(four_seeds, kernel, arrays, detect), 3) / 4)
            np.testing.assert_allclose(arrays[-1], expected, atol=1e-3)
        small, large = times
        print(
            f"  detect={detect}: {1e3 * small:.1f} and {1e3 * large:.1f} ms, {large / small:.1f}x"
        )


if __name__ == "__main__":
    against_nvrtc()
    scaling(elementwise_problem, 1000)
    scaling(mma_problem, 20)
    scaling(grid_barrier_problem, 50)
