// One warp's product of fragments, with N = 8: an mma.sync, or a part of a wmma.mma.
#pragma once

#include "isa/matrix/fragments.h"

namespace sim {

class Decoder;

struct WarpProduct {
  static constexpr int kN = 8, kMaxM = 16;

  // How the instructions that ptxas picks divide K.
  enum class Steps : uint8_t {
    kOne,
    kHalves,     // The first half, then the second.
    kBytePairs,  // Each register's lower pair of 8-bit floats, then its upper, and then a plain
                 // add.
  };

  Arithmetic arithmetic;
  int m = 0, k = 0;
  bool sparse = false;
  Steps steps = Steps::kOne;
  int rounding = 0;  // Of f64, for `fesetround`.

  int stored_k() const { return sparse ? k / 2 : k; }
  int a_registers() const { return FragmentRegisters(arithmetic.a, m * stored_k()); }
  int b_registers() const { return FragmentRegisters(arithmetic.b, k * kN); }
  int d_registers() const { return FragmentRegisters(arithmetic.d, m * kN); }
  Type register_type() const { return arithmetic.d.type == Type::kF64 ? Type::kB64 : Type::kB32; }

  // Takes the modifiers that depend on the types: saturation, rounding and the bit operation.
  void TakeOptions(Decoder& d);

  // The M rows of A as stored, and the 8 columns of B. Not for f64.
  void LoadFactors(const Warp& warp, const Operand* a_regs, const Operand* b_regs, float* a,
                   float* b) const;
  // Adds A times B to `d`, which is as `GatherAccumulators` gives it. Not for f64.
  void MultiplyAdd(const Warp& warp, const Operand* a_regs, const Operand* b_regs,
                   const Sparsity* sparsity, uint32_t* d) const;
  // For f64. `regs` has those of D, A, B and C.
  void MultiplyDoubles(const Warp& warp, const Operand* regs) const;
};

}  // namespace sim
