"""What the plugin costs a program that does not use it: `import tvm` and `tvm.compile`.

Each sample is a fresh process, with the plugin loaded or with TIRX_SYNC_AUTOLOAD=0, in turn.
Times are CPU time. It needs no GPU.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

TARGET = 1.05
COMPILES = 20


def make_kernel():
    """A producer warp and a consumer warp around a ring of mbarriers, in TVM's own spelling."""
    from tvm.backend.cuda.lang.alloc_pool import SMEMPool
    from tvm.backend.cuda.lang.pipeline import MBarrier
    from tvm.script import tirx as T

    @T.prim_func
    def ring(A: T.Buffer((64, 32), "float32"), B: T.Buffer((32,), "float32")):
        T.device_entry()
        T.cta_id([1])
        warp = T.warp_id([2])
        lane = T.lane_id([32])
        pool = SMEMPool()
        full = MBarrier(pool, 4)
        empty = MBarrier(pool, 4)
        slots = pool.alloc((4, 32), "float32")
        pool.commit()
        full.init(32)
        empty.init(32)
        T.cuda.cta_sync()
        for i in range(64):
            if warp == 0:
                empty.wait(i % 4, (i // 4 + 1) % 2)
                slots[i % 4, lane] = A[i, lane]
                full.arrive(i % 4)
            else:
                full.wait(i % 4, i // 4 % 2)
                B[lane] += slots[i % 4, lane]
                empty.arrive(i % 4)

    return ring


def sample():
    """Seconds for each step, in this process."""
    sys.modules["torch"] = None  # tvm-ffi imports it if it can, and its time would hide ours.
    start = time.process_time()
    import tvm

    imported = time.process_time()
    kernel = make_kernel()
    traced = time.process_time()
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
    compiles = []
    for _ in range(1 + COMPILES):
        before = time.process_time()
        with target:
            tvm.compile(kernel, target=target, tir_pipeline="tirx")
        compiles.append(time.process_time() - before)
    return {
        "import tvm": imported - start,
        "tvm.compile, first": compiles[0],
        "tvm.compile, later": statistics.median(compiles[1:]),
        "import, trace and compile": traced - start + compiles[0],
    }


def sample_in_new_process(autoload):
    # TVM stops at CUDA source, as it does with no GPU: NVRTC's time would hide ours.
    env = os.environ | {"TIRX_SYNC_AUTOLOAD": autoload, "TVM_COMPILE_FORCE_FALLBACK": "1"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    return json.loads(subprocess.check_output([sys.executable, __file__, "--sample"], env=env))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=15, help="pairs of processes")
    parser.add_argument("--sample", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.sample:
        print(json.dumps(sample()))
        return
    sample_in_new_process("1")  # Writes the bytecode caches.
    pairs = [(sample_in_new_process("0"), sample_in_new_process("1")) for _ in range(args.pairs)]
    print(f"{'':26}{'off, ms':>9}{'on, ms':>9}{'ratio':>7}  quartiles    target {TARGET}")
    for step in pairs[0][0]:
        off, on = (1e3 * statistics.median(pair[i][step] for pair in pairs) for i in (0, 1))
        low, ratio, high = statistics.quantiles(b[step] / a[step] for a, b in pairs)
        verdict = "met" if ratio <= TARGET else "missed"
        print(f"{step:26}{off:9.1f}{on:9.1f}{ratio:7.3f}  {low:.3f}-{high:.3f}  {verdict}")


if __name__ == "__main__":
    main()
