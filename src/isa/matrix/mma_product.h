// The arithmetic of one tcgen05.mma, on copies of its operands.
#pragma once

#include <vector>

#include "isa/matrix/mma_descriptor.h"
#include "machine/backlog.h"

namespace sim {

class MmaProduct : public Backlog::Task {
 public:
  static constexpr uint32_t kMaxK = 128, kMaxN = 256, kMaxScales = 6;

  // What one lane of TMEM computes.
  struct Row {
    uint32_t* d;
    uint32_t place;     // Its lane, counted from that of D's address.
    uint64_t metadata;  // Of a sparse A. Its codes are valid.
  };

  // What one CTA supplies.
  struct Part {
    std::unique_ptr<uint8_t[]> b;  // In the order of shared memory.
    std::unique_ptr<uint8_t[]> a;  // Likewise, or from TMEM one for each of `rows`.
    std::vector<Row> rows;
    std::vector<float> scales_a;  // For each of `rows`, each block along K.
    std::vector<float> scales_b;  // For each quarter of the lanes, each block, each column.
  };

  // `b_bytes` is the size of each part's B.
  MmaProduct(const MmaForm& form, const MmaDescriptor& shape, const DatapathLayout& layout,
             const ZeroColumns& zero_columns, size_t b_bytes, bool accumulate)
      : form_(form),
        shape_(shape),
        layout_(layout),
        zero_columns_(zero_columns),
        b_bytes_(b_bytes),
        accumulate_(accumulate) {}

  // Each 4-bit code of the metadata picks two of four places. A tf32 element fills two, and a place
  // holds two e2m1.
  static uint32_t StoredPerCode(const MmaForm& form) {
    return form.kind == MmaKind::kTF32 ? 1 : form.packs_nibbles() ? 4 : 2;
  }

  void Run() const override;

  Part parts[2];

 private:
  struct Scratch;

  void WidenTile(const uint8_t* bytes, size_t size, const MmaInput& input, Scratch& s,
                 float* to) const;
  void LoadB(Scratch& s) const;
  void LoadA(const Part& part, Scratch& s) const;
  void SelectRowsOfB(uint64_t codes, const float* b, const float** rows) const;
  void ScaledProduct(const float* a, const float* const* b, const float* scales_a,
                     const float* scales_b, float* sums) const;
  void WriteRow(const float* sums, uint32_t* cells) const;
  void Compute(const Part& part, Scratch& s) const;

  const MmaForm& form_;
  MmaDescriptor shape_;
  DatapathLayout layout_;
  ZeroColumns zero_columns_;
  size_t b_bytes_;
  bool accumulate_;
};

}  // namespace sim
