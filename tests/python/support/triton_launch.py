"""Compile a Triton or Gluon kernel for sm_100 with no GPU, and launch its PTX in the simulator."""

from dataclasses import dataclass

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from tirx_sync import sim

_TYPES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    "int8": "i8",
    "uint8": "u8",
    "int32": "i32",
}
_OPTIONS = "num_warps", "num_stages", "num_ctas"


@dataclass
class Descriptor:
    """A tensor descriptor made on the host."""

    array: np.ndarray
    block: tuple[int, ...]

    def signature(self):
        return f"tensordesc<{_TYPES[self.array.dtype.name]}{list(self.block)}>"

    def arguments(self, layout):
        array = self.array
        tensor_map = sim.TensorMap(
            array,
            layout["block_size"],
            swizzle=[0, 32, 64, 128][layout["swizzle"]],
            dtype="b4x16_p64" if layout["fp4_padded"] else None,
        )
        strides = [np.int64(stride // array.itemsize) for stride in array.strides]
        return [tensor_map, *map(np.int32, array.shape), *strides]


class Launch:
    """``kernel[grid](*args, **constants)``, compiled. Arguments are arrays and descriptors."""

    def __init__(self, kernel, grid, *args, **constants):
        options = {name: constants.pop(name) for name in _OPTIONS if name in constants}
        options["enable_fp_fusion"] = True
        types = [
            arg.signature() if isinstance(arg, Descriptor) else "*" + _TYPES[arg.dtype.name]
            for arg in args
        ]
        signature = dict.fromkeys(kernel.arg_names, "constexpr")
        signature.update(zip(kernel.arg_names, types, strict=False))
        aligned = {(i,): [["tt.divisibility", 16]] for i, t in enumerate(types) if t[0] == "*"}
        source = GluonASTSource if kernel.is_gluon() else ASTSource
        compiled = triton.compile(
            source(kernel, signature, constants, aligned),
            target=GPUTarget("cuda", 100, 32),
            options=options,
        )
        self.ptx = compiled.asm["ptx"]
        self._metadata, self._grid, self._args = compiled.metadata, grid, args

    def run(self, **options):
        metadata = self._metadata
        layouts = iter(metadata.tensordesc_meta or ())
        args = []
        for arg in self._args:
            args += arg.arguments(next(layouts)) if isinstance(arg, Descriptor) else [arg]
        grid = (self._grid[0] * metadata.num_ctas, *self._grid[1:])
        scratch = metadata.global_scratch_size * int(np.prod(grid))
        return sim.run_ptx(
            self.ptx,
            *args,
            _aligned_bytes(scratch, metadata.global_scratch_align) if scratch else None,
            None,
            grid=grid,
            block=32 * metadata.num_warps,
            cluster=metadata.num_ctas if metadata.num_ctas > 1 else None,
            smem=metadata.shared,
            **options,
        )


def _aligned_bytes(size, align):
    spare = np.zeros(size + align, np.uint8)
    return spare[-spare.ctypes.data % align :][:size]
