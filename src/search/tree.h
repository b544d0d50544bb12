// The tree of executions, walked depth first with source sets and sleep sets (Abdulla, Aronis,
// Jonsson and Sagonas, "Optimal dynamic partial order reduction", POPL 2014, algorithm 1).
//
// It keeps no machine state. Each execution starts afresh, and repeats a prefix of the one before.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/base.h"

namespace sim::search {

// Names a process, or the owner of some memory, alike in every execution.
using Name = uint64_t;

// Part of a step's footprint. Two steps may conflict only if they overlap and one writes.
struct Touch {
  Name object;
  uint64_t first, end;
  bool writes;
};

// Reductions that hold for most programs. An execution that shows one to be unsound withdraws it,
// and the search starts over.
enum Reduction : uint32_t {
  kAddsCommute = 1,
  kFencesCommute = 2,
  kArrivalsCommute = 4,
  kWarpsLoadAsOne = 8,
  // A pair's allocs and deallocs always wait for each other, but that counts as no order. So it
  // shows any hang, and hides nothing unless there is a race to reverse.
  kPairsBlock = 16,
  kPollsBlock = 32,    // A wait on memory makes no attempt that would fail.
  kPartialOrder = 64,  // Without it, every order of steps and every readable write is tried.
};

class Tree {
 public:
  explicit Tree(bool reduces) : withdrawn_(reduces ? 0 : ~0u) {}
  // A tree that repeats one execution, from `Recording`.
  explicit Tree(std::span<const uint8_t> recording);

  // After an execution with no error. Returns whether another is needed.
  bool Backtrack();
  std::vector<uint8_t> Recording() const;

  bool Assumes(Reduction reduction) const { return !(withdrawn_ & reduction); }
  void Withdraw(Reduction reduction) { to_withdraw_ |= reduction; }
  std::set<std::string> doubts;       // Why the search may have missed an execution.
  std::set<std::string> assumptions;  // Those that only some programs need.
  bool blocked_pair = false, found_race = false;
  bool hung = false;  // Whether no process was enabled when this execution was handed over.

  // Checks that the host has queued what it did at this point of earlier executions. A recording
  // keeps only `shapes`.
  void ExpectLaunches(uint8_t shapes, uint64_t everything);
  // The answer to a choice within a step, which has `count` options.
  uint32_t Choose(uint32_t count);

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
  // Plans an execution that runs these processes from `node` on.
  void Add(uint32_t node, std::vector<Name> steps);

 private:
  struct Sleeper {
    Name name;
    std::vector<Touch> footprint;
  };

  struct Node {
    uint32_t options = 0, taken = 0;  // Of a choice, or one for launches. A step takes a process.
    bool settled = false;
    Sleeper step = {};
    std::vector<Name> asleep = {};    // On reaching it.
    std::vector<Sleeper> tried = {};  // Before `step`.
    std::vector<std::vector<Name>> untried = {};
  };

  std::vector<Node> nodes_;
  size_t depth_ = 0;
  std::optional<Node> branch_;  // Follows `nodes_`, and is to try another process.
  std::vector<Sleeper> asleep_;
  std::deque<Name> hints_;
  std::vector<Name> enumerated_;
  uint32_t withdrawn_ = 0, to_withdraw_ = 0;
  bool scripted_ = false;
};

}  // namespace sim::search
