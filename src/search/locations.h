// Which strong accesses conflict, and which older writes a load must be tried with.
//
// Weak accesses take no part. The race detector reports any two that conflict and are not ordered.
#pragma once

#include <array>
#include <map>
#include <unordered_map>

#include "machine/observer.h"
#include "schedule/poll_test.h"
#include "search/trace.h"

namespace sim::search {

using Value = std::array<uint8_t, 32>;

// What the instruction of a step makes of the values that it reads.
struct Use {
  std::shared_ptr<const PollTest> test;  // Null unless it is part of a blocking wait.
  bool value_unused = false;             // Beyond passing `test`.
  bool may_acquire = true;               // By itself, or with a later fence.
  bool newest_only = false;
  const Inst* update = nullptr;  // Set for an atomic or a reduction.
};

class Locations {
 public:
  Locations(Tree& tree, Trace& trace) : tree_(tree), trace_(trace) {}

  struct Place {
    Name object;
    uint64_t address, size;
    const uint8_t* storage;
  };

  // Whether a poll that fails on the newest value could pass on an older one, where no other order
  // of steps would show it that value.
  bool MayPassOnStale(Warp& host, const Place& place, const Process& process, const PollTest& test);
  // Reverses the race of a blocked poll with the write that blocked it.
  void Unblock(Warp& host, const Place& place, const Process& process, const PollTest& test);
  // The step that wrote the newest value.
  Step NewestWrite(const Place& place) { return At(place).writes.back().step; }

  // These four are called in this order, for one step. The middle two may be called the other way.
  void Begin(Warp& host, Use use);
  void OnAccess(const Place& place, const AccessEvent& event);
  uint32_t ChooseWrite(const Place& place, std::span<const uint8_t* const> values);
  // Returns whether any value changed.
  bool End();
  uint32_t ChooseStorePosition(uint32_t count);
  void OnSeqCstFence();

  struct Reading {
    Place place;
    Value value;
  };
  const std::vector<Reading>& readings() const { return readings_; }  // Of the last step.

 private:
  struct Write {
    Step step = 0;
    Value value = {};
    bool extends = true;     // To acquire from it is also to acquire from the write before.
    bool unordered = false;  // It is one of some adds that are taken in one order only.
    size_t group = 0;  // The index of the first of the adds that it commutes with, or its own.
    Name writer = 0;
    uint64_t launch = 0;
    Scope scope = Scope::kNone;
    bool stored = false;  // As opposed to updated.
  };

  struct Reader {
    Step step;
    Use use;  // With `value_unused`, later writes that pass and extend are nothing to it.
  };

  struct Location {
    uint64_t address, size;
    std::vector<Write> writes;  // In coherence order, from the initial value on.
    std::vector<Reader> readers = {};
    std::unordered_map<Name, size_t> oldest = {};  // The oldest write that each process may read.
    std::vector<Location*> overlapping = {};
    // While the newest writes are adds that nothing has read: the addend, and what they all follow.
    std::optional<uint64_t> addend = {};
    std::vector<Step> before_adds = {};
    bool irregular = false;  // Every two accesses conflict, unless both read.
    Step accessed_at = 0;
  };

  struct Access {
    Location* location;
    Place place;
    const Inst* inst;
    const Launch* launch;
    AccessKind kind;
    Order order;
    Value before;
    std::optional<Value> stored;
  };

  struct Seen {
    const Location* location;
    size_t age, offered;
    bool out_of_order;  // It is not the read that the order of steps gives.
  };

  Location& At(const Place& place);
  static size_t Version(const Location& location);
  bool Passes(const Use& use, const Value& value) const;
  size_t OldestAlike(const Location& location, size_t index) const;
  Step BlockingWrite(const Location& location, size_t read, const Process& process, const Use& use);
  void ConflictWithAll(Location& location, bool writes);
  void Load(const Access& access);
  void Store(const Access& access, const Value& value);
  void NoteRefusal();
  void CheckLateUpdate(const Location& location, size_t offered);

  Tree& tree_;
  Trace& trace_;
  std::map<std::pair<Name, uint64_t>, std::deque<Location>> blocks_;
  Step last_fence_ = 0;
  bool unordered_fences_ = false;

  Warp* host_ = nullptr;
  Use use_;
  std::vector<Access> accesses_;
  std::vector<Seen> seen_;
  std::vector<Reading> readings_;
  bool stored_late_ = false, offered_late_ = false;
};

}  // namespace sim::search
