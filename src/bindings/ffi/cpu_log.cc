#include "bindings/ffi/cpu_log.h"

#include <execinfo.h>
#include <pthread.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/function.h>
#include <unwind.h>

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

namespace sim::cpu {

std::atomic<uint32_t> granules[1 << 16];
std::atomic<bool> has_threads, has_written = true;

namespace {

namespace ffi = tvm::ffi;
using List = ffi::Array<ffi::Any>;
using Clock = std::map<int64_t, int64_t>;  // The latest mark of each thread.

// A thread polls if it makes a strong access, or repeats a weak one this often.
constexpr int kRepeatsInPoll = 16;
// With no work queued, only this many polls in a row are worth a look for an endless loop.
constexpr int kIdlePolls = 256;
constexpr size_t kMostRuns = 1 << 20;
constexpr int kMostFrames = 32;

// Those that a call preserves, by their numbers in DWARF.
#ifdef __x86_64__
constexpr int kSavedRegisters[] = {3, 6, 12, 13, 14, 15};
#else  // AArch64.
constexpr int kSavedRegisters[] = {19, 20, 21, 22, 23, 24, 25, 26, 27, 28,
                                   29, 72, 73, 74, 75, 76, 77, 78, 79};
#endif

// An event is a list of its kind, its thread, and what is named here.
enum Kind {
  kAccess,  // Packed return addresses, write, strong, buffer, size of a run, each run's offset.
  kMark,    // Its number. Other threads may learn what this one has waited for so far.
  kLearn,   // Another thread, and one of its marks.
  kFork,    // The new thread, and the address of its code.
  kJoin,    // The thread that has ended.
};

// What one instruction has done to one buffer.
struct Runs {
  // The return addresses at its first access. The instruction itself may be in a library's header.
  std::string stack;
  std::vector<std::pair<uint64_t, uint64_t>> spans;  // The offsets at which each begins and ends.
};

struct Thread {
  int64_t id;
  Clock clock = {};
  bool has_news = true;        // Whether it has done anything since its last mark.
  uint64_t last_volatile = 0;  // Its read came after the acquire, which is therefore repeated.
  // By instruction, write, strong and buffer.
  std::map<std::tuple<uint64_t, bool, bool, uint64_t>, Runs> runs = {};
};

struct Log {
  std::recursive_mutex mutex;
  std::map<uint64_t, uint64_t> buffers;  // The end of each, by its address.
  // The first also stands for the threads that a library starts, such as OpenMP's.
  std::deque<Thread> threads{Thread{0}};
  std::unordered_map<uint64_t, Thread*> by_pthread;
  std::unordered_map<uint64_t, Clock> objects;
  ffi::Array<List> events;
  size_t runs = 0;
  int repeats = 0, strong_reads = 0, forked = 0;
  bool has_queued_work = false;
  ffi::Optional<ffi::Function> on_poll;

  Thread& Add() {
    has_threads = true;
    return threads.emplace_back(Thread{int64_t(threads.size())});
  }

  void Flush(Thread& thread) {
    for (const auto& [key, made] : std::exchange(thread.runs, {})) {
      std::map<uint64_t, std::string> starts;
      for (const auto& [begin, end] : made.spans)
        starts[end - begin].append(reinterpret_cast<const char*>(&begin), sizeof begin);
      const auto [instruction, write, strong, buffer] = key;
      for (auto& [size, packed] : starts) {
        events.push_back(List{int(kAccess), thread.id, ffi::Bytes(made.stack), write, strong,
                              buffer, size, ffi::Bytes(std::move(packed))});
      }
    }
  }

  const Clock& Mark(Thread& thread) {
    if (std::exchange(thread.has_news, false)) {
      Flush(thread);
      events.push_back(List{int(kMark), thread.id, ++thread.clock[thread.id]});
    }
    return thread.clock;
  }

  void Learn(Thread& thread, const Clock& clock) {
    for (const auto& [other, mark] : clock) {
      if (mark <= thread.clock[other]) continue;
      Flush(thread);
      events.push_back(List{int(kLearn), thread.id, other, thread.clock[other] = mark});
    }
  }

  void Release(Thread& thread, uint64_t object) {
    Clock& clock = objects[object];
    for (const auto& [other, mark] : Mark(thread)) clock[other] = std::max(clock[other], mark);
  }

  void Acquire(Thread& thread, uint64_t object) {
    if (const auto it = objects.find(object); it != objects.end()) Learn(thread, it->second);
  }

  // Returns whether the access lies in a buffer.
  bool Record(Thread& thread, const Access& access) {
    auto buffer = buffers.lower_bound(access.address + access.size);
    if (buffer == buffers.begin() || (--buffer)->second <= access.address) return false;
    const uint64_t begin = std::max(access.address, buffer->first) - buffer->first;
    const uint64_t end = std::min(access.address + access.size, buffer->second) - buffer->first;
    auto& [stack, spans] =
        thread.runs[{access.instruction, access.write, access.strong, buffer->first}];
    if (spans.empty()) {
      void* frames[kMostFrames];
      stack.assign(reinterpret_cast<char*>(frames),
                   backtrace(frames, kMostFrames) * sizeof *frames);
    }
    thread.has_news = true;
    if (access.strong) repeats = kRepeatsInPoll;
    strong_reads += access.strong && !access.write;
    if (spans.empty() || begin > spans.back().second || end < spans.back().first) {
      spans.emplace_back(begin, end);
      ++runs;
      return true;
    }
    const auto merged =
        std::pair(std::min(begin, spans.back().first), std::max(end, spans.back().second));
    if (std::exchange(spans.back(), merged) == merged && repeats < kRepeatsInPoll) ++repeats;
    return true;
  }
};

Log& log = *new Log;  // It is never destroyed, since threads may run while the process ends.
std::atomic<bool> has_unawaited_work, has_forked;
thread_local Thread* own;

thread_local uint64_t reads_since_poll;        // A hash of their values.
thread_local uint64_t stack_begin, stack_end;  // Known once the thread has polled.

// A hash of the calling thread's registers and stack at `instruction`, which has called a hook.
// It is zero if they are not known, as in a fiber.
int64_t HashState(uint64_t instruction) {
  if (pthread_attr_t attributes; !stack_end && !pthread_getattr_np(pthread_self(), &attributes)) {
    void* begin;
    size_t size;
    pthread_attr_getstack(&attributes, &begin, &size);
    pthread_attr_destroy(&attributes);
    stack_end = (stack_begin = reinterpret_cast<uint64_t>(begin)) + size;
  }
  struct Search {
    uint64_t return_address;
    int64_t hash;
  } search{instruction + 1, 0};
  const auto visit = [](_Unwind_Context* frame, void* data) {
    Search& search = *static_cast<Search*>(data);
    if (_Unwind_GetIP(frame) != search.return_address) return _URC_NO_REASON;
    if (const uint64_t top = _Unwind_GetCFA(frame); stack_begin <= top && top < stack_end) {
      std::string state(reinterpret_cast<const char*>(top), stack_end - top);
      for (const int number : kSavedRegisters)
        state += std::to_string(_Unwind_GetGR(frame, number)) + ' ';
      search.hash = std::hash<std::string>()(state) + search.return_address;
    }
    return _URC_END_OF_STACK;
  };
  _Unwind_Backtrace(visit, &search);
  return search.hash;
}

// Holds the log for the calling thread.
class Turn {
 public:
  Turn() {
    if (!own) {
      const auto it = log.by_pthread.find(pthread_self());
      own = it == log.by_pthread.end() ? &log.threads[0] : it->second;
    }
    if (own->last_volatile) log.Acquire(*own, std::exchange(own->last_volatile, 0));
  }

  // Kernels run only when something waits for them, and a thread that polls may be doing so.
  void EndAndPoll(const Access& access) {
    const bool polls =
        log.has_queued_work ? log.repeats == kRepeatsInPoll : log.strong_reads >= kIdlePolls;
    if (!polls && log.runs < kMostRuns) return;
    lock_.unlock();
    const int64_t state = HashState(access.instruction);
    const uint64_t reads = std::exchange(reads_since_poll, 0);
    log.on_poll.value()(has_written.exchange(false) || !state ? 0 : int64_t(state ^ reads));
  }

 private:
  std::unique_lock<std::recursive_mutex> lock_{log.mutex};
};

bool MayRace(const Access& access) {
  return (has_unawaited_work || has_forked) && access.size &&
         MayBeWatched(access.address, access.size);
}

void SetPoll(ffi::Function on_poll) { log.on_poll = std::move(on_poll); }

// With a size of zero, it forgets the buffer.
void Watch(uint64_t address, uint64_t size) {
  const Turn turn;
  const uint64_t end = size ? log.buffers[address] = address + size : log.buffers.at(address);
  for (uint64_t i = address >> kGranuleBits; i <= (end - 1) >> kGranuleBits; ++i)
    granules[uint16_t(i)] += size ? 1 : -1;
  if (!size) log.buffers.erase(address);
}

// The calling thread goes back to the program's code.
void Resume(bool unawaited, bool queued) {
  const Turn turn;
  own->has_news = true;
  has_unawaited_work = unawaited;
  log.has_queued_work = queued;
}

// Tells the calling thread, which the program has not started, apart from the first one.
int64_t Adopt() {
  const Turn turn;
  if (!own->id) own = &log.Add();
  return own->id;
}

// The calling thread, and every thread's events since the last call.
List TakeEvents() {
  const Turn turn;
  if (std::exchange(log.runs, 0)) {
    for (Thread& thread : log.threads) log.Flush(thread);
  }
  log.repeats = log.strong_reads = 0;
  return {own->id, std::exchange(log.events, {})};
}

}  // namespace

void HashRead(uint64_t address, uint64_t size) {
  reads_since_poll += std::hash<std::string_view>()({reinterpret_cast<const char*>(address), size});
}

void NoteFirstWrite(uint64_t address) {
  if (address < stack_begin || address >= stack_end) has_written = true;
}

void OnAccess(const Access& access) {
  if (access.write) NoteWrite(access.address);
  if (!MayRace(access)) return;
  if (Turn turn; log.Record(*own, access)) turn.EndAndPoll(access);
}

void OnStrongAccess(const Access& access, const std::function<void()>& perform) {
  if (access.write) NoteWrite(access.address);
  if (!has_threads && !MayRace(access)) return perform ? perform() : void();
  Turn turn;
  log.Acquire(*own, access.address);
  // A read of a buffer releases too, since the detector takes it for a weak one.
  const bool recorded = MayRace(access) && log.Record(*own, access);
  if (has_threads && (access.write || recorded)) log.Release(*own, access.address);
  if (perform) {
    perform();
  } else {
    own->last_volatile = access.address;
  }
  if (recorded) turn.EndAndPoll(access);
}

void Release(uint64_t object) {
  if (!has_threads) return;
  const Turn turn;
  log.Release(*own, object);
}

void Acquire(uint64_t object) {
  if (!has_threads) return;
  const Turn turn;
  log.Acquire(*own, object);
}

void Fork(uint64_t entry, const std::function<uint64_t()>& start) {
  const Turn turn;  // The new thread waits for it too, and so finds itself.
  Thread& child = log.Add();
  has_forked = true;
  const uint64_t pthread = start();
  if (!pthread) return;
  ++log.forked;
  log.by_pthread[pthread] = &child;
  child.clock = log.Mark(*own);
  log.events.push_back(List{int(kFork), own->id, child.id, entry});
}

void Join(uint64_t pthread, const std::function<bool()>& join) {
  // Once the thread is joined, a new one may get its pthread_t.
  Thread* child = [&] {
    const Turn turn;
    const auto it = log.by_pthread.find(pthread);
    return it == log.by_pthread.end() ? nullptr : it->second;
  }();
  if (!join() || !child) return;
  const Turn turn;
  log.Acquire(*child, child->last_volatile);
  log.Learn(*own, log.Mark(*child));
  log.events.push_back(List{int(kJoin), own->id, child->id});
  child->clock.clear();
  std::erase_if(log.by_pthread, [&](const auto& entry) { return entry.second == child; });
  has_forked = --log.forked > 0;
}

}  // namespace sim::cpu

TVM_FFI_DLL_EXPORT_TYPED_FUNC(cpu_set_poll, sim::cpu::SetPoll)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(cpu_watch, sim::cpu::Watch)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(cpu_resume, sim::cpu::Resume)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(cpu_adopt, sim::cpu::Adopt)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(cpu_take_events, sim::cpu::TakeEvents)
