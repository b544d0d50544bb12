// ld, ldu and st, and the instructions that only advise the caches.
#include "isa/transfer.h"

namespace sim {
namespace {

using enum Type;
using Fit = Decoder::Fit;

// The operands of ld are the elements, then the address.
template <class T, size_t kCount>
void LoadElements(Warp& warp, const Inst& inst, Mask lanes) {
  using Vector = std::array<T, kCount>;
  const Operand address = inst.ops[kCount];
  // A named kernel parameter is the same for every lane and cannot change, so it is read once.
  const bool uniform = inst.space == Space::kParam && address.bank == Operand::kConstants;
  Vector elements{};
  for (int lane : Lanes(lanes)) {
    if (!uniform || lane == FirstLane(lanes)) {
      elements =
          Read<Vector>({warp, lane, inst}, inst.space, warp.Address(address, lane), inst.order);
    }
    for (size_t i = 0; i < kCount; ++i) SetWide(warp, inst.ops[i], lane, elements[i]);
  }
}

// The operands of st are the address, then the elements.
template <class T, size_t kCount>
void StoreElements(Warp& warp, const Inst& inst, Mask lanes) {
  for (int lane : Lanes(lanes)) {
    std::array<T, kCount> elements;
    for (size_t i = 0; i < kCount; ++i) elements[i] = T(GetWide(warp, inst.ops[1 + i], lane));
    Write({warp, lane, inst}, inst.space, warp.Address(inst.ops[0], lane), elements, inst.order);
  }
}

// By the logarithm of the number of elements, which is the instruction's mode.
template <class T>
constexpr Handler kLoads[] = {LoadElements<T, 1>, LoadElements<T, 2>, LoadElements<T, 4>,
                              LoadElements<T, 8>};
template <class T>
constexpr Handler kStores[] = {StoreElements<T, 1>, StoreElements<T, 2>, StoreElements<T, 4>,
                               StoreElements<T, 8>};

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
  constexpr const Handler* kBySize[] = {kLoads<uint8_t>, kLoads<uint16_t>, kLoads<uint32_t>,
                                        kLoads<uint64_t>, kLoads<UInt128>};
  constexpr const Handler* kSigned[] = {kLoads<int8_t>, kLoads<int16_t>, kLoads<int32_t>,
                                        kLoads<uint64_t>};
  const int size = std::countr_zero(Bytes(type));
  d.inst.exec = (IsSigned(type) ? kSigned[size] : kBySize[size])[std::countr_zero(d.inst.mode)];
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
  constexpr const Handler* kBySize[] = {kStores<uint8_t>, kStores<uint16_t>, kStores<uint32_t>,
                                        kStores<uint64_t>, kStores<UInt128>};
  d.inst.exec = kBySize[std::countr_zero(Bytes(d.inst.type))][std::countr_zero(d.inst.mode)];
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
