// Faults on the CPU's side. Each comment names the rule of the finding that its line must get.
// It is built with -O2.
#include <semaphore.h>
#include <unistd.h>

#include <algorithm>
#include <cassert>
#include <cstdio>
#include <cstring>
#include <iostream>
#include <thread>

constexpr int kCount = 16, kBytes = kCount * sizeof(int);

__managed__ int tally;
int *x, *pinned, seen[kCount], own[kCount];
sem_t never;

struct Node {
  int* data;
};

__global__ void fill(int* to) { to[threadIdx.x] = 1; }
__global__ void fill_node(Node* node) { *node->data = 1; }
__global__ void count() { ++tally; }
__global__ void from_two_threads(int* to) {
  ++*to;  // data-race
}
__global__ void stuck(int* flag) {
  while (atomicAdd(flag, 0) != 7);  // deadlock
}
// It is never launched, and so excuses no race of the others.
__global__ void raise_flag(volatile int* flag) { *flag = 1; }
__global__ void after_reset(int* to) {
  *to = 0;  // out-of-bounds
}

void InTheWrongStream(void*) {
  *pinned = 2;  // data-race
}

void HostFunctions(cudaStream_t a, cudaStream_t b) {
  fill<<<1, 1, 0, a>>>(pinned);
  cudaLaunchHostFunc(a, [](void*) {}, nullptr);
  seen[0] = *pinned;  // data-race
  cudaDeviceSynchronize();

  fill<<<1, 1, 0, a>>>(x);
  cudaStreamAddCallback(a, [](cudaStream_t, cudaError_t, void*) {}, nullptr, 0);
  cudaMemsetAsync(x, 0, kBytes, b);  // data-race
  cudaDeviceSynchronize();

  fill<<<1, 1, 0, a>>>(pinned);
  cudaLaunchHostFunc(b, InTheWrongStream, nullptr);
  cudaDeviceSynchronize();
}

void Accesses() {
  fill<<<1, 1>>>(pinned + 5);
  for (int i = 0; i < 8; ++i) seen[1] += pinned[i];  // data-race
  memcpy(seen, pinned, kBytes);                      // data-race
  std::copy(pinned, pinned + kCount, own);           // data-race
  cudaDeviceSynchronize();

  fill<<<1, 1>>>(pinned + 5);
  std::stable_sort(pinned, pinned + kCount);  // data-race
  cudaDeviceSynchronize();

  char *text = reinterpret_cast<char*>(pinned), *copy = reinterpret_cast<char*>(own);
  *pinned = 1;
  fill<<<1, 1>>>(pinned);
  printf("%d %f %s", 1, 2.0, text);  // data-race
  puts(text);                        // data-race
  std::cout << text;                 // data-race
  strcpy(copy, text);                // data-race
  seen[4] = strcmp(text, copy);      // data-race
  cudaDeviceSynchronize();

  Node* node;
  cudaMallocManaged(&node, sizeof *node);
  node->data = pinned;
  fill_node<<<1, 1>>>(node);
  seen[2] = *pinned;  // data-race
  count<<<1, 1>>>();
  seen[3] = tally;  // data-race
  cudaDeviceSynchronize();

  cudaHostRegister(own, kBytes, 0);
  cudaMemcpyAsync(x, own, kBytes, cudaMemcpyHostToDevice);
  own[9] = 0;  // data-race
  cudaDeviceSynchronize();

  *pinned = 0;
  fill<<<1, 1>>>(pinned);
  while (!*static_cast<volatile int*>(pinned));  // data-race
  cudaDeviceSynchronize();
}

// The first has waited long before the second launches, but nothing tells the second so.
void Threads() {
  const auto work = [](int microseconds) {
    usleep(microseconds);
    from_two_threads<<<1, 1, 0, cudaStreamPerThread>>>(x);
    cudaStreamSynchronize(cudaStreamPerThread);
  };
  std::thread first(work, 0), second(work, 200'000);
  first.join();
  second.join();
}

void RefusedCalls(cudaStream_t a, cudaStream_t b) {
  int* early;
  cudaMallocAsync(&early, kBytes, a);  // data-race
  fill<<<1, 1, 0, b>>>(early);
  cudaDeviceSynchronize();
  cudaStreamDestroy(a);
  fill<<<1, 1, 0, a>>>(x);                // invalid-launch
  cudaMemcpyToSymbol(seen, own, kBytes);  // out-of-bounds
  cudaFreeHost(x);                        // out-of-bounds
}

// One thread is blocked for good, and the other can never reach CUDA.
void DeadlockBesideOthers() {
  sem_init(&never, 0, 0);
  std::thread([] { sem_wait(&never); }).detach();
  std::thread([] { for (;;) usleep(1000); }).detach();
  stuck<<<1, 1>>>(x);
  cudaDeviceSynchronize();
}

int main() {
  cudaStream_t a, b;
  cudaStreamCreate(&a);
  cudaStreamCreate(&b);
  cudaMalloc(&x, kBytes);
  cudaMallocHost(&pinned, kBytes);
  HostFunctions(a, b);
  Accesses();
  Threads();
  RefusedCalls(a, b);
  DeadlockBesideOthers();
  cudaDeviceReset();
  after_reset<<<1, 1>>>(x);
  cudaDeviceSynchronize();
  cudaMallocManaged(&pinned, kBytes);
  fill<<<1, 1>>>(pinned);
  assert(*pinned == 1);  // data-race
}
