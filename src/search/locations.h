// Which strong accesses conflict, and which older writes a load must be tried with.
//
// Weak accesses take no part. The race detector reports any two that conflict and are not ordered.
#pragma once

#include <deque>
#include <map>
#include <unordered_map>

#include "machine/observer.h"
#include "search/repetition.h"
#include "search/tickets.h"

namespace sim::search {

// What the instruction of a step does with memory, and makes of the values that it reads.
struct Use {
  std::shared_ptr<const PollTest> test = {};  // Null unless it is part of a blocking wait.
  bool value_unused = false;                  // Apart from whether it passes `test`.
  bool may_acquire = true;                    // By itself, or through a later fence or acquire.
  bool newest_only = false;     // The thread has spun, and by fairness now sees the newest value.
  const Inst* write = nullptr;  // Set for a store, an atomic or a reduction.
  std::optional<Update> update = {};
  bool result_awaited = false;  // See `KernelFacts::AwaitsResult`.
  bool replicated = false;  // It is a multimem instruction, which reaches each GPU at its own time.
  // Some kernel has a fence.sc. Even a red can order two of those, through the write that it reads.
  bool may_order_fences = false;
  // It is an atomic that only reads. As a load it releases nothing, and conflicts with no other.
  bool as_load = false;

  // Whether anything may depend on which writes an atomic comes after.
  bool acquires() const {
    return may_order_fences || (write->traits.polls && (may_acquire || !value_unused));
  }
};

class Locations {
 public:
  Locations(Tree& tree, Trace& trace, Tickets& tickets)
      : tree_(tree), trace_(trace), tickets_(tickets) {}

  // Whether a poll that fails on the newest value could pass on an older one, where no other order
  // of steps would show it that value. The writes numbered below `failed` are known to fail.
  bool MayPassOnStale(Warp& any_warp, const Place& place, const Process& process,
                      const PollTest& test, uint64_t& failed);
  // Reverses the race of a blocked poll with the write that blocked it.
  void Unblock(Warp& any_warp, const Place& place, const Process& process,
               std::shared_ptr<const PollTest> test);
  // The step that wrote the newest value.
  Step NewestWrite(const Place& place) { return At(place).writes.back().step; }
  // Has the updates of each location that holds this byte tried in every order.
  void WithdrawBatches(const Place& byte);
  const std::deque<Batch>& batches() const { return batches_; }

  // These four are called in this order, for one step. The middle two may be called the other way.
  void Begin(Warp& any_warp, Use use);
  void OnAccess(const Place& place, const AccessEvent& event);
  uint32_t ChooseWrite(const Place& place, const History& history);
  // Returns whether any value changed.
  bool End();
  uint32_t ChooseStorePosition(uint32_t count);
  void OnSeqCstFence();

  // Of the last step: what it read and left as it was, the writes that its wait could not have
  // passed without, and the batch that it has joined with a result that is used.
  const std::vector<Reading>& readings() const { return readings_; }
  const std::vector<Step>& awaited() const { return awaited_; }
  Batch* drawn() const { return drawn_; }
  // Of the step's latest access. See `Stepper`.
  uint32_t commuting_writes() const { return commuting_writes_; }
  bool as_load() const { return use_.as_load; }

 private:
  struct Write {
    Step step = 0;
    Value value = {};
    Batch* batch = nullptr;
    Name writer = 0;
    uint64_t launch = 0;
    Scope scope = Scope::kNone;
    bool extends = true;  // It continues the release sequence of the write before.
    bool stored = false;  // By a store, and not by an atomic.
    bool result_awaited = false;

    bool unordered() const { return batch && batch->unordered; }
  };

  struct Reader {
    Step step;
    // Set if its value is unused. It then does not conflict with a later write that passes its
    // test, unless it would acquire less from that write.
    Use use;
  };

  struct Location {
    Name name;
    uint64_t address, size;
    std::vector<Write> writes;  // In coherence order, from the initial value on.
    uint64_t base = 0;          // The number of `writes[0]`, which rises when a weak write comes.
    std::vector<Reader> readers = {};
    std::unordered_map<Name, size_t> oldest = {};  // The oldest write that each process may read.
    std::vector<Location*> overlapping = {};
    Batch* open = nullptr;   // The batch of the newest write, until a load reads that.
    bool irregular = false;  // It has mixed sizes or a reordered store, so no reduction applies.
    bool overtaken = false;  // A gap has been reported here.
    bool loaded_by_atomic = false;  // See `Use::as_load`.
    bool has_narrow_access = false;
    Step accessed_at = 0;

    size_t newest() const { return writes.size() - 1; }
    // The first of the writes that the one at `index` commutes with, or itself.
    size_t First(size_t index) const {
      return writes[index].batch ? writes[index].batch->first - base : index;
    }
  };

  struct Access {
    Location* location;
    Place place;
    const Launch* launch;
    AccessKind kind;
    Order order;
    Value before;
    std::optional<Value> stored;
  };

  struct Seen {
    const Location* location;
    size_t age;
    size_t floor;       // The oldest write that it could read in some order of the batches.
    bool out_of_order;  // It is a stale read, which no order of steps gives.
  };

  // locations.cc
  Location& At(const Place& place);
  static size_t Version(const Location& location);
  bool Passes(const Use& use, const Value& value) const;
  bool PassesBetween(const Use& use, const Batch& batch);
  Step BlockingWrite(const Location& location, size_t read, const Process& process, const Use& use);
  void AwaitWrite(const Location& location, size_t read, bool races);
  void ConflictWithAll(Location& location, bool writes);
  void Load(const Access& access);
  void Store(const Access& access, const Value& value, AccessedRange& range);
  bool MayJoin(const Location& location) const;
  bool EndsBatchAfterReaders(const Location& location, std::span<const Reader> readers);
  void AddToBatch(Location& location, Write& write, std::vector<Reader> readers);

  // weak_memory.cc
  size_t OldestAlike(const Location& location, size_t index) const;
  size_t Floor(const Location& location, const History& history) const;
  bool NeedsStaleRead(const Location& location, size_t age) const;
  void CheckFenceOrder(const Location& location, const History& history);
  void CheckOvertaking(Location& location, const History& history, size_t skipped);
  bool IsExact();

  Tree& tree_;
  Trace& trace_;
  Tickets& tickets_;
  std::map<std::pair<Name, uint64_t>, std::deque<Location>> blocks_;
  std::deque<Batch> batches_;
  Step last_fence_ = 0;
  bool has_fences_ = false;
  struct {
    const Batch* batch = nullptr;
    size_t size = 0;
    std::shared_ptr<const PollTest> test = {};
    bool passes = false;
  } last_between_;

  Warp* any_warp_ = nullptr;
  Use use_;
  std::vector<Access> accesses_;
  std::vector<Seen> seen_;
  std::vector<Reading> readings_;
  std::vector<Step> awaited_;
  Batch* drawn_ = nullptr;
  uint32_t commuting_writes_ = 0;
  bool stored_late_ = false, offered_late_ = false;
  bool follows_newest_ = true;  // In the memory model, at each location of the step.
};

}  // namespace sim::search
