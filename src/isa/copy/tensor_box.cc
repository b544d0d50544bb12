#include "isa/copy/tensor_box.h"

#include <algorithm>

#include "base/numeric.h"

namespace sim {
namespace {

constexpr uint32_t kMaxBoxBytes = 256 << 10;
constexpr uint32_t kTileAlign = 128;
constexpr uint16_t kFillNaN = 0x7FF7;  // Repeated through elements of any width.

Swizzle SwizzleOf(const TensorMap& map) {
  uint32_t atom = map.swizzle != 3 || map.atomicity == 0 ? 16 : map.atomicity == 1 ? 32 : 64;
  return {kChunk << map.swizzle, atom};
}

// The bytes of a row in shared memory.
uint32_t RowWidth(const TensorMap& map) {
  return map.row_items() * (map.padded() ? 8 : map.item_bits()) / 8;
}

// Under a swizzle, a row that is not interleaved takes a whole span however narrow it is.
uint32_t RowPitch(const TensorMap& map) {
  return map.interleave ? RowWidth(map) : std::max(RowWidth(map), SwizzleOf(map).span);
}

// The name of a feature of `map` that is not modelled, or null.
const char* Unmodelled(const TensorMap& map) {
  if (map.swizzle == 4) return "the 96-byte swizzle";
  if (map.swizzle == 3 && map.atomicity == 2) return "the swizzle with an 8-byte flip";
  return map.interleave && map.padded() ? "an interleaved tensor of padded elements" : nullptr;
}

void RoundToTF32(uint8_t* bytes, size_t size) {
  for (size_t at = 0; at < size; at += 4) {
    Store<uint32_t>(bytes + at, EncodeFloat(Type::kTF32, Load<float>(bytes + at)));
  }
}

}  // namespace

void TensorBox::Validate(const Agent& agent, const BoxOperands& operands) const {
  auto require = [&](bool holds, const auto&... rule) {
    if (!holds) Fail(agent, "tensor-map", Str(rule...));
  };
  if (map.last_axis >= TensorMap::kMaxRank || map.element > TensorMap::kB6Padded ||
      map.interleave > 2 || map.swizzle > 4 || !map.address) {
    Fail(agent, "tensor-map", Str(Describe(map_ref_), " does not hold a tensor map"));
  }
  if (const char* feature = Unmodelled(map)) {
    Fail(agent, "unsupported", Str(feature, " is not modelled"));
  }
  require(operands.sm >= 100 || (map.element < TensorMap::kB4 && SwizzleOf(map).atom == kChunk),
          "packed elements and swizzle atoms of over 16 bytes need sm_100, not sm_", operands.sm);
  require(map.is_im2col == (operands.mode == TensorMode::kIm2col), "the map was encoded for the ",
          map.is_im2col ? "im2col" : "tiled", " mode");
  const size_t rank = operands.mode == TensorMode::kFourRows ? 2 : operands.coordinates.size();
  require(map.last_axis + 1u == rank, "the map has ", map.last_axis + 1, " dimensions, not ", rank);
  require(!map.interleave || rank >= 3, "an interleaved tensor needs at least 3 dimensions");
  require(map.interleave != 2 || map.swizzle == 1, "32-byte slices need the 32-byte swizzle");
  require(map.interleave || !map.skips[0], "the innermost traversal stride must be 1, not ",
          map.skips[0] + 1);
  const uint32_t align = map.padded() || map.interleave == 2 ? 32 : 16;
  require(map.address % align == 0, "the tensor's address is not a multiple of ", align);
  uint64_t bytes = RowPitch(map) * (map.is_im2col ? map.pixels : 1);
  for (size_t axis = 0; axis < rank; ++axis) {
    if (axis != map.channel_axis() && !map.is_im2col) {
      bytes *= map.last_in_box[axis] / (map.skips[axis] + 1) + 1;
    }
    if (axis == 0) continue;
    require(map.strides[axis] % align == 0, "the stride of dimension ", axis, ", ",
            map.strides[axis], " bytes, is not a multiple of ", align);
  }
  require(bytes <= kMaxBoxBytes, "a box of ", bytes, " bytes does not fit in shared memory");
  require((map.last_in_box[0] + 1) * (map.padded() ? 8 : map.bits()) % 128 == 0,
          "a row of the box is not a multiple of 16 bytes");
  require(!map.swizzle || RowWidth(map) <= SwizzleOf(map).span, "a row of the box, ", RowWidth(map),
          " bytes, is wider than the swizzle");
  require(!map.fill || IsFloat(map.type()), "only a tensor of floats can be filled with NaN");
  require(map.element != TensorMap::kB4 || map.last_index[0] % 2,
          "4-bit elements need an even innermost size");
  require(!map.padded() || (map.last_in_box[0] == 127 && map.last_index[0] % 128 == 127),
          "padded elements need an innermost box size of 128 and a size that is a multiple of it");
}

TensorBox::TensorBox(const Agent& agent, const BoxOperands& operands)
    : map_ref_(Resolve(agent, Space::kGeneric, operands.map_address, TensorMap::kSize,
                       TensorMap::kAlign)) {
  if (map_ref_.space != Space::kGlobal && map_ref_.space != Space::kParam) {
    Fail(agent, "tensor-map/space", Str("a tensor map cannot be used from ", Describe(map_ref_)));
  }
  uint8_t bytes[TensorMap::kUsedBytes];
  Peek(map_ref_, bytes, sizeof bytes);
  map = TensorMap::Decode(bytes);
  Validate(agent, operands);
  row_bytes_ = map.row_items() * map.item_bits() / 8;
  const std::span<const int32_t> start = operands.coordinates;
  const int32_t unit = map.interleave ? 1 : map.padded() ? 128 : 128 / map.bits();
  if (start[0] % unit) {
    Fail(agent, "misaligned-access",
         Str("the innermost coordinate, ", start[0], ", is not a multiple of ", unit));
  }
  if (operands.mode == TensorMode::kTile) {
    AddTile(agent, start);
  } else if (operands.mode == TensorMode::kIm2col) {
    AddPixels(agent, operands);
  } else {
    if (map.last_in_box[1]) Fail(agent, "tensor-map", "this mode needs a box of one row");
    for (int32_t row : start.subspan(1)) {
      const int64_t index[TensorMap::kMaxRank] = {start[0], row};
      AddRow(agent, index);
    }
  }
}

void TensorBox::AddTile(const Agent& agent, std::span<const int32_t> start) {
  int64_t index[TensorMap::kMaxRank];
  std::ranges::copy(start, index);
  for (size_t axis = 0; axis < start.size();) {
    AddRow(agent, index);
    for (axis = 0; axis < start.size(); ++axis) {
      if (axis == map.channel_axis()) continue;
      index[axis] += map.skips[axis] + 1;
      if (index[axis] - start[axis] <= map.last_in_box[axis]) break;
      index[axis] = start[axis];
    }
  }
}

// The filter's base walks the bounding box along W, then H, then D, and on into the next image.
// Each row is the pixel at the instruction's offsets from it.
void TensorBox::AddPixels(const Agent& agent, const BoxOperands& operands) {
  const uint32_t spatial = map.last_axis - 1, w_axis = map.interleave ? 0 : 1;
  int64_t index[TensorMap::kMaxRank], first[TensorMap::kMaxRank]{}, last[TensorMap::kMaxRank]{};
  std::ranges::copy(operands.coordinates, index);
  for (uint32_t i = 0, axis = w_axis; i < spatial; ++i, ++axis) {
    first[axis] = map.lower[i];
    last[axis] = int64_t{map.last_index[axis]} + map.upper[i];
    if (index[axis] < first[axis] || index[axis] > last[axis]) {
      Fail(agent, "out-of-bounds",
           Str("coordinate ", axis, ", ", index[axis], ", is outside the bounding box, ",
               first[axis], " to ", last[axis]));
    }
    const uint32_t offset = operands.offsets.empty() ? 0 : operands.offsets[i];
    if (const uint64_t most = LowBits(16 / spatial); offset > most) {
      Fail(agent, "out-of-bounds",
           Str("with ", spatial + 2, " dimensions an im2col offset is at most ", most, ", not ",
               offset));
    }
    index[axis] += offset;
    first[axis] += offset;
    last[axis] += offset;
  }
  while (rows_ < map.pixels) {
    AddRow(agent, index);
    uint32_t axis = w_axis;
    for (; axis < w_axis + spatial; ++axis) {
      index[axis] += map.skips[axis] + 1;
      if (index[axis] <= last[axis]) break;
      index[axis] = first[axis];
    }
    if (axis == w_axis + spatial) index[map.last_axis] += map.skips[map.last_axis] + 1;
  }
}

void TensorBox::AddRow(const Agent& agent, const int64_t* index) {
  uint32_t at = rows_++ * row_bytes_;
  uint64_t address = map.address;
  for (uint32_t axis = 1; axis <= map.last_axis; ++axis) {
    if (index[axis] < 0 || index[axis] > map.last_index[axis]) return;
    address += index[axis] * map.strides[axis];
  }
  int64_t first = std::max<int64_t>(index[0], 0), bits = map.item_bits();
  int64_t last = std::min<int64_t>(index[0] + map.row_items() - 1, map.last_index[0]);
  if (first > last) return;
  auto size = static_cast<uint32_t>(((last + 1 - first) * bits + 7) / 8);
  runs.push_back({Resolve(agent, Space::kGlobal, address + first * bits / 8, size, 1),
                  static_cast<uint32_t>(at + (first - index[0]) * bits / 8), size});
}

Swizzle TensorBox::swizzle() const { return SwizzleOf(map); }

SharedTile TensorBox::Tile(const Agent& agent, const Ref& start) const {
  if (start.address % kTileAlign) {
    Fail(agent, "misaligned-access",
         Str("a box must start on a multiple of ", kTileAlign, " bytes, not at ", Describe(start)));
  }
  Swizzle swizzle = SwizzleOf(map);
  uint32_t width = RowWidth(map), pitch = RowPitch(map);
  // A box smaller than the pattern is usually one part of a larger tile.
  if (rows_ * pitch >= swizzle.period()) swizzle.CheckStart(agent, start.address);
  SharedTile tile;
  tile.chunks.reserve(rows_ * width / kChunk);
  for (uint32_t row = 0; row < rows_; ++row) {
    for (uint32_t at = 0; at < width; at += kChunk) {
      tile.chunks.push_back(swizzle(start.address + row * pitch + at));
    }
  }
  return tile;
}

std::vector<uint8_t> TensorBox::Fetch(const Agent& agent) const {
  std::vector<uint8_t> box(bytes());
  for (size_t at = 0; map.fill && at < box.size(); at += 2) Store(&box[at], kFillNaN);
  bool rounds = map.element == TensorMap::kTF32 || map.element == TensorMap::kTF32Flush;
  for (const Run& run : runs) {
    Read(agent, run.global, &box[run.at], run.size, kAsyncProxy);
    if (rounds) RoundToTF32(&box[run.at], run.size);
  }
  if (!map.padded()) return box;
  uint32_t used = 2 * map.bits();
  std::vector<uint8_t> padded(box.size() / used * kChunk, kPoison);
  for (size_t i = 0; i * used < box.size(); ++i) {
    std::memcpy(&padded[i * kChunk], &box[i * used], used);
  }
  return padded;
}

void TensorBox::Pack(std::vector<uint8_t>& bytes) const {
  if (map.element != TensorMap::kB6Padded) return;
  for (size_t i = 0; 4 * i < bytes.size(); ++i) {
    uint32_t packed = 0;
    for (int j = 0; j < 4; ++j) packed |= (bytes[4 * i + j] & 63) << 6 * j;
    std::memcpy(&bytes[3 * i], &packed, 3);
  }
}

void TensorBox::DeclareMapRead(const Agent& agent) const {
  uint8_t unused[TensorMap::kUsedBytes];
  Read(agent, map_ref_, unused, sizeof unused, {.proxy = Proxy::kTensorMap});
}

}  // namespace sim
