// Branches, calls, printf, every state space, atomics and warp collectives.
__constant__ int table[8] = {3, 1, 4, 1, 5, 9, 2, 6};
__device__ unsigned counter;

struct Pair {
  float x;
  long long n;
};

__device__ __noinline__ Pair step(Pair p, int k) { return {p.x * 0.5f + k, p.n / (k + 1)}; }

extern "C" __global__ void __launch_bounds__(128) control(int* data) {
  __shared__ int tile[128];
  int local[8], t = threadIdx.x;
  for (int i = 0; i < 8; ++i) local[i] = table[(t + i) % 8] + data[i];
  Pair p{1.0f, 1000};
  for (int i = 0; i < t % 3; ++i) p = step(p, local[(t * i) % 8]);
  tile[t] = p.x + p.n;
  int odd = __syncthreads_count(t & 1);
  int sum = __shfl_xor_sync(~0u, tile[127 - t], 1) + __popc(__ballot_sync(~0u, t > 5));
  if (atomicAdd(&counter, 1) == 7) printf("%d %s %5.2f\n", odd, "text", p.x);
  __threadfence();
  data[128 * (1 + blockIdx.x) + t] = sum;
}
