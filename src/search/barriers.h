// Which steps on an mbarrier or a named barrier conflict. The arrivals of one phase commute.
#pragma once

#include <map>

#include "machine/observer.h"
#include "machine/poll_test.h"
#include "search/trace.h"

namespace sim::search {

class Barriers {
 public:
  Barriers(Tree& tree, Trace& trace) : tree_(tree), trace_(trace) {}

  // How many phases the mbarrier has completed, if it is live.
  std::optional<uint64_t> Phase(Name cta, uint64_t address) const;
  // `test` is that of the step's wait, if it blocks.
  void OnMBarrier(Name cta, const MBarrierEvent& event, const PollTest* test);
  // Reverses the race of a blocked wait with the arrival that blocked it.
  void Unblock(Warp& any_warp, Name cta, uint64_t address, uint32_t parity, const Process& process,
               const PollTest& test);

  void OnNamedArrival(Name cta, uint32_t id);
  // Ends the round, and returns its arrivals.
  std::vector<Step> CompleteNamed(Name cta, uint32_t id);

 private:
  struct Round {
    std::vector<Step> signals;   // Everything that changed a count.
    std::vector<Step> arrivals;  // Those that lowered the pending count.
    std::vector<Step> expects;   // Those that only raised the transaction count.
    std::optional<View> view;    // Of `signals`, once it has completed.
  };

  struct Barrier {
    std::vector<Step> before_inits = {}, inits = {};
    uint32_t count = 0;  // Zero unless it is live.
    std::vector<Round> rounds = std::vector<Round>(1);
    std::vector<Step> waits = {};  // In the current round.
    bool used = false;
  };

  void Signal(Barrier& barrier);
  void Reset(Barrier& barrier, uint32_t count);
  void Complete(Barrier& barrier);
  Step BlockingSignal(Warp& any_warp, const Barrier& barrier, uint32_t parity, const View& view,
                      const PollTest* test) const;

  Tree& tree_;
  Trace& trace_;
  std::map<std::pair<Name, uint64_t>, Barrier> barriers_;
};

}  // namespace sim::search
