// %tid, %ctaid, %clock and their relatives.
#pragma once

#include <optional>

#include "core/warp.h"

namespace sim {

struct SpecialRegister {
  uint64_t (*value)(const Warp& warp, int lane, uint64_t argument);
  uint64_t argument = 0;
  uint8_t bits = 32;
  bool is_clock = false;  // Read anew each time. The others never change.
};

std::optional<SpecialRegister> FindSpecialRegister(std::string_view name);

}  // namespace sim
