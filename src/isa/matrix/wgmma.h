// wgmma: what its multiply, its warpgroup and the checks on its registers share.
#pragma once

#include <span>

#include "isa/matrix/dot_product.h"
#include "machine/warp.h"

namespace sim {

struct Kernel;

// What the text of a wgmma.mma_async fixes. Its operands are D's registers, then A's registers or
// descriptor, B's descriptor, the sparsity metadata and the predicate that keeps D.
struct WgmmaForm {
  Arithmetic arithmetic;
  int n = 0, k = 0;  // A sparse A stores half of K.
  int d_registers = 0, a_registers = 0;
  bool sparse = false;
  int selector = 0;
  bool negate = false;
  bool transpose_a = false, transpose_b = false;

  bool operator==(const WgmmaForm&) const = default;
  std::span<const Operand> D(const Inst& inst) const { return {&inst.ops[0], size_t(d_registers)}; }
  // Empty if A is in shared memory.
  std::span<const Operand> A(const Inst& inst) const {
    return {&inst.ops[d_registers], size_t(a_registers)};
  }
};

// The bits of a wgmma.mma_async's `Inst::mode`.
enum WgmmaFlag : uint32_t {
  kJoinsChain = 1,        // It may complete together with the one before it.
  kReadsAccumulator = 2,  // An operand other than D is some wgmma's D.
};

// What the four warps of a warpgroup must agree on, for each wgmma instruction in turn.
struct WarpgroupStep {
  const Inst* inst;
  uint64_t a_descriptor = 0, b_descriptor = 0;
  bool keep_d = false;
};

// Faults unless the other warps of the warpgroup take the same step here, earlier or later.
void JoinWarpgroup(Warp& warp, const WarpgroupStep& step);

// How far a warp has come.
struct WgmmaProgress : Extension {
  uint32_t fences = 0;
  uint32_t commits = 0;
  uint32_t awaited = 0;  // The groups that its waits have covered.
  const Inst* last_wgmma = nullptr;
  uint32_t last_group = 0;          // Of `last_wgmma`, counted from one.
  bool waited_since_fence = false;  // Whether it has passed a wait since its last fence.
  bool touched_in_flight = false;   // Whether it has used a register before that one's wait.
};

// Checks the registers of a wgmma that `warp` issues, and holds them until its wait.
void ClaimRegisters(Warp& warp, const Inst& inst);

// Makes each instruction that names a wgmma's register, or a copy of one, check it first. One that
// names an accumulator then waits for the warp's backlog.
void WatchWgmmaRegisters(Kernel& kernel);

}  // namespace sim
