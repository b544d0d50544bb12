// Uses each kind of function that is emulated, correctly. It passes on a GPU of sm_90 or later too.
#include <cooperative_groups.h>
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

namespace cg = cooperative_groups;

#define EXPECT(condition) \
  if (!(condition)) printf("line %d: %s\n", __LINE__, #condition), exit(3)
#define OK(call) EXPECT(int(call) == 0)

constexpr int kCount = 64, kBytes = kCount * sizeof(int);

__constant__ int factor;
__device__ int total = 5;
__managed__ int tally;

__global__ void add(int* x, int amount) { x[threadIdx.x] += amount; }
__global__ void scale(int* x) {
  atomicAdd(&total, x[threadIdx.x] *= factor);
  atomicAdd(&tally, 1);
}
__global__ void through_dynamic_shared(int* x, int last) {
  extern __shared__ int tile[];
  tile[last] = 7;
  *x = tile[last];
}
__global__ void rotate_in_cluster(int* x) {
  __shared__ int own;
  own = x[blockIdx.x];
  cg::this_cluster().sync();
  x[blockIdx.x] = *cg::this_cluster().map_shared_rank(&own, (blockIdx.x + 1) % 2);
  cg::this_cluster().sync();
}
__global__ void swap_in_grid(int* x) {
  const int other = x[1 - blockIdx.x];
  cg::this_grid().sync();
  x[blockIdx.x] = other;
}
__global__ void store_box(const __grid_constant__ CUtensorMap map) {
  __shared__ alignas(128) int box[8];
  for (int i = 0; i < 8; ++i) box[i] = -i;
  asm volatile(
      "fence.proxy.async; cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {4, 1}], [%1];"
      "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::"l"(&map),
      "r"(unsigned(__cvta_generic_to_shared(box)))
      : "memory");
}
__global__ void count_up(int* x, int from) {
  while (atomicCAS(x, from, from + 1) != from) {
  }
}
__global__ void greet() { printf("from the GPU\n"); }

int* Counting() {
  std::vector<int> host(kCount);
  for (int i = 0; i < kCount; ++i) host[i] = i;
  int* x;
  OK(cudaMalloc(&x, kBytes));
  OK(cudaMemcpy(x, host.data(), kBytes, cudaMemcpyHostToDevice));
  return x;
}

int At(const int* x) {
  int value;
  OK(cudaMemcpy(&value, x, sizeof value, cudaMemcpyDefault));
  return value;
}

void Memory() {
  int *x = Counting(), *rows, corner[2][2];
  size_t pitch;
  OK(cudaMallocPitch(&rows, &pitch, 32, 8));
  OK(cudaMemcpy2D(rows, pitch, x, 32, 32, 8, cudaMemcpyDeviceToDevice));
  OK(cudaMemset2D(rows, pitch, 0xFF, 4, 8));
  OK(cudaMemcpy2D(corner, 8, rows, pitch, 8, 2, cudaMemcpyDeviceToHost));
  EXPECT(corner[0][0] == -1 && corner[0][1] == 1 && corner[1][1] == 9);
  OK(cuMemsetD16(CUdeviceptr(x), 0x0102, 2));
  EXPECT(At(x) == 0x01020102 && At(x + 1) == 1);
  cudaPointerAttributes attributes;
  OK(cudaPointerGetAttributes(&attributes, x + 3));
  EXPECT(attributes.type == cudaMemoryTypeDevice && attributes.device == 0);
  OK(cudaPointerGetAttributes(&attributes, corner));
  EXPECT(attributes.type == cudaMemoryTypeUnregistered);
  OK(cudaFree(x));
  EXPECT(cudaMalloc(&x, size_t{1} << 50) == cudaErrorMemoryAllocation);
  EXPECT(cudaPeekAtLastError() == cudaErrorMemoryAllocation);
  EXPECT(!strcmp(cudaGetErrorName(cudaGetLastError()), "cudaErrorMemoryAllocation"));
  OK(cudaGetLastError());
}

void SharedWithTheCpu() {
  int *managed, *pinned;
  OK(cudaMallocManaged(&managed, 2 * kBytes));
  OK(cudaMallocHost(&pinned, 2 * kBytes));
  for (int i = 0; i < kCount; ++i) managed[i] = pinned[i] = i;
  add<<<1, kCount>>>(managed, 1);
  add<<<1, kCount>>>(pinned, 2);
  managed[kCount] = pinned[kCount] = 0;  // No kernel touches these.
  OK(cudaDeviceSynchronize());
  EXPECT(managed[9] == 10 && pinned[9] == 11);
  OK(cudaFree(managed));
  OK(cudaFreeHost(pinned));
}

void Symbols() {
  int *x = Counting(), value = 2;
  OK(cudaMemcpyToSymbol(factor, &value, sizeof value));
  tally = 1;
  scale<<<1, 4>>>(x);
  OK(cudaMemcpyFromSymbol(&value, total, sizeof value));
  OK(cudaDeviceSynchronize());
  EXPECT(value == 5 + 2 * 6 && tally == 5);
  size_t size;
  OK(cudaGetSymbolSize(&size, total));
  OK(cudaGetSymbolAddress((void**)&x, total));
  OK(cudaMemcpyToSymbolAsync(total, &(value = 3), size));
  OK(cudaMemcpyFromSymbolAsync(&value, factor, size));
  EXPECT(At(x) == 3 && value == 2);
}

void Streams() {
  int *x = Counting(), *pinned;
  OK(cudaMallocHost(&pinned, kBytes));
  cudaStream_t blocking, apart;
  cudaEvent_t start, event;
  OK(cudaStreamCreate(&blocking));
  OK(cudaStreamCreateWithFlags(&apart, cudaStreamNonBlocking));
  OK(cudaEventCreate(&start));
  OK(cudaEventCreate(&event));
  OK(cudaEventRecord(start));
  add<<<1, kCount, 0, blocking>>>(x, 1);
  add<<<1, kCount>>>(x, 1);  // The legacy default stream orders these three.
  add<<<1, kCount, 0, blocking>>>(x, 1);
  OK(cudaEventRecord(event, blocking));
  OK(cudaStreamWaitEvent(apart, event));
  OK(cudaMemcpyAsync(pinned, x, kBytes, cudaMemcpyDeviceToHost, apart));
  OK(cudaLaunchHostFunc(apart, [](void* to) { static_cast<int*>(to)[0] *= 2; }, pinned));
  while (cudaStreamQuery(apart) == cudaErrorNotReady) {
  }
  EXPECT(pinned[0] == 6 && pinned[1] == 4);
  float milliseconds = 0;
  OK(cudaEventElapsedTime(&milliseconds, start, event));
  EXPECT(milliseconds > 0);

  OK(cudaMemcpyAsync(pinned, x, kBytes, cudaMemcpyDeviceToHost, apart));
  OK(cudaEventRecord(event, apart));
  OK(cudaStreamWaitEvent(blocking, event));  // And so the default stream waits too.
  OK(cudaMemcpy(x, pinned, kBytes, cudaMemcpyHostToDevice));

  cudaGraph_t graph;
  cudaGraphExec_t replay;
  OK(cudaStreamBeginCapture(apart, cudaStreamCaptureModeGlobal));
  add<<<1, kCount, 0, apart>>>(x, 10);
  OK(cudaMemcpyAsync(pinned, x, kBytes, cudaMemcpyDeviceToHost, apart));
  OK(cudaStreamEndCapture(apart, &graph));
  OK(cudaGraphInstantiate(&replay, graph));
  for (int i = 0; i < 2; ++i) OK(cudaGraphLaunch(replay, apart));
  OK(cudaFreeAsync(x, apart));
  OK(cudaStreamSynchronize(apart));
  EXPECT(pinned[0] == 23);
  OK(cudaStreamDestroy(apart));
}

void Launches() {
  int *x = Counting(), blocks;
  cudaDeviceProp gpu;
  OK(cudaGetDeviceProperties(&gpu, 0));
  EXPECT(gpu.major >= 9 && gpu.warpSize == 32 && gpu.maxGridSize[1] == 65535);
  const auto attribute = cudaFuncAttributeMaxDynamicSharedMemorySize;
  OK(cudaFuncSetAttribute(through_dynamic_shared, attribute, 100 << 10));
  OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, through_dynamic_shared, 32, 100 << 10));
  EXPECT(blocks == int(gpu.sharedMemPerMultiprocessor / (101 << 10)));
  cudaFuncAttributes attributes;
  OK(cudaFuncGetAttributes(&attributes, through_dynamic_shared));
  EXPECT(attributes.maxDynamicSharedSizeBytes == 100 << 10);
  through_dynamic_shared<<<1, 1, 100 << 10>>>(x, 25000);
  EXPECT(At(x) == 7);

  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {2, 1, 1};
  const cudaLaunchConfig_t config{dim3(2), dim3(1), 0, nullptr, &cluster, 1};
  OK(cudaLaunchKernelEx(&config, rotate_in_cluster, x));
  EXPECT(At(x) == 1 && At(x + 1) == 7);
  void* arguments[] = {&x};
  OK(cudaLaunchCooperativeKernel(swap_in_grid, 2, 1, arguments));
  EXPECT(At(x) == 7 && At(x + 1) == 1);

  decltype(&cuTensorMapEncodeTiled) encode;
  OK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void**)&encode, 12000, 0));
  CUtensorMap map;
  const cuuint64_t shape[] = {8, 8}, strides[] = {32};
  const cuuint32_t box[] = {4, 2}, steps[] = {1, 1};
  OK(encode(&map, CU_TENSOR_MAP_DATA_TYPE_INT32, 2, x, shape, strides, box, steps, {}, {}, {}, {}));
  store_box<<<1, 1>>>(map);
  EXPECT(At(x + 11) == 11 && At(x + 13) == -1 && At(x + 23) == -7);
}

// Each thread has its own last error, and one's kernel may wait for another's later launch.
void Threads() {
  int* flag;
  cudaStream_t streams[2];
  OK(cudaMalloc(&flag, sizeof *flag));
  OK(cudaMemset(flag, 0, sizeof *flag));
  for (auto& stream : streams) OK(cudaStreamCreate(&stream));
  count_up<<<1, 1>>>(flag, 0);  // On a GPU, loading a kernel may wait for those that run.
  std::thread other([&] {
    EXPECT(cudaSetDevice(99) != cudaSuccess && cudaGetLastError() == cudaErrorInvalidDevice);
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    count_up<<<1, 1, 0, streams[1]>>>(flag, 1);
  });
  count_up<<<1, 1, 0, streams[0]>>>(flag, 2);
  OK(cudaStreamSynchronize(streams[0]));
  other.join();
  EXPECT(At(flag) == 3);
}

struct Farewell {
  ~Farewell() { printf("from a destructor\n"); }
} farewell;

int main(int argc, char** argv) {
  Memory();
  SharedWithTheCpu();
  Symbols();
  Streams();
  Launches();
  Threads();
  printf("%d %s\n", FLAG, argc > 1 ? argv[1] : "");
  greet<<<1, 1>>>();
  OK(cudaDeviceSynchronize());
}
