// Two processes that share nothing trap on one GPU, DELAY_MS apart. It prints how many never return
// from cudaDeviceSynchronize: one when they trap together, and none when they are 700 ms apart.
//
//   nvcc -arch=native benchmarks/two_traps.cu -o two_traps && ./two_traps DELAY_MS
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

constexpr long long kMillisecond = 1000000;

struct Shared {
  volatile bool ready[2];
  volatile long long instant;
};

__device__ long long Now() {
  long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__global__ void ReadClock(long long* time) { *time = Now(); }

__global__ void TrapAt(long long instant) {
  const long long start = Now();
  while (Now() < instant && Now() - start < 1500 * kMillisecond) {
  }
  __trap();
}

[[noreturn]] void Run(int rank, Shared* shared, long long delay) {
  alarm(8);
  long long *on_device, time;
  cudaMalloc(&on_device, sizeof time);
  cudaFuncAttributes loaded;
  cudaFuncGetAttributes(&loaded, TrapAt);
  shared->ready[rank] = true;
  while (!shared->ready[1 - rank]) usleep(100);
  ReadClock<<<1, 1>>>(on_device);
  cudaMemcpy(&time, on_device, sizeof time, cudaMemcpyDeviceToHost);
  if (rank == 0) shared->instant = time + 100 * kMillisecond;
  while (!shared->instant) usleep(100);
  alarm(3);
  TrapAt<<<1, 1>>>(shared->instant + rank * delay);
  cudaDeviceSynchronize();
  _exit(0);
}

int main(int argc, char** argv) {
  const long long delay = argc > 1 ? std::atoll(argv[1]) * kMillisecond : 0;
  auto* shared = static_cast<Shared*>(
      mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  for (int rank : {0, 1}) {
    if (fork() == 0) Run(rank, shared, delay);
  }
  int hung = 0;
  for (int status; wait(&status) > 0;) hung += WIFSIGNALED(status);
  std::printf("%d of 2 never returned\n", hung);
}
