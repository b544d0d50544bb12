// Parks a polling loop that cannot end, and tells when it may. Lanes that go round a loop twice,
// read the same values and change nothing are parked until a value that may end the loop appears,
// or until nothing else can run. This only saves time.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/base.h"

namespace sim {

class PollTest;
class Warp;
struct Agent;

// The values from `low` to `low + span`.
struct ValueRange {
  uint64_t low, span;
  bool Has(uint64_t value) const { return value - low <= span; }
  bool operator==(const ValueRange&) const = default;
};

// Up to eight polled bytes, and values of theirs on which the loop fails.
struct PolledWord {
  const uint8_t* data;
  uint64_t size;
  ValueRange failing;

  uint64_t value() const {
    if (size >= 8) return Load<uint64_t>(data);
    return size >= 4 ? Load<uint32_t>(data) : size >= 2 ? Load<uint16_t>(data) : *data;
  }
  bool Fails() const { return failing.Has(value()); }
  bool operator==(const PolledWord&) const = default;
};

// Of one warp.
class PollWatch {
 public:
  // A strong read or an atomic is about to run.
  void NoteRead(const Agent& agent, const uint8_t* data, uint64_t size);
  // The loop depends on these bytes in some way.
  void NotePoll(const uint8_t* data, uint64_t size);
  bool has_polled() const { return !polls_.empty(); }
  void NoteWrite();
  // Call it at the loop's backward branch.
  bool ShouldPark(Warp& warp);

  bool parked() const { return !watched_.empty(); }
  // While each of these `Fails`, `MayEnd` is false.
  std::span<const PolledWord> watched() const { return watched_; }
  // Whether another attempt could do more than the last.
  bool MayEnd(Warp& warp);
  void Clear() { watched_.clear(); }

 private:
  std::vector<PolledWord> watched_, polls_, previous_polls_;
  // What the loop waits for, if that is known and the list has one word.
  std::shared_ptr<const PollTest> watched_test_, polls_test_;
};

}  // namespace sim
