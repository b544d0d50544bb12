#include "isa/matrix/mma.h"

#include "isa/matrix/mma_math.h"

namespace sim {
namespace {

// A scale's address may repeat its ID in the top two bits.
constexpr uint32_t kAddressBits = 0x3FFFFFFF;

}  // namespace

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

std::unique_ptr<uint8_t[]> Mma::ReadTile(const Cta& cta, const SharedTile& tile) const {
  auto bytes = std::make_unique_for_overwrite<uint8_t[]>(tile.bytes());
  tile.Read(agent(), cta, bytes.get());
  return bytes;
}

// Rows come in `groups` of 32, one column for each. A row's scales are consecutive bytes from `id`
// on; those past the fourth continue in the next set of columns.
void Mma::ReadScales(Cta& cta, TmemAddress address, uint32_t id, uint32_t lane, uint32_t group,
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

// Appends the scales of A for `lane`, and at the start of a quarter those of B.
void Mma::ReadScales(Cta& cta, uint32_t lane, MmaProduct::Part& part) const {
  const auto append = [&](std::vector<float>& scales, uint32_t rows) {
    scales.resize(scales.size() + rows * shape_.scale_count);
    return &scales[scales.size() - rows * shape_.scale_count];
  };
  if (const uint32_t n = layout_.columns; lane % 32 == 0) {
    float* scales = append(part.scales_b, n);
    for (uint32_t j = 0; j < n; ++j) {
      ReadScales(cta, scale_b_, shape_.b.scale_id, lane + j % 32, j / 32, (n + 31) / 32, scales + j,
                 n);
    }
  }
  ReadScales(cta, scale_a_, shape_.a.scale_id, lane, layout_.Row(lane) / 32, 4,
             append(part.scales_a, 1), 1);
}

uint64_t Mma::ReadMetadata(Cta& cta, uint32_t lane) const {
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
  const uint32_t stored = MmaProduct::StoredPerCode(form_);
  for (uint32_t i = 0; i < shape_.stored_k / stored; ++i) {
    const uint32_t code = codes >> 4 * i & 15;
    if (stored == 1 ? code != 0b0100 && code != 0b1110 : (code & 3) == code >> 2) {
      Fail(
          agent(), "mma-metadata",
          Str("the sparsity metadata for TMEM lane ", lane, " holds the invalid code ", Hex{code}));
    }
  }
  return codes;
}

void Mma::ReadRows(int member, MmaProduct::Part& part) const {
  Cta& cta = *group_.ctas[member];
  const TmemColumns d(agent(), cta, d_.column, layout_.columns, TmemColumns::kLater);
  const uint32_t a_bytes = shape_.stored_k * shape_.element_bits / 8;
  part.a = form_.a_in_tmem ? std::make_unique_for_overwrite<uint8_t[]>(kTmemLanes * a_bytes)
                           : ReadTile(cta, a_tile_);
  part.rows.reserve(kTmemLanes);
  for (uint32_t lane = d_.lane; lane < kTmemLanes; ++lane) {
    const uint32_t place = lane - d_.lane;
    if (!layout_.Uses(place) || disabled_lanes_[4 * member + lane / 32] >> lane % 32 & 1) continue;
    if (form_.a_in_tmem) {
      TmemColumns(agent(), cta, a_.column, a_bytes / 4)
          .Read(lane, &part.a[part.rows.size() * a_bytes]);
    }
    const uint64_t metadata = form_.sparse ? ReadMetadata(cta, lane) : 0;
    if (form_.scaled()) ReadScales(cta, lane, part);
    const AccessKind kind = accumulate_ ? AccessKind::kReduce : AccessKind::kWrite;
    part.rows.push_back({d.UpdateLater(lane, kind), place, metadata});
  }
  if (form_.shift_a) ShiftLanesDown(agent(), cta, a_.column);
}

void Mma::Complete() {
  auto product = std::make_unique<MmaProduct>(form_, shape_, layout_, zero_columns_,
                                              b_tile_.bytes(), accumulate_);
  for (int member = 0; member < group_.size; ++member) {
    product->parts[member].b = ReadTile(*group_.ctas[member], b_tile_);
  }
  for (int member = 0; member < group_.size; ++member) ReadRows(member, product->parts[member]);
  Tmem::AddToBacklog(group_, d_.column, layout_.columns, std::move(product),
                     shape_.m * shape_.n * shape_.stored_k);
}

}  // namespace sim
