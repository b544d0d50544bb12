// Turns a function of one lane's values into a handler for a warp.
#pragma once

#include <type_traits>
#include <utility>

#include "base/simd.h"
#include "machine/warp.h"
#include "program/decoder.h"

namespace sim {

__extension__ using Int128 = __int128;
__extension__ using UInt128 = unsigned __int128;

// The value of the low bits of `bits` in the integer type `type`.
inline Int128 IntegerValue(Type type, uint64_t bits) {
  return IsSigned(type) ? Int128{SignExtend(bits, Bits(type))} : Int128{bits & LowBits(Bits(type))};
}

// `value`, limited to what an integer of that width and signedness holds.
inline Int128 ClampInteger(Int128 value, unsigned bits, bool is_signed) {
  Int128 high = LowBits(bits - is_signed), low = is_signed ? -high - 1 : 0;
  return value < low ? low : value > high ? high : value;
}

// `Warp::Get` and `Warp::Set` for operands of up to 128 bits.
inline UInt128 GetWide(const Warp& warp, const Operand& op, int lane) {
  UInt128 high = op.bits > 64 ? warp.U64(op)[kWarpSize + lane] : 0;
  return high << 64 | warp.Get(op, lane);
}

inline void SetWide(const Warp& warp, const Operand& op, int lane, UInt128 value) {
  warp.Set(op, lane, static_cast<uint64_t>(value));
  if (op.bits > 64) warp.U64(op)[kWarpSize + lane] = static_cast<uint64_t>(value >> 64);
}

// Takes a destination and `sources` sources, all of `type`, which becomes the instruction's type.
inline void TakeOperands(Decoder& d, Type type, int sources) {
  d.inst.type = type;
  d.Dst(type);
  for (int i = 0; i < sources; ++i) d.Src(type);
}

// Copies a whole row in pieces as wide as the vectors that will read it, which memcpy does not do.
template <class Word>
[[gnu::always_inline]] inline void CopyRow(Word* to, const Word* from) {
  using Piece [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = uint32_t;
#pragma GCC unroll 8
  for (size_t i = 0; i < sizeof(Word); ++i) {
    reinterpret_cast<Piece*>(to)[i] = reinterpret_cast<const Piece*>(from)[i];
  }
}

// Copies `lanes` of the row `from` into the row `to`.
void Blend(uint32_t* to, const uint32_t* from, Mask lanes);
void Blend(uint64_t* to, const uint64_t* from, Mask lanes);

// As the first parameter of a `Lanewise` function, receives `Inst::mode`.
struct Mode {
  uint32_t bits;
  bool operator&(uint32_t flags) const { return bits & flags; }
};

namespace detail {

template <class T>
using WordOf = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

template <class T>
T FromWord(WordOf<T> word) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::bit_cast<T>(word);
  } else {
    return static_cast<T>(word);
  }
}

template <class T>
WordOf<T> ToWord(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::bit_cast<WordOf<T>>(value);
  } else {
    return static_cast<WordOf<T>>(value);
  }
}

// Supplies one parameter of a `Lanewise` function, from the operand numbered `kIndex`.
template <class T, size_t kIndex>
struct Column {
  const WordOf<T>* row;
  Column(const Warp& warp, const Inst& inst) : row(warp.Row<WordOf<T>, kIndex>(inst)) {}
  T operator[](int lane) const { return FromWord<T>(row[lane]); }
};

template <size_t kIndex>
struct Column<Mode, kIndex> {
  Mode mode;
  Column(const Warp&, const Inst& inst) : mode{inst.mode} {}
  Mode operator[](int) const { return mode; }
};

// `out` may be one of the sources' rows, but overlaps none in part.
template <class F, class D, class... Columns>
[[gnu::always_inline]] inline void FillRow(WordOf<D>* out, Columns... in) {
#if defined(__clang__)
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#pragma GCC unroll 1
#endif
  for (int lane = 0; lane < kWarpSize; ++lane) out[lane] = ToWord<D>(F{}(in[lane]...));
}

template <class F, class D, class... S, size_t... kParameter>
[[gnu::always_inline]] inline void ComputeRow(WordOf<D>* out, const Warp& warp, const Inst& inst,
                                              std::index_sequence<kParameter...>) {
  constexpr size_t kFirst = (std::is_same_v<S, Mode> || ...) ? 0 : 1;  // Operand 0 is the result.
  FillRow<F, D>(out, Column<S, kFirst + kParameter>(warp, inst)...);
}

template <class F, class D, class... S>
[[gnu::always_inline]] inline void RunRows(Warp& warp, const Inst& inst, Mask lanes) {
  alignas(32) WordOf<D> result[kWarpSize];
  WordOf<D>* row = warp.Row<WordOf<D>, 0>(inst);
  ComputeRow<F, D, S...>(lanes == kAllLanes ? row : result, warp, inst,
                         std::index_sequence_for<S...>{});
  if (lanes != kAllLanes) Blend(row, result, lanes);
}

template <class F, class D, class... S>
Handler RowsHandler(D (F::*)(S...) const) {
  return Vectorized<RunRows<F, D, S...>>();
}

template <class F, size_t... kSource>
void RunEach(Warp& warp, const Inst& inst, Mask lanes) {
  for (int lane : Lanes(lanes)) {
    auto result = F{}(inst, warp.Get(inst.ops[kSource + 1], lane)...);
    warp.Set(inst.ops[0], lane, static_cast<uint64_t>(result));
  }
}

template <class F, class D, class... S>
constexpr Handler EachHandler(D (F::*)(const Inst&, S...) const) {
  return []<size_t... kSource>(std::index_sequence<kSource...>) -> Handler {
    return RunEach<F, kSource...>;
  }(std::index_sequence_for<S...>{});
}

}  // namespace detail

// The handler for `d = f(a, b, ...)`, as one vectorized loop. `f` captures nothing, and its types
// say how wide each operand is. It also runs on inactive lanes, so no input may make it misbehave.
template <class F>
Handler Lanewise(F) {
  return detail::RowsHandler(&F::operator());
}

// The handler for `d = f(inst, a, b, ...)` on each active lane, with the sources zero-extended to
// 64 bits. One such function serves every type of an instruction that is rare or cannot vectorize.
template <class F>
constexpr Handler EachLane(F) {
  return detail::EachHandler(&F::operator());
}

// `make(T{})`, where T is uint64_t for a 64-bit `type` and otherwise uint32_t.
template <class Make>
Handler ForWord(Type type, Make make) {
  return Bits(type) > 32 ? make(uint64_t{}) : make(uint32_t{});
}

// `make(T{})`, where T is the C++ type of `type`, an integer of 16 to 64 bits.
template <class Make>
Handler ForInteger(Type type, Make make) {
  if (Bits(type) == 16) return IsSigned(type) ? make(int16_t{}) : make(uint16_t{});
  if (Bits(type) == 32) return IsSigned(type) ? make(int32_t{}) : make(uint32_t{});
  return IsSigned(type) ? make(int64_t{}) : make(uint64_t{});
}

}  // namespace sim
