#include "isa/matrix/mma_descriptor.h"

#include <optional>

#include "machine/report.h"

namespace sim {
namespace {

std::optional<Type> InputType(MmaKind kind, uint32_t code) {
  using enum Type;
  static constexpr std::optional<Type> kHalves[8] = {kF16, kBF16}, kSingles[8] = {{}, {}, kTF32},
                                       kFloats[8] = {kE4M3, kE5M2, {}, kE2M3, kE3M2, kE2M1},
                                       kIntegers[8] = {kU8, kS8}, kNibbles[8] = {{}, kE2M1};
  static constexpr const std::optional<Type>* kByKind[] = {kHalves, kSingles, kFloats, kIntegers,
                                                           kFloats, kNibbles, kNibbles};
  return kByKind[static_cast<int>(kind)][code];
}

std::optional<Type> OutputType(MmaKind kind, Type input, uint32_t code) {
  if (kind == MmaKind::kI8) return code == 2 ? std::optional(Type::kS32) : std::nullopt;
  if (code == 0 && (input == Type::kF16 || kind == MmaKind::kF8F6F4)) return Type::kF16;
  return code == 1 ? std::optional(Type::kF32) : std::nullopt;
}

bool IsValidShape(const MmaForm& form, const MmaDescriptor& d) {
  if (form.weight_stationary) {
    return (d.m == 32 || d.m == 64 || d.m == 128) &&
           (d.n == 64 || d.n == 128 || (d.n == 256 && !form.sparse));
  }
  uint32_t group = form.cta_group, step = 8 * group;
  bool half_allowed = !form.scaled() || (group == 2 && !form.sparse);
  if (form.kind == MmaKind::kI8 && (group == 2 || d.n > 32)) step *= 2;
  if (d.b.mn_major && d.element_bits == 8) step = 16 * group;
  return (d.m == 128 * group || (d.m == 64 * group && half_allowed)) && d.n >= step && d.n <= 256 &&
         d.n % step == 0;
}

}  // namespace

MmaDescriptor::MmaDescriptor(const Agent& agent, const MmaForm& form, uint32_t bits) {
  auto field = [&](int low, int width) -> uint32_t { return bits >> low & LowBits(width); };
  auto require = [&](bool holds, const auto&... rule) {
    if (holds) return;
    Fail(agent, "mma-descriptor", Str("in instruction descriptor ", Hex{bits}, ", ", rule...));
  };
  auto input = [&](const char* name, int index, int scale_id_bit) {
    uint32_t code = field(7 + 3 * index, form.packs_nibbles() ? 3 - index : 3);
    auto type = InputType(form.kind, code);
    require(type.has_value(), "type code ", code, " of ", name, " is not one of this kind");
    return MmaInput{*type, field(13 + index, 1) != 0, field(15 + index, 1) != 0,
                    form.scaled() ? field(scale_id_bit, 2) : 0};
  };
  uint32_t reserved = form.packs_nibbles()        ? 0x0701804B
                      : form.scaled()             ? 0x8700004B
                      : form.kind == MmaKind::kI8 ? 0x20806040
                                                  : 0x20800048;
  // Bit 12 is the version of the sparsity format. CuTe DSL sets it in dense MMAs too.
  if (form.packs_nibbles() && form.sparse) reserved |= 1 << 12;
  require(!(bits & reserved), "the bits ", Hex{bits & reserved}, " must be zero for this kind");
  require(field(2, 1) == form.sparse, "the sparsity bit must be set for .sp, and only for it");
  a = input("A", 0, 29);
  b = input("B", 1, 4);
  require(form.kind != MmaKind::kF16 || a.type == b.type, "A and B must have the same type");
  require(!form.a_in_tmem || !a.mn_major, "an A in TMEM cannot be transposed");

  element_bits = form.packs_nibbles() ? 4 : form.kind <= MmaKind::kTF32 ? Bits(a.type) : 8;
  stored_k = form.packs_nibbles() && field(31, 1) ? 96 : 256 / element_bits;
  k = form.sparse ? 2 * stored_k : stored_k;
  require(k != 192, "a sparse MMA cannot have K = 96");
  m = field(24, 5) << 4;
  n = field(17, 6) << 3;
  require(IsValidShape(form, *this), "M = ", m, " and N = ", n, " is not a shape of this MMA");
  require(!form.shift_a || m >= 128, ".ashift needs M = 128 or 256");

  if (form.scaled()) {
    scale = field(23, 1) ? Type::kUE8M0 : Type::kUE4M3;
    scale_count = form.scale_block ? stored_k / form.scale_block : form.scale_count;
    require(stored_k != 96 || form.scale_block, "K = 96 needs .block16 or .block32");
    require(scale == Type::kUE8M0 || stored_k / scale_count == 16,
            "ue4m3 scales need blocks of 16");
    uint32_t step = scale_count & -scale_count;
    require(a.scale_id % step == 0 && b.scale_id % step == 0, "with ", scale_count,
            " scales per row, a scale ID must be a multiple of ", step);
    return;
  }
  auto output = OutputType(form.kind, a.type, field(4, 2));
  require(output.has_value(), "type code ", field(4, 2), " of D does not go with these inputs");
  d = *output;
  saturate = field(3, 1);
  selector = form.sparse ? field(0, 2) : 0;
  require(selector == 0 || element_bits > 8, "the sparsity selector must be 0 for this kind");
  require(selector < 2, "sparsity selector ", selector, " is not modelled");
}

DatapathLayout::DatapathLayout(const MmaForm& form, const MmaDescriptor& descriptor)
    : rows(descriptor.m / form.cta_group),
      half(rows == 64 && !form.weight_stationary && (form.cta_group == 1 || form.sparse)) {
  columns = half ? descriptor.n : descriptor.n * rows / 128;
}

ZeroColumns::ZeroColumns(const DatapathLayout& layout, uint64_t bits) : shift(bits >> 56 & 63) {
  if (!(bits >> 39 & 1)) return;
  uint32_t zeroed = (bits >> 40 & 0xFF) + 1, used = (bits >> 48 & 0xFF) + 1;
  for (uint32_t part = 0; part < 128 / layout.rows; ++part) {
    uint32_t phase = (bits >> 8 * part & 0xFF) + (bits >> (32 + part) & 1 ? 0 : zeroed);
    for (uint32_t i = 0; i < layout.columns; ++i) {
      mask[part * layout.columns + i] = (phase + i) % (zeroed + used) < zeroed;
    }
  }
}

}  // namespace sim
