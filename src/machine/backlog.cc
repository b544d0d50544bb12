#include "machine/backlog.h"

#include <sched.h>

#include <algorithm>
#include <cfenv>
#include <condition_variable>
#include <cstdlib>
#include <ctime>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "machine/machine.h"
#include "program/kernel.h"

namespace sim {
namespace {

// Costs are in multiply-adds, of which a core does about ten million in a millisecond.
constexpr uint64_t kLargeRun = 1 << 26;  // A run does so much on its own thread first.
constexpr uint64_t kBatch = 1 << 22;     // What must be queued for each worker that is woken.
constexpr uint64_t kMostBatches = 8;     // For each thread. It bounds the operands' copies.
constexpr uint64_t kTaskOverhead = 1 << 14;

constexpr long kMostThreads = 8;  // The simulating thread cannot keep more workers busy.

// The number in OMP_NUM_THREADS, or zero.
const long kAskedThreads = [] {
  const char* value = std::getenv("OMP_NUM_THREADS");
  return value ? std::max(std::strtol(value, nullptr, 10), 0L) : 0;
}();

double Seconds(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

// The share of the time for which the calling thread has had a core, since its last call.
class CoreShare {
 public:
  double Take() {
    const double cpu = Seconds(CLOCK_THREAD_CPUTIME_ID), wall = Seconds(CLOCK_MONOTONIC);
    return (cpu - std::exchange(cpu_, cpu)) / (wall - std::exchange(wall_, wall));
  }

 private:
  double cpu_ = 0, wall_ = 0;
};

size_t SpareCores() {
  cpu_set_t cores;
  // The call fails only on a host with more cores than the set holds.
  const int count = sched_getaffinity(0, sizeof cores, &cores) ? CPU_SETSIZE : CPU_COUNT(&cores);
  return std::min<long>({count, kMostThreads, kAskedThreads ? kAskedThreads : count}) - 1;
}

}  // namespace

// One machine's threads, and the backlogs that wait for one.
class Workers : public Extension {
 public:
  using Tasks = Backlog::Tasks;

  static Workers& Of(Machine& machine) { return machine.state.Get<Workers>(); }

  void BeginRun() { run_cost_ = most_workers_ = 0, next_review_ = kLargeRun; }

  // Counts a task toward the run's size, and returns whether it should be queued.
  bool Admit(uint64_t cost) {
    if (!run_cost_) core_share_.Take();
    if ((run_cost_ += cost) >= next_review_) Review();
    return most_workers_;
  }

  // Returns whether the workers keep up.
  bool Queue(Backlog& backlog, Tasks task, uint64_t cost) {
    Tasks done;  // They are freed here, so that the workers do not contend for malloc's lock.
    std::unique_lock lock(mutex_);
    done.swap(done_);
    if (backlog.tasks_.empty() && !backlog.running_) ready_.push_back(&backlog);
    backlog.tasks_.splice(backlog.tasks_.end(), task);
    backlog.cost_ += cost;
    queued_cost_ += cost;
    const bool keep_up = queued_cost_ < kMostBatches * kBatch * (most_workers_ + 1);
    if (awake_ < most_workers_ && awake_ < queued_cost_ / kBatch && wakeups_ < ready_.size() &&
        (awake_ < threads_.size() || StartThread())) {
      ++awake_, ++wakeups_;
      lock.unlock();
      woken_.notify_one();
    }
    return keep_up;
  }

  // Returns the tasks of `backlog` that have not begun, once the others have ended.
  Tasks Withdraw(Backlog& backlog) {
    std::unique_lock lock(mutex_);
    std::erase(ready_, &backlog);
    Tasks tasks = Take(backlog);
    batch_ended_.wait(lock, [&] { return !backlog.running_; });
    return tasks;
  }

  void Stop() {
    if (threads_.empty()) return;
    std::unique_lock lock(mutex_);
    stopping_ = true;
    lock.unlock();
    woken_.notify_all();
    for (std::thread& thread : threads_) thread.join();
    threads_.clear();
    done_.clear();
    stopping_ = false;
    awake_ = wakeups_ = 0;
  }

 private:
  // On a busy host, this thread would only wait for workers that have no core. So it does without
  // them while it is short of a core itself, unless the user has given a number.
  void Review() {
    const bool busy = core_share_.Take() < 0.75 && !kAskedThreads;
    most_workers_ = busy ? 0 : SpareCores();
    next_review_ = run_cost_ + (busy ? 8 : 2) * kLargeRun;
  }

  bool StartThread() {
    try {
      threads_.emplace_back([this] { Work(); });
      return true;
    } catch (const std::system_error&) {  // The process may have no more threads.
      most_workers_ = threads_.size();
      return false;
    }
  }

  Tasks Take(Backlog& backlog) {
    queued_cost_ -= std::exchange(backlog.cost_, 0);
    return std::exchange(backlog.tasks_, {});
  }

  void Work() {
    std::fesetenv(FE_DFL_ENV);
    for (std::unique_lock lock(mutex_);; --awake_) {
      woken_.wait(lock, [&] { return wakeups_ || stopping_; });
      if (stopping_) return;
      for (--wakeups_; !stopping_ && !ready_.empty();) RunOldest(lock);
    }
  }

  void RunOldest(std::unique_lock<std::mutex>& lock) {
    Backlog& backlog = *ready_.front();
    ready_.pop_front();
    Tasks batch = Take(backlog);
    backlog.running_ = true;
    lock.unlock();
    try {
      for (const auto& task : batch) task->Run();
    } catch (const std::bad_alloc&) {
      backlog.error_ = std::current_exception();
    }
    lock.lock();
    backlog.running_ = false;
    if (!backlog.tasks_.empty()) ready_.push_back(&backlog);
    done_.splice(done_.end(), batch);
    batch_ended_.notify_one();
  }

  // The simulating thread's own.
  uint64_t run_cost_ = 0, next_review_ = 0;
  CoreShare core_share_;
  size_t most_workers_ = 0;
  std::vector<std::thread> threads_;

  std::mutex mutex_;
  std::condition_variable woken_, batch_ended_;
  std::deque<Backlog*> ready_;  // Those that have tasks and are not running, oldest first.
  Tasks done_;
  uint64_t queued_cost_ = 0;
  size_t awake_ = 0;    // Workers that run, or have been told to.
  size_t wakeups_ = 0;  // Those that have been told to, and have not yet woken.
  bool stopping_ = false;
};

Backlog::~Backlog() {
  if (workers_) workers_->Withdraw(*this);
}

void Backlog::Add(Machine& machine, std::unique_ptr<const Task> task, uint64_t multiply_adds) {
  Workers& workers = Workers::Of(machine);
  // A search and a probe look at the bytes behind every access.
  if (machine.stepper || machine.probe || !workers.Admit(multiply_adds)) {
    Finish();
    return task->Run();
  }
  Tasks one;
  one.push_back(std::move(task));
  workers_ = &workers;
  if (!workers.Queue(*this, std::move(one), multiply_adds + kTaskOverhead)) Finish();
}

void Backlog::FinishQueued() {
  const Tasks tasks = std::exchange(workers_, nullptr)->Withdraw(*this);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  for (const auto& task : tasks) task->Run();
}

void AwaitRegister(const Warp& warp, const Operand& op) {
  if (op.bank == Operand::kRegisters && warp.cta.launch.kernel->registers[op.reg].pinned) {
    warp.cta.warps[warp.index]->state.Get<Backlog>().Finish();
  }
}

void StopWorkers(Machine& machine) { Workers::Of(machine).Stop(); }

WorkerScope::WorkerScope(Machine& machine) : workers_(Workers::Of(machine)) { workers_.BeginRun(); }

WorkerScope::~WorkerScope() { workers_.Stop(); }

}  // namespace sim
