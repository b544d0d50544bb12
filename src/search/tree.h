// The tree of executions, walked depth first with source sets and sleep sets (Abdulla, Aronis,
// Jonsson and Sagonas, "Optimal dynamic partial order reduction", POPL 2014, algorithm 1).
//
// It keeps no machine state. Each execution starts afresh, and repeats a prefix of the one before.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "program/instruction.h"

namespace sim::search {

// Names a process, a launch, a location or the owner of some memory, alike in every execution.
using Name = uint64_t;

// Some bytes that a step accesses. Two steps may conflict only if they overlap and one writes.
struct AccessedRange {
  Name object;
  uint64_t first, end;
  bool writes;
  uint64_t update_kind = 0;         // See `Update::kind`.
  bool commutes_with_next = false;  // With the next write here, if it is an update of this kind.
};

// Reductions that hold for most programs. An execution that shows one to be unsound withdraws it,
// everywhere or for one location or launch, and the search starts over.
enum Reduction : uint32_t {
  kUpdatesCommute = 1 << 0,   // Atomics whose results are unused. See search/batch.h.
  kFencesCommute = 1 << 1,    // A fence.sc is no step.
  kArrivalsCommute = 1 << 2,  // On an mbarrier, within one phase.
  kWarpsLoadAsOne = 1 << 3,   // Many lanes that load one address take one step.
  // A CTA's alloc or dealloc always waits for its peer's, and the wait adds no happens-before edge.
  // That shows any hang, and omits no execution unless some race must be reversed.
  kPairsBlock = 1 << 4,
  kPollsBlock = 1 << 5,      // A wait on memory makes no attempt that would fail.
  kPartialOrder = 1 << 6,    // Without it, every order of steps and every readable write is tried.
  kStartsCommute = 1 << 7,   // Those of a launch's clusters. See search/residency.h.
  kTicketsCommute = 1 << 8,  // At a location. See search/tickets.h.
  kAcquiringUpdatesCommute = 1 << 9,  // So do atomics that acquire, and those that only read.
  // Commuting atomics do not acquire from one another, so one execution has the races of every
  // order. A recording turns this off, so that it replays an execution that the model allows.
  kLeastAcquired = 1 << 10,
  kNoLaterFence = 1 << 11,           // See `Grids::may_have_seq_cst_fence`.
  kUnusedLoadsReadOldest = 1 << 12,  // A load whose result is dead acquires as little as it can.
  // These leave out executions that only order more, and so should have no other races.
  kLessOrderRacesMore = kPollsBlock | kAcquiringUpdatesCommute | kUnusedLoadsReadOldest,
};

class Tree {
 public:
  // Unlike the other reductions, `kWarpsLoadAsOne` leaves out outcomes, and a proof says so.
  Tree(bool reduces, bool warps_load_as_one)
      : withdrawn_((reduces ? 0u : ~kWarpsLoadAsOne) | (warps_load_as_one ? 0u : +kWarpsLoadAsOne)),
        learning_(reduces) {}
  // A tree that repeats one execution, from `Recording`.
  explicit Tree(std::span<const uint8_t> recording);

  // After an execution with no error. Returns whether another is needed.
  bool Backtrack();
  std::vector<uint8_t> Recording() const;

  bool Assumes(Reduction reduction) const { return !(withdrawn_ & reduction); }
  bool IsWithdrawn(Reduction reduction, Name name) const {
    return exceptions_.contains({reduction, name});
  }
  bool Assumes(Reduction reduction, Name name) const {
    return Assumes(reduction) && !IsWithdrawn(reduction, name);
  }
  void Withdraw(Reduction reduction) { to_withdraw_ |= reduction; }
  void Withdraw(Reduction reduction, Name name);

  // A location, and the number of an update of it that may be swapped with the one before.
  using Swap = std::pair<Name, uint64_t>;
  // Whether this is the first execution, from which the search starts over if it finds `swaps`.
  bool learning() const { return learning_; }
  bool has_swaps() const { return !swaps_.empty(); }
  bool MaySwap(Name location, uint64_t number) const {
    return swaps_.contains({location, number}) && Assumes(kTicketsCommute, location);
  }
  std::set<Swap> found_swaps;

  std::set<std::string> gaps;  // Why the search, since it last started over, may miss an execution.
  std::set<std::string> assumptions;  // Those that only some programs need.
  bool blocked_pair = false, found_race = false;
  // Of this execution: whether no process was enabled when the scheduler took it over, and whether
  // `kLeastAcquired` has taken an edge out of it.
  bool hung = false, lacks_edges = false;
  const Inst* running = nullptr;  // The instruction that any choice belongs to.
  // The source of the most executions so far, and how many it has begun.
  std::pair<std::string, uint64_t> MostBranches() const;

  // Checks that the host has queued what it did at this point of earlier executions. A recording
  // keeps only `shapes`.
  void ExpectLaunches(uint8_t shapes, uint64_t everything);
  // The answer to a choice within a step, which has `count` options.
  uint32_t Choose(uint32_t count);
  // The same for at most 32, of which only the first and those given to `Offer` are tried.
  uint32_t ChooseOnDemand(uint32_t count, uint32_t& node);
  void Offer(uint32_t node, Mask options);

  // Which step comes next. `process` is set for a recording, and else `name`.
  struct Plan {
    enum Kind { kFree, kRepeat, kBranch, kStop } kind;
    bool settles = true;  // Whether every thread first runs up to its next synchronization.
    Name name = 0;
    std::optional<uint32_t> process = {};
  };
  Plan NextPlan() const;
  // The execution cannot follow the plan.
  void Diverged();
  // The process for a `kBranch`, among those that `enabled()` lists, if any is left to try.
  std::optional<Name> Branch(const std::function<bool(Name)>& is_enabled,
                             const std::function<std::vector<Name>()>& enabled);
  // The process that leads toward the race being reversed, if any.
  std::optional<Name> NextPlanned() const;
  bool Asleep(Name name) const;

  // Plans to try each of these processes at the next node, which must be new.
  void Enumerate(std::vector<Name> names) { enumerated_ = std::move(names); }
  // Returns the step's node.
  uint32_t BeginStep(Name name, uint32_t process, bool settled);
  void EndStep(uint32_t node, const std::vector<AccessedRange>& footprint);
  void Wake(const AccessedRange& range);
  // Whether the steps now taken were taken, and their races reversed, by an earlier execution.
  bool repeating() const { return depth_ < nodes_.size() || branch_ || scripted_; }
  // Whether every execution that runs `name` at `node` is, or will be, searched.
  bool Covers(uint32_t node, Name name) const;
  // Plans an execution that runs these processes from `node` on, in place of the step of `inst`.
  // That is null for the start or the end of a cluster.
  void Add(uint32_t node, std::vector<Name> steps, const Inst* inst);

 private:
  struct Sleeper {
    Name name;
    std::vector<AccessedRange> footprint;
  };

  struct Node {
    uint32_t options = 0, taken = 0;  // Of a choice, or one for launches. A step takes a process.
    bool settled = false;
    Mask offered = 0, answered = 0;  // Of a choice on demand.
    uint64_t* branches = nullptr;    // Its entry in `branches_`.
    Sleeper step = {};
    std::vector<Name> asleep = {};                // The sleep set on reaching this node.
    std::vector<Sleeper> tried = {};              // The processes explored here before `step`.
    std::vector<std::vector<Name>> untried = {};  // The backtrack set, as sequences of steps.

    bool exhausted() const;
  };

  uint64_t* BranchesAt(const Inst* inst);
  // Applies what this execution has shown of the reductions. Returns whether they changed.
  bool UpdateReductions();

  std::deque<Node> nodes_;
  size_t depth_ = 0;
  std::optional<Node> branch_;  // The node after `nodes_`, at which another process is next.
  std::vector<Sleeper> asleep_;
  std::deque<Name> planned_;
  std::vector<Name> enumerated_;
  uint32_t withdrawn_ = 0, to_withdraw_ = 0;
  std::set<std::pair<uint64_t, Name>> exceptions_, new_exceptions_;
  std::set<Swap> swaps_;
  std::map<std::string, uint64_t> branches_;  // By what caused them.
  bool scripted_ = false, learning_ = false, diverged_ = false;
};

}  // namespace sim::search
