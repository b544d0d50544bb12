// Loops on the CPU that poll a kernel which cannot go on yet, and that end all the same.
#include <cstdio>

#ifdef SIGNAL
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string>
#endif

struct Count {
  long tries, unused;
} count;

Count Next(Count old) { return {old.tries + 1, old.unused}; }

volatile int *flags, interrupted;

__global__ void reply(volatile int* flags, long long patience) {
  const long long start = clock64();
  while (!flags[0] && clock64() - start < patience) __nanosleep(1000);
  flags[1] = 1;
}

__global__ void reply(volatile int* flags) {
  while (!flags[0]);
  flags[1] = 1;
}

int main() {
  cudaMallocHost(&flags, 2 * sizeof *flags);
  flags[0] = flags[1] = 0;
  reply<<<1, 1>>>(flags, 200'000'000);
  while (!flags[1]);
  cudaDeviceSynchronize();

  flags[1] = 0;
  reply<<<1, 1>>>(flags);
#ifdef SIGNAL
  signal(SIGUSR1, [](int) { interrupted = 1; });
  if (system(("(sleep 2; kill -USR1 " + std::to_string(getpid()) + ") &").c_str())) return 2;
  while (!flags[1] && !interrupted) usleep(100);
#else
  while (!flags[1] && count.tries < 1000) count = Next(count);
#endif
  flags[0] = 1;
  cudaDeviceSynchronize();
  puts("done");
}
