#include "search/repetition.h"

#include <algorithm>
#include <utility>

#include "search/kernel_facts.h"

namespace sim::search {
namespace {

constexpr size_t kMaxVisits = 256;

}  // namespace

Name Place::name() const { return Mix(Mix(owner, address), size); }

bool Repetition::blocked() const {
  return cycle_ && std::ranges::all_of(std::span(readings_).subspan(*cycle_), &Reading::unchanged);
}

void Repetition::Clear() {
  visits_.clear();
  readings_.clear();
  cycle_.reset();
  repeating_ = false;
}

void Repetition::Visit(uint64_t state) {
  if (visits_.size() == kMaxVisits) Clear();
  for (auto [earlier, readings] : visits_) {
    if (earlier == state && readings < readings_.size()) cycle_ = readings;
  }
  visits_.emplace_back(state, readings_.size());
}

std::span<const Reading> Repetition::Resume() {
  repeating_ |= cycle_.has_value();
  return std::span(readings_).subspan(std::exchange(cycle_, {}).value_or(readings_.size()));
}

}  // namespace sim::search
