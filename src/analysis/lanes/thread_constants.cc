#include "analysis/lanes/thread_constants.h"

#include <algorithm>

#include "machine/machine.h"
#include "program/liveness.h"
#include "program/shuffle.h"
#include "program/special_registers.h"

namespace sim {
namespace {

constexpr int kMaxDepth = 64;

bool IsThreadIndex(const Preset& preset) {
  if (preset.kind != Preset::kSpecial) return false;
  return std::ranges::any_of(
      std::array{"%tid.x", "%ntid.x", "%laneid", "%cluster_ctarank"},
      [&](const char* name) { return FindSpecialRegister(name)->value == preset.special; });
}

bool IsBitwiseOr(Warp& warp, const Inst& inst) {
  const Kernel& kernel = *warp.cta.launch.kernel;
  if (inst.ops.size() != 3 || !OnlyComputes(kernel, inst) || IsFloat(inst.type)) return false;
  if (!IsRegister(inst.ops[1]) || !IsRegister(inst.ops[2])) return false;
  uint64_t values[] = {0, 0b1100, 0b1010};
  warp.Compute(kernel, inst, values);
  return values[0] == 0b1110;
}

// The lanes in which the setp `inst` compares `a | b` with a constant that one of them exceeds
// alone. LLVM makes `(tid | pid) < 64` of `tid < 64 && pid < 64`.
Mask KnownGreater(ThreadConstants& constants, Warp& warp, const Inst& inst) {
  const uint8_t outcomes = inst.traits.outcomes;
  const bool ignores_sign = bool(outcomes & kLess) == bool(outcomes & kGreater);
  if (!outcomes || !(ignores_sign || inst.type == Type::kU32 || inst.type == Type::kU64)) return 0;
  const auto left = std::ranges::find(inst.ops, false, &Operand::written);
  const Inst* merge = inst.ops.end() - left < 2 ? nullptr : constants.DefinitionOf(left[0]);
  const auto bound = merge && IsBitwiseOr(warp, *merge) ? constants.ValueOf(left[1]) : std::nullopt;
  Mask lanes = 0;
  for (int i = 1; bound && i <= 2; ++i) {
    const auto part = constants.ValueOf(merge->ops[i]);
    for (int lane = 0; part && lane < kWarpSize; ++lane)
      lanes |= (*part)[lane] > (*bound)[lane] ? Bit(lane) : 0;
  }
  return lanes;
}

}  // namespace

ThreadConstants::ThreadConstants(Warp& warp)
    : warp_(warp), kernel_(*warp.cta.launch.kernel), definitions_(kernel_.registers.size()) {
  for (const Inst& inst : kernel_.code) {
    for (const Operand& op : inst.ops) {
      if (op.written && IsRegister(op)) definitions_[op.reg].push_back(&inst);
    }
  }
  for (const Preset& preset : kernel_.presets) {
    if (!IsThreadIndex(preset)) continue;
    Row& row = values_[preset.operand.reg].emplace();
    for (int lane = 0; lane < kWarpSize; ++lane)
      row[lane] = preset.special(warp, lane, preset.argument);
  }
}

std::optional<ThreadConstants::Row> ThreadConstants::ValueOf(const Operand& op, int depth) {
  std::optional<Row> row;
  if (!IsRegister(op)) {
    row.emplace().fill(op.bits == 1 ? warp_.Pred(op) & 1 : warp_.Get(op, 0));
    return row;
  }
  // The empty entry ends a cycle of definitions.
  const auto [known, is_new] = values_.try_emplace(op.reg);
  row = is_new ? values_[op.reg] = Evaluate(op, depth) : known->second;
  if (row && op.negated) {
    for (uint64_t& value : *row) value = !value;
  }
  return row;
}

// Compilers repeat a definition in each arm of a branch.
std::optional<ThreadConstants::Row> ThreadConstants::Evaluate(const Operand& op, int depth) {
  std::optional<Row> common;
  for (const Inst* inst : DefinitionsOf(op)) {
    const std::optional<Row> row = ResultOf(*inst, op, depth);
    if (!row || (common && common != row)) return {};
    common = row;
  }
  return common;
}

std::optional<ThreadConstants::Row> ThreadConstants::ResultOf(const Inst& inst, const Operand& op,
                                                              int depth) {
  if (inst.guarded || depth == kMaxDepth) return {};
  Row result;
  if (inst.traits.shuffles && op.bits > 1) {
    const auto value = ValueOf(inst.ops[kShuffled], depth + 1);
    const auto sources = value ? SourcesOf(inst, depth + 1) : std::nullopt;
    if (!sources) return {};
    for (int lane = 0; lane < kWarpSize; ++lane) result[lane] = (*value)[(*sources)[lane]];
    return result;
  }
  if (!OnlyComputes(kernel_, inst)) return {};
  std::vector<Row> rows;
  size_t position = 0;
  for (const Operand& operand : inst.ops) {
    if (operand.written && IsRegister(operand) && operand.reg == op.reg) position = rows.size();
    const std::optional<Row> row = operand.written ? Row{} : ValueOf(operand, depth + 1);
    if (!row) return {};
    rows.push_back(*row);
  }
  std::vector<uint64_t> values(rows.size());
  for (int lane = 0; lane < kWarpSize; ++lane) {
    std::ranges::transform(rows, values.begin(), [&](const Row& row) { return row[lane]; });
    warp_.Compute(kernel_, inst, values.data());
    result[lane] = values[position];
  }
  return result;
}

Mask ThreadConstants::MayBe(const Operand& predicate, bool value, int depth) {
  if (!IsRegister(predicate)) return value ? warp_.Pred(predicate) : ~warp_.Pred(predicate);
  if (const auto known = outcomes_.find(predicate.reg); known != outcomes_.end())
    return known->second[value != predicate.negated];
  outcomes_[predicate.reg] = {kAllLanes, kAllLanes};
  const Mask unwritten = DefinitionsOf(predicate).empty() ? kAllLanes : 0;
  std::array<Mask, 2> outcomes{unwritten, unwritten};
  for (const Inst* inst : DefinitionsOf(predicate)) {
    if (const auto row = ResultOf(*inst, predicate, 0)) {
      for (int lane = 0; lane < kWarpSize; ++lane) outcomes[(*row)[lane] != 0] |= Bit(lane);
    } else if (!inst->guarded && inst->traits.truth_table && depth < kMaxDepth) {
      for (int inputs = 0; inputs < 4; ++inputs) {
        outcomes[inst->traits.truth_table >> inputs & 1] |=
            MayBe(inst->ops[1], inputs / 2, depth + 1) & MayBe(inst->ops[2], inputs % 2, depth + 1);
      }
    } else {
      const bool is_result =
          !inst->guarded && IsRegister(inst->ops[0]) && inst->ops[0].reg == predicate.reg;
      const bool if_greater = inst->traits.outcomes & kGreater;
      outcomes[if_greater] = kAllLanes;
      outcomes[!if_greater] |= is_result ? ~KnownGreater(*this, warp_, *inst) : kAllLanes;
    }
  }
  return (outcomes_[predicate.reg] = outcomes)[value != predicate.negated];
}

std::optional<ThreadConstants::Permutation> ThreadConstants::SourcesOf(const Inst& shuffle,
                                                                       int depth) {
  const auto b = ValueOf(shuffle.ops[kShuffleLane], depth);
  const auto control = ValueOf(shuffle.ops[kShuffleControl], depth);
  if (!b || !control) return {};
  Permutation sources;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const int source = ShuffleSource(shuffle.mode, lane, (*b)[lane], (*control)[lane]);
    sources[lane] = source < 0 ? lane : source;
  }
  return sources;
}

}  // namespace sim
