// Finds, as it runs, a polling loop that the static analysis does not: one that votes, or meets at
// a barrier, or waits for either of two flags.
//
// A thread, the lanes of a rendezvous or a whole CTA that comes back to an earlier state with no
// effect on the way would go round again. So its polls block until something that it read changes.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <vector>

#include "search/tree.h"

namespace sim::search {

using Value = std::array<uint8_t, 32>;

// Some bytes of global or shared memory.
struct Place {
  Name owner;  // A CTA, or zero for global memory.
  uint64_t address, size;
  const uint8_t* storage;

  Name name() const;
};

struct Reading {
  Place place;
  Value value = {};

  explicit Reading(const Place& place) : Reading(place, place.storage) {}
  Reading(const Place& place, const uint8_t* bytes) : place(place) {
    std::memcpy(value.data(), bytes, place.size);
  }
  bool unchanged() const { return std::memcmp(place.storage, value.data(), place.size) == 0; }
};

class Repetition {
 public:
  // Whether it has polled since its last effect.
  bool active() const { return !readings_.empty(); }
  // Whether an iteration since then has changed nothing, so that it now reads the newest values.
  bool repeating() const { return repeating_; }
  // Whether its last iteration changed nothing, and whether the next would change nothing too.
  bool cycling() const { return cycle_.has_value(); }
  bool blocked() const;

  void Clear();
  // `state` is a hash of all that decides what it does next.
  void Visit(uint64_t state);
  void Read(const Reading& reading) { readings_.push_back(reading); }
  // It polls again. Returns what the last iteration read, if that changed nothing.
  std::span<const Reading> Resume();

 private:
  std::vector<std::pair<uint64_t, size_t>>
      visits_;  // Each state, and how many readings preceded it.
  std::vector<Reading> readings_;
  std::optional<size_t> cycle_;  // The first reading of the round that it has just finished.
  bool repeating_ = false;
};

}  // namespace sim::search
