"""Small kernels in TVM's own spelling, for tests of the tools around a kernel."""

from tvm.script import tirx as T


@T.prim_func
def reverse(A: T.Buffer((128,), "int32"), flag: T.Buffer((1,), "uint32")):
    T.device_entry()
    T.cta_id([1])
    tx = T.thread_id([128])
    staged = T.alloc_buffer((128,), "int32", scope="shared")
    staged[tx] = A[tx]
    T.cuda.cta_sync()
    A[tx] = staged[127 - tx]
    T.cuda.cta_sync()
    T.ptx["red.release.gpu.global.add.u32"](flag.ptr_to([0]), T.uint32(1))


def calling(statement):
    """A kernel that runs one CUDA statement, which may use the pointer ``p``."""
    source = f"__forceinline__ __device__ void helper(int* p) {{\n  {statement}\n}}\n"

    @T.prim_func
    def main(A: T.Buffer((1,), "int32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        T.cuda.func_call("helper", A.ptr_to([0]), source_code=source)

    return main
