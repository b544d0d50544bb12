#include "search/trace.h"

#include <algorithm>
#include <utility>

namespace sim::search {
namespace {

void SortLatestFirst(std::vector<Step>& steps) {
  std::ranges::sort(steps, std::greater());
  steps.erase(std::unique(steps.begin(), steps.end()), steps.end());
}

}  // namespace

bool Trace::Knows(const View& view, Step step) const {
  if (!step) return true;
  const uint32_t column = steps_[step].column;
  if (view.step >= step && steps_[view.step].column == column) return true;
  return view.clock && view.clock->At(column) >= step;
}

bool Trace::KnowsAnyOf(const View& view, Name cluster) const {
  if (view.step && steps_[view.step].cluster == cluster) return true;
  return view.clock && std::ranges::any_of(columns_.at(cluster).chunks, [&](uint32_t chunk) {
           return view.clock->HasChunk(chunk);
         });
}

void Trace::Fold(Clock& clock, Step step) const {
  if (step) clock.Raise(steps_[step].column, step);
}

uint32_t Trace::NewColumn(Name cluster) {
  Columns& columns = columns_[cluster];
  const uint32_t at = columns.used++ % Clock::kChunkColumns;
  if (!at) columns.chunks.push_back(chunks_++);
  return columns.chunks.back() * Clock::kChunkColumns + at;
}

// The lanes of a warp make the same join one after another, and so keep sharing a clock.
void Trace::Join(View& into, const View& from) {
  if ((!from.clock || from.clock == into.clock) && Knows(into, from.step)) return;
  auto& last = last_join_;
  if (!last.result || last.into != into.clock || last.from.clock != from.clock ||
      last.from.step != from.step) {
    auto joined = into.clock ? std::make_shared<Clock>(*into.clock) : std::make_shared<Clock>();
    if (from.clock) joined->Merge(*from.clock);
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
  if (view.clock && view.clock != last_added_) clock_.Merge(*(last_added_ = view.clock));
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

void Trace::Begin(Process& process, const Inst* inst, bool settled) {
  process_ = &process;
  inst_ = inst;
  node_ = tree_.BeginStep(process.name, process.index, settled);
  footprint_.clear();
  needed_views_.clear();
  for (auto* list : {&needed_, &conflicts_, &races_, &context_}) list->clear();
}

void Trace::Needs(Step step) {
  if (!Precedes(step)) needed_.push_back(step);
}

void Trace::Conflicts(Step step) {
  if (!Precedes(step)) conflicts_.push_back(step);
}

void Trace::Races(Step step) {
  if (!Precedes(step)) races_.push_back(step);
}

void Trace::TryInstead(Name name) {
  if (!tree_.repeating() && !tree_.Covers(node_, name)) tree_.Add(node_, {name}, inst_);
}

void Trace::ReverseRaces(const Process& process) {
  // A conflict that another of them follows is reversed once that one has been.
  Clock followed;
  for (Step step : conflicts_) {
    if (followed.At(steps_[step].column) >= step) continue;
    races_.push_back(step);
    if (step == conflicts_.back()) break;
    if (const auto& clock = steps_[step].view.clock) followed.Merge(*clock);
    Fold(followed, step);
  }
  SortLatestFirst(races_);
  context_.insert(context_.end(), needed_.begin(), needed_.end());
  for (Step race : races_) {
    Union past;
    past.Add(*this, process.view);
    for (Step other : context_) {
      if (other != now() && !Knows(steps_[other].view, race)) past.Add(*this, steps_[other].view);
    }
    Reverse(race, past.Get(), process.name);
  }
}

Step Trace::End() {
  Process& process = *std::exchange(process_, nullptr);
  tree_.EndStep(node_, footprint_);
  SortLatestFirst(conflicts_);
  needed_.insert(needed_.end(), conflicts_.begin(), conflicts_.end());
  for (const auto* steps : {&needed_, &races_}) {
    for (Step step : *steps) {
      if (steps_[step].cluster != process.cluster)
        interacting.insert({steps_[step].cluster, process.cluster});
    }
  }
  if (!tree_.repeating()) ReverseRaces(process);
  View& view = process.view;
  for (const View& needed : needed_views_) Join(view, needed);
  if (needed_.size() > 1) Join(view, UnionOf(needed_));
  if (needed_.size() == 1) Join(view, needed_[0]);
  return Append(process, process.name, inst_);
}

Step Trace::Mark(Process& process, const Inst& inst) { return Append(process, 0, &inst); }

Step Trace::Append(Process& process, Name name, const Inst* inst) {
  View& view = process.view;
  if (process.column == UINT32_MAX) process.column = NewColumn(process.cluster);
  if (view.step && steps_[view.step].column != process.column) {
    Join(view, View{nullptr, std::exchange(view.step, 0)});
  }
  const Step latest = std::max(view.step, view.clock ? view.clock->latest() : 0);
  view.step = now();
  steps_.push_back({name, process.cluster, inst, process.column, node_, latest, view});
  return view.step;
}

void Trace::Reverse(Step earlier, const View& past, std::optional<Name> name) {
  if (tree_.repeating()) return;
  const uint32_t node = steps_[earlier].node;
  std::vector<Name> plan;
  for (Step step = earlier + 1; step < now(); ++step) {
    const Record& record = steps_[step];
    if (!record.name) continue;
    // Such a step could be the first of the reversed execution.
    if (record.latest_before < earlier && tree_.Covers(node, record.name)) return;
    if (Knows(past, step)) plan.push_back(record.name);
  }
  if (name) plan.push_back(*name);
  if (!plan.empty() && !tree_.Covers(node, plan[0]))
    tree_.Add(node, std::move(plan), steps_[earlier].inst);
}

}  // namespace sim::search
