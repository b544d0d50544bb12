#include "analysis/lanes/dead_loads.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "analysis/lanes/control_dependence.h"
#include "analysis/lanes/thread_constants.h"
#include "machine/machine.h"
#include "program/liveness.h"

namespace sim {
namespace {

constexpr uint32_t kWindow = 96;  // How many instructions after a load count as nearby.

// A predicate register has `value`, as the instruction `written_at` leaves it. That is the load
// itself if nothing nearby writes the register.
struct Literal {
  uint32_t reg, written_at;
  bool value;
  auto operator<=>(const Literal&) const = default;
};
using Conjunction = std::set<Literal>;

void Intersect(std::optional<Conjunction>& all, const Conjunction& other) {
  if (!all) all = other;
  std::erase_if(*all, [&](const Literal& literal) { return !other.contains(literal); });
}

// What a loaded value needs in order to matter, and the instructions that have yet to compute it.
struct Condition {
  Operand predicate;
  std::vector<const Inst*> slice;
};

// Follows a load's value through the straight-line code after it.
class NearbyUses {
 public:
  explicit NearbyUses(const Kernel& kernel)
      : kernel_(kernel), positions_(Positions(kernel)), reads_(kernel.registers.size()) {
    for (const Inst& inst : kernel.code) {
      if (inst.guarded && IsRegister(inst.guard)) ++reads_[inst.guard.reg];
      for (const Operand& op : inst.ops) {
        if (IsRegister(op) && Reads(inst, op)) ++reads_[op.reg];
      }
    }
  }

  std::vector<Condition> ConditionsOf(uint32_t load) {
    load_ = load;
    tainted_.clear();
    needed_.reset();
    // A lane that skips a guarded load keeps the value of an earlier trip, under other predicates.
    if (kernel_.code[load].guarded && !OverwritesFreshValues(load)) return {};
    Taint(kernel_.code[load], {});
    const uint32_t end = std::min<size_t>(load + kWindow, kernel_.code.size());
    for (uint32_t pc = load + 1; pc < end && (!needed_ || !needed_->empty()); ++pc) {
      if (positions_[pc].block != positions_[load].block) break;
      if (kernel_.code[pc].traits.role == Role::kBranch) break;
      Visit(pc);
    }
    for (const auto& [reg, tainted] : tainted_) {
      if (tainted.reads < reads_[reg]) Intersect(needed_, tainted.only_if);
    }
    std::vector<Condition> conditions;
    for (const Literal& literal : needed_.value_or(Conjunction{})) {
      if (auto condition = Slice(literal)) conditions.push_back(*std::move(condition));
    }
    return conditions;
  }

 private:
  // A register that depends on the value, in the lanes where `only_if` holds.
  struct Tainted {
    Conjunction only_if;
    uint32_t reads = 0;
  };

  static bool Reads(const Inst& inst, const Operand& op) {
    return !op.written || inst.traits.async != AsyncKind::kNone;
  }

  static bool Writes(const Inst& inst, uint32_t reg) {
    return std::ranges::any_of(
        inst.ops, [&](auto& op) { return op.written && IsRegister(op) && op.reg == reg; });
  }

  // Whether its block sets each of its results just before, as Triton does to a masked load's.
  bool OverwritesFreshValues(uint32_t load) const {
    return std::ranges::all_of(kernel_.code[load].ops, [&](const Operand& op) {
      if (!op.written || !IsRegister(op)) return true;
      for (uint32_t pc = load; pc-- > 0 && load - pc < kWindow;) {
        if (positions_[pc].block != positions_[load].block) break;
        if (!kernel_.code[pc].guarded && Writes(kernel_.code[pc], op.reg)) return true;
      }
      return false;
    });
  }

  void Taint(const Inst& inst, const Conjunction& only_if) {
    for (const Operand& op : inst.ops) {
      if (!op.written || !IsRegister(op)) continue;
      if (!tainted_.try_emplace(op.reg, Tainted{only_if}).second) tainted_[op.reg].only_if = {};
    }
  }

  void Require(Conjunction& only_if, uint32_t pc, const Operand& predicate, bool value) const {
    if (!IsRegister(predicate)) return;
    while (--pc > load_ && !Writes(kernel_.code[pc], predicate.reg)) continue;
    only_if.insert({predicate.reg, pc, value != predicate.negated});
  }

  Tainted* Read(const Operand& op) {
    const auto tainted = IsRegister(op) ? tainted_.find(op.reg) : tainted_.end();
    if (tainted == tainted_.end()) return nullptr;
    ++tainted->second.reads;
    return &tainted->second;
  }

  void Visit(uint32_t pc) {
    const Inst& inst = kernel_.code[pc];
    if (const Tainted* guard = inst.guarded ? Read(inst.guard) : nullptr)
      Intersect(needed_, guard->only_if);
    std::optional<Conjunction> only_if;
    for (size_t i = 0; i < inst.ops.size(); ++i) {
      const Tainted* source = Reads(inst, inst.ops[i]) ? Read(inst.ops[i]) : nullptr;
      if (!source) continue;
      Conjunction path = source->only_if;
      if (inst.traits.role == Role::kSelect && i < 3) Require(path, pc, inst.ops[3], i == 1);
      if (inst.guarded) Require(path, pc, inst.guard, true);
      Intersect(only_if, path);
    }
    if (!only_if) return;
    if (OnlyComputes(kernel_, inst) && !inst.guarded) return Taint(inst, *only_if);
    Intersect(needed_, *only_if);
  }

  std::optional<Condition> Slice(const Literal& literal) const {
    Condition condition{kernel_.registers[literal.reg].operand, {}};
    condition.predicate.negated = !literal.value;
    std::set<uint32_t> inputs{literal.reg};
    for (uint32_t pc = literal.written_at + 1; pc-- > load_;) {
      const Inst& inst = kernel_.code[pc];
      if (std::ranges::none_of(inputs, [&](uint32_t reg) { return Writes(inst, reg); })) continue;
      if (inst.guarded || inst.wrapped || !OnlyComputes(kernel_, inst)) return {};
      condition.slice.insert(condition.slice.begin(), &inst);
      for (const Operand& op : inst.ops) {
        if (IsRegister(op) && !op.written) inputs.insert(op.reg);
      }
    }
    return condition;
  }

  const Kernel& kernel_;
  const std::vector<Position> positions_;
  std::vector<uint32_t> reads_;  // How many operands read each register.
  uint32_t load_ = 0;
  std::map<uint32_t, Tainted> tainted_;
  std::optional<Conjunction> needed_;  // By every use so far that does more than compute.
};

// Runs the slice ahead of its time, and then restores the registers.
Mask Holds(Warp& warp, const Condition& condition) {
  static thread_local std::vector<uint8_t> saved;
  for (const Inst* inst : condition.slice) {
    for (const Operand& op : inst->ops) {
      const uint8_t* row = warp.Row<uint8_t>(op);
      if (op.written) saved.insert(saved.end(), row, row + RowBytes(op.bits));
    }
    inst->exec(warp, *inst, kAllLanes);
  }
  const Mask holds = warp.Pred(condition.predicate);
  for (auto inst = condition.slice.rbegin(); inst != condition.slice.rend(); ++inst) {
    for (auto op = (*inst)->ops.rbegin(); op != (*inst)->ops.rend(); ++op) {
      if (!op->written) continue;
      std::copy(saved.end() - RowBytes(op->bits), saved.end(), warp.Row<uint8_t>(*op));
      saved.resize(saved.size() - RowBytes(op->bits));
    }
  }
  return holds;
}

}  // namespace

// Every machine that runs a kernel shares its analysis, since `explore` makes one for each seed.
struct DeadLoads::Analysis {
  explicit Analysis(const Kernel& kernel) : control(kernel), conditions(kernel.code.size()) {
    NearbyUses uses(kernel);
    for (uint32_t pc = 0; pc < kernel.code.size(); ++pc) {
      const Inst& inst = kernel.code[pc];
      if (inst.traits.role == Role::kLoad && inst.space != Space::kParam)
        conditions[pc] = uses.ConditionsOf(pc);
    }
  }

  static std::shared_ptr<Analysis> Of(const std::shared_ptr<const Kernel>& kernel) {
    static std::mutex mutex;
    static std::map<std::weak_ptr<const Kernel>, std::shared_ptr<Analysis>, std::owner_less<>> all;
    const std::lock_guard lock(mutex);
    if (const auto known = all.find(kernel); known != all.end()) return known->second;
    std::erase_if(all, [](const auto& item) { return item.first.expired(); });
    return all[kernel] = std::make_shared<Analysis>(*kernel);
  }

  const std::vector<ResultUse>& UsesOf(Warp& warp) {
    const Dim3 block = warp.cta.launch.block;
    const std::lock_guard lock(mutex);
    std::vector<ResultUse>& results =
        uses_by_warp[{block.x, block.y, block.z, warp.cta.rank, uint32_t(warp.index)}];
    if (results.empty()) results = ResultUses(warp, control);
    return results;
  }

  const ControlDependence control;
  std::vector<std::vector<Condition>> conditions;  // By instruction.
  std::map<std::array<uint32_t, 5>, std::vector<ResultUse>> uses_by_warp;
  std::mutex mutex;
};

ResultUse DeadLoads::Find(Warp& warp, const Inst& load) {
  const Launch& launch = warp.cta.launch;
  if (!analysis_) analysis_ = Analysis::Of(launch.kernel);
  const size_t index = warp.cta.rank * kWarpSize + warp.index;
  if (index >= tables_.size()) tables_.resize(index + 1);
  Table& table = tables_[index];
  if (!table.uses || table.block != launch.block) table = {launch.block, &analysis_->UsesOf(warp)};
  const uint32_t pc = warp.PcOf(load);
  ResultUse use = (*table.uses)[pc];
  for (const Condition& condition : analysis_->conditions[pc]) use.dead |= ~Holds(warp, condition);
  use.unused &= ~use.dead;
  return use;
}

}  // namespace sim
