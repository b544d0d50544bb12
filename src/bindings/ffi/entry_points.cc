// C functions that call Python. They stand in for the functions of CUDA's libraries.
#include <tvm/ffi/function.h>

#include <array>
#include <atomic>
#include <utility>

namespace sim {
namespace {

namespace ffi = tvm::ffi;
using Word = int64_t;

constexpr size_t kCount = 512;
// They are never destroyed, since a library may call one while the process ends.
std::array<const ffi::Function*, kCount> handlers;
std::atomic<size_t> used;
// Libraries release their memory and modules while Python ends, and after. Those calls do nothing.
int (*python_is_running)();

[[gnu::noinline]] Word Call(size_t index, const std::array<Word, 14>& words) {
  if (!python_is_running()) return 0;
  return (*handlers[index])(reinterpret_cast<Word>(words.data())).cast<Word>();
}

// Each parameter of an emulated function travels in an integer register or in a word of the stack.
// The words past a function's last parameter belong to its caller, and Python ignores them.
template <size_t kIndex>
Word Enter(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k,
           Word l, Word m, Word n) {
  return Call(kIndex, {a, b, c, d, e, f, g, h, i, j, k, l, m, n});
}

template <size_t... kIndices>
constexpr auto EntryPoints(std::index_sequence<kIndices...>) {
  return std::array<decltype(&Enter<0>), sizeof...(kIndices)>{&Enter<kIndices>...};
}

// The address of a new C function, which gives `handler` the address of its arguments.
// `is_running` is the address of Py_IsInitialized.
Word NewEntryPoint(ffi::Function handler, Word is_running) {
  python_is_running = reinterpret_cast<int (*)()>(is_running);
  static constexpr auto kEntryPoints = EntryPoints(std::make_index_sequence<kCount>());
  const size_t index = used++;
  if (index >= kCount) {
    TVM_FFI_THROW(RuntimeError) << "a process can use at most " << kCount << " of CUDA's functions";
  }
  handlers[index] = new ffi::Function(std::move(handler));
  return reinterpret_cast<Word>(kEntryPoints[index]);
}

}  // namespace
}  // namespace sim

TVM_FFI_DLL_EXPORT_TYPED_FUNC(new_entry_point, sim::NewEntryPoint)
