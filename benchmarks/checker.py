"""What the checker adds to `tvm.compile`, and what it reports on the tirx-kernels package.

Times are CPU time, and TVM stops at CUDA source, as it does with no GPU: NVRTC's time would hide
the checker's. For the second part: pip install --no-deps tirx-kernels
"""

import argparse
import collections
import importlib
import os
import statistics
import time

import tvm
from tvm.script import tirx as T

import tirx_sync

TYPES = {"d_dtype": "float32", "a_dtype": "float16", "b_dtype": "float16"}


@T.prim_func
def ring(A: T.Buffer((64, 32), "float32"), B: T.Buffer((32,), "float32")):
    T.device_entry()
    T.cta_id([1])
    warp = T.warp_id([2])
    lane = T.lane_id([32])
    bars = T.alloc_buffer((2, 4), "uint64", scope="shared")
    slots = T.alloc_buffer((4, 32), "float32", scope="shared")
    if lane < 4:
        T.ptx.mbarrier.init(bars.ptr_to([warp, lane]), 32)
    T.cuda.cta_sync()
    for i in range(64):
        if warp == 0:
            T.ptx.mbarrier.wait(bars.ptr_to([1, i % 4]), (i // 4 + 1) % 2)
            slots[i % 4, lane] = A[i, lane]
            T.ptx.mbarrier.arrive(bars.ptr_to([0, i % 4]))
        else:
            T.ptx.mbarrier.wait(bars.ptr_to([0, i % 4]), i // 4 % 2)
            B[lane] += slots[i % 4, lane]
            T.ptx.mbarrier.arrive(bars.ptr_to([1, i % 4]))


@T.prim_func
def turns(total: T.Buffer((128,), "float32"), lock: T.Buffer((1,), "int32")):
    T.device_entry()
    bx = T.cta_id([64])
    tx = T.thread_id([128])
    T.ptx.semaphore.wait(lock.ptr_to([0]), bx)
    total[tx] += 1.0
    T.ptx.semaphore.release(lock.ptr_to([0]), bx + 1)


@T.prim_func
def mma(A: T.Buffer((128, 64), "float16"), C: T.Buffer((128, 128), "float32")):
    T.device_entry()
    T.cta_id([1])
    warp = T.warp_id([4])
    tx = T.thread_id([128])
    tile = T.alloc_buffer((8, 128, 8), "float16", scope="shared")
    slot = T.shared_scalar("uint32")
    bar = T.alloc_buffer((1,), "uint64", scope="shared")
    matrix = T.alloc_local((1,), "uint64")
    shape = T.alloc_local((1,), "uint32")
    row = T.alloc_local((128,), "float32")
    if tx == 0:
        T.ptx.mbarrier.init(bar.data, 1)
    if warp == 0:
        T.ptx.tcgen05.alloc(T.address_of(slot), n_cols=128)
    for k in range(64):
        tile[k // 8, tx, k % 8] = A[tx, k]
    T.ptx.fence.proxy_async("shared::cta")
    T.cuda.cta_sync()
    if tx == 0:
        T.ptx.tcgen05.encode_instr_descriptor(
            shape.data, M=128, N=128, K=16, trans_a=False, trans_b=False, n_cta_groups=1, **TYPES
        )
        for k in range(4):
            T.ptx.tcgen05.encode_matrix_descriptor(
                matrix.data, tile.ptr_to([2 * k, 0, 0]), ldo=128, sdo=8, swizzle=0
            )
            T.ptx.tcgen05.mma(
                slot,
                matrix[0],
                matrix[0],
                shape[0],
                use_a_tmem=False,
                cta_group=1,
                enable_input_d=k > 0,
                **TYPES,
            )
        T.ptx.tcgen05.commit(bar.data)
    T.ptx.mbarrier.wait(bar.data, 0)
    T.ptx.tcgen05.fence.after_thread_sync()
    for i in range(128):
        T.ptx.tcgen05.ld(slot, row[i], shape="32x32b", num=1, row=warp * 32, col=i)
    T.ptx.tcgen05.wait.ld()
    for i in range(128):
        C[tx, i] = row[i]
    T.cuda.cta_sync()
    if warp == 0:
        T.ptx.tcgen05.dealloc(slot, n_cols=128)


def compile_seconds(kernel, arch, check):
    target = tvm.target.Target({"kind": "cuda", "arch": arch})
    with target, tirx_sync.options(check=check):
        start = time.process_time()
        tvm.compile(tvm.IRModule({"main": kernel}), target=target, tir_pipeline="tirx")
        return time.process_time() - start


def small_kernels(pairs):
    print(f"{'':8}{'off, ms':>9}{'on, ms':>9}{'added':>8}")
    for name, kernel in (("turns", turns), ("ring", ring), ("mma", mma)):
        times = [
            [compile_seconds(kernel, "sm_100a", check) for check in ("off", "error")]
            for _ in range(1 + pairs)
        ][1:]
        off, on = (1e3 * statistics.median(column) for column in zip(*times, strict=True))
        added = statistics.median(on / off - 1 for off, on in times)
        print(f"{name:8}{off:9.1f}{on:9.1f}{added:8.1%}")


def functions_in(result):
    if isinstance(result, tvm.tirx.PrimFunc):
        return [result]
    if isinstance(result, tvm.IRModule | dict):
        result = list(getattr(result, "functions", result).values())
    if isinstance(result, list | tuple):
        return [func for part in result for func in functions_in(part)]
    return [result.func]


def package_kernels(untraced):
    """The kernels of each module of tirx-kernels, in its first configuration."""
    from tirx_kernels.registry import kernel_index

    for name, record in kernel_index().items():
        os.environ["TIRX_PREPARE_CUDA_ARCH"] = arch = record.runtime_cuda_archs[0]
        try:
            module = importlib.import_module(record.module_name)
            config = {key: value for key, value in module.CONFIGS[0].items() if key != "label"}
            functions = functions_in(module.get_kernel(**config))
        except Exception as error:  # Some need a GPU or another package to trace.
            untraced[name] = error
            continue
        for func in functions:
            yield name, func, arch


def survey(kernels, *, timed):
    counts, shares = collections.Counter(), []
    for name, func, arch in kernels:
        start = time.process_time()
        findings = tirx_sync.check(func, arch)
        seconds = time.process_time() - start
        counts["kernels"] += 1
        counts.update(f"{finding.severity}: {finding.rule}" for finding in findings)
        for finding in findings:
            if finding.severity == "error":
                print(finding)
        if timed:
            shares.append((seconds / compile_seconds(func, arch, "off"), name))
    for what, count in sorted(counts.items()):
        print(f"{count:5} {what}")
    if timed:
        most, name = max(shares)
        middle = statistics.median(share for share, _ in shares)
        print(f"check() over tvm.compile: median {middle:.1%}, most {most:.1%} ({name})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=40, help="compilations with and without")
    parser.add_argument("--tirx-kernels", choices=("findings", "times"), help="survey the package")
    args = parser.parse_args()
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    small_kernels(args.pairs)
    if args.tirx_kernels:
        untraced = {}
        survey(package_kernels(untraced), timed=args.tirx_kernels == "times")
        print(f"{len(untraced):5} modules did not trace: {', '.join(untraced)}")


if __name__ == "__main__":
    main()
