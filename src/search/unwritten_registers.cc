#include "search/unwritten_registers.h"

#include <algorithm>

#include "machine/machine.h"
#include "program/shuffle.h"

namespace sim::search {
namespace {

constexpr uint64_t Pack(Mask low, Mask high) { return uint64_t{high} << kWarpSize | low; }
constexpr uint64_t Both(Mask lanes) { return Pack(lanes, lanes); }
constexpr Mask Either(uint64_t halves) { return halves | halves >> kWarpSize; }

}  // namespace

UnwrittenRegisters::UnwrittenRegisters(const KernelFacts& facts) {
  if (!facts.unwritten.empty()) halves_.resize(facts.kernel.registers.size());
  for (uint32_t reg : facts.unwritten) halves_[reg] = Both(kAllLanes);
}

void UnwrittenRegisters::Set(const Operand& op, Mask lanes, Halves unwritten) {
  if (op.bank == Operand::kRegisters)
    halves_[op.reg] = (Of(op) & ~Both(lanes)) | (unwritten & Both(lanes));
}

UnwrittenRegisters::Halves UnwrittenRegisters::OfSources(std::span<const Operand> ops) const {
  Halves unwritten = 0;
  for (const Operand& op : ops) unwritten |= op.written ? 0 : Of(op);
  return unwritten;
}

// Of operand `index` of `inst`, which only computes.
UnwrittenRegisters::Halves UnwrittenRegisters::OfResult(const Warp& warp, const Inst& inst,
                                                        size_t index) const {
  const std::vector<Operand>& ops = inst.ops;
  const bool moves = inst.traits.role == Role::kMove;
  if (moves && ops.size() == 3) {
    return ops[1].written ? Both(Of(ops[2]) >> index * kWarpSize)
                          : Pack(Either(Of(ops[1])), Either(Of(ops[2])));
  }
  if (inst.traits.role == Role::kSelect) {
    const Halves first = Both(warp.Pred(ops[3]));
    return Of(ops[3]) | (Of(ops[1]) & first) | (Of(ops[2]) & ~first);
  }
  if (inst.traits.truth_table) {
    auto may_be = [&](const Operand& op, bool value) {
      return Either(Of(op)) | (value ? warp.Pred(op) : ~warp.Pred(op));
    };
    Mask gives[2] = {};
    for (int row = 0; row < 4; ++row)
      gives[inst.traits.truth_table >> row & 1] |=
          may_be(ops[1], row / 2) & may_be(ops[2], row % 2);
    return Both(gives[0] & gives[1]);
  }
  if (inst.traits.converts_halves)
    return ops.size() == 3 ? Pack(Either(Of(ops[2])), Either(Of(ops[1]))) : Of(ops[1]);
  const bool by_halves = (moves || Info(inst.type).count == 2) &&
                         std::ranges::all_of(ops, [&](auto& op) { return op.bits == ops[0].bits; });
  return by_halves ? OfSources(ops) : Both(Either(OfSources(ops)));
}

bool UnwrittenRegisters::Follow(const KernelFacts& facts, const Warp& warp, Mask lanes,
                                const Inst& inst) {
  const Mask undecided = inst.guarded ? lanes & Of(inst.guard) : 0;
  if (inst.guarded) lanes &= warp.Pred(inst.guard) | undecided;
  if (inst.traits.shuffles) return undecided;
  Halves sources = OfSources(inst.ops);
  if (inst.traits.role == Role::kStore && inst.ops.size() == 2 &&
      inst.ops[1].bits >= 2 * Bits(inst.type))
    sources = Of(inst.ops[0]) | Mask(sources);  // It stores only the low half.
  const bool reads = undecided || Either(sources) & lanes;
  const bool computes = reads && OnlyComputes(facts.kernel, inst);
  // A wgmma adds to its results if its one predicate holds.
  const bool accumulates = inst.traits.async == AsyncKind::kWgmma &&
                           std::ranges::any_of(inst.ops, [&](const Operand& op) {
                             return op.bits == 1 && warp.Pred(op) & lanes;
                           });
  bool used = reads && !computes && inst.traits.role != Role::kSleep;
  // Both results of a pair come from the sources as they were.
  const Halves results[] = {computes ? OfResult(warp, inst, 0) : 0,
                            computes ? OfResult(warp, inst, 1) : 0};
  for (size_t i = 0; i < inst.ops.size(); ++i) {
    const Operand& op = inst.ops[i];
    if (!op.written) continue;
    used |= accumulates && Either(Of(op)) & lanes;
    Set(op, lanes, computes ? results[i > 0] | Both(undecided) : 0);
  }
  return used;
}

void UnwrittenRegisters::Shuffle(const Warp& warp, const Parties& parties) {
  if (halves_.empty() && parties.lanes == kAllLanes) return;
  halves_.resize(warp.cta.launch.kernel->registers.size());
  Halves given = Both(~parties.lanes);
  for (const Party& party : parties) given |= Of(party.inst->ops[kShuffled]) & Both(party.lanes);
  for (const Party& party : parties) {
    const std::vector<Operand>& ops = party.inst->ops;
    const Halves undecided = Both(Either(OfSources(std::span(ops).subspan(kShuffleLane))));
    Halves taken = undecided;
    for (int lane : Lanes(given ? party.lanes : 0)) {
      const int from = ShuffleSource(party.inst->mode, lane, warp.Get(ops[kShuffleLane], lane),
                                     warp.Get(ops[kShuffleControl], lane));
      taken |= (given >> (from < 0 ? lane : from) & Both(1)) << lane;
    }
    Set(ops[0], party.lanes, taken);
    Set(ops[1], party.lanes, undecided);
  }
}

}  // namespace sim::search
