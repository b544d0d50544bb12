// multimem.ld_reduce, multimem.st and multimem.red, which reach every GPU behind one address.
#include <algorithm>
#include <map>
#include <numeric>

#include "isa/transfer.h"

namespace sim {
namespace {

using enum Type;

struct Multimem {
  uint32_t count;  // Registers.
  ReduceOp op = ReduceOp::kExch;
  Type accumulator = kB32;  // The type in which ld_reduce combines one element.
  bool rounds = false;      // It is a sum of floats, whose order shows in the result.
};

// The ISA does not say in which order a sum takes the GPUs. Hardware is reported to repeat its bits
// within a run, but not always from one run to the next.
struct SumOrders : Extension {
  std::map<size_t, std::vector<uint32_t>> by_count;
};

const std::vector<uint32_t>& SumOrder(Machine& machine, size_t count) {
  std::vector<uint32_t>& order = machine.state.Get<SumOrders>().by_count[count];
  if (!order.empty()) return order;
  order.resize(count);
  std::iota(order.begin(), order.end(), 0);
  // The first two commute, so only the later places are chosen.
  for (size_t left = count; left > 2; --left) {
    std::swap(order[left - 1], order[left - 1 - machine.Choose(Choice::kSumOrder, left)]);
  }
  return order;
}

// Calls `visit(ref, size)` for each GPU's bytes behind the multicast address in `operand`.
template <class Visit>
void ForReplicas(const Agent& agent, const Operand& operand, Visit visit) {
  const Inst& inst = agent.inst;
  const auto& m = inst.Attached<Multimem>();
  uint32_t size = m.count * Bytes(inst.type);
  uint64_t address = agent.warp.Address(operand, agent.lane);
  const Allocation* object = agent.warp.machine.memory.Find(address);
  if (!object || object->replicas.empty()) {
    Fail(agent, "multimem-address/ordinary",
         Str(object ? object->name + " at " : "", Hex{address}, " is not a multicast address"));
  }
  const size_t count = object->replicas.size();
  const uint32_t* order = m.rounds ? SumOrder(agent.warp.machine, count).data() : nullptr;
  for (size_t i = 0; i < count; ++i) {
    const uint64_t replica = object->replicas[order ? order[i] : i];
    visit(Resolve(agent, Space::kGlobal, replica + (address - object->address), size, size), size);
  }
}

void LoadAndReduce(Warp& warp, const Inst& inst, Mask lanes) {
  const auto& m = inst.Attached<Multimem>();
  const TypeInfo& info = Info(inst.type);
  unsigned bytes = Bytes(info.element), elements = m.count * info.count;
  auto convert = [](Type to, Type from, uint64_t bits) {
    return to == from ? bits : EncodeFloat(to, DecodeFloat(from, bits));
  };
  for (int lane : Lanes(lanes)) {
    uint64_t totals[16];
    bool first = true;
    const Agent agent{warp, lane, inst};
    ForReplicas(agent, inst.ops.back(), [&](const Ref& ref, uint32_t size) {
      uint8_t data[16];
      Read(agent, ref, data, size, inst.order);
      for (unsigned i = 0; i < elements; ++i) {
        uint64_t value = convert(m.accumulator, info.element, LoadElement(data + i * bytes, bytes));
        totals[i] = first ? value : Reduce(m.op, m.accumulator, totals[i], value);
      }
      first = false;
    });
    for (unsigned r = 0; r < m.count; ++r) {
      uint64_t packed = 0;
      for (unsigned i = 0; i < info.count; ++i) {
        packed |= convert(info.element, m.accumulator, totals[r * info.count + i]) << 8 * bytes * i;
      }
      warp.Set(inst.ops[r], lane, packed);
    }
  }
}

// multimem.st has the operation `kExch`.
void StoreOrReduce(Warp& warp, const Inst& inst, Mask lanes) {
  const auto& m = inst.Attached<Multimem>();
  unsigned bytes = Bytes(inst.type);
  for (int lane : Lanes(lanes)) {
    const Agent agent{warp, lane, inst};
    uint8_t values[16];
    for (unsigned r = 0; r < m.count; ++r) {
      StoreElement(values + r * bytes, warp.Get(inst.ops[1 + r], lane), bytes);
    }
    ForReplicas(agent, inst.ops[0], [&](const Ref& ref, uint32_t size) {
      if (m.op == ReduceOp::kExch) return Write(agent, ref, values, size, inst.order);
      Update(agent, ref, size, AccessKind::kReduce, inst.order, [&](uint8_t* data) {
        for (uint32_t at = 0; at < size; at += bytes) {
          const uint64_t old = LoadElement(data + at, bytes),
                         value = LoadElement(values + at, bytes);
          StoreElement(data + at, Reduce(m.op, inst.type, old, value, true), bytes);
        }
      });
    });
  }
}

// Takes the qualifiers, the vector size and the type, which all three instructions have.
Multimem TakeForm(Decoder& d, std::initializer_list<Sem> sems, Sem absent) {
  if (d.TakeSem(sems, absent) != Sem::kWeak) d.TakeScope(Scope::kSys);
  // A multicast address is a second virtual address for each GPU's memory.
  d.inst.order.proxy = Proxy::kAlias;
  if (d.TakeSpace(Space::kGlobal) != Space::kGlobal) d.Refuse("it reaches only global memory");
  Multimem m{static_cast<uint32_t>(d.TakeVectorSize())};
  Type type = d.inst.type =
      d.TakeType({kB32, kB64, kU32, kU64, kS32, kS64, kF16, kF16x2, kBF16, kBF16x2, kF32, kF64,
                  kE4M3, kE4M3x2, kE4M3x4, kE5M2, kE5M2x2, kE5M2x4});
  uint32_t bits = m.count * Bits(type);
  if (m.count > 1 && (!IsFloat(type) || type == kF64)) {
    d.Refuse(Str("it has no vectors of .", Info(type).name));
  }
  if (bits < 32 || bits > 128) d.Refuse(Str("it moves 32, 64 or 128 bits, not ", bits));
  m.accumulator = Info(type).element;
  return m;
}

// Floats are added; the narrow ones also have min and max if `narrow_extrema` is set.
ReduceOp TakeOp(Decoder& d, bool narrow_extrema) {
  using enum ReduceOp;
  constexpr ReduceOp kOps[] = {kAdd, kMin, kMax, kAnd, kOr, kXor};
  Type type = d.inst.type;
  if (IsFloat(type)) {
    bool extrema = narrow_extrema && Bits(Info(type).element) < 32;
    return kOps[extrema ? d.ExpectOneOf({"add", "min", "max"}) : d.ExpectOneOf({"add"})];
  }
  ReduceOp op = kOps[d.ExpectOneOf({"add", "min", "max", "and", "or", "xor"})];
  CheckIntegerReduction(d, op, type);
  return op;
}

void DecodeLdReduce(Decoder& d) {
  Multimem m = TakeForm(d, {Sem::kWeak, Sem::kRelaxed, Sem::kAcquire}, Sem::kWeak);
  m.op = TakeOp(d, true);
  m.rounds = m.op == ReduceOp::kAdd && IsFloat(d.inst.type);
  if (Bits(m.accumulator) == 16 && d.Accept("acc::f32")) m.accumulator = kF32;
  if (Bits(m.accumulator) == 8 && d.Accept("acc::f16")) m.accumulator = kF16;
  d.DstVector(d.inst.type, m.count);
  d.Address();
  d.Attach(m);
  d.inst.traits.polls = d.inst.order.sem != Sem::kWeak;
  d.inst.exec = LoadAndReduce;
}

void TakeUpdateOperands(Decoder& d, const Multimem& m) {
  d.Address();
  d.SrcVector(d.inst.type, m.count);
  d.Attach(m);
  d.inst.traits.counts = m.op == ReduceOp::kAdd;
  d.inst.exec = StoreOrReduce;
}

void DecodeSt(Decoder& d) {
  TakeUpdateOperands(d, TakeForm(d, {Sem::kWeak, Sem::kRelaxed, Sem::kRelease}, Sem::kWeak));
}

void DecodeRed(Decoder& d) {
  Multimem m = TakeForm(d, {Sem::kRelaxed, Sem::kRelease}, Sem::kRelaxed);
  if (Bits(m.accumulator) == 8) d.Refuse("it has no fp8 form");
  m.op = TakeOp(d, m.count > 1);
  d.inst.traits.update = UpdateOpOf(m.op, d.inst.type);
  TakeUpdateOperands(d, m);
}

const Family kFamily{
    {"multimem.ld_reduce", DecodeLdReduce},
    {"multimem.st", DecodeSt},
    {"multimem.red", DecodeRed},
};

}  // namespace
}  // namespace sim
