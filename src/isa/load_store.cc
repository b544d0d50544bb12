// ld, ldu and st, and the instructions that only advise the caches.
#include "isa/transfer.h"

namespace sim {
namespace {

using enum Type;
using Fit = Decoder::Fit;

// The operands of ld are the elements, then the address. The mode is the number of elements.
template <class T>
void LoadElements(Warp& warp, const Inst& inst, Mask lanes) {
  uint32_t count = inst.mode, size = count * sizeof(T);
  const Operand address = inst.ops[count];
  // A named kernel parameter is the same for every lane and cannot change, so it is found once.
  const bool uniform = inst.space == Space::kParam && address.bank == Operand::kConstants;
  const uint8_t* from = nullptr;
  for (int lane : Lanes(lanes)) {
    if (!uniform || !from) {
      from = Access({warp, lane, inst}, inst.space, warp.Address(address, lane), size, size,
                    AccessKind::kRead, inst.order);
    }
    for (uint32_t i = 0; i < count; ++i) {
      SetWide(warp, inst.ops[i], lane, Load<T>(from + i * sizeof(T)));
    }
  }
}

// The operands of st are the address, then the elements.
template <class T>
void StoreElements(Warp& warp, const Inst& inst, Mask lanes) {
  uint32_t count = inst.mode, size = count * sizeof(T);
  for (int lane : Lanes(lanes)) {
    uint8_t* to = Access({warp, lane, inst}, inst.space, warp.Address(inst.ops[0], lane), size,
                         size, AccessKind::kWrite, inst.order);
    for (uint32_t i = 0; i < count; ++i) {
      StoreElement(to + i * sizeof(T), GetWide(warp, inst.ops[1 + i], lane), sizeof(T));
    }
  }
}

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
  d.DstVector(type, d.inst.mode, Fit::kWider);
  d.Address();
  switch (type) {
      // clang-format off
    case kS8:  d.inst.exec = LoadElements<int8_t>; break;
    case kS16: d.inst.exec = LoadElements<int16_t>; break;
    case kS32: d.inst.exec = LoadElements<int32_t>; break;
    // clang-format on
    default:
      constexpr Handler kBySize[] = {LoadElements<uint8_t>, LoadElements<uint16_t>,
                                     LoadElements<uint32_t>, LoadElements<uint64_t>,
                                     LoadElements<UInt128>};
      d.inst.exec = kBySize[std::countr_zero(Bytes(type))];
  }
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
  d.Address();
  d.SrcVector(d.inst.type, d.inst.mode, Fit::kWider);
  TakeCacheHint(d);
  constexpr Handler kBySize[] = {StoreElements<uint8_t>, StoreElements<uint16_t>,
                                 StoreElements<uint32_t>, StoreElements<uint64_t>,
                                 StoreElements<UInt128>};
  d.inst.exec = kBySize[std::countr_zero(Bytes(d.inst.type))];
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
      uint8_t* line = Access({warp, lane, inst}, inst.space, warp.Address(inst.ops[0], lane),
                             kLineBytes, kLineBytes, AccessKind::kWrite, inst.order);
      std::memset(line, kPoison, kLineBytes);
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
