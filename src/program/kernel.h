// A kernel that is ready to launch: its code, with every call inlined, and its layout in memory.
#pragma once

#include <deque>
#include <unordered_map>

#include "program/instruction.h"
#include "ptx/syntax.h"

namespace sim {

struct Polling;

// A variable's place in its state space.
struct Placement {
  const ptx::Variable* variable;
  uint32_t offset;
};

// A register whose value is fixed when its warp starts: a special register, or an address that
// depends on the CTA or the GPU.
struct Preset {
  enum Kind : uint8_t { kSpecial, kSharedAddress, kGlobalAddress };
  Operand operand;
  Kind kind;
  uint64_t (*special)(const Warp& warp, int lane, uint64_t argument);
  uint64_t argument;  // For `special`, or else the variable's offset or index.
  uint64_t addend;
};

// A virtual register. From instruction `first` to `last`, no other one uses its row.
struct Register {
  Operand operand;
  uint32_t first = UINT32_MAX, last = 0;
  bool pinned = false;  // Asynchronous work uses it, so it never shares its row.
};

struct Kernel {
  std::shared_ptr<const ptx::Module> module;
  const ptx::Function* function = nullptr;

  std::vector<Inst> code;
  std::deque<Origin> origins;
  std::vector<std::vector<uint32_t>> targets;  // Of each branch, by its `Inst::mode`.
  std::vector<uint32_t> branches;              // The index in `code` of each branch, likewise.

  std::shared_ptr<const Polling> polling;  // See program/polling/loops.h.

  std::vector<Register> registers;  // By `Operand::reg`.
  std::vector<Preset> presets;
  std::vector<uint8_t> constants;
  uint32_t register_bytes = 0;

  std::vector<Placement> parameters, shared;  // In rising order. Dynamic shared memory is last.
  // Each instruction that names a .local variable, by its index in `code`.
  std::vector<std::pair<uint32_t, Placement>> local_addresses;
  uint32_t parameter_bytes = 0;
  uint32_t local_bytes = 0;
  uint32_t dynamic_shared_start = 0;

  std::string_view name() const { return function->name; }
  const ptx::Attributes& attributes() const { return function->attributes; }
};

// Decodes the kernel `name` of `module`. Throws a `Fault` for the first thing that it refuses.
std::shared_ptr<const Kernel> Link(std::shared_ptr<const ptx::Module> module,
                                   std::string_view name);

// The bytes in one row of an operand that has `bits` bits.
constexpr uint32_t RowBytes(unsigned bits) {
  return bits == 1 ? sizeof(Mask) : kWarpSize * (bits <= 32 ? 4 : bits / 8);
}

// Whether it has targets: a bra or a brx, or the call or the ret of an inlined function.
inline bool Jumps(const Kernel& kernel, const Inst& inst) {
  return inst.mode < kernel.branches.size() && &kernel.code[kernel.branches[inst.mode]] == &inst;
}

// Where an instruction lies in the control flow.
struct Position {
  uint32_t block = 0;                  // Numbers the runs of code that are entered only at the top.
  uint32_t loop_first = 0, loop_last;  // The extent of the overlapping loops around it, or itself.
};

std::vector<Position> Positions(const Kernel& kernel);

// Gives each virtual register a row, and shares rows between those whose lifetimes do not overlap.
// Compilers emit thousands of them, which would otherwise not fit in the host's caches.
void AllocateRegisters(Kernel& kernel);

}  // namespace sim
