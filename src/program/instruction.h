// A kernel after decoding: instructions that the inner loop runs without looking at text again.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/finding.h"
#include "base/types.h"
#include "program/traits.h"

namespace sim {

class Warp;
struct Inst;

// Executes `inst` for `lanes`, the active lanes whose guard holds. `lanes` is never empty.
using Handler = void (*)(Warp& warp, const Inst& inst, Mask lanes);

// A register or a constant. Either is a row with one value per lane: 32 words if it has up to 32
// bits, 32 double words if 64, and two such rows, low half first, if 128. A predicate is a `Mask`.
struct Operand {
  enum Bank : uint8_t { kRegisters, kConstants };
  uint32_t offset = 0;  // In bytes, into the bank.
  uint32_t reg = 0;     // Which virtual register, for the passes that follow decoding.
  Bank bank = kConstants;
  uint8_t bits = 1;
  bool negated = false;  // `!p`.
  bool written = false;
  bool is_address = false;
  int64_t displacement = 0;  // Of an address, `[base + displacement]`.
};

// Where an instruction came from, for messages.
struct Origin {
  std::string opcode;  // With its modifiers. Only messages read it; see `Traits`.
  int ptx_line = 0;
  std::string_view file;  // The user's source, from `.loc`. Empty if the PTX does not say.
  int line = 0;
};

// The fields down to `traits.role` share a cache line, and are all that most arithmetic reads.
struct alignas(64) Inst {
  Handler exec = nullptr;
  std::vector<Operand> ops;  // In the order that the decoder took them.
  // The `offset` of each of the first operands, with its `bank` in the lowest bit.
  std::array<uint32_t, 5> rows{};
  uint32_t mode = 0;  // The family's to use. `Decoder::Attach` holds anything larger.
  bool guarded = false;
  bool repeats_poll = false;  // The backward branch of a polling loop.
  bool synchronizes = false;  // Its order against other threads' can matter where nothing races.
  Traits traits;
  Type type = Type::kB32;
  Space space = Space::kGeneric;
  Order order;
  Operand guard;
  uint64_t form = 0;          // Equal for instructions with one opcode and the same modifiers.
  Handler wrapped = nullptr;  // Its own handler, if a pass has put a check in `exec`.
  std::shared_ptr<const void> attached;
  const Origin* origin = nullptr;

  template <class T>
  const T& Attached() const {
    return *static_cast<const T*>(attached.get());
  }
};

// "kernel.py:12", or "PTX line 80" when the source is not known.
std::string Where(const Inst& inst);

// A finding at `inst`, with the user's line if the PTX gives it.
Finding MakeFinding(const Inst& inst, std::string kind, Fields fields);

}  // namespace sim
