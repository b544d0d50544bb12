#include "machine/machine.h"

#include <algorithm>

namespace sim {
Machine::Machine(const MachineConfig& config, Strategy& strategy)
    : config(config), strategy(&strategy) {}

uint64_t Machine::Now() const { return (probe ? probe->first_step() : steps) + idle_ns; }

void Machine::CheckMemoryLimit(uint64_t bytes, std::string_view what) const {
  const uint64_t held = memory.owned_bytes() + observers.bytes();
  if (bytes <= config.max_memory && held <= config.max_memory - bytes) return;
  Reject("memory-limit", Str(what, " would take ", bytes, " bytes, beside ", memory.owned_bytes(),
                             " in buffers and ", observers.bytes(),
                             " for race detection; the simulator may use ", config.max_memory));
}

bool Machine::FirstReport(std::string_view kind, const Inst& inst, bool is_idiom) {
  const Origin& origin = *inst.origin;
  if (origin.file.empty()) return reported_.emplace(&inst, 0, RuleOf(kind), is_idiom).second;
  return reported_.emplace(origin.file.data(), origin.line, RuleOf(kind), is_idiom).second;
}

void Machine::AddNote(Finding note) {
  const bool known = std::ranges::any_of(findings, [&](const Finding& other) {
    return other.kind == note.kind && other.fields == note.fields;
  });
  if (!known) findings.push_back(std::move(note));
}

}  // namespace sim
