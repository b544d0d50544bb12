#include "isa/matrix/mma.h"

#include <algorithm>

#include "isa/matrix/mma_math.h"

namespace sim {
namespace {

// A scale's address may repeat its ID in the top two bits.
constexpr uint32_t kAddressBits = 0x3FFFFFFF;

// The bits of an element that is narrower than the byte that holds it; otherwise zero.
unsigned PaddedBits(const MmaForm& form, Type type) {
  if (form.packs_nibbles()) return 0;
  return type == Type::kE2M1 ? 4 : type == Type::kE2M3 || type == Type::kE3M2 ? 6 : 0;
}

void Negate(float* values, size_t count) {
  for (size_t i = 0; i < count; ++i) values[i] = -values[i];
}

}  // namespace

struct alignas(64) Mma::Scratch {
  // Room for an N-major B that .ws reads from a later column.
  static constexpr uint32_t kElements = kMaxK * (kMaxN + 64);
  float tile[kElements];  // In the order of shared memory.
  float a[kTmemLanes * kMaxK];
  float b[kMaxK * kMaxN];  // K rows of N.
  float scales_b[kMaxScales * kMaxN];
  float sums[kMaxN];
  uint8_t bytes[kElements];
};

Mma::Mma(Warp& warp, int lane, const Inst& inst)
    : AsyncOp(warp, Bit(lane), inst),
      form_(inst.Attached<MmaForm>()),
      group_(agent(), form_.cta_group),
      shape_(agent(), form_, warp.Get(inst.ops[kMmaDescriptor], lane)),
      layout_(form_, shape_),
      zero_columns_(layout_, warp.Get(inst.ops[kMmaZeroColumns], lane)),
      accumulate_(warp.Pred(inst.ops[kMmaAccumulate]) & Bit(lane)) {
  bool upper = layout_.half && TmemAddress(warp.Address(inst.ops[kMmaD], lane)).lane == 16;
  d_ = TakeAddress(kMmaD, "D", upper ? 16 : 0);
  pipeline =
      warp.Address(inst.ops[kMmaD], lane) << 32 | shape_.m << 20 | shape_.n << 8 | int(form_.kind);
  if (form_.a_in_tmem) {
    a_ = TakeAddress(kMmaA, "A", d_.lane);
  } else {
    a_tile_ = Locate(kMmaA, shape_.a, 0, layout_.rows, shape_.stored_k);
  }
  b_tile_ = Locate(kMmaB, shape_.b, zero_columns_.shift, shape_.n / group_.size, shape_.k);
  if (form_.sparse) metadata_ = TakeAddress(kMmaMetadata, "the metadata", d_.lane);
  scale_a_ = TakeAddress(kMmaScaleA, "A's scales", 0);
  scale_b_ = TakeAddress(kMmaScaleB, "B's scales", 0);
  for (int i = 0; i < 8; ++i) disabled_lanes_[i] = warp.Get(inst.ops[kMmaDisabledLanes + i], lane);
}

TmemAddress Mma::TakeAddress(MmaOperand operand, const char* name, uint32_t lane) const {
  TmemAddress address(warp.Address(inst.ops[operand], FirstLane(lanes)) & kAddressBits);
  if (address.lane != lane) {
    Fail(agent(), "tmem-lane",
         Str(name, " must start at TMEM lane ", lane, ", not ", address.lane));
  }
  return address;
}

// The chunks that hold `rows` rows of A or columns of B, from `first` on.
SharedTile Mma::Locate(MmaOperand operand, const MmaInput& input, uint32_t first, uint32_t rows,
                       uint32_t k) const {
  MatrixDescriptor descriptor(agent(), warp.Get(inst.ops[operand], FirstLane(lanes)));
  uint32_t per_chunk = 8 * kChunk / shape_.element_bits;
  if (!input.mn_major) return descriptor.KMajor(agent(), first, rows, k / per_chunk);
  if (descriptor.has_wide_atoms() != (input.type == Type::kTF32)) {
    Fail(agent(), "mma-descriptor",
         "a transposed operand takes the swizzle with 32-byte atoms if it is tf32, and only then");
  }
  return descriptor.MNMajor(k, (first + rows + per_chunk - 1) / per_chunk);
}

void Mma::ReadTile(const Cta& cta, const SharedTile& tile, const MmaInput& input,
                   Scratch& s) const {
  tile.Read(agent(), cta, s.bytes);
  if (unsigned bits = PaddedBits(form_, input.type)) {
    for (size_t at = 0; at < tile.bytes(); at += kChunk) SpreadChunk(s.bytes + at, bits);
  }
  size_t count = tile.bytes() * 8 / shape_.element_bits;
  Widen(input.type, shape_.element_bits, s.bytes, count, s.tile);
  if (input.negate) Negate(s.tile, count);
}

// Each CTA of a pair supplies half of the columns to both.
void Mma::LoadB(Scratch& s) const {
  uint32_t k = shape_.k, n = shape_.n, share = n / group_.size;
  for (int member = 0; member < group_.size; ++member) {
    ReadTile(*group_.ctas[member], b_tile_, shape_.b, s);
    float* to = s.b + member * share;
    if (!shape_.b.mn_major) {
      Transpose(s.tile, share, k, to, n);
      continue;
    }
    size_t pitch = b_tile_.bytes() * 8 / shape_.element_bits / k;
    for (uint32_t i = 0; i < k; ++i) {
      std::copy_n(s.tile + i * pitch + zero_columns_.shift, share, to + i * n);
    }
  }
  if (zero_columns_.mask.none()) return;
  for (uint32_t i = 0; i < k * n; ++i) {
    if (zero_columns_.mask[i % n]) s.b[i] = 0;
  }
}

void Mma::LoadSharedA(const Cta& cta, Scratch& s) const {
  ReadTile(cta, a_tile_, shape_.a, s);
  if (shape_.a.mn_major) {
    Transpose(s.tile, shape_.stored_k, layout_.rows, s.a, shape_.stored_k);
  } else {
    std::copy_n(s.tile, layout_.rows * shape_.stored_k, s.a);
  }
}

void Mma::LoadTmemA(Cta& cta, uint32_t lane, float* row) const {
  uint8_t bytes[3 * kChunk];
  uint32_t size = shape_.stored_k * shape_.element_bits / 8;
  TmemColumns columns(agent(), cta, a_.column, size / 4);
  columns.Read(lane, bytes);
  if (unsigned shift = ContainerShift(PaddedBits(form_, shape_.a.type))) {
    for (uint32_t i = 0; i < size; ++i) bytes[i] >>= shift;
  }
  Widen(shape_.a.type, shape_.element_bits, bytes, shape_.stored_k, row);
  if (shape_.a.negate) Negate(row, shape_.stored_k);
}

// Rows come in `groups` of 32, one column for each. A row's scales are consecutive bytes from `id`
// on; those past the fourth continue in the next set of columns.
void Mma::LoadScales(Cta& cta, TmemAddress address, uint32_t id, uint32_t lane, uint32_t group,
                     uint32_t groups, float* scales, uint32_t pitch) const {
  const float* values = ByteValues(shape_.scale);
  uint32_t word = 0;
  for (uint32_t i = 0, byte = id; i < shape_.scale_count; ++i, ++byte) {
    if (i == 0 || byte % 4 == 0) {
      uint32_t column = address.column + group + byte / 4 * AlignUp(groups, 4);
      TmemColumns(agent(), cta, column, 1).Read(lane, &word);
    }
    scales[i * pitch] = values[word >> byte % 4 * 8 & 0xFF];
  }
}

// For each stored element of a sparse row, the row of `b` that it multiplies.
void Mma::SelectRowsOfB(Cta& cta, uint32_t lane, const float* b, const float** rows) const {
  bool wide = shape_.element_bits > 8;
  TmemColumns columns(agent(), cta, metadata_.column + shape_.selector, wide ? 1 : 2);
  uint64_t codes;
  if (wide) {
    // Lanes l and l + 8 hold the first and the second half of both of their rows.
    auto half = [&](uint32_t from) {
      uint32_t word;
      columns.Read(from, &word);
      return word >> (lane & 8) * 2 & 0xFFFF;
    };
    codes = half(lane & ~8u) | half(lane | 8) << 16;
  } else {
    columns.Read(lane, &codes);
  }
  // Each 4-bit code picks two of four places. A tf32 element fills two, and a place holds two e2m1.
  bool tf32 = form_.kind == MmaKind::kTF32;
  uint32_t stored = tf32 ? 1 : form_.packs_nibbles() ? 4 : 2;
  for (uint32_t at = 0; at < shape_.stored_k; at += stored, codes >>= 4) {
    uint32_t code = codes & 15, places[2] = {code & 3, code >> 2};
    if (tf32 ? code != 0b0100 && code != 0b1110 : places[0] == places[1]) {
      Fail(
          agent(), "mma-metadata",
          Str("the sparsity metadata for TMEM lane ", lane, " holds the invalid code ", Hex{code}));
    }
    for (uint32_t i = 0; i < stored; ++i) {
      uint32_t offset = tf32 ? places[0] / 2 : stored == 2 ? places[i] : places[i / 2] * 2 + i % 2;
      rows[at + i] = b + (2 * at + offset) * shape_.n;
    }
  }
}

void Mma::ScaledProduct(Cta& cta, uint32_t lane, const float* a, const float* const* b,
                        Scratch& s) const {
  uint32_t n = layout_.columns, block = shape_.stored_k / shape_.scale_count;
  if (lane % 32 == 0) {
    for (uint32_t j = 0; j < n; ++j) {
      LoadScales(cta, scale_b_, shape_.b.scale_id, lane + j % 32, j / 32, (n + 31) / 32,
                 s.scales_b + j, n);
    }
  }
  float scales_a[kMaxScales];
  LoadScales(cta, scale_a_, shape_.a.scale_id, lane, layout_.Row(lane) / 32, 4, scales_a, 1);
  double totals[kMaxN];
  std::fill_n(totals, n, 0);
  for (uint32_t i = 0; i < shape_.scale_count; ++i) {
    RowProduct(a + i * block, b + i * block, block, n, s.sums);
    for (uint32_t j = 0; j < n; ++j) {
      totals[j] += double{s.sums[j]} * scales_a[i] * s.scales_b[i * n + j];
    }
  }
  std::copy_n(totals, n, s.sums);
}

void Mma::WriteRow(const TmemColumns& d, uint32_t lane, const float* sums) const {
  d.Update(lane, accumulate_ ? AccessKind::kReduce : AccessKind::kWrite, [&](uint32_t* cells) {
    if (shape_.d != Type::kS32) {
      float factor = accumulate_ ? 1.0f / (1 << form_.d_shift) : 0;
      return Accumulate(shape_.d, sums, factor, layout_.columns, cells);
    }
    // A sum of 8-bit products stays below 2^24, so the float is exact.
    for (uint32_t j = 0; j < layout_.columns; ++j) {
      int64_t total = static_cast<int64_t>(sums[j]) + (accumulate_ ? SignExtend(cells[j], 32) : 0);
      cells[j] = shape_.saturate ? std::clamp<int64_t>(total, INT32_MIN, INT32_MAX) : total;
    }
  });
}

void Mma::Compute(int member, Scratch& s) const {
  Cta& cta = *group_.ctas[member];
  TmemColumns d(agent(), cta, d_.column, layout_.columns);
  if (!form_.a_in_tmem) LoadSharedA(cta, s);
  const float* b_rows[kMaxK];
  for (uint32_t lane = d_.lane; lane < kTmemLanes; ++lane) {
    uint32_t place = lane - d_.lane;
    if (!layout_.Uses(place)) continue;
    const float* b = s.b + layout_.FirstColumn(place);
    if (place % 32 == 0) {
      for (uint32_t i = 0; i < shape_.stored_k; ++i) b_rows[i] = b + i * shape_.n;
    }
    if (disabled_lanes_[4 * member + lane / 32] >> lane % 32 & 1) continue;
    float* a = s.a + layout_.Row(place) * shape_.stored_k;
    if (form_.a_in_tmem) LoadTmemA(cta, lane, a);
    if (form_.sparse) SelectRowsOfB(cta, lane, b, b_rows);
    if (form_.scaled()) {
      ScaledProduct(cta, lane, a, b_rows, s);
    } else {
      RowProduct(a, b_rows, shape_.stored_k, layout_.columns, s.sums);
    }
    WriteRow(d, lane, s.sums);
  }
  if (form_.shift_a) ShiftLanesDown(agent(), cta, a_.column);
}

void Mma::Complete() {
  static thread_local const auto scratch = std::make_unique<Scratch>();
  LoadB(*scratch);
  for (int member = 0; member < group_.size; ++member) Compute(member, *scratch);
}

}  // namespace sim
