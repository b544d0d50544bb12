// The functions through which a CUDA C++ program fills the CPU's log: those that -fsanitize=thread
// makes its host code call, and wrappers of the C and C++ libraries' copies, locks and threads.
#include <dlfcn.h>
#include <printf.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <map>
#include <string>
#include <utility>

#include "bindings/ffi/cpu_log.h"

// The instruction in the program that has called the enclosing function.
#define CALLER (reinterpret_cast<Word>(__builtin_return_address(0)) - 1)

namespace sim::cpu {
namespace {

using Word = uint64_t;
using Hooks = std::map<std::string, void*>;

void Add(Hooks& hooks, const std::string& name, auto* function) {
  hooks[name] = reinterpret_cast<void*>(function);
}

template <Word kSize, bool kWrite>
void Weak(Word address) {
  kWrite ? NoteWrite(address) : NoteRead(address, kSize);
  if (MayBeWatched(address, kSize)) OnAccess({address, kSize, kWrite, false, CALLER});
}

template <Word kSize, bool kWrite>
void Volatile(Word address) {
  OnStrongAccess({address, kSize, kWrite, true, CALLER}, nullptr);
}

template <bool kWrite>
void Range(Word address, Word size) {
  OnAccess({address, size, kWrite, false, CALLER});
}

// Returns the old value. The libraries' own code may update the same word, and takes no lock.
template <class T>
T Atomic(T* at, bool write, Word caller, auto update) {
  T old;
  OnStrongAccess({reinterpret_cast<Word>(at), sizeof(T), write, true, caller}, [&] {
    if constexpr (sizeof(T) > sizeof(Word)) {
      old = *at;
      if (write) *at = update(old);
    } else {
      const std::atomic_ref<T> word(*at);
      for (old = word.load(); write && !word.compare_exchange_weak(old, update(old));) continue;
    }
  });
  return old;
}

template <class T, auto kCombine>
T Fetch(T* at, T value) {
  return Atomic(at, true, CALLER, [&](T old) { return T(kCombine(old, value)); });
}

template <class T>
T Load(T* at) {
  return Atomic(at, false, CALLER, [](T old) { return old; });
}

template <class T>
T CompareValue(T* at, T expected, T value) {
  return Atomic(at, true, CALLER, [&](T old) { return old == expected ? value : old; });
}

template <class T>
int Compare(T* at, T* expected, T value) {
  const T seen = Atomic(at, true, CALLER, [&](T old) { return old == *expected ? value : old; });
  return std::exchange(*expected, seen) == seen;
}

template <class T>
void AddSize(Hooks& hooks) {
  const std::string size = std::to_string(sizeof(T));
  for (const std::string prefix : {"__tsan_", "__tsan_unaligned_"}) {
    Add(hooks, prefix + "read" + size, Weak<sizeof(T), false>);
    Add(hooks, prefix + "write" + size, Weak<sizeof(T), true>);
    Add(hooks, prefix + "volatile_read" + size, Volatile<sizeof(T), false>);
    Add(hooks, prefix + "volatile_write" + size, Volatile<sizeof(T), true>);
  }
  const std::string atomic = "__tsan_atomic" + std::to_string(8 * sizeof(T)) + "_";
  constexpr auto kReplace = [](T, T value) { return value; };
  constexpr auto kNand = [](T old, T value) { return ~(old & value); };
  Add(hooks, atomic + "load", Load<T>);
  Add(hooks, atomic + "store", Fetch<T, kReplace>);
  Add(hooks, atomic + "exchange", Fetch<T, kReplace>);
  Add(hooks, atomic + "fetch_add", Fetch<T, std::plus{}>);
  Add(hooks, atomic + "fetch_sub", Fetch<T, std::minus{}>);
  Add(hooks, atomic + "fetch_and", Fetch<T, std::bit_and{}>);
  Add(hooks, atomic + "fetch_or", Fetch<T, std::bit_or{}>);
  Add(hooks, atomic + "fetch_xor", Fetch<T, std::bit_xor{}>);
  Add(hooks, atomic + "fetch_nand", Fetch<T, kNand>);
  Add(hooks, atomic + "compare_exchange_strong", Compare<T>);
  Add(hooks, atomic + "compare_exchange_weak", Compare<T>);
  Add(hooks, atomic + "compare_exchange_val", CompareValue<T>);
}

void Nothing() {}
void Fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }

// A call of a library's function, all of whose parameters are words.
struct Call {
  Word (*real)(Word, Word, Word, Word, Word, Word);
  std::array<Word, 6> a;
  Word caller;

  Word operator()() const { return real(a[0], a[1], a[2], a[3], a[4], a[5]); }
  const Call& Reads(Word address, Word size) const { return Touches(address, size, false); }
  const Call& Writes(Word address, Word size) const { return Touches(address, size, true); }
  const Call& Touches(Word address, Word size, bool write) const {
    OnAccess({address, size, write, false, caller});
    return *this;
  }
  const Call& Releases(Word object) const { return Release(object), *this; }
  Word ThenAcquires(Word object, bool always = true) const {
    const Word result = (*this)();
    const int error = errno;
    if (always || int(result) == 0) Acquire(object);
    errno = error;
    return result;
  }
};

constexpr Word kFiles = 1;  // One object stands for every pipe and socket.

Word At(Word address) { return *reinterpret_cast<Word*>(address); }

Word SizeOfText(Word address, Word most = -1) {
  return address ? std::min<Word>(strnlen(reinterpret_cast<char*>(address), most) + 1, most) : 0;
}

template <size_t kIndex>
Word ReadsText(const Call& c) {
  return c.Reads(c.a[kIndex], SizeOfText(c.a[kIndex]))();
}

Word CopiesText(const Call& c) {
  const Word size = SizeOfText(c.a[1]);
  return c.Reads(c.a[1], size).Writes(c.a[0], size)();
}

Word PadsText(const Call& c) {
  return c.Reads(c.a[1], SizeOfText(c.a[1], c.a[2])).Writes(c.a[0], c.a[2])();
}

// It reads up to the first difference.
Word ComparesText(const Call& c) {
  const auto *left = reinterpret_cast<char*>(c.a[0]), *right = reinterpret_cast<char*>(c.a[1]);
  Word same = 0;
  while (left[same] && left[same] == right[same]) ++same;
  return c.Reads(c.a[0], same + 1).Reads(c.a[1], same + 1)();
}

Word Inserts(const Call& c) { return c.Reads(c.a[1], c.a[2])(); }
Word Copies(const Call& c) { return c.Reads(c.a[1], c.a[2]).Writes(c.a[0], c.a[2])(); }
Word Sets(const Call& c) { return c.Writes(c.a[0], c.a[2])(); }
Word Compares(const Call& c) { return c.Reads(c.a[0], c.a[2]).Reads(c.a[1], c.a[2])(); }
Word FillsItems(const Call& c) { return c.Writes(c.a[0], c.a[1] * c.a[2])(); }
Word WritesItems(const Call& c) { return c.Reads(c.a[0], c.a[1] * c.a[2])(); }
Word Receives(const Call& c) { return c.Writes(c.a[1], c.a[2]).ThenAcquires(kFiles); }
Word Sends(const Call& c) { return c.Reads(c.a[1], c.a[2]).Releases(kFiles)(); }
Word AwaitsFile(const Call& c) { return c.ThenAcquires(kFiles); }
Word SignalsFile(const Call& c) { return c.Releases(kFiles)(); }
Word Locks(const Call& c) { return c.ThenAcquires(c.a[0], false); }
Word Unlocks(const Call& c) { return c.Releases(c.a[0])(); }
Word Meets(const Call& c) { return c.Releases(c.a[0]).ThenAcquires(c.a[0]); }
Word Waits(const Call& c) { return c.Releases(c.a[1]).ThenAcquires(c.a[1]); }
Word WaitsInLock(const Call& c) { return c.Releases(At(c.a[1])).ThenAcquires(At(c.a[1])); }

Word RunsOnce(const Call& call) {
  thread_local const Call* current;
  Call wrapped = *(current = &call);
  wrapped.a[1] = reinterpret_cast<Word>(+[] {
    const Call& once = *current;
    reinterpret_cast<void (*)()>(once.a[1])();
    Release(once.a[0]);
  });
  return wrapped.ThenAcquires(call.a[0]);
}

Word Creates(const Call& c) {
  int status = 0;
  Fork(c.a[2], [&] { return (status = c()) ? 0 : At(c.a[0]); });
  return status;
}

Word Joins(const Call& c) {
  int status = 0;
  Join(c.a[0], [&] { return !(status = c()); });
  return status;
}

// A std::thread is a pthread_t. It runs the third virtual function of the state that it is given.
Word CreatesObject(const Call& c) {
  Fork(At(At(At(c.a[1])) + 2 * sizeof(Word)), [&] { return c(), At(c.a[0]); });
  return 0;
}

Word JoinsObject(const Call& c) {
  Join(At(c.a[0]), [&] { return c(), true; });
  return 0;
}

constexpr std::pair<const char*, Word (*)(const Call&)> kWrappers[] = {
    // clang-format off
    {"memcpy", Copies}, {"memmove", Copies}, {"memset", Sets}, {"memcmp", Compares},
    {"fread", FillsItems}, {"fwrite", WritesItems}, {"qsort", FillsItems},
    {"strlen", ReadsText<0>}, {"puts", ReadsText<0>}, {"fputs", ReadsText<0>},
    {"strcpy", CopiesText}, {"stpcpy", CopiesText}, {"strncpy", PadsText}, {"strcmp", ComparesText},
    {"_ZStlsISt11char_traitsIcEERSt13basic_ostreamIcT_ES5_PKc", ReadsText<1>},
    {"_ZSt16__ostream_insertIcSt11char_traitsIcEERSt13basic_ostreamIT_T0_ES6_PKS3_l", Inserts},
    {"read", Receives}, {"pread", Receives}, {"recv", Receives}, {"_ZNSi4readEPcl", Receives},
    {"write", Sends}, {"pwrite", Sends}, {"send", Sends}, {"_ZNSo5writeEPKcl", Sends},
    {"poll", AwaitsFile}, {"select", AwaitsFile}, {"epoll_wait", AwaitsFile},
    {"eventfd_read", AwaitsFile}, {"eventfd_write", SignalsFile},
    {"pthread_mutex_lock", Locks}, {"pthread_mutex_trylock", Locks},
    {"pthread_mutex_timedlock", Locks}, {"pthread_mutex_clocklock", Locks},
    {"pthread_mutex_unlock", Unlocks},
    {"pthread_rwlock_rdlock", Locks}, {"pthread_rwlock_tryrdlock", Locks},
    {"pthread_rwlock_timedrdlock", Locks}, {"pthread_rwlock_clockrdlock", Locks},
    {"pthread_rwlock_wrlock", Locks}, {"pthread_rwlock_trywrlock", Locks},
    {"pthread_rwlock_timedwrlock", Locks}, {"pthread_rwlock_clockwrlock", Locks},
    {"pthread_rwlock_unlock", Unlocks},
    {"pthread_spin_lock", Locks}, {"pthread_spin_trylock", Locks}, {"pthread_spin_unlock", Unlocks},
    {"sem_wait", Locks}, {"sem_trywait", Locks}, {"sem_timedwait", Locks}, {"sem_clockwait", Locks},
    {"sem_post", Unlocks},
    {"pthread_cond_wait", Waits}, {"pthread_cond_timedwait", Waits},
    {"pthread_cond_clockwait", Waits},
    {"_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE", WaitsInLock},
    {"pthread_barrier_wait", Meets}, {"pthread_once", RunsOnce},
    {"__cxa_guard_acquire", Locks}, {"__cxa_guard_release", Unlocks},
    {"pthread_create", Creates}, {"pthread_join", Joins}, {"pthread_tryjoin_np", Joins},
    {"pthread_timedjoin_np", Joins}, {"_ZNSt6thread4joinEv", JoinsObject},
    {"_ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE",
     CreatesObject},
    // clang-format on
};

// In a pointer to a member such as std::thread::join, an odd address would mean a virtual function.
template <size_t kIndex>
[[gnu::aligned(2)]] Word Wrap(Word a, Word b, Word c, Word d, Word e, Word f) {
  static void* const real = dlsym(RTLD_DEFAULT, kWrappers[kIndex].first);
  return kWrappers[kIndex].second(
      {reinterpret_cast<decltype(Call::real)>(real), {a, b, c, d, e, f}, CALLER});
}

// With a precision, a string need not end, so only its first byte is known to be read.
int Print(FILE* file, const char* format, va_list arguments, Word caller) {
  std::array<int, 32> types;
  const size_t count =
      std::min(parse_printf_format(format, types.size(), types.data()), types.size());
  va_list rest;
  va_copy(rest, arguments);
  for (size_t i = 0; i < count; ++i) {
    if (types[i] == (PA_DOUBLE | PA_FLAG_LONG_DOUBLE)) {
      va_arg(rest, long double);
    } else if ((types[i] & ~PA_FLAG_MASK) == PA_DOUBLE) {
      va_arg(rest, double);
    } else if (const Word word = va_arg(rest, Word); types[i] == PA_STRING) {
      OnAccess({word, strchr(format, '.') ? 1 : SizeOfText(word), false, false, caller});
    }
  }
  va_end(rest);
  return vfprintf(file, format, arguments);
}

int Printf(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const int result = Print(stdout, format, arguments, CALLER);
  va_end(arguments);
  return result;
}

int Fprintf(FILE* file, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const int result = Print(file, format, arguments, CALLER);
  va_end(arguments);
  return result;
}

template <size_t... kIndices>
Hooks MakeHooks(std::index_sequence<kIndices...>) {
  Hooks hooks;
  (Add(hooks, kWrappers[kIndices].first, Wrap<kIndices>), ...);
  Add(hooks, "printf", Printf);
  Add(hooks, "fprintf", Fprintf);
  AddSize<uint8_t>(hooks);
  AddSize<uint16_t>(hooks);
  AddSize<uint32_t>(hooks);
  AddSize<uint64_t>(hooks);
  AddSize<__uint128_t>(hooks);
  for (const std::string name : {"memcpy", "memmove", "memset"})
    hooks["__tsan_" + name] = hooks[name];
  for (const std::string name : {"init", "func_entry", "func_exit", "vptr_update", "vptr_read"})
    Add(hooks, "__tsan_" + name, Nothing);
  Add(hooks, "__tsan_atomic_signal_fence", Nothing);
  Add(hooks, "__tsan_atomic_thread_fence", Fence);
  Add(hooks, "__tsan_read_range", Range<false>);
  Add(hooks, "__tsan_write_range", Range<true>);
  return hooks;
}

// The address of the function that takes the place of `symbol`, or zero.
int64_t FindHook(std::string symbol) {
  static const Hooks hooks = MakeHooks(std::make_index_sequence<std::size(kWrappers)>());
  const auto it = hooks.find(symbol);
  return it == hooks.end() ? 0 : reinterpret_cast<int64_t>(it->second);
}

}  // namespace
}  // namespace sim::cpu

TVM_FFI_DLL_EXPORT_TYPED_FUNC(cpu_find_hook, sim::cpu::FindHook)
