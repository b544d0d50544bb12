#include "runtime/tensor_map.h"

namespace sim {

Type TensorMap::type() const {
  constexpr Type kTypes[] = {Type::kU8,   Type::kU16, Type::kU32, Type::kS32, Type::kU64,
                             Type::kS64,  Type::kF16, Type::kF32, Type::kF32, Type::kF64,
                             Type::kBF16, Type::kF32, Type::kF32};
  return element < kB4 ? kTypes[element] : Type::kB8;
}

uint32_t TensorMap::bits() const {
  return element < kB4 ? Bits(type()) : element == kB6Padded ? 6 : 4;
}

}  // namespace sim
