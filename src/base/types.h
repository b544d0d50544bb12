// PTX's data types, state spaces and memory-ordering qualifiers.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace sim {

// clang-format off
enum class Type : uint8_t {
  kPred,
  kB8, kB16, kB32, kB64, kB128,
  kU8, kU16, kU32, kU64, kU16x2,
  kS8, kS16, kS32, kS64, kS16x2,
  kF16, kF16x2, kBF16, kBF16x2, kTF32, kF32, kF32x2, kF64,
  kE4M3, kE4M3x2, kE4M3x4, kE5M2, kE5M2x2, kE5M2x4,
  kE2M3, kE2M3x2, kE2M3x4, kE3M2, kE3M2x2, kE3M2x4, kE2M1, kE2M1x2, kE2M1x4,
  kUE8M0, kUE8M0x2, kUE4M3,
};
// clang-format on

struct TypeInfo {
  std::string_view name;  // As PTX spells it, without the dot.
  uint8_t bits;           // Of the whole container.
  Type element;           // Of a packed type; otherwise the type itself.
  uint8_t count;          // Elements in the container.
};

const TypeInfo& Info(Type type);
std::optional<Type> ParseType(std::string_view name);
inline unsigned Bits(Type type) { return Info(type).bits; }
inline unsigned Bytes(Type type) { return Info(type).bits / 8; }
constexpr bool IsSigned(Type type) { return type >= Type::kS8 && type <= Type::kS16x2; }
constexpr bool IsFloat(Type type) { return type >= Type::kF16; }

enum class Space : uint8_t {
  kGeneric,
  kGlobal,  // Also .const, which the simulator keeps in global memory.
  kShared,  // .shared::cta in an instruction; any CTA's shared memory in a resolved `Ref`.
  kSharedCluster,
  kLocal,  // Also the parameters of device functions.
  kParam,  // Kernel parameters.
  kTensor,
};

// Generic addresses. Shared, local and parameter space each have a window; the rest is global.
constexpr uint64_t kWindowSize = uint64_t{1} << 32;
constexpr uint64_t kSharedWindow = uint64_t{1} << 40;
constexpr uint64_t kLocalWindow = uint64_t{2} << 40;
constexpr uint64_t kParamWindow = uint64_t{3} << 40;

// As on hardware, a shared address is `cluster rank << 24 | offset`, and the first KiB is reserved.
constexpr int kRankShift = 24;
constexpr uint32_t kSharedStart = 1024;

enum class Sem : uint8_t { kWeak, kRelaxed, kAcquire, kRelease, kAcqRel, kSeqCst };
enum class Scope : uint8_t { kNone, kCta, kCluster, kGpu, kSys };
enum class Proxy : uint8_t { kGeneric, kAsync, kAlias, kTensorMap };

// How an access or a fence takes part in the memory model.
struct Order {
  Sem sem = Sem::kWeak;
  Scope scope = Scope::kNone;
  Proxy proxy = Proxy::kGeneric;
  bool is_volatile = false;   // Comes with relaxed semantics at system scope.
  bool non_coherent = false;  // ld.global.nc and ldu.
};

}  // namespace sim
