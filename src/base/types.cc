#include "base/types.h"

#include <iterator>

namespace sim {
namespace {

using enum Type;

// In the order of `Type`.
// clang-format off
constexpr TypeInfo kTypes[] = {
    {"pred", 1, kPred, 1},
    {"b8", 8, kB8, 1}, {"b16", 16, kB16, 1}, {"b32", 32, kB32, 1}, {"b64", 64, kB64, 1},
    {"b128", 128, kB128, 1},
    {"u8", 8, kU8, 1}, {"u16", 16, kU16, 1}, {"u32", 32, kU32, 1}, {"u64", 64, kU64, 1},
    {"u16x2", 32, kU16, 2},
    {"s8", 8, kS8, 1}, {"s16", 16, kS16, 1}, {"s32", 32, kS32, 1}, {"s64", 64, kS64, 1},
    {"s16x2", 32, kS16, 2},
    {"f16", 16, kF16, 1}, {"f16x2", 32, kF16, 2}, {"bf16", 16, kBF16, 1}, {"bf16x2", 32, kBF16, 2},
    {"tf32", 32, kTF32, 1}, {"f32", 32, kF32, 1}, {"f32x2", 64, kF32, 2}, {"f64", 64, kF64, 1},
    {"e4m3", 8, kE4M3, 1}, {"e4m3x2", 16, kE4M3, 2}, {"e4m3x4", 32, kE4M3, 4},
    {"e5m2", 8, kE5M2, 1}, {"e5m2x2", 16, kE5M2, 2}, {"e5m2x4", 32, kE5M2, 4},
    {"e2m3", 8, kE2M3, 1}, {"e2m3x2", 16, kE2M3, 2}, {"e2m3x4", 32, kE2M3, 4},
    {"e3m2", 8, kE3M2, 1}, {"e3m2x2", 16, kE3M2, 2}, {"e3m2x4", 32, kE3M2, 4},
    {"e2m1", 4, kE2M1, 1}, {"e2m1x2", 8, kE2M1, 2}, {"e2m1x4", 16, kE2M1, 4},
    {"ue8m0", 8, kUE8M0, 1}, {"ue8m0x2", 16, kUE8M0, 2}, {"ue4m3", 8, kUE4M3, 1},
};
// clang-format on
static_assert(std::size(kTypes) == static_cast<size_t>(kUE4M3) + 1);

}  // namespace

const TypeInfo& Info(Type type) { return kTypes[static_cast<size_t>(type)]; }

std::optional<Type> ParseType(std::string_view name) {
  for (const TypeInfo& info : kTypes) {
    if (info.name == name) return static_cast<Type>(&info - kTypes);
  }
  return std::nullopt;
}

}  // namespace sim
