"""Kernels that ptxas accepts, with or without a remark."""

from tvm.script import tirx as T

MMA = {"M": 64, "N": 64, "K": 16, "in_dtype": "float16", "out_dtype": "float32"}
MMA |= {"transA": False, "transB": False, "scaleA": 1, "scaleB": 1, "scaleD": True}


def multiply(fault="", ignore=()):
    @T.prim_func
    def kernel(out: T.Buffer((128, 32), "float32"), steps: T.int32):
        T.func_attr({"tirx_sync.ignore": ["wgmma-wait", *ignore]})
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([128])
        tile = T.alloc_shared((64, 64), "float16", align=1024)
        acc = T.alloc_local((32,), "float32")
        desc = T.local_scalar("uint64")
        for i in T.unroll(32):
            acc[i] = 0
        T.ptx.wgmma.encode_matrix_descriptor(desc, tile.ptr_to([0, 0]), 1, 64, 3)
        for _ in T.serial(steps, annotations={"disable_unroll": True}):
            T.ptx.wgmma.fence()
            T.ptx.wgmma.mma_async.ss(desc, desc, acc, **MMA)
            if fault == "read":
                out[tid, 0] = acc[0]
            T.ptx.wgmma.mma_async.ss(desc, desc, acc, **MMA)
            T.ptx.wgmma.commit_group()
            T.ptx.wgmma.wait_group(1)
        T.ptx.wgmma.wait_group(0)
        T.ptx.wgmma.noop_barrier(acc)
        if fault == "print":
            T.cuda.printf("left over")
        if fault == "wanted":
            T.cuda.printf("wanted")  # tirx-sync: ignore[wgmma-serialized]
        for i in T.unroll(32):
            out[tid, i] = acc[i]

    return kernel


@T.prim_func
def stock_setmaxnreg(out: T.Buffer((128,), "int32")):
    T.device_entry()
    T.cta_id([1])
    tid = T.thread_id([128])
    T.ptx["setmaxnreg.dec.sync.aligned.u32"](40)
    out[tid] = tid


@T.prim_func
def spilling(data: T.Buffer((96, 1024), "float32")):
    T.device_entry()
    T.cta_id([1])
    tid = T.thread_id([1024])
    held = T.alloc_local((96,), "float32")
    for i in T.unroll(96):
        held[i] = data[i, tid]
    T.ptx.fence("sc", "gpu")
    for i in T.unroll(96):
        data[95 - i, tid] = held[i]
