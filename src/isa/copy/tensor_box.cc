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
  return (map.last_in_box[0] + 1) * (map.padded() ? 8 : map.bits()) / 8;
}

void RoundToTF32(uint8_t* bytes, size_t size) {
  for (size_t at = 0; at < size; at += 4) {
    Store<uint32_t>(bytes + at, EncodeFloat(Type::kTF32, Load<float>(bytes + at)));
  }
}

}  // namespace

void TensorBox::Validate(const Agent& agent, size_t rank) const {
  auto require = [&](bool holds, const auto&... rule) {
    if (!holds) Fail(agent, "tensor-map", Str(rule...));
  };
  require(map.last_axis < TensorMap::kMaxRank && map.element <= TensorMap::kB6Padded &&
              map.interleave <= 2 && map.swizzle <= 4 && map.atomicity <= 3 &&
              map.fill_with_nan <= 1 && map.address != 0,
          Describe(map_ref_), " does not hold a tensor map");
  if (map.interleave || map.swizzle == 4 || (map.swizzle == 3 && map.atomicity == 2)) {
    Fail(agent, "unsupported",
         Str(map.interleave     ? "an interleaved tensor map"
             : map.swizzle == 4 ? "the 96-byte swizzle"
                                : "the swizzle with an 8-byte flip",
             " is not modelled"));
  }
  require(map.last_axis + 1u == rank, "the map has ", map.last_axis + 1, " dimensions, not ", rank);
  uint32_t align = map.padded() ? 32 : 16;
  require(map.address % align == 0, "the tensor's address is not a multiple of ", align);
  uint64_t bytes = std::max(RowWidth(map), SwizzleOf(map).span);
  for (size_t axis = 0; axis < rank; ++axis) {
    require(map.skips[axis] < 8, "dimension ", axis, " needs a traversal stride of 1 to 8");
    if (axis == 0) continue;
    require(map.stride(axis) % align == 0, "the stride of dimension ", axis, ", ", map.stride(axis),
            " bytes, is not a multiple of ", align);
    bytes *= map.last_in_box[axis] / (map.skips[axis] + 1) + 1;
  }
  require(bytes <= kMaxBoxBytes, "a box of ", bytes, " bytes does not fit in shared memory");
  require((map.last_in_box[0] + 1) * (map.padded() ? 8 : map.bits()) % 128 == 0,
          "a row of the box is not a multiple of 16 bytes");
  require(!map.swizzle || RowWidth(map) <= SwizzleOf(map).span, "a row of the box, ", RowWidth(map),
          " bytes, is wider than the swizzle");
}

TensorBox::TensorBox(const Agent& agent, uint64_t map_address, std::span<const int32_t> coordinates,
                     bool four_rows)
    : map_ref_(Resolve(agent, Space::kGeneric, map_address, TensorMap::kSize, TensorMap::kAlign)) {
  if (map_ref_.space != Space::kGlobal && map_ref_.space != Space::kParam) {
    Fail(agent, "tensor-map", Str("a tensor map cannot be used from ", Describe(map_ref_)),
         "keep it in a __grid_constant__ parameter, or in global or constant memory");
  }
  Peek(map_ref_, &map, sizeof map);
  size_t rank = four_rows ? 2 : coordinates.size();
  Validate(agent, rank);
  row_bytes_ = (map.last_in_box[0] + 1) * map.bits() / 8;
  int32_t unit = map.padded() ? 128 : 128 / map.bits();
  if (coordinates[0] % unit) {
    Fail(agent, "misaligned-access",
         Str("the innermost coordinate, ", coordinates[0], ", is not a multiple of ", unit));
  }
  int64_t index[TensorMap::kMaxRank];
  std::ranges::copy(coordinates, index);
  if (four_rows) {
    if (map.last_in_box[1]) Fail(agent, "tensor-map", "this mode needs a box of one row");
    for (int32_t row : coordinates.subspan(1)) {
      index[1] = row;
      AddRow(agent, index);
    }
    return;
  }
  for (size_t axis = 0; axis < rank;) {
    AddRow(agent, index);
    for (axis = 1; axis < rank; ++axis) {
      index[axis] += map.skips[axis] + 1;
      if (index[axis] - coordinates[axis] <= map.last_in_box[axis]) break;
      index[axis] = coordinates[axis];
    }
  }
}

void TensorBox::AddRow(const Agent& agent, const int64_t* index) {
  uint32_t at = rows_++ * row_bytes_;
  uint64_t address = map.address;
  for (uint32_t axis = 1; axis <= map.last_axis; ++axis) {
    if (index[axis] < 0 || index[axis] > map.last_index[axis]) return;
    address += index[axis] * map.stride(axis);
  }
  int64_t first = std::max<int64_t>(index[0], 0), bits = map.bits();
  int64_t last = std::min<int64_t>(index[0] + map.last_in_box[0], map.last_index[0]);
  if (first > last) return;
  auto size = static_cast<uint32_t>(((last + 1 - first) * bits + 7) / 8);
  runs.push_back({Resolve(agent, Space::kGlobal, address + first * bits / 8, size, 1),
                  static_cast<uint32_t>(at + (first - index[0]) * bits / 8), size});
}

SharedTile TensorBox::Tile(const Agent& agent, const Ref& start) const {
  if (start.address % kTileAlign) {
    Fail(agent, "misaligned-access",
         Str("a box must start on a multiple of ", kTileAlign, " bytes, not at ", Describe(start)));
  }
  Swizzle swizzle = SwizzleOf(map);
  // Under a swizzle, each row takes a whole span however narrow it is.
  uint32_t width = RowWidth(map), pitch = std::max(width, swizzle.span);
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
  for (size_t at = 0; map.fill_with_nan && at < box.size(); at += 2) Store(&box[at], kFillNaN);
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
  TensorMap unused;
  Read(agent, map_ref_, &unused, sizeof map, {.proxy = Proxy::kTensorMap});
}

}  // namespace sim
