// The CPU's side of a correct program: threads, host functions and flags. It passes on a GPU too.
// It is built with --default-stream=per-thread.
#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <mutex>
#include <thread>

#define EXPECT(condition) \
  if (!(condition)) printf("line %d: %s\n", __LINE__, #condition), exit(3)
#define OK(call) EXPECT(int(call) == 0)

using namespace std::chrono_literals;

int *x, *pinned;
std::mutex mutex;
std::condition_variable changed;
bool ready;

__global__ void add(int* to) { ++*to; }
__global__ void count_up(int* flag, int from) {
  while (atomicCAS(flag, from, from + 1) != from) {
  }
}
__global__ void reply(volatile int* flag, int* data) {
  while (*flag != 1) {
  }
  __threadfence_system();
  *data *= 2;
  __threadfence_system();
  *flag = 2;
}

void AddAndWait() {
  add<<<1, 1>>>(pinned);
  OK(cudaStreamSynchronize(0));
}

template <class Function>
void AddThen(Function function) {
  add<<<1, 1>>>(pinned);
  const auto call = [](void* data) { (*std::unique_ptr<Function>(static_cast<Function*>(data)))(); };
  OK(cudaLaunchHostFunc(0, call, new Function(function)));
}

void Signal() {
  const std::lock_guard lock(mutex);
  ready = true;
  changed.notify_all();
}

void Await(std::unique_lock<std::mutex> lock) {
  changed.wait(lock, [] { return ready; });
  ready = false;
}

void HostFunctions() {
  *pinned = 0;
  std::unique_lock lock(mutex);  // The function cannot end until this thread waits.
  AddThen(&Signal);
  Await(std::move(lock));
  EXPECT(*pinned == 1);

  static std::atomic<bool> done;
  AddThen([] { *pinned *= 10, done = true; });
  while (!done) {
  }
  EXPECT(*pinned == 20);

  static volatile bool also_done;
  AddThen([] { also_done = true; });
  while (!also_done) {
  }
  EXPECT(*pinned == 21);

  static sem_t gate;  // It holds back a copy whose source is still to be written.
  sem_init(&gate, 0, 0);
  AddThen([] { sem_wait(&gate); });
  OK(cudaMemcpyAsync(x, pinned + 1, sizeof *x, cudaMemcpyHostToDevice));
  add<<<1, 1>>>(x);
  OK(cudaMemcpyAsync(pinned, x, sizeof *x, cudaMemcpyDeviceToHost));
  pinned[1] = 4;
  sem_post(&gate);
  OK(cudaStreamSynchronize(0));
  EXPECT(*pinned == 5);

  cudaGraph_t graph;
  cudaGraphExec_t replay;
  OK(cudaStreamBeginCapture(0, cudaStreamCaptureModeGlobal));
  add<<<1, 1>>>(pinned);
  OK(cudaLaunchHostFunc(0, [](void*) { *pinned *= 2; }, nullptr));
  OK(cudaStreamEndCapture(0, &graph));
  OK(cudaGraphInstantiate(&replay, graph));
  for (int i = 0; i < 2; ++i) OK(cudaGraphLaunch(replay, 0));
  OK(cudaStreamAddCallback(0, [](cudaStream_t, cudaError_t e, void*) { *pinned += !e; }, 0, 0));
  OK(cudaStreamSynchronize(0));
  EXPECT(*pinned == 27);
}

void Threads() {
  *pinned = 0;
  std::thread(AddAndWait).join();
  std::async(std::launch::async, AddAndWait).get();
  std::thread first([] { AddAndWait(), Signal(); });
  Await(std::unique_lock(mutex));
  AddAndWait();
  first.join();

  static int ends[2];
  OK(pipe(ends));
  std::thread([] { AddAndWait(), (void)!write(ends[1], pinned, sizeof *pinned); }).detach();
  EXPECT(read(ends[0], pinned + 1, sizeof *pinned) == sizeof *pinned);
  AddAndWait();
  EXPECT(pinned[0] == 6 && pinned[1] == 5);
}

void Flags() {
  volatile int* flag = pinned + 1;
  *flag = 0;
  reply<<<1, 1>>>(flag, pinned);
  *pinned = 4;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  *flag = 1;
  while (*flag != 2) {
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);
  EXPECT(*pinned == 8);

  reply<<<1, 1>>>(flag, pinned);
  std::thread other([&] { std::this_thread::sleep_for(50ms), *flag = 1; });
  OK(cudaStreamSynchronize(0));
  other.join();
  EXPECT(*pinned == 16);
}

// A wait with a time-out ends by itself, so the kernel that is stuck meanwhile is no deadlock.
void LateLaunch() {
  OK(cudaMemset(x, 0, sizeof *x));
  count_up<<<1, 1>>>(x, 0);  // On a GPU, loading a kernel may wait for those that run.
  OK(cudaStreamSynchronize(0));
  std::thread late([] {
    std::unique_lock lock(mutex);
    changed.wait_for(lock, 1200ms, [] { return false; });
    count_up<<<1, 1>>>(x, 1);
  });
  count_up<<<1, 1>>>(x, 2);
  OK(cudaStreamSynchronize(0));
  late.join();
}

int main() {
  OK(cudaMalloc(&x, sizeof *x));
  OK(cudaMallocHost(&pinned, 2 * sizeof *x));
  HostFunctions();
  Threads();
  Flags();
  LateLaunch();
  add<<<1, 1>>>(x);
  _exit(0);
}
