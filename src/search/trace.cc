#include "search/trace.h"

#include <algorithm>
#include <utility>

namespace sim::search {
namespace {

void Merge(Clock& into, const Clock& from) {
  if (into.steps.size() < from.steps.size()) into.steps.resize(from.steps.size());
  for (size_t i = 0; i < from.steps.size(); ++i) {
    into.steps[i] = std::max(into.steps[i], from.steps[i]);
  }
  into.latest = std::max(into.latest, from.latest);
}

}  // namespace

bool Trace::Knows(const View& view, Step step) const {
  if (!step) return true;
  const uint32_t column = steps_[step].column;
  if (view.step >= step && steps_[view.step].column == column) return true;
  return view.clock && column < view.clock->steps.size() && view.clock->steps[column] >= step;
}

void Trace::Fold(Clock& clock, Step step) const {
  if (!step) return;
  const uint32_t column = steps_[step].column;
  if (clock.steps.size() <= column) clock.steps.resize(column + 1);
  clock.steps[column] = std::max(clock.steps[column], step);
  clock.latest = std::max(clock.latest, step);
}

// The lanes of a warp make the same join one after another, and so keep sharing a clock.
void Trace::Join(View& into, const View& from) {
  if ((!from.clock || from.clock == into.clock) && Knows(into, from.step)) return;
  auto& last = last_join_;
  if (!last.result || last.into != into.clock || last.from.clock != from.clock ||
      last.from.step != from.step) {
    auto joined = into.clock ? std::make_shared<Clock>(*into.clock) : std::make_shared<Clock>();
    if (from.clock) Merge(*joined, *from.clock);
    Fold(*joined, from.step);
    last = {into.clock, std::move(joined), from};
  }
  into.clock = last.result;
}

void Trace::Join(View& into, Step step) {
  if (!Knows(into, step)) Join(into, steps_[step].view);
}

void Trace::Union::Add(const Trace& trace, const View& view) {
  shared_ = nullptr;
  if (view.clock && view.clock != last_added_) Merge(clock_, *(last_added_ = view.clock));
  trace.Fold(clock_, view.step);
}

View Trace::Union::Get() {
  if (!shared_) shared_ = std::make_shared<Clock>(clock_);
  return {shared_};
}

View Trace::UnionOf(std::span<const Step> steps) const {
  Union all;
  for (Step step : steps) {
    if (step != now()) all.Add(*this, steps_[step].view);
  }
  return all.Get();
}

void Trace::Begin(Process& process, bool settled) {
  process_ = &process;
  node_ = tree_.BeginStep(process.name, process.index, settled);
  footprint_.clear();
  needed_views_.clear();
  for (auto* list : {&needed_, &conflicts_, &races_, &context_}) list->clear();
}

void Trace::Needs(Step step) {
  if (!Precedes(step)) needed_.push_back(step);
}

void Trace::Conflicts(Step step) {
  if (!Precedes(step) && !std::ranges::count(conflicts_, step)) conflicts_.push_back(step);
}

void Trace::Races(Step step) {
  if (!Precedes(step) && !std::ranges::count(races_, step)) races_.push_back(step);
}

void Trace::TryInstead(Name name) {
  if (!tree_.repeating() && !tree_.Covers(node_, name)) tree_.Add(node_, {name});
}

Step Trace::End() {
  Process& process = *std::exchange(process_, nullptr);
  tree_.EndStep(node_, footprint_);
  needed_.insert(needed_.end(), conflicts_.begin(), conflicts_.end());
  if (!tree_.repeating()) {
    // A conflict that another of them follows is reversed once that one has been.
    for (Step step : conflicts_) {
      auto follows = [&](Step other) { return other != step && Knows(steps_[other].view, step); };
      if (std::ranges::none_of(conflicts_, follows)) races_.push_back(step);
    }
    context_.insert(context_.end(), needed_.begin(), needed_.end());
    for (Step race : races_) {
      View past = process.view;
      for (Step other : context_) {
        if (other != now() && !Knows(steps_[other].view, race)) Join(past, other);
      }
      Reverse(race, past, process.name);
    }
  }
  View& view = process.view;
  for (const View& needed : needed_views_) Join(view, needed);
  std::ranges::sort(needed_, std::greater());
  for (Step step : needed_) Join(view, step);
  if (process.column == UINT32_MAX) process.column = columns_++;
  if (view.step && steps_[view.step].column != process.column) {
    Join(view, View{nullptr, std::exchange(view.step, 0)});
  }
  const Step latest = std::max(view.step, view.clock ? view.clock->latest : 0);
  view.step = now();
  steps_.push_back({process.name, process.column, node_, latest, view});
  return view.step;
}

void Trace::Reverse(Step earlier, const View& past, std::optional<Name> name) {
  if (tree_.repeating()) return;
  const uint32_t node = steps_[earlier].node;
  std::vector<Name> plan;
  for (Step step = earlier + 1; step < now(); ++step) {
    const Record& record = steps_[step];
    // Such a step could be the first of the reversed execution.
    if (record.latest_before < earlier && tree_.Covers(node, record.name)) return;
    if (Knows(past, step)) plan.push_back(record.name);
  }
  if (name) plan.push_back(*name);
  if (!plan.empty() && !tree_.Covers(node, plan[0])) tree_.Add(node, std::move(plan));
}

}  // namespace sim::search
