#include "analysis/lanes/lane_liveness.h"

#include <algorithm>
#include <utility>

#include "analysis/lanes/arguments.h"
#include "analysis/lanes/control_dependence.h"
#include "analysis/lanes/thread_constants.h"
#include "machine/machine.h"
#include "program/liveness.h"
#include "program/shuffle.h"

namespace sim {
namespace {

// A register has one mask for all its uses, but for those that follow a definition in their own
// block. That loses little, since compilers emit few registers that are written twice.
class LaneLiveness {
 public:
  explicit LaneLiveness(Warp& warp)
      : kernel_(*warp.cta.launch.kernel),
        constants_(warp),
        positions_(Positions(kernel_)),
        targets_(kernel_.code.size()),
        reach_(kernel_.code.size() + 1),
        effects_(kernel_.code.size()),
        live_in_block_(kernel_.code.size()),
        live_(kernel_.registers.size()) {
    for (size_t i = 0; i < kernel_.branches.size(); ++i)
      targets_[kernel_.branches[i]] = kernel_.targets[i];
    for (const Inst& inst : kernel_.code)
      stores_to_caller_.push_back(StoresToCallersVariable(kernel_, constants_, inst));
    FindReach();
  }

  const std::vector<Mask>& reach() const { return reach_; }

  // Adds to what is known to be live. With `strict`, it matters that a load or a shuffle runs even
  // where its result does not: the one can fault, and the other waits for the warp.
  void FindLiveRegisters(const ControlDependence& control, bool strict) {
    strict_ = strict;
    do {
      for (uint32_t pc = kernel_.code.size(); pc-- > 0;) Visit(pc, control);
    } while (std::exchange(changed_, false));
  }

  Mask LiveResults(const Inst& inst) const {
    Mask lanes = live_in_block_[&inst - kernel_.code.data()];
    for (const Operand& op : inst.ops) lanes |= op.written && IsRegister(op) ? live_[op.reg] : 0;
    return lanes;
  }

 private:
  Mask GuardMayBe(const Inst& inst, bool value) {
    return inst.guarded ? constants_.MayBe(inst.guard, value) : value ? kAllLanes : 0;
  }

  static bool Leaves(const Inst& inst) {
    return inst.traits.role == Role::kBranch || inst.traits.role == Role::kExit;
  }

  void FindReach() {
    reach_[0] = kAllLanes;
    for (bool again = true; std::exchange(again, false);) {
      for (uint32_t pc = 0; pc < kernel_.code.size(); ++pc) {
        const Inst& inst = kernel_.code[pc];
        reach_[pc + 1] |= Leaves(inst) ? reach_[pc] & GuardMayBe(inst, false) : reach_[pc];
        for (uint32_t target : targets_[pc]) {
          const Mask taken = reach_[pc] & GuardMayBe(inst, true);
          again |= target <= pc && taken & ~reach_[target];
          reach_[target] |= taken;
        }
      }
    }
  }

  // The mask that a use of `op` by the current instruction adds to.
  Mask& LiveMask(const Operand& op) {
    const auto definitions = constants_.DefinitionsOf(op);
    const auto after = std::ranges::lower_bound(definitions, &kernel_.code[pc_]);
    if (definitions.size() < 2 || after == definitions.begin()) return live_[op.reg];
    const uint32_t last = after[-1] - kernel_.code.data();
    const bool only = !after[-1]->guarded && positions_[last].block == positions_[pc_].block;
    return only ? live_in_block_[last] : live_[op.reg];
  }

  void Use(const Operand& op, Mask lanes) {
    if (!IsRegister(op) || !lanes) return;
    Mask& live = LiveMask(op);
    if (!(lanes & ~live)) return;
    // A predicate that is known in a lane depends on nothing there.
    if (op.bits == 1) lanes &= constants_.MayBe(op, true) & constants_.MayBe(op, false);
    changed_ |= (lanes & ~live) != 0;
    live |= lanes;
  }

  void UseSources(const Inst& inst, Mask lanes) {
    for (const Operand& op : inst.ops) {
      // A wgmma reads its results too.
      if (!op.written || inst.traits.async != AsyncKind::kNone) Use(op, lanes);
    }
  }

  // Whether the address `op` is computed from that of a variable of the module.
  bool IsInVariable(const Operand& op, int depth = 3) const {
    if (!IsRegister(op)) return false;
    const auto is_variable = [&](const Preset& preset) {
      return preset.kind == Preset::kGlobalAddress && preset.operand.reg == op.reg;
    };
    if (std::ranges::any_of(kernel_.presets, is_variable)) return true;
    return depth && std::ranges::any_of(constants_.DefinitionsOf(op), [&](const Inst* inst) {
             return std::ranges::any_of(inst->ops, [&](const Operand& source) {
               return !source.written && !source.is_address && IsInVariable(source, depth - 1);
             });
           });
  }

  // Whether it computes with no more than its thread's local memory and carry flag, and the
  // module's read-only tables, as libdevice's functions do.
  bool IsPrivate(const Inst& inst) const {
    if (inst.traits.role == Role::kCarry) return true;
    if (inst.traits.role == Role::kLoad && inst.order.non_coherent)
      return std::ranges::any_of(inst.ops,
                                 [&](auto& op) { return op.is_address && IsInVariable(op); });
    return inst.space == Space::kLocal &&
           (inst.traits.role == Role::kLoad || inst.traits.role == Role::kStore);
  }

  // Returns the lanes that give or get a `wanted` result.
  Mask VisitCollective(const Inst& inst, Mask wanted) {
    if (!wanted) return 0;
    const auto sources = inst.traits.shuffles ? constants_.SourcesOf(inst) : std::nullopt;
    if (!sources) {
      UseSources(inst, kAllLanes);
      return kAllLanes;
    }
    Mask read = 0;
    for (int lane : Lanes(wanted)) read |= Bit((*sources)[lane]);
    Use(inst.ops[kShuffled], read);
    return wanted | read;
  }

  void UsePrivateState(Mask lanes) {
    changed_ |= (lanes & ~private_live_) != 0;
    private_live_ |= lanes;
  }

  void Visit(uint32_t pc, const ControlDependence& control) {
    pc_ = pc;
    const Inst& inst = kernel_.code[pc];
    const Mask runs = reach_[pc] & GuardMayBe(inst, true), wanted = runs & LiveResults(inst);
    Mask effects = runs, guard_matters = reach_[pc];
    if (Leaves(inst) || Jumps(kernel_, inst)) {
      effects = wanted;  // A call copies its arguments.
      for (uint32_t dependent : control.dependents[pc]) effects |= effects_[dependent];
      UseSources(inst, guard_matters = effects &= reach_[pc]);
    } else if (IsPrivate(inst) || (!strict_ && stores_to_caller_[pc])) {
      const bool writes_state = inst.traits.role != Role::kLoad;
      effects = guard_matters = wanted | (writes_state ? runs & private_live_ : 0);
      UseSources(inst, effects);
      UsePrivateState(effects);
    } else if (inst.traits.role == Role::kSelect) {
      Use(inst.ops[1], wanted & constants_.MayBe(inst.ops[3], true));
      Use(inst.ops[2], wanted & constants_.MayBe(inst.ops[3], false));
      Use(inst.ops[3], effects = guard_matters = wanted);
    } else if (OnlyComputes(kernel_, inst)) {
      UseSources(inst, effects = guard_matters = wanted);
      if (inst.space == Space::kLocal) UsePrivateState(wanted);  // cvta lets any access reach it.
    } else if (ComputesAcrossLanes(inst)) {
      const Mask exchanging = VisitCollective(inst, wanted) & runs;
      if (!strict_) effects = guard_matters = exchanging;
      Use(inst.ops.back(), inst.traits.shuffles ? effects : 0);  // The member mask.
    } else {
      // A loop may wait for a load's value, although it does nothing with it.
      const bool only_reads = inst.traits.role == Role::kLoad && !control.decides_loop[pc] &&
                              (inst.order.sem == Sem::kWeak || inst.order.is_volatile);
      if (only_reads && !strict_) effects = guard_matters = wanted;
      UseSources(inst, effects);
      // A generic address may be a local one, and a call takes its arguments from local memory.
      const bool addresses = std::ranges::any_of(inst.ops, &Operand::is_address);
      if (inst.space == Space::kGeneric && (addresses || inst.traits.role == Role::kOther))
        UsePrivateState(effects);
    }
    if (control.endless[pc]) effects = reach_[pc];
    if (inst.guarded) Use(inst.guard, guard_matters);
    changed_ |= std::exchange(effects_[pc], effects) != effects;
  }

  const Kernel& kernel_;
  ThreadConstants constants_;
  const std::vector<Position> positions_;
  std::vector<std::span<const uint32_t>> targets_;  // Of each instruction.
  std::vector<Mask> reach_;                         // The lanes that may come to each.
  std::vector<Mask> effects_;                       // The lanes in which it matters that it runs.
  std::vector<Mask>
      live_in_block_;       // Of its results, by the uses that no other definition reaches.
  std::vector<Mask> live_;  // By register.
  std::vector<bool> stores_to_caller_;  // By instruction.
  Mask private_live_ = 0;               // Local memory and the carry flag count as one register.
  uint32_t pc_ = 0;                     // Of the instruction that is visited.
  bool strict_ = false, changed_ = false;
};

}  // namespace

bool ComputesAcrossLanes(const Inst& inst) {
  return inst.traits.collective && inst.traits.role == Role::kOther &&
         inst.traits.async == AsyncKind::kNone &&
         std::ranges::any_of(inst.ops, &Operand::written) &&
         std::ranges::none_of(inst.ops, &Operand::is_address);
}

std::vector<Mask> ReachingLanes(Warp& warp) { return LaneLiveness(warp).reach(); }

std::vector<ResultUse> ResultUses(Warp& warp, const ControlDependence& control) {
  const std::vector<Inst>& code = warp.cta.launch.kernel->code;
  std::vector<ResultUse> uses(code.size());
  LaneLiveness liveness(warp);
  liveness.FindLiveRegisters(control, /*strict=*/false);
  for (size_t pc = 0; pc < code.size(); ++pc) uses[pc].unused = ~liveness.LiveResults(code[pc]);
  liveness.FindLiveRegisters(control, /*strict=*/true);
  for (size_t pc = 0; pc < code.size(); ++pc) {
    uses[pc].dead = ~liveness.LiveResults(code[pc]);
    uses[pc].unused &= ~uses[pc].dead;
  }
  return uses;
}

}  // namespace sim
