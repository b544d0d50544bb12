// The CPU polls a kernel that waits for it. Only the first loop and the last are endless.
#include <chrono>
#include <cstdio>
#include <cuda/std/atomic>
#include <thread>

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr int kTries = 400;
int *flags, tries;

__global__ void reply(volatile int* flags) {
  while (!flags[0]);
  flags[1] = 1;
}

bool HasReplied() { return reinterpret_cast<cuda::std::atomic<int>*>(flags)[1]; }
void Ask() { *static_cast<volatile int*>(flags) = 1; }

template <class Wait>
void Exchange(Wait wait) {
  flags[0] = flags[1] = 0;
  reply<<<1, 1>>>(flags);
  wait();
  Ask();
  cudaDeviceSynchronize();
  printf("%d", flags[1]);
}

int main(int count, char**) {
  cudaMallocHost(&flags, 2 * sizeof *flags);
  if (count > 1) {
    Ask();
    reply<<<1, 1>>>(flags);
    while (static_cast<volatile int*>(flags)[1] != 2);  // The kernel ends, and has stored 1.
  }
  Exchange([] { for (int i = 0; i < kTries && !HasReplied(); ++i); });
  Exchange([] { while (!HasReplied() && ++tries < kTries); });
  Exchange([] { for (const auto end = Clock::now() + 400ms; !HasReplied() && Clock::now() < end;); });
  Exchange([] {
    std::thread other([] { std::this_thread::sleep_for(400ms), Ask(); });
    while (!HasReplied());
    other.join();
  });
  for (int i = 0; i < kTries; ++i) {
    Exchange([] { while (!HasReplied()) std::this_thread::yield(); });
  }
}
