// What ld, st, atom, red and multimem share: qualifiers, and elements in memory.
#pragma once

#include "base/numeric.h"
#include "isa/lanewise.h"
#include "machine/machine.h"

namespace sim {

// Takes `.L2::cache_hint` and, as the last operand, its policy. No cache is modelled, so the policy
// is checked and then dropped.
inline void TakeCacheHint(Decoder& d) {
  if (!d.Accept("L2::cache_hint")) return;
  d.Src(Type::kB64);
  d.inst.ops.pop_back();
}

inline UInt128 LoadElement(const uint8_t* from, unsigned bytes) {
  UInt128 value = 0;
  std::memcpy(&value, from, bytes);
  return value;
}

inline void StoreElement(uint8_t* to, UInt128 value, unsigned bytes) {
  std::memcpy(to, &value, bytes);
}

// Refuses `op` unless atom, red and multimem all have it for the integer `type`.
inline void CheckIntegerReduction(Decoder& d, ReduceOp op, Type type) {
  bool untyped = type <= Type::kB128;
  bool allowed = op >= ReduceOp::kAnd   ? untyped
                 : op >= ReduceOp::kInc ? type == Type::kU32
                                        : !untyped && (op != ReduceOp::kAdd || type != Type::kS64);
  if (!allowed) d.Refuse(Str("the operation has no .", Info(type).name, " form"));
}

inline UpdateOp UpdateOpOf(ReduceOp op, Type type) {
  using enum UpdateOp;
  constexpr UpdateOp kByOp[] = {kIntegerAdd, kMin, kMax, kIncrement, kIncrement,
                                kAnd,        kOr,  kXor, kExchange};
  return IsFloat(type) ? kOther : kByOp[static_cast<int>(op)];
}

}  // namespace sim
