// Vocabulary that every part of the simulator shares: lane masks, bit casts and message building.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

namespace sim {

constexpr int kWarpSize = 32;

// Every byte that nothing wrote holds this. It reads as NaN in each float format that has one.
constexpr uint8_t kPoison = 0xFF;

// One bit per lane of a warp.
using Mask = uint32_t;
constexpr Mask kAllLanes = ~Mask{0};

constexpr Mask Bit(int lane) { return Mask{1} << lane; }
// `std::has_single_bit` calls a library function, unless the compiler may count bits.
constexpr bool IsOneLane(Mask lanes) { return lanes && !(lanes & (lanes - 1)); }
constexpr int FirstLane(Mask lanes) { return std::countr_zero(lanes); }
constexpr uint64_t LowBits(unsigned n) { return n >= 64 ? ~uint64_t{0} : (uint64_t{1} << n) - 1; }
constexpr uint64_t AlignUp(uint64_t x, uint64_t align) { return (x + align - 1) / align * align; }
constexpr int64_t SignExtend(uint64_t x, unsigned bits) {
  return static_cast<int64_t>(x << (64 - bits)) >> (64 - bits);
}

// `for (int lane : Lanes(mask))` visits the set bits in rising order.
struct Lanes {
  Mask rest;
  explicit Lanes(Mask lanes) : rest(lanes) {}
  Lanes begin() const { return *this; }
  Lanes end() const { return Lanes(0); }
  int operator*() const { return FirstLane(rest); }
  void operator++() { rest &= rest - 1; }
  bool operator!=(Lanes other) const { return rest != other.rest; }
};

// `Bit(lane)` as a table, which a loop over lanes can vectorize on any CPU.
constexpr std::array<Mask, kWarpSize> kLaneBits = [] {
  std::array<Mask, kWarpSize> bits{};
  for (int lane = 0; lane < kWarpSize; ++lane) bits[lane] = Bit(lane);
  return bits;
}();

// The lanes for which `holds(lane)`, as one vectorized loop.
template <class Predicate>
[[gnu::always_inline]] inline Mask LanesWhere(Predicate holds) {
  Mask lanes = 0;
#pragma GCC unroll 1
  for (int lane = 0; lane < kWarpSize; ++lane) lanes |= kLaneBits[lane] & -Mask(holds(lane));
  return lanes;
}

template <class T>
T Load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void Store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Asks the host's cache for the lines that hold `size` bytes.
inline void Prefetch(const void* start, size_t size) {
  const auto address = reinterpret_cast<uintptr_t>(start);
  for (uintptr_t line = address & -64; line < address + size; line += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(line));
}

struct Dim3 {
  uint32_t x = 1, y = 1, z = 1;
  uint64_t Count() const { return uint64_t{x} * y * z; }
  // The coordinates of the `index`-th point, x fastest.
  Dim3 At(uint64_t index) const {
    return {uint32_t(index % x), uint32_t(index / x % y), uint32_t(index / x / y)};
  }
  uint32_t operator[](int axis) const { return axis == 0 ? x : axis == 1 ? y : z; }
  bool operator==(const Dim3&) const = default;
};

struct Hex {
  uint64_t value;
};

void Append(std::string& out, std::string_view text);
void Append(std::string& out, Hex number);
void Append(std::string& out, Dim3 dim);
void AppendInteger(std::string& out, uint64_t bits, bool is_signed);
template <class T>
  requires std::is_integral_v<T>
void Append(std::string& out, T number) {
  AppendInteger(out, static_cast<uint64_t>(number), std::is_signed_v<T>);
}

// Joins text, integers, `Hex` and `Dim3` into a message.
template <class... Parts>
[[gnu::cold]] std::string Str(const Parts&... parts) {
  std::string out;
  (Append(out, parts), ...);
  return out;
}

// "0-3, 8" for the rising numbers 0, 1, 2, 3, 8, or for the mask 0x10F.
std::string RangeList(std::span<const uint32_t> numbers);
std::string LaneList(Mask lanes);

}  // namespace sim
