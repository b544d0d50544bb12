// Ignores every status. Each comment names the rule of the finding that its line must get.
#include <cstdlib>
#include <thread>

constexpr int kCount = 64, kBytes = kCount * sizeof(int);

__device__ int reversed(int* tile, int own) {
  tile[threadIdx.x] = own;        // data-race, here or
  return tile[63 - threadIdx.x];  // here
}
__global__ void reverse(int* x) {
  __shared__ int tile[kCount];
  x[threadIdx.x] = reversed(tile, threadIdx.x);
}
__global__ void fill(int* x) { x[threadIdx.x] = 1; }
__global__ void overrun(int* x) {
  x[threadIdx.x + 1] = 0;  // out-of-bounds
}
__global__ void late(int* x) {
  *x = 0;  // out-of-bounds
}
__global__ void stuck(int* x) {
  while (atomicAdd(x, 0) != 7);  // deadlock
}
__global__ void last(int* x) {
  *x = threadIdx.x;  // data-race
}

int main() {
  int *x, *pinned, *managed, host[kCount + 1];
  cudaStream_t apart;
  cudaMalloc(&x, kBytes);
  cudaMallocHost(&pinned, kBytes);
  cudaMallocManaged(&managed, kBytes);
  cudaStreamCreateWithFlags(&apart, cudaStreamNonBlocking);
  reverse<<<1, kCount>>>(x);
  cudaDeviceSynchronize();

  fill<<<1, kCount, 0, apart>>>(x);
  cudaMemcpy(host, x, kBytes, cudaMemcpyDeviceToHost);  // data-race
  cudaDeviceSynchronize();

  cudaMemcpyAsync(pinned, x, kBytes, cudaMemcpyDeviceToHost, apart);
  host[0] = pinned[5];  // data-race
  cudaDeviceSynchronize();

  cudaMemcpyAsync(x, pinned, kBytes, cudaMemcpyHostToDevice, apart);
  host[0] = pinned[5];
  pinned[6] = 0;  // data-race
  cudaDeviceSynchronize();

  fill<<<1, kCount>>>(managed);
  host[0] = managed[0];  // data-race
  cudaDeviceSynchronize();

  fill<<<1, 2048>>>(x);                                      // invalid-launch
  fill<<<1, kCount, 64 << 10>>>(x);                          // invalid-launch
  cudaMemcpy(host, x, sizeof host, cudaMemcpyDeviceToHost);  // out-of-bounds
  cudaFree(x + 1);                                           // out-of-bounds
  cudaIpcMemHandle_t handle;
  cudaIpcGetMemHandle(&handle, x);  // unsupported

  int* brief;
  cudaMallocAsync(&brief, kBytes, apart);
  cudaFreeAsync(brief, apart);
  late<<<1, 1, 0, apart>>>(brief);
  cudaDeviceSynchronize();

  overrun<<<1, kCount>>>(x);
  if (cudaDeviceSynchronize() != cudaErrorIllegalAddress) return 3;
  std::thread([&] { stuck<<<1, 1>>>(x), cudaDeviceSynchronize(); }).join();
  last<<<1, kCount>>>(x);  // Nothing waits for it.
  exit(0);
}
