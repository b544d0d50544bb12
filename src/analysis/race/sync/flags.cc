#include "analysis/race/sync/flags.h"

#include <ranges>

#include "analysis/race/sync/sequences.h"

namespace sim::race {
namespace {

constexpr const char* kLostSignalFix =
    "Order the reset before the peer can signal, or count upwards and never reset.";
constexpr Rule kLostCount{"lost-signal", kLostSignalFix};
constexpr Rule kLostStore{idiom::kUnorderedFlagStores, kLostSignalFix};
constexpr Rule kOvertaken{"overtaken-wait",
                          "Wait for at least the value, or let the writer wait for the waiter."};

constexpr const char* kGone = "that loop waits for one value, which can be gone before it looks";

// A lock is taken from under those who wait for it, by design.
bool MayOvertake(const Record& write) { return !write.updates() || write.inst->traits.counts; }

void ReportPair(World& world, const Rule& rule, const Record& write, Mask lanes, const Ref& ref,
                const Event& other, const char* verb, const char* why) {
  if (!world.Fresh(rule, *write.inst)) return;
  const Event at = EventOf(write, lanes);
  world.Report(rule, at,
               Str(world.Name(at), write.updates() ? " updates " : " writes ", Describe(ref),
                   ", which ", world.Cite(other), " ", verb, ": ", why));
}

// An atom may be a poll, or a try for a lock. A red can only be a signal.
bool Signals(const Record& record) {
  return record.kind == AccessKind::kReduce && record.inst->traits.counts;
}

}  // namespace

void CheckStaleWait(World& world, const Entry& write, const Current& now, const Agent& agent,
                    const Ref& ref) {
  const Record& missed = world.records[write.record];
  if (missed.issuer == now.record.issuer || missed.async() || !MayOvertake(missed)) return;
  ReportPair(world, kOvertaken, missed, write.lanes, ref, EventOf(now.record, Bit(agent.lane)),
             "reads", kGone);
}

void CheckFlagWrite(World& world, Location& location, const Current& now, const Agent& agent,
                    const Ref& ref, bool changes) {
  const Record& later = now.record;
  auto check = [&](const Entry& entry, const Rule& rule, const char* verb, const char* why) {
    const Record& earlier = world.records[entry.record];
    if (earlier.issuer == later.issuer || earlier.async() || later.async() ||
        Finished(earlier, later) || !ScopesMeet(earlier, later) ||
        entry.lanes & Ordered(earlier, now).all ||
        world.MayFollow(now.execution(), earlier.epoch)) {
      return;
    }
    ReportPair(world, rule, later, Bit(agent.lane), ref, EventOf(earlier, entry.lanes), verb, why);
  };

  if (changes && MayOvertake(later)) {
    for (const Entry& poll : location.awaited) check(poll, kOvertaken, "reads", kGone);
  }
  if (changes) location.awaited.clear();

  constexpr const char* kErases = "nothing orders them, so the store can erase the signal";
  if (!NewestWrite(location) || (later.updates() && !Signals(later))) return;
  const auto head =
      location.head == location.version
          ? location.writes.end() - 1
          : std::ranges::lower_bound(location.writes, location.head, {}, &StrongAccess::version);
  const Record& first = world.records[head->record];
  if (later.updates()) {
    if (!first.updates()) check(*head, kLostCount, "writes", kErases);
    return;
  }
  if (changes && !first.updates() && (Releases(first.order.sem) || Releases(later.order.sem)))
    check(*head, kLostStore, "writes", kErases);
  for (const StrongAccess& write : std::span(head, location.writes.end())) {
    if (Signals(world.records[write.record])) check(write, kLostCount, "updates", kErases);
  }
}

}  // namespace sim::race
