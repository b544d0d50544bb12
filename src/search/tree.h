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

// Part of a step's footprint. Two steps may conflict only if they overlap and one writes.
struct Touch {
  Name object;
  uint64_t first, end;
  bool writes;
  uint64_t update_kind = 0;         // See `Update::kind`.
  bool commutes_with_next = false;  // If that is an update of the same kind.
};

// Reductions that hold for most programs. An execution that shows one to be unsound withdraws it,
// everywhere or for one location or launch, and the search starts over.
enum Reduction : uint32_t {
  kUpdatesCommute = 1 << 0,  // Those whose result is unused, at a location. See search/batch.h.
  kFencesCommute = 1 << 1,   // A fence.sc is no step.
  kArrivalsCommute = 1 << 2,
  kWarpsLoadAsOne = 1 << 3,
  // A pair's allocs and deallocs always wait for each other, but that counts as no order. So it
  // shows any hang, and hides nothing unless there is a race to reverse.
  kPairsBlock = 1 << 4,
  kPollsBlock = 1 << 5,      // A wait on memory makes no attempt that would fail.
  kPartialOrder = 1 << 6,    // Without it, every order of steps and every readable write is tried.
  kStartsCommute = 1 << 7,   // Those of a launch's clusters. See search/residency.h.
  kTicketsCommute = 1 << 8,  // At a location. See search/tickets.h.
  kAcquiringUpdatesCommute = 1 << 9,
  // Such updates do not acquire from one another, which stands for every order of them. A recording
  // lacks this, so that it replays an execution of the model.
  kLeastAcquired = 1 << 10,
};

class Tree {
 public:
  explicit Tree(bool reduces) : withdrawn_(reduces ? 0 : ~0u), learning_(reduces) {}
  // A tree that repeats one execution, from `Recording`.
  explicit Tree(std::span<const uint8_t> recording);

  // After an execution with no error. Returns whether another is needed.
  bool Backtrack();
  std::vector<uint8_t> Recording() const;

  bool Assumes(Reduction reduction) const { return !(withdrawn_ & reduction); }
  bool Excepts(Reduction reduction, Name name) const {
    return exceptions_.contains({reduction, name});
  }
  bool Assumes(Reduction reduction, Name name) const {
    return Assumes(reduction) && !Excepts(reduction, name);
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

  std::set<std::string> gaps;         // Why the search may have missed an execution.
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

  // What is asked of the next step. `process` is set for a recording, and else `name`.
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
  std::optional<Name> Hint() const;
  bool Asleep(Name name) const;

  // Has the next step, which is new, tried with each of these processes.
  void Enumerate(std::vector<Name> names) { enumerated_ = std::move(names); }
  // Returns the step's node.
  uint32_t BeginStep(Name name, uint32_t process, bool settled);
  void EndStep(uint32_t node, const std::vector<Touch>& footprint);
  void Wake(const Touch& touch);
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
    std::vector<Touch> footprint;
  };

  struct Node {
    uint32_t options = 0, taken = 0;  // Of a choice, or one for launches. A step takes a process.
    bool settled = false;
    Mask offered = 0, answered = 0;  // Of a choice on demand.
    uint64_t* branches = nullptr;    // Its entry in `branches_`.
    Sleeper step = {};
    std::vector<Name> asleep = {};    // On reaching it.
    std::vector<Sleeper> tried = {};  // Before `step`.
    std::vector<std::vector<Name>> untried = {};

    bool exhausted() const;
  };

  uint64_t* BranchesAt(const Inst* inst);
  // Applies what this execution has shown of the reductions. Returns whether they changed.
  bool UpdateReductions();

  std::deque<Node> nodes_;
  size_t depth_ = 0;
  std::optional<Node> branch_;  // Follows `nodes_`, and is to try another process.
  std::vector<Sleeper> asleep_;
  std::deque<Name> hints_;
  std::vector<Name> enumerated_;
  uint32_t withdrawn_ = 0, to_withdraw_ = 0;
  std::set<std::pair<uint64_t, Name>> exceptions_, new_exceptions_;
  std::set<Swap> swaps_;
  std::map<std::string, uint64_t> branches_;  // By what caused them.
  bool scripted_ = false, learning_ = false;
};

}  // namespace sim::search
