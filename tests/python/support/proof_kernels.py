"""Synchronizing kernels as people write them in CUDA C++ and Triton, as scenarios for ``verify``.

Each function gives one that asserts its result. With ``sound=False`` the kernel has its usual bug.
"""

import functools

import numpy as np

from tirx_sync.toolchain import nvidia

SOURCE = r"""
typedef unsigned u32;
#define KERNEL(name) extern "C" __global__ void name(u32* x, u32* state, u32* out, int sound)
#define GID (blockIdx.x * blockDim.x + threadIdx.x)

KERNEL(elementwise) { out[sound ? GID : threadIdx.x] = 2 * x[GID] + 1; }

KERNEL(last_block) {
  __shared__ u32 sum;
  __shared__ bool last;
  volatile u32* partial = state + 32;
  if (threadIdx.x == 0) sum = 0;
  __syncthreads();
  atomicAdd(&sum, x[GID]);
  __syncthreads();
  if (threadIdx.x == 0) {
    partial[blockIdx.x] = sum;
    if (sound) __threadfence();
    last = atomicInc(state, gridDim.x) == gridDim.x - 1;
  }
  __syncthreads();
  if (!last || threadIdx.x) return;
  __threadfence();
  for (u32 block = 0; block < gridDim.x; ++block) out[0] += partial[block];
  *state = 0;
}

// The barrier of cooperative groups: the arrivals add up to a flip of the top bit.
KERNEL(grid_sync) {
  state[32 + GID] = x[GID];
  __syncthreads();
  if (threadIdx.x == 0) {
    u32 before, now, share = blockIdx.x ? 1 : 0x80000000 - (gridDim.x - 1);
    asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;"
                 : "=r"(before) : "l"(state), "r"(share) : "memory");
    do asm volatile("ld.relaxed.gpu.u32 %0, [%1];" : "=r"(now) : "l"(state) : "memory");
    while (!((before ^ now) & 0x80000000));
    if (sound) __threadfence();
  }
  __syncthreads();
  out[GID] = state[32 + (GID + blockDim.x) % (gridDim.x * blockDim.x)];
}

KERNEL(global_histogram) {
  if (sound) atomicAdd(out + x[GID] % 16, x[GID]); else ((volatile u32*)out)[x[GID] % 16] += x[GID];
}

KERNEL(shared_histogram) {
  __shared__ u32 bins[16];
  if (threadIdx.x < 16) bins[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(bins + x[GID] % 16, x[GID]);
  if (sound) __syncthreads();
  if (threadIdx.x < 16) atomicAdd(out + threadIdx.x, bins[threadIdx.x]);
}

// A word holds a tile's sum and its status: 1 for the sum of the tile, 2 for that of all up to it.
KERNEL(look_back) {
  volatile u32* tiles = state + 32;
  const int lane = threadIdx.x, tile = blockIdx.x;
  if (lane == 0) tiles[tile] = x[tile] << 2 | (tile ? 1 : 2);
  u32 word;
  do word = lane < tile ? tiles[tile - 1 - lane] : 2;
  while (__any_sync(~0u, word == 0) && sound);
  const int first = __ffs(__ballot_sync(~0u, word % 4 == 2)) - 1;
  const u32 before = __reduce_add_sync(~0u, lane <= first ? word >> 2 : 0);
  if (lane == 0 && tile) tiles[tile] = (before + x[tile]) << 2 | 2;
  if (lane == 0) out[tile] = before + x[tile];
}
"""


@functools.cache
def ptx():
    return nvidia.compile_ptx(SOURCE, "sm_90a")


def _scenario(kernel, expected, ctas, threads, sound):
    x = np.random.default_rng(0).integers(1, 100, ctas * threads, "uint32")
    want = expected(x)

    def scenario(machine):
        state, out = np.zeros(32 + x.size, "uint32"), np.zeros(len(want), "uint32")
        shape = {"grid": ctas, "block": threads, "kernel": kernel}
        machine.launch_ptx(ptx(), x, state, out, int(sound), **shape)
        machine.synchronize()
        assert (out == want).all()

    return scenario


def elementwise(ctas, threads=256, sound=True):
    return _scenario("elementwise", lambda x: 2 * x + 1, ctas, threads, sound)


def last_block(ctas, threads=128, sound=True):
    return _scenario("last_block", lambda x: [x.sum()], ctas, threads, sound)


def grid_sync(ctas, threads=256, sound=True):
    return _scenario("grid_sync", lambda x: np.roll(x, -threads), ctas, threads, sound)


def global_histogram(ctas, threads=256, sound=True):
    return _scenario("global_histogram", lambda x: np.bincount(x % 16, x, 16), ctas, threads, sound)


def shared_histogram(ctas, threads=256, sound=True):
    return _scenario("shared_histogram", lambda x: np.bincount(x % 16, x, 16), ctas, threads, sound)


def look_back(ctas, sound=True):
    return _scenario("look_back", lambda x: x[:ctas].cumsum(), ctas, 32, sound)


def layer_norm_lock(ctas, sound=True):
    """The lock around the partial sums in the backward pass of Triton's layer norm tutorial."""
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def accumulate(x, total, lock, SOUND: tl.constexpr):
        columns = tl.arange(0, 128)
        row = tl.load(x + 128 * tl.program_id(0) + columns)
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        if tl.load(lock + 1) == 0:
            tl.atomic_xchg(lock + 1, 1)
        else:
            row += tl.load(total + columns)
        tl.store(total + columns, row)
        tl.debug_barrier()
        tl.atomic_xchg(lock, 0, sem="acq_rel" if SOUND else "relaxed")

    signature = {"x": "*i32", "total": "*i32", "lock": "*i32", "SOUND": "constexpr"}
    source = triton.compiler.ASTSource(accumulate, signature, {"SOUND": sound})
    kernel = triton.compile(source, GPUTarget("cuda", 90, 32))
    x = np.arange(128 * ctas, dtype="int32").reshape(ctas, 128)

    def scenario(machine):
        total, lock = np.zeros(128, "int32"), np.zeros(2, "int32")
        shape = {"grid": ctas, "block": 128, "smem": kernel.metadata.shared}
        machine.launch_ptx(kernel.asm["ptx"], x, total, lock, None, None, **shape)
        machine.synchronize()
        assert (total == x.sum(0)).all()

    return scenario
