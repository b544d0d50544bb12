#include "analysis/lanes/arguments.h"

#include <algorithm>

#include "machine/memory.h"

namespace sim {
namespace {

std::optional<uint64_t> ConstantAddress(ThreadConstants& constants, const Operand& op) {
  const auto row = constants.ValueOf(op);
  if (!row || std::ranges::count(*row, (*row)[0]) != kWarpSize) return std::nullopt;
  return (*row)[0] + op.displacement;
}

// Whether `load` reads a function's argument. Those lie in local memory, outside its variables.
bool LoadsArgument(const Kernel& kernel, ThreadConstants& constants, const Inst& load) {
  if (load.traits.role != Role::kLoad || load.space != Space::kLocal || load.ops.size() != 2)
    return false;
  const auto address = ConstantAddress(constants, load.ops[1]);
  return address && std::ranges::none_of(kernel.local_addresses, [&](const auto& use) {
           return *address - use.second.offset < use.second.variable->size;
         });
}

}  // namespace

bool StoresToCallersVariable(const Kernel& kernel, ThreadConstants& constants, const Inst& inst) {
  if (inst.traits.role != Role::kStore || inst.space != Space::kGeneric) return false;
  const Inst* load = constants.DefinitionOf(inst.ops[0]);
  if (!load || !LoadsArgument(kernel, constants, *load)) return false;
  const uint64_t argument = *ConstantAddress(constants, load->ops[1]);
  bool is_passed = false;
  for (const Inst& store : kernel.code) {
    if (store.traits.role != Role::kStore || store.space != Space::kLocal) continue;
    const auto address = ConstantAddress(constants, store.ops[0]);
    const uint64_t most_bytes = sizeof argument * (store.ops.size() - 1);
    if (store.ops.size() == 2 ? address != argument : !address || argument - *address >= most_bytes)
      continue;
    const auto pointer =
        store.ops.size() == 2 ? ConstantAddress(constants, store.ops[1]) : std::nullopt;
    if (!pointer || *pointer - kLocalWindow >= kWindowSize) return false;
    is_passed = true;
  }
  return is_passed;
}

}  // namespace sim
