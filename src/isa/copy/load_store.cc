// ld, ldu and st, and the instructions that only advise the caches.
#include <algorithm>

#include "isa/transfer.h"
#include "machine/warp_access.h"
#include "program/kernel.h"

namespace sim {
namespace {

using enum Type;
using Fit = Decoder::Fit;

// Each lane's `kCount` elements, as they lie in memory.
template <class T, size_t kCount>
struct Elements {
  alignas(32) T values[kWarpSize * kCount];

  // The operands of ld are the elements, then the address. A register may be wider than `T`.
  static void Load(Warp& warp, const Inst& inst, Mask lanes) {
    Elements loaded;
    ReadLanes(warp, inst, lanes, inst.ops[kCount], loaded.values, kCount * sizeof(T));
    if (lanes == kAllLanes && FillRows(inst.ops.data())) {
      Word* rows[kCount];
      for (size_t i = 0; i < kCount; ++i) rows[i] = warp.Row<Word>(inst.ops[i]);
      alignas(32) Word columns[kCount][kWarpSize];
      for (int lane = 0; lane < kWarpSize; ++lane) {
#pragma GCC unroll 8
        for (size_t i = 0; i < kCount; ++i) columns[i][lane] = loaded.values[lane * kCount + i];
      }
      asm("" : "+m"(columns));  // As in `RunRows`.
      for (size_t i = 0; i < kCount; ++i) CopyRow(rows[i], columns[i]);
      return;
    }
#pragma GCC unroll 1
    for (size_t i = 0; i < kCount; ++i) {
      const Operand to = inst.ops[i];
      for (int lane : Lanes(lanes)) SetWide(warp, to, lane, loaded.values[lane * kCount + i]);
    }
  }

  // The operands of st are the address, then the elements.
  static void Store(Warp& warp, const Inst& inst, Mask lanes) {
    Elements stored;
    if (FillRows(&inst.ops[1]) && !IsOneLane(lanes)) {
      const Word* rows[kCount];
      for (size_t i = 0; i < kCount; ++i) rows[i] = warp.Row<Word>(inst.ops[1 + i]);
      for (int lane = 0; lane < kWarpSize; ++lane) {
#pragma GCC unroll 8
        for (size_t i = 0; i < kCount; ++i) stored.values[lane * kCount + i] = T(rows[i][lane]);
      }
    } else {
#pragma GCC unroll 1
      for (size_t i = 0; i < kCount; ++i) {
        const Operand from = inst.ops[1 + i];
        for (int lane : Lanes(lanes))
          stored.values[lane * kCount + i] = T(GetWide(warp, from, lane));
      }
    }
    WriteLanes(warp, inst, lanes, inst.ops[0], stored.values, kCount * sizeof(T));
  }

 private:
  using Word = detail::WordOf<T>;

  // Whether the operands are rows of `Word`, which can move whole.
  static bool FillRows(const Operand* ops) {
    return sizeof(T) <= 8 && std::all_of(ops, ops + kCount, [](const Operand& op) {
             return RowBytes(op.bits) == sizeof(Word) * kWarpSize;
           });
  }
};

// `make(Elements<T, count>{})`. No vector has more than 32 bytes.
template <class T, size_t kCount = 1, class Make>
Handler ForCount(uint32_t count, Make make) {
  if constexpr (kCount < 8 && kCount * sizeof(T) < 32) {
    if (count > kCount) return ForCount<T, 2 * kCount>(count, make);
  }
  return make(std::type_identity<Elements<T, kCount>>{});
}

// The same for the size of the instruction's type. Its mode is the count.
template <class Make>
Handler ForElements(const Inst& inst, Make make) {
  switch (Bytes(inst.type)) {
      // clang-format off
    case 1:  return ForCount<uint8_t>(inst.mode, make);
    case 2:  return ForCount<uint16_t>(inst.mode, make);
    case 4:  return ForCount<uint32_t>(inst.mode, make);
    case 8:  return ForCount<uint64_t>(inst.mode, make);
    default: return ForCount<UInt128>(inst.mode, make);
      // clang-format on
  }
}

constexpr auto kLoad = []<class E>(std::type_identity<E>) { return Vectorized<E::Load>(); };
constexpr auto kStore = []<class E>(std::type_identity<E>) { return Vectorized<E::Store>(); };

// Takes the state space, the vector size and the type.
void TakeShape(Decoder& d) {
  d.TakeSpace();
  d.inst.mode = d.TakeVectorSize();
  d.inst.type = d.TakeType(
      {kB8, kB16, kB32, kB64, kB128, kU8, kU16, kU32, kU64, kS8, kS16, kS32, kS64, kF32, kF64});
  uint32_t bits = d.inst.mode * Bits(d.inst.type), limit = d.sm() >= 100 ? 256 : 128;
  if (bits > limit) d.Refuse(Str("it moves ", bits, " bits, and sm_", d.sm(), " allows ", limit));
}

// Takes the qualifiers that ld and st have in common. `ordered` is acquire or release.
void TakeQualifiers(Decoder& d, Sem ordered) {
  TakeShape(d);
  Order& order = d.inst.order;
  if (d.Accept("volatile")) {
    order = {.sem = Sem::kRelaxed, .scope = Scope::kSys, .is_volatile = true};
  } else if (d.TakeSem({Sem::kWeak, Sem::kRelaxed, ordered}, Sem::kWeak) != Sem::kWeak) {
    if (d.TakeScope(Scope::kNone) == Scope::kNone) d.Refuse("its semantics need a scope");
    if (order.scope == Scope::kSys) d.Accept("mmio");
  }
  d.Choose({"L1::evict_normal", "L1::evict_unchanged", "L1::evict_first", "L1::evict_last",
            "L1::no_allocate"});
  d.Choose({"L2::evict_normal", "L2::evict_first", "L2::evict_last"});
}

void TakeLoadOperands(Decoder& d) {
  Type type = d.inst.type;
  d.inst.traits.role = Role::kLoad;
  d.inst.traits.polls = d.inst.order.sem != Sem::kWeak;
  d.DstVector(type, d.inst.mode, Fit::kWider);
  d.Address();
  d.inst.exec = type == kS8    ? ForCount<int8_t>(d.inst.mode, kLoad)
                : type == kS16 ? ForCount<int16_t>(d.inst.mode, kLoad)
                : type == kS32 ? ForCount<int32_t>(d.inst.mode, kLoad)
                               : ForElements(d.inst, kLoad);
}

void DecodeLd(Decoder& d) {
  TakeQualifiers(d, Sem::kAcquire);
  if (d.inst.order.sem == Sem::kWeak) {
    d.Choose({"ca", "cg", "cs", "lu", "cv"});
    d.inst.order.non_coherent = d.inst.space == Space::kGlobal && d.Accept("nc");
  }
  d.Choose({"L2::64B", "L2::128B", "L2::256B"});
  TakeLoadOperands(d);
  TakeCacheHint(d);
}

void DecodeLdu(Decoder& d) {
  TakeShape(d);
  d.inst.order.non_coherent = true;
  TakeLoadOperands(d);
}

void DecodeSt(Decoder& d) {
  TakeQualifiers(d, Sem::kRelease);
  if (d.inst.order.sem == Sem::kWeak) d.Choose({"wb", "cg", "cs", "wt"});
  d.inst.traits.role = Role::kStore;
  d.Address();
  d.SrcVector(d.inst.type, d.inst.mode, Fit::kWider);
  TakeCacheHint(d);
  d.inst.exec = ForElements(d.inst, kStore);
}

// Advice about an address changes no result and faults on no address.
void TakeAdvice(Decoder& d, Names levels) {
  d.TakeSpace();
  d.ExpectOneOf(levels);
  d.Address();
  d.inst.exec = [](Warp&, const Inst&, Mask) {};
}

constexpr uint32_t kLineBytes = 128;

void TakeLineSize(Decoder& d) {
  int64_t size = d.Immediate();
  if (size != kLineBytes) d.Refuse(Str("the size must be ", kLineBytes, ", not ", size));
}

void DecodeApplyPriority(Decoder& d) {
  TakeAdvice(d, {"L2::evict_normal"});
  TakeLineSize(d);
}

// discard writes an indeterminate value.
void DecodeDiscard(Decoder& d) {
  TakeAdvice(d, {"L2"});
  TakeLineSize(d);
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    for (int lane : Lanes(lanes)) {
      const Agent agent{warp, lane, inst};
      const uint64_t address = warp.Address(inst.ops[0], lane);
      Fill(agent, Resolve(agent, inst.space, address, kLineBytes, kLineBytes), kPoison, kLineBytes);
    }
  };
}

// A policy is opaque and only advises, so every one is zero.
void DecodeCreatePolicy(Decoder& d) {
  enum { kRange, kFractional, kCvt };
  int form = d.ExpectOneOf({"range", "fractional", "cvt"});
  d.Dst(d.TakeType({kB64}));
  if (form == kCvt) {
    d.Expect("L2");
    d.Src(kB64);
  } else {
    d.ExpectOneOf({"L2::evict_last", "L2::evict_normal", "L2::evict_first", "L2::evict_unchanged"});
    d.Choose({"L2::evict_first", "L2::evict_unchanged"});
  }
  if (form == kFractional && d.More()) d.Src(kF32);
  if (form == kRange) {
    d.TakeSpace();
    d.Address();
    d.Src(kU32);
    d.Src(kU32);
  }
  d.inst.exec = Lanewise([] { return uint64_t{0}; });
}

const Family kFamily{
    {"ld", DecodeLd},
    {"ldu", DecodeLdu},
    {"st", DecodeSt},
    {"prefetch",
     [](Decoder& d) {
       TakeAdvice(d, {"L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap"});
     }},
    {"prefetchu", [](Decoder& d) { TakeAdvice(d, {"L1"}); }},
    {"applypriority", DecodeApplyPriority},
    {"discard", DecodeDiscard},
    {"createpolicy", DecodeCreatePolicy},
};

}  // namespace
}  // namespace sim
