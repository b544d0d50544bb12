// Actors and their times, which name events.
#pragma once

#include <vector>

#include "analysis/race/clocks/counted.h"

namespace sim::race {

// A sequence of events with 32 lanes: a warp, one of its queues of asynchronous work, a single
// asynchronous operation, or the end of a launch. An actor's events are numbered by a rising
// `Time`, from 1.
using Actor = uint32_t;
using Time = uint32_t;

// As in FastTrack: one event, as its actor and that actor's time.
struct Epoch {
  Actor actor = 0;
  Time time = 0;
};

// Actor 0 has no events of its own; see `ExecutionOrder`.
constexpr Actor kFirstActor = 1;

// Allocates actors, and reuses those that no record refers to, so that clocks do not grow with the
// grid. A number's next holder starts at a later time, so old entries do not cover its events.
class Actors {
 public:
  Actors() : slots_(kFirstActor) {}

  // Raises `time` past every event of the number's earlier holders.
  Actor Take(Time& time);
  // The actor's last event was at `time`.
  void Retire(Actor actor, Time time) { slots_[actor] = {time, State::kRetired}; }
  // Frees each retired actor that no record refers to, which `named` says.
  void Reclaim(const std::vector<bool>& named);
  size_t size() const { return slots_.size(); }

 private:
  enum class State : uint8_t { kActive, kRetired, kFree };
  struct Slot {
    Time last = 0;
    State state = State::kActive;
  };
  Vector<Slot> slots_;
  Vector<Actor> free_;
};

}  // namespace sim::race
