// A sweep over ways to poll. Build and run it alone: nvcc -arch=sm_90 sweep.cu && ./a.out
#include <cooperative_groups.h>

#include <algorithm>
#include <cstdio>
#include <vector>

#include "common.cuh"

using U = uint32_t;
using W = unsigned long long;
constexpr U kTop = 0x80000000;
struct Knobs {
  int a, b;
};

__device__ __forceinline__ void Delay(int cycles) {
  U start = clock();
  while (int(U(clock()) - start) < cycles) {
  }
}

template <int kMode>
__global__ void Grid(U* counter, float* data, int rounds, Knobs k) {
  const int mine = blockIdx.x * kFloats + threadIdx.x;
  const int next = (blockIdx.x + 1) % gridDim.x * kFloats + threadIdx.x;
  const int half = gridDim.x * kFloats;
  const U share = blockIdx.x == 0 ? kTop - (gridDim.x - 1) : 1;
  float value = 0;
  U phase = 0;
  for (int round = 0; round < rounds; ++round) {
    data[round % 2 * half + mine] = value;
    if (kMode == 0) {
      cooperative_groups::this_grid().sync();
    } else {
      __syncthreads();
      if (threadIdx.x == 0) {
        U* own = counter + threadIdx.y;
        const auto missing = [&](U now) { return min(-now & ~kTop, (gridDim.x - now) & ~kTop); };
        if (kMode <= 3) {
          U before;
          asm volatile("atom.release.gpu.global.add.u32 %0, [%1], %2;"
                       : "=r"(before)
                       : "l"(own), "r"(share)
                       : "memory");
          U now = before + share;
          while ((now ^ before) < kTop) {
            if (kMode == 2 && missing(now) > k.a) __nanosleep(missing(now) * k.b / 8);
            if (kMode == 3 && missing(now) > k.a) Delay((missing(now) - k.a) * k.b / 8);
            now = LoadRelaxed(counter);
          }
        } else if (kMode == 4) {
          asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(own), "r"(share)
                       : "memory");
          if (k.a) Delay(k.a);
          while ((LoadRelaxed(counter) ^ phase) < kTop) {
          }
        } else if (kMode == 5) {  // Two polls in flight.
          U a;
          asm volatile("atom.release.gpu.global.add.u32 %0, [%1], %2;"
                       : "=r"(a)
                       : "l"(own), "r"(share)
                       : "memory");
          Delay(k.a);
          U b = LoadRelaxed(counter);
          a += share;
          while ((a ^ phase) < kTop) {
            a = LoadRelaxed(counter);
            if ((b ^ phase) >= kTop) break;
            b = LoadRelaxed(counter);
          }
        } else if (kMode == 7) {  // Poll by atomic first, then by loads.
          U before;
          asm volatile("atom.release.gpu.global.add.u32 %0, [%1], %2;"
                       : "=r"(before)
                       : "l"(own), "r"(share)
                       : "memory");
          U now = before + share;
          while ((now ^ before) < kTop) {
            if (missing(now) > k.a)
              asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], 0;"
                           : "=r"(now)
                           : "l"(own)
                           : "memory");
            else
              now = LoadRelaxed(counter);
          }
        }
        asm volatile("fence.acquire.gpu;" ::: "memory");
      }
      phase ^= kTop;
      __syncthreads();
    }
    value = data[round % 2 * half + next] + 1;
  }
  data[2 * half + mine] = value;
}

__device__ __forceinline__ W Peek(const W* slot) {
  W word;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(slot) : "memory");
  return word;
}

// kBack: 0 none, 1 acknowledge then wait for room after the send, 2 with the counts stored too.
template <int kMode, int kBack>
__global__ void Chain(U* state, float* data, int laps, Knobs k) {
  if (threadIdx.x % 32 >= k.b) return;
  const int lane = threadIdx.x / 32 * k.b + threadIdx.x % 32;
  W* in = reinterpret_cast<W*>(state + blockIdx.x * 2816) + lane;
  W* out = reinterpret_cast<W*>(state + (blockIdx.x + 1) % gridDim.x * 2816) + lane;
  U* ack_in = state + blockIdx.x * 2816 + 2304 + lane;
  U* ack_out = state + (blockIdx.x + 1) % gridDim.x * 2816 + 2304 + lane;
  U sent = 0, acked = 0;
  W word = 0;
  if (blockIdx.x + 1 == gridDim.x) out[256] = W(++sent) << 32;
  for (U n = 1; n <= laps; ++n) {
    const W* slot = in + n % 4 * 256;
    W* to = out + ++sent % 4 * 256;
    if (kMode == 1) {
      W other;
      word = Peek(slot);
      Delay(k.a);
      while (true) {
        other = Peek(slot);
        if (U(word >> 32) == n) break;
        word = Peek(slot);
        if (U(other >> 32) == n) {
          W copy = W(sent) << 32 | __float_as_uint(__uint_as_float(other) + 1);
          asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(copy) : "memory");
          goto done;
        }
      }
    } else if (kMode == 3) {
      do
        asm volatile("atom.relaxed.gpu.global.or.b64 %0, [%1], 0;"
                     : "=l"(word)
                     : "l"(slot)
                     : "memory");
      while (U(word >> 32) != n);
    } else {
      word = Peek(slot);
      while (U(word >> 32) != n) word = Peek(slot);
    }
    if (kBack) asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(ack_in), "r"(n) : "memory");
    word = W(sent) << 32 | __float_as_uint(__uint_as_float(word) + 1);
    if (kMode == 2)
      asm volatile("red.relaxed.gpu.global.max.u64 [%0], %1;" ::"l"(to), "l"(word) : "memory");
    else
      asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(word) : "memory");
    if (kBack == 2)
      asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(ack_out - 256), "r"(sent)
                   : "memory");
    if (kBack)
      while (sent - acked >= 4) acked = LoadRelaxed(ack_out);
  done:;
  }
  data[lane] = __uint_as_float(word);
}

U* arena;
float* data;

void Time(const char* name, void (*kernel)(U*, float*, int, Knobs), int ctas, int threads,
          int rounds, int steps, Knobs k) {
  std::vector<float> times;
  cudaEvent_t before, after;
  cudaEventCreate(&before);
  cudaEventCreate(&after);
  for (int place = 0; place < 9; ++place) {
    U* state = arena + place * 33 * 1024;
    cudaMemset(state, 0, 4 << 20);
    void* args[] = {&state, &data, &rounds, &k};
    cudaEventRecord(before);
    cudaLaunchCooperativeKernel(reinterpret_cast<void*>(kernel), ctas, threads, args);
    cudaEventRecord(after);
    cudaEventSynchronize(after);
    float ms;
    cudaEventElapsedTime(&ms, before, after);
    times.push_back(ms * 1e6 / steps);
  }
  std::sort(times.begin(), times.end());
  printf("%s n%d %d,%d: %.0f %.0f %.0f%s\n", name, ctas, k.a, k.b, times[0], times[4], times[8],
         cudaGetLastError() ? " ERROR" : "");
  fflush(stdout);
}

int main() {
  cudaMalloc(&arena, 8 << 20);
  cudaMalloc(&data, 8 << 20);
  for (int n : {132, 264, 528}) {
    const auto go = [&](const char* name, auto kernel, int a = 0, int b = 0) {
      Time(name, kernel, n, 256, 5000, 5000, {a, b});
    };
    go("cg", Grid<0>);
    go("base", Grid<1>);
    for (int a : {0, 64, 132})
      for (int b : {2, 4, 8}) go("sleep", Grid<2>, a, b);
    for (int a : {0, 64, 132})
      for (int b : {4, 8, 12}) go("delay", Grid<3>, a, b);
    for (int a : {0, 100, 200, 300, 400, 500}) go("red", Grid<4>, a);
    for (int a : {50, 150, 250, 350}) go("two", Grid<5>, a);
    for (int a : {16, 64, 132}) go("atom", Grid<7>, a);
  }
  for (int n : {8, 132}) {
    const auto go = [&](const char* name, auto kernel, int a, int b) {
      Time(name, kernel, n, 256 / b * 32, 13200 / n, 13200, {a, b});
    };
    for (int b : {32, 16, 8}) {
      go("plain", Chain<0, 0>, 0, b);
      go("ack", Chain<0, 1>, 0, b);
      go("ack+count", Chain<0, 2>, 0, b);
      go("redmax", Chain<2, 0>, 0, b);
    }
    go("atompoll", Chain<3, 0>, 0, 32);
    for (int a : {0, 60, 120, 180}) go("two", Chain<1, 0>, a, 32);
  }
}
