"""A CuTe DSL program, by both launch routes. ``test_cute_dsl.py`` runs it."""

import cutlass
import torch
from cuda.bindings import driver
from cutlass import cute
from cutlass.cute.nvgpu import cpasync
from cutlass.cute.runtime import from_dlpack


@cute.kernel
def rotate(x: cute.Tensor, synchronize: cutlass.Constexpr):
    i, _, _ = cute.arch.thread_idx()
    value = x[(i + 1) % 64]
    if cutlass.const_expr(synchronize):
        cute.arch.sync_threads()
    x[i] = value  # The race is here.


@cute.jit
def launch_rotate(x: cute.Tensor, stream: driver.CUstream, synchronize: cutlass.Constexpr):
    rotate(x, synchronize).launch(grid=(1, 1, 1), block=(64, 1, 1), stream=stream)


@cute.kernel
def store_tiles(atom: cute.CopyAtom, out: cute.Tensor):
    block, _, _ = cute.arch.block_idx()
    memory = cute.arch.alloc_smem(cutlass.Float32, 32, alignment=128)
    tile = cute.make_tensor(memory, cute.make_layout((4, 8), stride=(8, 1)))
    for i in range(32):
        tile[i // 8, i % 8] = cutlass.Float32(32 * block + i)
    cute.arch.fence_view_async_shared()
    target = cute.local_tile(out, (4, 8), (block, 1))
    source, target = cpasync.tma_partition(
        atom, 0, cute.make_layout(1), cute.group_modes(tile, 0, 2), cute.group_modes(target, 0, 2)
    )
    cute.copy(atom, source, target)
    cute.arch.cp_async_bulk_commit_group()
    cute.arch.cp_async_bulk_wait_group(0)


@cute.jit
def launch_store(out: cute.Tensor):
    """The host code writes the hardware's tensor map itself."""
    layout = cute.make_layout((4, 8), stride=(8, 1))
    atom, tensor = cpasync.make_tiled_tma_atom(
        cpasync.CopyBulkTensorTileS2GOp(), out, layout, (4, 8)
    )
    store_tiles(atom, tensor).launch(grid=(2, 1, 1), block=(1, 1, 1))


x, side = torch.arange(64.0, device="cuda"), torch.cuda.Stream()
stream = driver.CUstream(side.cuda_stream)
side.wait_stream(torch.cuda.current_stream())
launch_rotate(from_dlpack(x), stream, True)
example = from_dlpack(x, enable_tvm_ffi=True)
cute.compile(launch_rotate, example, stream, True, options="--enable-tvm-ffi")(x, stream)
side.synchronize()
assert x.tolist() == [*range(2, 64), 0, 1]

out = torch.zeros(8, 24, device="cuda")
launch_store(from_dlpack(out, assumed_align=16))
assert out[:, 8:16].flatten().tolist() == list(range(64)) and out.sum() == 63 * 32
assert cutlass.utils.HardwareInfo().get_max_active_clusters(2) == 66
print("all is well so far")

launch_rotate(from_dlpack(x), driver.CUstream(0), False)
