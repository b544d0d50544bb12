// What a tcgen05.mma computes, from its modifiers and the bits of its descriptors.
#pragma once

#include <bitset>

#include "machine/warp.h"

namespace sim {

enum class MmaKind : uint8_t { kF16, kTF32, kF8F6F4, kI8, kMxF8F6F4, kMxF4, kMxF4NvF4 };

// What the instruction's text fixes.
struct MmaForm {
  MmaKind kind;
  int cta_group = 1;
  bool sparse = false;
  bool weight_stationary = false;
  bool a_in_tmem = false;
  bool shift_a = false;
  uint32_t scale_count = 0;  // The N of .scale_vec::NX. Zero with .block16 or .block32.
  uint32_t scale_block = 0;
  uint32_t d_shift = 0;  // scale-input-d.

  bool scaled() const { return kind >= MmaKind::kMxF8F6F4; }
  bool packs_nibbles() const { return kind >= MmaKind::kMxF4; }
};

// How the elements of A or B are stored.
struct MmaInput {
  Type type;
  bool negate;
  bool mn_major;
  uint32_t scale_id;
};

// The instruction descriptor.
struct MmaDescriptor {
  // Faults on a combination that the ISA does not allow.
  MmaDescriptor(const Agent& agent, const MmaForm& form, uint32_t bits);

  uint32_t m, n;
  uint32_t k;             // Of B. A sparse A stores half as many.
  uint32_t stored_k;      // Of A.
  uint32_t element_bits;  // Of an input's container.
  MmaInput a, b;
  Type d = Type::kF32;
  bool saturate = false;
  uint32_t selector = 0;  // Of the sparsity metadata.
  Type scale = Type::kUE8M0;
  uint32_t scale_count = 0;  // Per row of A and column of B.
};

// Which lanes of one CTA hold which part of D.
class DatapathLayout {
 public:
  DatapathLayout(const MmaForm& form, const MmaDescriptor& descriptor);

  uint32_t rows;     // That one CTA computes.
  uint32_t columns;  // That one lane holds.
  bool half;         // Whether only 16 lanes of each quarter are used.

  // Lanes count from that of D's address.
  bool Uses(uint32_t lane) const { return !half || lane % 32 < 16; }
  uint32_t Row(uint32_t lane) const { return half ? lane / 32 * 16 + lane % 16 : lane % rows; }
  uint32_t FirstColumn(uint32_t lane) const { return half ? 0 : lane / rows * columns; }
};

// The zero-column mask descriptor of .ws.
struct ZeroColumns {
  ZeroColumns() = default;
  ZeroColumns(const DatapathLayout& layout, uint64_t bits);

  std::bitset<256> mask;
  uint32_t shift = 0;  // The first column of B to use.
};

}  // namespace sim
