// The exhaustive search, for Python. It outlives the machines, one for each execution.
#include "bindings/ffi/system.h"
#include "search/execution.h"

namespace sim {
namespace {

using TreeHandle = std::shared_ptr<search::Tree>;
TreeHandle& AsTree(void* handle) { return *static_cast<TreeHandle*>(handle); }

void Attach(TreeHandle tree, void* machine) {
  System& system = AsSystem(machine);
  search::Attach(std::move(tree), system.machine, system.scheduler);
}

void* NewSearch(bool reduces) { return new TreeHandle(std::make_shared<search::Tree>(reduces)); }

void FreeSearch(void* search) { delete &AsTree(search); }

void AttachSearch(void* search, void* machine) { Attach(AsTree(search), machine); }

bool Backtrack(void* search) { return AsTree(search)->Backtrack(); }

ffi::Bytes Recording(void* search) {
  const std::vector<uint8_t> bytes = AsTree(search)->Recording();
  return std::string(bytes.begin(), bytes.end());
}

void Replay(void* machine, ffi::Bytes recording) {
  const std::span bytes(reinterpret_cast<const uint8_t*>(recording.data()), recording.size());
  Attach(std::make_shared<search::Tree>(bytes), machine);
}

// Why it may have missed an execution, and what it has assumed.
List SearchNotes(void* search) {
  List doubts, assumptions;
  for (const std::string& text : AsTree(search)->doubts) doubts.push_back(ffi::Bytes(text));
  for (const std::string& text : AsTree(search)->assumptions)
    assumptions.push_back(ffi::Bytes(text));
  return {doubts, assumptions};
}

}  // namespace
}  // namespace sim

TVM_FFI_DLL_EXPORT_TYPED_FUNC(new_search, sim::NewSearch)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(free_search, sim::FreeSearch)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(attach_search, sim::AttachSearch)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(backtrack, sim::Backtrack)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(recording, sim::Recording)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(replay, sim::Replay)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(search_notes, sim::SearchNotes)
