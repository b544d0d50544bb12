#include "analysis/race/clocks/clock.h"

#include <algorithm>

namespace sim::race {
namespace {

// How many listed events a clock takes along with a newer tree. Its own must still fit beside them.
constexpr uint32_t kMostForeign = 4;

}  // namespace

inline Mask Clock::State::Lanes(Epoch epoch) const {
  Mask lanes = 0;
  for (const Recent& event : recent()) {
    if (event.epoch.actor != epoch.actor || event.epoch.time < epoch.time) continue;
    if ((lanes |= event.lanes) == kAllLanes) return lanes;
  }
  return lanes | tree.Lanes(epoch);
}

Mask Clock::Lanes(Epoch epoch) const { return state_ ? state_->Lanes(epoch) : 0; }

bool Clock::State::HasRecentOf(const State& other) const {
  for (uint32_t i = 0; i < other.count; ++i) {
    if (!Has(other.list[i], i)) return false;
  }
  return true;
}

inline bool Clock::State::Has(const Recent& event, uint32_t hint) const {
  const Recent& likely = list[hint];
  if (hint < count && likely.epoch.actor == event.epoch.actor &&
      likely.epoch.time >= event.epoch.time && !(event.lanes & ~likely.lanes)) {
    return true;
  }
  return !(event.lanes & ~Lanes(event.epoch));
}

uint64_t Clock::State::Version() {
  if (!version) version = FreshVersion();
  return version;
}

bool Clock::State::AddToList(const Recent& event) {
  const auto is_covered = [&](const Recent& old) {
    return old.epoch.actor == event.epoch.actor && old.epoch.time <= event.epoch.time &&
           (old.epoch.time == event.epoch.time || !(old.lanes & ~event.lanes));
  };
  const auto end = list.begin() + count, place = std::find_if(list.begin(), end, is_covered);
  if (place == list.end()) return false;
  const bool merges = place != end && place->epoch.time == event.epoch.time;
  *place = {event.epoch, event.lanes | (merges ? place->lanes : 0)};
  count += place == end;
  return true;
}

void Clock::State::Flush() {
  for (const Recent& event : recent()) tree.Raise(event.epoch, event.lanes);
  count = 0;
}

Clock::State& Clock::Mutable() {
  if (state_ && !state_.unique()) {
    const uint64_t original = state_->Version();
    state_.Mutable().contains = original;
  }
  State& own = state_.Mutable();
  own.version = 0;
  return own;
}

void Clock::Raise(Epoch epoch, Mask lanes) {
  if (!(lanes & ~Lanes(epoch))) return;
  State& own = Mutable();
  while (!own.AddToList({epoch, lanes})) own.Flush();
}

bool Clock::JoinList(const State& other) {
  for (uint32_t i = 0; i < other.count; ++i) {
    if (state_->Has(other.list[i], i)) continue;
    State& own = Mutable();
    while (!own.AddToList(other.list[i])) {
      if (own.tree == other.tree) return false;
      own.Flush();
    }
  }
  return true;
}

bool Clock::Adopt(const Counted<State>& other) {
  if (!other->tree.Contains(state_->tree) || !other->HasRecentOf(*state_)) return false;
  if (!state_.unique()) other->contains = state_->Version();
  state_ = other;
  return true;
}

void Clock::JoinTree(const ClockTree& tree) {
  State& own = Mutable();
  own.tree.Join(tree);
  const auto is_in_tree = [&](const Recent& event) {
    return !(event.lanes & ~own.tree.Lanes(event.epoch));
  };
  const auto first = own.list.begin();
  own.count = std::remove_if(first, first + own.count, is_in_tree) - first;
}

void Clock::JoinStates(const Counted<State>& other) {
  if (!state_ || (state_->version && other->contains == state_->version)) {
    state_ = other;
    return;
  }
  if (other->version && state_->contains == other->version) return;
  if (!state_->tree.Contains(other->tree)) {
    // News from afar goes into the sender's tree, which all who receive it then share.
    if (other->count > kMostForeign) other->Flush();
    if (Adopt(other)) return;
    JoinTree(other->tree);
  } else if (state_->tree == other->tree && Adopt(other)) {
    return;
  }
  if (!JoinList(*other)) {
    other->Flush();
    JoinTree(other->tree);
  }
  state_->contains = other->Version();
}

}  // namespace sim::race
