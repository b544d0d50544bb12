// One tcgen05.mma, from its issue until it has read its operands.
#pragma once

#include <array>

#include "isa/matrix/mma_product.h"
#include "isa/shared_tile.h"
#include "machine/tmem.h"

namespace sim {

// The operands of the instruction, in the order of `Inst::ops`. Absent ones are zero.
enum MmaOperand {
  kMmaD,
  kMmaA,
  kMmaB,
  kMmaMetadata,
  kMmaDescriptor,
  kMmaScaleA,
  kMmaScaleB,
  kMmaDisabledLanes,  // Eight words.
  kMmaAccumulate = kMmaDisabledLanes + 8,
  kMmaZeroColumns,
};

// As on hardware, each lane of TMEM computes its own part of one row, and finds its part of A, the
// metadata and the scales in its own quarter.
class Mma : public AsyncOp {
 public:
  Mma(Warp& warp, int lane, const Inst& inst);
  void Complete() override;

 private:
  TmemAddress TakeAddress(MmaOperand operand, const char* name, uint32_t lane) const;
  SharedTile Locate(MmaOperand operand, const MmaInput& input, uint32_t first, uint32_t rows,
                    uint32_t k) const;
  std::unique_ptr<uint8_t[]> ReadTile(const Cta& cta, const SharedTile& tile) const;
  void ReadScales(Cta& cta, TmemAddress address, uint32_t id, uint32_t lane, uint32_t group,
                  uint32_t groups, float* scales, uint32_t pitch) const;
  void ReadScales(Cta& cta, uint32_t lane, MmaProduct::Part& part) const;
  uint64_t ReadMetadata(Cta& cta, uint32_t lane) const;
  void ReadRows(int member, MmaProduct::Part& part) const;

  const MmaForm& form_;
  CtaGroup group_;
  MmaDescriptor shape_;
  DatapathLayout layout_;
  ZeroColumns zero_columns_;
  TmemAddress d_, a_, metadata_, scale_a_, scale_b_;
  SharedTile a_tile_, b_tile_;
  std::array<uint32_t, 8> disabled_lanes_;
  bool accumulate_;
};

}  // namespace sim
