// Consecutive atomic updates of one location that commute, and so are searched in one order only.
//
// Any order leaves the same value. The values in between differ, so a batch stands only while no
// read can tell: a load or a poll that could see one withdraws the reduction for that location.
#pragma once

#include <map>

#include "search/trace.h"

namespace sim::search {

// An integer atomic of a kind that commutes.
struct Update {
  UpdateOp op;
  Type type;
  uint64_t operand;
  Scope scope;  // An update of wider scope passes on those before it, so two scopes do not commute.
  bool counts;

  static std::optional<Update> Of(const Warp& warp, int lane, const Inst& inst);
  // Equal for two updates of one location if they commute, and never zero.
  uint64_t kind() const;
};

struct Batch {
  static constexpr uint32_t kNoTicket = UINT32_MAX;
  struct Member {
    Step step;
    uint64_t read, operand;
    uint32_t ticket = kNoTicket;  // Its number in `Tickets`, if its result is used.
  };

  Name location;
  uint64_t first;         // The number of its first write, among all of that location's.
  Update update;          // That of its first member.
  const Batch* previous;  // A batch of the same kind just before it, with no read between them.
  bool races_with_previous = false;
  std::vector<Member> members = {};
  std::vector<Step> conflicts = {};  // The earlier steps that every member conflicts with.
  std::vector<Step> swaps = {};      // The earlier updates that any member may change places with.
  bool unordered = false;            // Its members could have come in another order.
  bool has_results = false;          // Some member's result is used.
  bool sealed = false;               // It takes no more members.

  uint64_t last() const { return first + members.size() - 1; }
  // What the location can hold after some but not all of the members, or nothing if that is too
  // much to list.
  std::optional<std::vector<uint64_t>> ValuesBetween() const;
  // Likewise what `member` can read.
  std::optional<std::vector<uint64_t>> ValuesReadBy(const Member& member) const;
  // What `earlier` would have read, had `later`, which follows it at once, gone first.
  std::optional<uint64_t> ReadIfSwapped(const Member& earlier, const Member& later) const;

 private:
  // After each subset of the members that lacks `absent`, or if that is null, lacks any one. The
  // empty subset is first.
  std::optional<std::vector<uint64_t>> Values(const Member* absent) const;
};

}  // namespace sim::search
