#include "analysis/race/report/causes.h"

#include "analysis/race/report/post_mortem.h"
#include "analysis/race/world.h"

namespace sim::race {
namespace {

constexpr size_t kStepsKept = 2048;
// Enough for the other roles of a pipeline to finish the phase, and too few to push out its start.
constexpr uint32_t kStepsAfterError = kStepsKept / 2;

// The lanes of an instruction arrive one by one.
bool Continues(const BarrierStep& last, const BarrierStep& step) {
  return last.kind == step.kind && !step.by_work && !step.waits() && last.inst == step.inst &&
         last.block == step.block && last.warp == step.warp && last.barrier == step.barrier &&
         last.phase == step.phase && last.lanes < step.lanes;
}

WarpRef WarpOf(const Record& record) {
  return {&*record.block, record.warp, record.epoch.time, !record.writes(),
          record.strand == Strand::kWgmma};
}

}  // namespace

void Causes::Add(BarrierHistory& history, const BarrierStep& step) {
  auto& steps = history.steps;
  if (!steps.empty() && Continues(steps.back(), step)) {
    steps.back().lanes |= step.lanes;
    steps.back().value += step.value;
    return;
  }
  if (steps.size() == kStepsKept) {
    steps.pop_front();
    history.truncated = true;
  }
  steps.push_back(step);
  const Cluster* cluster = errors_.cluster;
  if (!cluster || step.block->cluster != cluster->index) return;
  if (--steps_left_ == 0) Diagnose();
}

bool Causes::Collects(const Block& block) {
  if (errors_.cluster)
    return Distance(*world_.Of(*errors_.cluster->ctas[0]).block, block) <= Scope::kCluster;
  if (block.retired || !diagnosed_.insert(block.grid->number).second) return false;
  for (const auto& [cta, state] : world_.ctas) {
    if (&*state->block == &block) errors_.cluster = &cta->cluster;
  }
  steps_left_ = kStepsAfterError;
  return true;
}

void Causes::OnRace(const Record& earlier, const Record& later) {
  if (Collects(*later.block) && !errors_.race) errors_.race = {WarpOf(earlier), WarpOf(later)};
}

void Causes::OnPhaseError(const Block& block, int warp) {
  if (Collects(block) && !errors_.phase_error) errors_.phase_error = {&block, warp};
}

void Causes::OnFault(const Finding& fault, bool may_resume) {
  const std::string_view rule = RuleOf(fault.kind);
  const bool deadlock = rule == "deadlock", surplus = rule == "mbarrier-surplus-arrival";
  for (const auto& [cta, state] : world_.ctas) {
    if (!(deadlock || surplus) || !fault.site || cta->id != fault.site->block ||
        cta->launch.device != fault.site->gpu || cta->launch.kernel->name() != fault.kernel) {
      continue;
    }
    if (surplus) OnPhaseError(*state->block, fault.site->warp);
    // One fault in a kernel's code usually stops all of its clusters.
    if (errors_.cluster || (!(deadlock && may_resume) && Collects(*state->block))) {
      errors_.deadlock = deadlock;
      errors_.stopped = surplus;
    }
    break;
  }
  if (errors_.cluster) Diagnose();
}

void Causes::Diagnose() {
  const FirstErrors errors = std::exchange(errors_, {});
  if (std::optional<Finding> cause = FindCause(world_, errors)) {
    cause->kernel = errors.cluster->launch.kernel->name();
    world_.machine.findings.push_back(*std::move(cause));
  }
}

}  // namespace sim::race
