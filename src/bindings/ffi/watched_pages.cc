// Sees a native program's own accesses to pinned and managed memory, by protecting its pages.
#include <signal.h>
#include <sys/mman.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/function.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

namespace sim {
namespace {

namespace ffi = tvm::ffi;

// The handler runs only for an access by the program's own code, which holds neither this lock nor
// the allocator's.
struct Watch {
  std::mutex mutex;
  const uint64_t page_size = sysconf(_SC_PAGESIZE);
  // The protection of each page of each buffer, by the buffer's address.
  std::map<uint64_t, std::vector<uint8_t>> buffers;
  std::vector<int64_t> touches;  // An address, an instruction and whether it wrote, for each.
  struct sigaction previous;
};

Watch* watch;  // It is never destroyed, since the program may fault while the process ends.

uint64_t InstructionOf(const ucontext_t& context) {
#if defined(__x86_64__)
  return context.uc_mcontext.gregs[REG_RIP];
#else
  return context.uc_mcontext.pc;
#endif
}

// The first fault on a page lets reads through, so an access that faults again is a write.
void OnFault(int, siginfo_t* info, void* context) {
  const auto address = reinterpret_cast<uint64_t>(info->si_addr);
  const std::lock_guard lock(watch->mutex);
  auto buffer = watch->buffers.upper_bound(address);
  const bool follows_one = buffer != watch->buffers.begin();
  const uint64_t page = follows_one ? (address - (--buffer)->first) / watch->page_size : 0;
  if (!follows_one || page >= buffer->second.size()) {
    sigaction(SIGSEGV, &watch->previous, nullptr);  // The access is made again, and is fatal.
    return;
  }
  uint8_t& protection = buffer->second[page];
  if (protection & PROT_WRITE) return;  // Another thread has just lifted it.
  // Another thread may just have let reads through, so a write is the same thread's second fault.
  thread_local std::pair<uint64_t, uint64_t> last;
  const std::pair here{address, InstructionOf(*static_cast<ucontext_t*>(context))};
  const bool again = std::exchange(last, here) == here;
  if (protection == PROT_READ && !again) return;
  const bool write = protection == PROT_READ;
  protection = write ? PROT_READ | PROT_WRITE : PROT_READ;
  mprotect(reinterpret_cast<void*>(address - address % watch->page_size), watch->page_size,
           protection);
  watch->touches.insert(watch->touches.end(), {int64_t(address), int64_t(here.second), write});
}

// Adds a buffer that starts on a page. With a size of zero, it forgets one.
void AddBuffer(int64_t address, int64_t size) {
  static std::once_flag installed;
  std::call_once(installed, [] {
    watch = new Watch;
    struct sigaction action = {};
    action.sa_sigaction = OnFault;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &action, &watch->previous);
  });
  const std::lock_guard lock(watch->mutex);
  const uint64_t pages = (size + watch->page_size - 1) / watch->page_size;
  watch->buffers[address].assign(pages, PROT_READ | PROT_WRITE);
  if (!pages) watch->buffers.erase(address);
}

// Watches the pages that hold a range of the buffer at `address`, or stops doing so.
void WatchRange(int64_t address, int64_t offset, int64_t size, bool on) {
  const std::lock_guard lock(watch->mutex);
  const uint64_t first = offset / watch->page_size;
  const uint64_t count = (offset + size - 1) / watch->page_size + 1 - first;
  const uint8_t protection = on ? PROT_NONE : PROT_READ | PROT_WRITE;
  std::fill_n(watch->buffers.at(address).begin() + first, count, protection);
  mprotect(reinterpret_cast<void*>(address + first * watch->page_size), count * watch->page_size,
           protection);
}

ffi::Array<int64_t> TakeTouches() {
  const std::lock_guard lock(watch->mutex);
  const std::vector<int64_t> taken = std::exchange(watch->touches, {});
  return {taken.begin(), taken.end()};
}

}  // namespace
}  // namespace sim

TVM_FFI_DLL_EXPORT_TYPED_FUNC(add_watched_buffer, sim::AddBuffer)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(watch_range, sim::WatchRange)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(take_touches, sim::TakeTouches)
