// atom and red.
#include "machine/atomic.h"

#include "isa/transfer.h"

namespace sim {
namespace {

using enum Type;

// The operands are atom's results, the address, the values, and last what cas swaps in.
struct Atomic {
  ReduceOp op;
  bool compares;
  uint32_t count, results;
};

UInt128 Updated(const Warp& warp, const Inst& inst, int lane, uint32_t element, UInt128 old,
                bool global) {
  const auto& a = inst.Attached<Atomic>();
  UInt128 value = GetWide(warp, inst.ops[a.results + 1 + element], lane);
  if (a.compares) return old == value ? GetWide(warp, inst.ops.back(), lane) : old;
  if (a.op == ReduceOp::kExch) return value;
  return Reduce(a.op, inst.type, static_cast<uint64_t>(old), static_cast<uint64_t>(value), global);
}

void RunAtomic(Warp& warp, const Inst& inst, Mask lanes) {
  const auto& a = inst.Attached<Atomic>();
  uint32_t bytes = Bytes(inst.type), size = a.count * bytes;
  for (int lane : Lanes(lanes)) {
    Agent agent{warp, lane, inst};
    Ref ref = Resolve(agent, inst.space, warp.Address(inst.ops[a.results], lane), size, size);
    bool global = ref.space == Space::kGlobal;
    if (!global && (ref.space != Space::kShared || a.count > 1)) {
      Fail(agent, "address-space",
           Str(Describe(ref), " is not in global", a.count > 1 ? "" : " or shared", " memory"));
    }
    UInt128 old[8];
    Atomically(agent, ref, size, a.results ? AccessKind::kAtomic : AccessKind::kReduce, inst.order,
               [&](uint8_t* element) {
                 for (uint32_t i = 0; i < a.count; ++i, element += bytes) {
                   old[i] = LoadElement(element, bytes);
                   StoreElement(element, Updated(warp, inst, lane, i, old[i], global), bytes);
                 }
                 return !a.compares || old[0] == GetWide(warp, inst.ops[a.results + 1], lane);
               });
    for (uint32_t i = 0; i < a.results; ++i) SetWide(warp, inst.ops[i], lane, old[i]);
  }
}

void CheckForm(Decoder& d, const Atomic& a, Type type) {
  bool half = IsFloat(type) && Bits(Info(type).element) == 16;
  if (half) d.Expect("noftz");
  if (a.count > 1 && ((!half && type != kF32) || a.count * Bits(type) > 128)) {
    d.Refuse(Str("it has no vector of ", a.count, " .", Info(type).name));
  }
  if (!IsFloat(type)) CheckIntegerReduction(d, a.op, type);
  bool allowed = type == kB16    ? a.compares
                 : type == kB128 ? a.op == ReduceOp::kExch
                 : IsFloat(type)
                     ? a.op == ReduceOp::kAdd || (a.op <= ReduceOp::kMax && half && a.count > 1)
                     : true;
  if (!allowed) d.Refuse(Str("the operation has no .", Info(type).name, " form"));
}

template <bool kReturns>
void DecodeAtomic(Decoder& d) {
  using enum Sem;
  kReturns ? d.TakeSem({kRelaxed, kAcquire, kRelease, kAcqRel}, kRelaxed)
           : d.TakeSem({kRelaxed, kRelease}, kRelaxed);
  d.TakeScope(Scope::kGpu);
  d.TakeSpace();
  Atomic a;
  a.compares = kReturns && d.Accept("cas");
  a.op = a.compares || (kReturns && d.Accept("exch"))
             ? ReduceOp::kExch
             : static_cast<ReduceOp>(
                   d.ExpectOneOf({"add", "min", "max", "inc", "dec", "and", "or", "xor"}));
  a.count = d.TakeVectorSize();
  a.results = kReturns ? a.count : 0;
  Type type = d.inst.type = d.TakeType(
      {kB16, kB32, kB64, kB128, kU32, kU64, kS32, kS64, kF16, kF16x2, kBF16, kBF16x2, kF32, kF64});
  CheckForm(d, a, type);
  if (kReturns) d.DstVector(type, a.count);
  d.Address();
  d.SrcVector(type, a.count);
  a.compares ? d.Src(type) : TakeCacheHint(d);
  d.Attach(a);
  d.inst.traits.role = Role::kAtomic;
  d.inst.traits.polls = kReturns;
  d.inst.traits.counts = a.op == ReduceOp::kAdd || a.op == ReduceOp::kInc;
  d.inst.traits.update = a.compares ? UpdateOp::kCompareAndSwap : UpdateOpOf(a.op, type);
  d.inst.exec = RunAtomic;
}

const Family kFamily{{"atom", DecodeAtomic<true>}, {"red", DecodeAtomic<false>}};

}  // namespace
}  // namespace sim
