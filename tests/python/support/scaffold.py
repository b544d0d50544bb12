"""A kernel around a few intrinsic calls, for tests that need not run it."""

from tvm.script import tirx as T

DTYPES = (
    *("int32", "uint32", "int64", "uint64", "float32", "float64", "float16", "bfloat16"),
    *("float8_e4m3fn", "float8_e5m2", "int16", "uint8"),
)


class Operands:
    """One operand of every sort. All are views of the kernel's few real buffers."""

    def __init__(self, memory, shared, local):
        self.memory, self.shared, self.local = (
            {dtype: buffer if dtype == "uint32" else buffer.view(dtype) for dtype in DTYPES}
            for buffer in (memory, shared, local)
        )
        self.bar = self.shared["uint64"].ptr_to([0])
        self.word = self.memory["uint32"].ptr_to([0])
        self.u32 = self.local["uint32"][0]
        self.u64 = self.local["uint64"][1]

    def regs(self, dtype, count):
        return self.local[dtype][0:count]

    def ptr(self, dtype, space="global"):
        return (self.memory if space == "global" else self.shared)[dtype].ptr_to([0])


def kernel_of(*calls):
    """A kernel that evaluates ``call(operands)`` for each call."""

    def body(memory, shared, local):
        operands = Operands(memory, shared, local)
        for call in calls:
            if (result := call(operands)) is not None:
                T.evaluate(result)

    @T.prim_func
    def kernel(A: T.Buffer((256,), "uint32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([128])
        shared = T.alloc_shared((256,), "uint32")
        local = T.alloc_local((256,), "uint32")
        for i in T.unroll(8):
            local[i] = A[i]
        body(A, shared, local)

    return kernel
