// One tcgen05.mma, from its issue to its result.
#pragma once

#include <array>

#include "isa/matrix/mma_descriptor.h"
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
  static constexpr uint32_t kMaxK = 128, kMaxN = 256, kMaxScales = 6;
  struct Scratch;

  TmemAddress TakeAddress(MmaOperand operand, const char* name, uint32_t lane) const;
  SharedTile Locate(MmaOperand operand, const MmaInput& input, uint32_t first, uint32_t rows,
                    uint32_t k) const;
  void ReadTile(const Cta& cta, const SharedTile& tile, const MmaInput& input, Scratch& s) const;
  void LoadB(Scratch& s) const;
  void LoadSharedA(const Cta& cta, Scratch& s) const;
  void LoadTmemA(Cta& cta, uint32_t lane, float* row) const;
  void LoadScales(Cta& cta, TmemAddress address, uint32_t id, uint32_t lane, uint32_t group,
                  uint32_t groups, float* scales, uint32_t pitch) const;
  void SelectRowsOfB(Cta& cta, uint32_t lane, const float* b, const float** rows) const;
  void ScaledProduct(Cta& cta, uint32_t lane, const float* a, const float* const* b,
                     Scratch& s) const;
  void WriteRow(const TmemColumns& d, uint32_t lane, const float* sums) const;
  void Compute(int member, Scratch& s) const;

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
