// How the matrices of mma.sync and wgmma are spread over a warp's registers.
//
// Each group of four lanes holds one row of every eight, and each register a run of its columns.
#pragma once

#include "isa/matrix/dot_product.h"
#include "machine/warp.h"

namespace sim {

// The registers that a warp needs for `count` elements.
int FragmentRegisters(const Element& element, int count);

// Packs `rows` rows of A, or columns of B, each of `bytes`. Successive registers take the groups of
// eight rows in turn. `word` is the size of a register.
void GatherFactor(const Warp& warp, const Operand* regs, int rows, int bytes, uint8_t* to,
                  int word = 4);

// Where a warp's operands lie. Unlike the warp, it may be used on any thread.
class OperandRows {
 public:
  OperandRows(const Warp& warp)
      : banks_{warp.Row<uint8_t>(Operand{.bank = Operand::kRegisters}),
               warp.Row<uint8_t>(Operand{.bank = Operand::kConstants})} {}
  uint8_t* Of(const Operand& op) const { return banks_[op.bank] + op.offset; }

 private:
  uint8_t* banks_[2];
};

// Accumulators, as `rows` rows of `n` words with one element in each.
void GatherAccumulators(OperandRows warp, const Operand* regs, const Element& element, int rows,
                        int n, uint32_t* to);
void ScatterAccumulators(OperandRows warp, const Operand* regs, const Element& element, int rows,
                         int n, const uint32_t* from);

// Which rows of B the stored elements of a sparse A multiply.
class Sparsity {
 public:
  static constexpr int kRows = 16, kMaxStored = Factor::kPitch;

  // Takes the metadata operand, and returns the selector that follows it.
  static int TakeOperands(Decoder& d, const Element& a, int k);

  // Faults on an invalid code, and with `ordered` on indices that fall.
  Sparsity(const Agent& agent, const Operand& metadata, int selector, const Element& a, int k,
           bool ordered);

  const uint8_t* RowsOfB(int row) const { return rows_[row]; }

 private:
  uint8_t rows_[kRows][kMaxStored];
};

}  // namespace sim
