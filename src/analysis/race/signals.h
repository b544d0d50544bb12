// Release and acquire patterns on flags in memory.
//
// A location's list of writes is also its release sequence: a strong store starts it anew, and each
// atomic update joins it.
#pragma once

#include "analysis/race/ordering.h"

namespace sim::race {

// Gives threads what their strong reads have seen released.
class Acquirer {
 public:
  explicit Acquirer(History& history) : history_(history) {}

  // One lane of the strong read or atomic `now` reads `writes` at `flag`. They are the `whole` of
  // what it reads, unless it spans several cells.
  void Read(const Current& now, const Agent& agent, const Ref& flag, List& writes, bool whole);
  // Must follow the last lane of an instruction.
  void Finish();
  // Moves what `lanes` of `update` release into a pool that all such updates share. A sequence for
  // each bin of a histogram that follows a fence would cost far more, and tell no more.
  void Pool(Record& update, Mask lanes);

 private:
  void Postpone(const Current& now, const Agent& agent, const Ref& flag, List& writes);
  void Flush();

  History& history_;
  // Some lanes of one instruction, and what they have acquired from one flag.
  WarpState* warp_ = nullptr;
  const uint8_t* flag_ = nullptr;
  Mask lanes_ = 0;
  Knowledge acquired_;
  int relaxed_followed_ = 0;
  const List* postponed_ = nullptr;
  std::vector<Record> pool_;  // Summaries.
  bool pool_seen_ = false;    // By this instruction.
};

// Shortens a sequence of updates, and keeps what the older ones released in summaries.
void Summarize(History& history, List& writes);

}  // namespace sim::race
