#include "machine/machine.h"

namespace sim {
Machine::Machine(const MachineConfig& config, Strategy& strategy)
    : config(config), strategy(&strategy) {}

uint64_t Machine::Now() const { return (probe ? probe->first_step() : steps) + idle_ns; }

void Machine::CheckMemoryLimit(uint64_t bytes, std::string_view what) const {
  const uint64_t held = memory.owned_bytes() + observers.bytes();
  if (bytes <= config.max_memory && held <= config.max_memory - bytes) return;
  Reject(
      "memory-limit",
      Str(what, " would take ", bytes, " bytes, beside ", memory.owned_bytes(), " in buffers and ",
          observers.bytes(), " for race detection; the simulator may use ", config.max_memory),
      "raise max_memory, lower resident_ctas, pass detect=False, or shrink the problem");
}

bool Machine::FirstReport(const std::string& rule, const Inst& inst, bool downgraded) {
  const Origin& origin = *inst.origin;
  if (origin.file.empty()) return reported_.emplace(&inst, 0, rule, downgraded).second;
  return reported_.emplace(origin.file.data(), origin.line, rule, downgraded).second;
}

}  // namespace sim
