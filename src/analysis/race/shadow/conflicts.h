// Checks one access against the history of the bytes that it touches.
#pragma once

#include "analysis/race/world.h"

namespace sim::race {

// The latest verdict on one of an actor's records. It holds for all others with the same key.
struct ClassVerdict {
  uint64_t judged_for = 0;
  VerdictKey key;
  LaneOrder safe;
};
struct Verdicts {
  std::array<ClassVerdict, 128> by_actor;  // By a hash of it, and of whether the class writes.
  ClassVerdict& Of(VerdictKey key) {
    return by_actor[(2 * key.actor() + (key.actor_and_class >> 1 & 1)) % by_actor.size()];
  }
  // The access that the last number was drawn for. The next may keep that number, and so the
  // verdicts, if it has the same past and class. Null once anything else has happened.
  const LaneGroup* past = nullptr;
  uint8_t verdict_class = 0;
  Space space = Space::kGlobal;
  const Block* owner = nullptr;
  uint64_t number = 0;
};

// The lanes of an instruction that have one past. They share a record, and its verdicts.
struct OpenAccess {
  Current now;
  uint32_t record;
  uint64_t number;  // For `Record::judged_for`.
  bool awaits_one_value;
  Verdicts* verdicts;

  // The lanes of `earlier` that do not race with this access.
  LaneOrder SafeLanes(Record& earlier) const {
    if (earlier.judged_for != number) Judge(earlier);
    return {earlier.before_all, earlier.before_same};
  }
  // Whether a cached verdict shows that this access follows every lane of the records with `key`.
  // An access that follows all lanes of an epoch follows those of the epochs before it too.
  [[gnu::always_inline]] bool FollowsClass(VerdictKey key) const {
    const ClassVerdict& known = verdicts->Of(key);
    return known.judged_for == number && known.key.actor_and_class == key.actor_and_class &&
           known.key.time >= key.time && known.safe.all == kAllLanes;
  }

 private:
  void Judge(Record& earlier) const;
};

// One lane's access to a part of a page.
class Conflicts {
 public:
  // `ref` is the byte at `begin`, and `value` what a store puts there, if that is known.
  Conflicts(World& world, OpenAccess& open, int lane, Page& page, uint32_t begin, const Ref& ref,
            const uint8_t* value)
      : world_(world),
        open_(open),
        lane_(lane),
        page_(page),
        begin_(begin),
        ref_(ref),
        value_(value) {}

  // For an acquire: the release sequence that it reads, and so follows (ISA 8.9.4), and the writes
  // of its location up to the one that it reads.
  const ReleaseSequence* acquired = nullptr;
  std::span<const StrongAccess> writes_so_far;

  // `cell` stands for the bytes from `begin` to `end`. Returns whether the access is one of several
  // stores in no order that leave the same value.
  bool CheckCell(const Cell& cell, uint32_t begin, uint32_t end);
  // These leave the page as it is, and return whether anything has written all of those bytes.
  bool CheckCells(uint32_t end);
  bool CheckLocations(uint32_t end);

 private:
  Mask Unsafe(const Entry& entry) {
    return entry.lanes & ~open_.SafeLanes(world_.records[entry.record]).Before(lane_);
  }
  bool StoresSameValue(const Record& earlier, uint32_t begin, uint32_t end) const;
  bool StoresSameReduction(const Record& earlier, uint32_t begin, uint32_t end) const;
  void CheckOldAccesses(const Cell& cell, uint32_t at);
  void CheckList(const List& list, uint32_t at);
  void CheckLocation(Location& location);
  Hazard ApplyObservers(Hazard hazard, const Location& location, const StrongAccess& write,
                        Mask lanes, const Current& now, uint32_t at);
  bool AcquiresMultimemObserver(const Location& location, const StrongAccess& write) const;
  Hazard ClassifyThroughAtomic(const Record& store, Mask lanes, const Current& now, uint32_t at);
  // Returns the worst hazard. From `begin` to `end`, memory holds what `entry` stored. `location`
  // is that of a strong write.
  Hazard Resolve(const Entry& entry, Mask unsafe, uint32_t begin, uint32_t end,
                 const Location* location = nullptr);

  World& world_;
  OpenAccess& open_;
  const int lane_;
  Page& page_;
  const uint32_t begin_;
  const Ref& ref_;
  const uint8_t* const value_;
};

}  // namespace sim::race
