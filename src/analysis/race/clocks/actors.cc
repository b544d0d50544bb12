#include "analysis/race/clocks/actors.h"

#include <algorithm>

namespace sim::race {

Actor Actors::Take(Time& time) {
  if (free_.empty()) {
    slots_.emplace_back();
    return static_cast<Actor>(slots_.size() - 1);
  }
  Actor actor = free_.back();
  free_.pop_back();
  slots_[actor].state = State::kActive;
  time = std::max(time, slots_[actor].last + 1);
  return actor;
}

void Actors::Reclaim(const std::vector<bool>& named) {
  for (Actor actor = static_cast<Actor>(slots_.size()); actor-- > 0;) {
    if (slots_[actor].state != State::kRetired || named[actor]) continue;
    slots_[actor].state = State::kFree;
    free_.push_back(actor);
  }
}

}  // namespace sim::race
