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

void* NewSearch(bool reduces, bool warps_load_as_one) {
  return new TreeHandle(std::make_shared<search::Tree>(reduces, warps_load_as_one));
}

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
  List gaps, assumptions;
  for (const std::string& text : AsTree(search)->gaps) gaps.push_back(ffi::Bytes(text));
  for (const std::string& text : AsTree(search)->assumptions)
    assumptions.push_back(ffi::Bytes(text));
  return {gaps, assumptions};
}

// Whether the last execution was run with fewer edges than the model gives it. What it shows then
// counts only if its recording shows the same.
bool LacksEdges(void* search) { return AsTree(search)->lacks_edges; }

void KeepAllEdges(void* search) { AsTree(search)->Withdraw(search::kAcquiringUpdatesCommute); }

List MostBranches(void* search) {
  const auto [source, count] = AsTree(search)->MostBranches();
  return {ffi::Bytes(source), int64_t(count)};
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
TVM_FFI_DLL_EXPORT_TYPED_FUNC(lacks_edges, sim::LacksEdges)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(keep_all_edges, sim::KeepAllEdges)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(most_branches, sim::MostBranches)
