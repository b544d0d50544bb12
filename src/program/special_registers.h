// %tid, %ctaid, %clock and their relatives.
#pragma once

#include <optional>

#include "program/instruction.h"

namespace sim {

struct SpecialRegister {
  uint64_t (*value)(const Warp& warp, int lane, uint64_t argument);
  uint64_t argument = 0;
  uint8_t bits = 32;
  // For a clock, which is read anew each time: the handler of an instruction that has the register
  // attached, and stores it in its one operand. The others never change.
  Handler read = nullptr;
};

// Defined with the instructions, since the values come from the machine.
std::optional<SpecialRegister> FindSpecialRegister(std::string_view name);

}  // namespace sim
