// Polling loops: loops that read a flag or test an mbarrier, and so may wait for another thread.
#pragma once

#include <optional>

#include "program/liveness.h"
#include "program/polling/terms.h"

namespace sim {

// What a polling loop waits for. It may also be a first attempt that the compiler, or the author,
// has put in front of such a loop.
struct Await {
  struct Condition {
    uint32_t term;
    bool holds;
  };
  struct Poll {
    const Inst* inst;
    std::vector<Condition> conditions;  // An attempt fails unless what this reads meets them all.
    bool value_unused;                  // Apart from those, nothing depends on what it reads.
  };

  std::vector<Poll> polls;        // In the order in which an attempt runs them.
  std::vector<uint32_t> entries;  // The `Term::kEntry` terms that the conditions depend on.
  bool exact = false;             // An attempt that meets every condition succeeds.
  bool blocks = false;     // Failed attempts change nothing, so the loop acts as one blocking wait.
  bool one_value = false;  // It is one load, and only one value ends it.
  bool has_effects = false;  // A failed attempt does more than poll, compute and sleep.
};

// A polling loop of a whole CTA, as Triton emits. One thread polls and stores what it has read to
// shared memory. After a barrier, every thread loads that and tests it. Failed attempts change
// nothing only if the threads agree on the address and the test, which the code does not show.
struct Broadcast {
  Await await;
  const Inst *store, *barrier, *load;
};

struct Polling {
  explicit Polling(const Kernel& kernel) : liveness(kernel) {}

  Liveness liveness;
  Terms terms;
  std::unordered_map<const Inst*, Await> awaits;          // By the first poll.
  std::unordered_map<const Inst*, Broadcast> broadcasts;  // Likewise.
};

// Sets `Inst::synchronizes`, and `Inst::repeats_poll` on the backward branch of each polling loop.
// Fills `Kernel::polling` if there is any poll.
void FindPollingLoops(Kernel& kernel);

// The loop whose attempts begin with `poll`, or null.
const Await* FindAwait(const Kernel& kernel, const Inst& poll);
const Broadcast* FindBroadcast(const Kernel& kernel, const Inst& poll);

}  // namespace sim
