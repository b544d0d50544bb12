"""What the plugin costs a program that does not use it: `import tvm` and `tvm.compile`.

Each sample is a fresh process that imports TVM with TIRX_SYNC_AUTOLOAD=0, loads the plugin, and
then compiles with TVM's own pipeline and with ours in turn. Both sides of a ratio thus come from
one process, which a busy machine disturbs far less than two. Times are CPU time. It needs no GPU.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import time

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


def seconds(step, *args, **kwargs):
    start = time.process_time()
    step(*args, **kwargs)
    return time.process_time() - start


def sample():
    """Seconds for each step without the plugin and with it, in this process."""
    sys.modules["torch"] = None  # tvm-ffi imports it if it can, and its time would hide ours.
    importing = seconds(importlib.import_module, "tvm")
    import tvm
    from tvm.tirx import compilation_pipeline

    import tirx_sync

    compilation_pipeline.register_tir_pipeline("stock", compilation_pipeline.tirx_pipeline)
    loading = seconds(lambda: tirx_sync.load())
    kernel = make_kernel()
    with tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}) as target:
        tvm.compile(kernel, target, tir_pipeline="stock")  # TVM's own first-use costs.
        compiles = [
            [seconds(tvm.compile, kernel, target, tir_pipeline=name) for name in ("stock", "tirx")]
            for _ in range(1 + COMPILES)
        ]
    return {
        "import tvm": [(importing, importing + loading)],
        "tvm.compile, first": compiles[:1],
        "tvm.compile, later": compiles[1:],
    }


def sample_in_new_process():
    # TVM stops at CUDA source, as it does with no GPU: NVRTC's time would hide ours.
    env = os.environ | {"TIRX_SYNC_AUTOLOAD": "0", "TVM_COMPILE_FORCE_FALLBACK": "1"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    return json.loads(subprocess.check_output([sys.executable, __file__, "--sample"], env=env))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=9)
    parser.add_argument("--sample", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.sample:
        print(json.dumps(sample()))
        return
    sample_in_new_process()  # Writes the bytecode caches.
    samples = [sample_in_new_process() for _ in range(args.processes)]
    print(f"{'':20}{'off, ms':>9}{'on, ms':>9}{'ratio':>7}  quartiles")
    for step in samples[0]:
        pairs = [pair for result in samples for pair in result[step]]
        off, on = (1e3 * statistics.median(side) for side in zip(*pairs, strict=True))
        low, ratio, high = statistics.quantiles(on / off for off, on in pairs)
        print(f"{step:20}{off:9.1f}{on:9.1f}{ratio:7.3f}  {low:.3f}-{high:.3f}")


if __name__ == "__main__":
    main()
