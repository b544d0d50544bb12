// What threads make of their tickets, the results of atomics such as an add.
//
// A thread that only asks whether its ticket is the last does the same with any other, so n such
// threads have n executions and not n!. This follows each ticket through registers, shuffles and
// shared memory, as concolic execution does, and notes each *use*: a value computed from it that
// steers the thread or leaves it. Two tickets are alike if they give each use the same value.
//
// The first execution finds which neighbours could be swapped. Later ones batch those, and check
// that each member is alike on all that it could have read.
#pragma once

#include <deque>
#include <unordered_map>

#include "machine/machine.h"
#include "machine/poll_test.h"
#include "search/batch.h"
#include "search/kernel_facts.h"

namespace sim::search {

class Tickets {
 public:
  // Numbers a value that is computed from a ticket. Zero is for any other value.
  using Expression = uint32_t;
  // The expressions that a warp's registers hold.
  using Registers = std::unordered_map<uint32_t, std::array<Expression, kWarpSize>>;

  explicit Tickets(Tree& tree)
      : tree_(tree), enabled_(tree.learning() || tree.has_swaps()), nodes_(1) {}

  // Whether tickets are followed in this execution.
  bool enabled() const { return enabled_; }
  bool any() const { return !tickets_.empty(); }
  // `lane` has just read `value` from `location` into `result`. Returns the ticket's number.
  uint32_t Draw(Registers& registers, const Warp& warp, int lane, const Operand& result,
                Name location, uint64_t value);
  // Whether `location` has been drawn from, and so its values must be noted.
  bool Follows(Name location) const { return values_.contains(location); }
  void NoteValue(Name location, uint64_t value) { values_[location].insert(value); }

  // `lanes` are about to run `inst`, if its guard holds.
  void OnStep(Registers& registers, const KernelFacts& facts, const Warp& warp, Mask lanes,
              const Inst& inst);
  void OnShuffle(Registers& registers, const Warp& warp, const Parties& parties);
  // `lane` blocks until `test` passes on `location`.
  void OnWait(const Registers& registers, int lane, const std::shared_ptr<const PollTest>& test,
              Name location);
  // Any access to `size` bytes of shared memory, which `inst` makes.
  void OnSharedAccess(const Inst& inst, const Cta& cta, uint64_t address, uint64_t size);
  // The running store would race, but that it leaves the value that it finds.
  void OnEqualStores();
  void Forget(const Cta& cta) { shared_.erase(&cta); }

  // Learns from the batches, or checks them. `any_warp` only evaluates instructions.
  void LearnOrCheck(Warp& any_warp, const std::deque<Batch>& batches);

 private:
  struct Argument {
    Expression expression;
    uint64_t value;  // If it is no expression. Otherwise one if the predicate is negated.
    bool operator==(const Argument&) const = default;
  };

  // Result `index` of `inst`. With no `inst`, the low `index` bits of its argument, if it has one,
  // and else the ticket itself.
  struct Node {
    uint32_t ticket;
    const Inst* inst;
    uint32_t index;
    std::vector<Argument> arguments;
    uint64_t value = 0;  // In the latest evaluation.
    bool is_use = false;
  };

  struct Wait {
    std::shared_ptr<const PollTest> test;
    std::vector<Expression> entries;
  };

  struct Ticket {
    const Kernel* kernel;
    Name location;
    uint64_t value;
    std::vector<Expression> nodes;  // The ticket itself, and then each after its arguments.
    std::vector<Wait> waits = {};
    bool distinct = false;  // It is used as it is, or in too many ways to follow.
  };

  struct Word {
    uint64_t size;
    Expression expression;
  };

  Expression Held(const Registers& registers, const Operand& op, int lane) const;
  static void Hold(Registers& registers, const Operand& op, int lane, Expression expression);
  Expression Add(Node node);
  void Use(Expression expression);
  void Compute(Registers& registers, const Warp& warp, int lane, const Inst& inst);
  void MoveWord(Registers& registers, const Warp& warp, int lane, const Inst& inst);
  void UseWords(const Cta& cta, uint64_t address, uint64_t size);

  // The values of a ticket's uses, and which values its waits accept, had it been `value`.
  std::vector<uint64_t> Uses(Warp& any_warp, const Ticket& ticket, uint64_t value);
  bool Alike(Warp& any_warp, const Batch::Member& member,
             const std::optional<std::vector<uint64_t>>& values);
  void Learn(Warp& any_warp, const std::deque<Batch>& batches);

  Tree& tree_;
  const bool enabled_;
  std::vector<Node> nodes_;
  std::vector<Ticket> tickets_;
  std::unordered_map<const Cta*, std::map<uint64_t, Word>> shared_;
  std::vector<Expression>
      exchanged_;  // What the running store takes from `shared_`, and puts there.
  std::unordered_map<Name, std::set<uint64_t>> values_;  // The values that each location can hold.
  // For each wait, given its entries, a number for the set of values that it accepts.
  std::map<std::tuple<const Inst*, Name, std::vector<uint64_t>>, uint64_t> accepted_;
  std::map<std::vector<bool>, uint64_t> value_sets_;
};

}  // namespace sim::search
