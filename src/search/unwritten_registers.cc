#include "search/unwritten_registers.h"

#include <algorithm>

#include "machine/machine.h"
#include "program/shuffle.h"

namespace sim::search {

UnwrittenRegisters::UnwrittenRegisters(const KernelFacts& facts) {
  if (!facts.unwritten.empty()) lanes_.resize(facts.kernel.registers.size());
  for (uint32_t reg : facts.unwritten) lanes_[reg] = kAllLanes;
}

void UnwrittenRegisters::Set(const Operand& op, Mask lanes, Mask unwritten) {
  if (op.bank == Operand::kRegisters) lanes_[op.reg] = (Of(op) & ~lanes) | (unwritten & lanes);
}

Mask UnwrittenRegisters::OfSources(std::span<const Operand> ops) const {
  Mask unwritten = 0;
  for (const Operand& op : ops) unwritten |= op.written ? 0 : Of(op);
  return unwritten;
}

// A select, and logic on predicates, may not depend on one of their sources.
Mask UnwrittenRegisters::OfResult(const Warp& warp, const Inst& inst) const {
  const std::vector<Operand>& ops = inst.ops;
  if (inst.traits.role == Role::kSelect) {
    const Mask first = warp.Pred(ops[3]);
    return Of(ops[3]) | (Of(ops[1]) & first) | (Of(ops[2]) & ~first);
  }
  if (!inst.traits.truth_table) return OfSources(ops);
  auto may_be = [&](const Operand& op, bool value) {
    return Of(op) | (value ? warp.Pred(op) : ~warp.Pred(op));
  };
  Mask gives[2] = {};
  for (int row = 0; row < 4; ++row)
    gives[inst.traits.truth_table >> row & 1] |= may_be(ops[1], row / 2) & may_be(ops[2], row % 2);
  return gives[0] & gives[1];
}

bool UnwrittenRegisters::Follow(const KernelFacts& facts, const Warp& warp, Mask lanes,
                                const Inst& inst) {
  const Mask undecided = inst.guarded ? lanes & Of(inst.guard) : 0;
  if (inst.guarded) lanes &= warp.Pred(inst.guard) | undecided;
  if (inst.traits.shuffles) return undecided;
  const Mask unwritten = lanes & (undecided | OfResult(warp, inst));
  const bool computes = !unwritten || OnlyComputes(facts.kernel, inst);
  // A wgmma adds to its results if its one predicate holds.
  const bool accumulates = inst.traits.async == AsyncKind::kWgmma &&
                           std::ranges::any_of(inst.ops, [&](const Operand& op) {
                             return op.bits == 1 && warp.Pred(op) & lanes;
                           });
  bool used = !computes && inst.traits.role != Role::kSleep;
  for (const Operand& op : inst.ops) {
    if (!op.written) continue;
    used |= accumulates && Of(op) & lanes;
    Set(op, lanes, computes ? unwritten : 0);
  }
  return used;
}

void UnwrittenRegisters::Shuffle(const Warp& warp, const Parties& parties) {
  if (lanes_.empty() && parties.lanes == kAllLanes) return;
  lanes_.resize(warp.cta.launch.kernel->registers.size());
  Mask given = ~parties.lanes;
  for (const Party& party : parties) given |= Of(party.inst->ops[kShuffled]) & party.lanes;
  for (const Party& party : parties) {
    const std::vector<Operand>& ops = party.inst->ops;
    const Mask undecided = OfSources(std::span(ops).subspan(kShuffleLane));
    Mask taken = undecided;
    for (int lane : Lanes(given ? party.lanes : 0)) {
      const int from = ShuffleSource(party.inst->mode, lane, warp.Get(ops[kShuffleLane], lane),
                                     warp.Get(ops[kShuffleControl], lane));
      taken |= (given >> (from < 0 ? lane : from) & 1) << lane;
    }
    Set(ops[0], party.lanes, taken);
    Set(ops[1], party.lanes, undecided);
  }
}

}  // namespace sim::search
