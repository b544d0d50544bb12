// Weak memory: which writes a strong load may return, and where in coherence order a store may go.
//
// A load cannot read from a write that is coherence-before one that precedes the load, or that a
// read which precedes it has seen (ISA 8.10.5, 8.10.6). A store cannot go before either (8.10.1).
#pragma once

#include "analysis/race/world.h"

namespace sim::race {

// How many of the newest writes to `location` are unknown to `lane` of `now`. Takes from
// `alike` the lanes for which the answer may differ. It looks back no further than `reads_left`
// reads.
uint32_t UnknownWrites(Records& records, const Location& location, const Current& now, int lane,
                       Mask& alike, size_t reads_left, History::HiddenBy rule = History::kAnything);

// The history of the elements of one lane's access. A vector is read and written whole, as kernels
// that pack a flag with their data assume.
class LaneHistory : public History {
 public:
  LaneHistory(Records& records, std::span<Location*> elements, const Current& now, int lane,
              const uint8_t* newest)
      : records_(records), elements_(elements), now_(now), lane_(lane), newest_(newest) {}

  // As `UnknownWrites`, for all the elements.
  uint32_t Unknown(Mask& alike, size_t reads_left, HiddenBy rule = kAnything) const;
  uint32_t Readable(HiddenBy rule) const override;
  const uint8_t* Value(uint32_t age) const override;
  bool Precedes(uint32_t age) const override;

 private:
  Records& records_;
  const std::span<Location*> elements_;
  const Current& now_;
  const int lane_;
  const uint8_t* const newest_;
  mutable std::array<uint8_t, 32> bytes_;
};

// Puts the store `now`, of `bytes`, before the `depth` newest writes. The oldest of them is a
// store.
void InsertStore(Records& records, Location& location, uint32_t depth, Entry entry,
                 const uint8_t* bytes, Space space);

// Describes the loads that missed a write and the stores that came late, in case the run fails.
class StaleReads {
 public:
  void Add(World& world, const Current& now, int lane, const Ref& ref, const StrongAccess& missed);
  // The likeliest causes first.
  std::vector<Finding> Take();

 private:
  std::set<std::pair<const Inst*, const Inst*>> known_;
  std::multimap<int, Finding> ranked_;
};

}  // namespace sim::race
