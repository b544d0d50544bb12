#include "analysis/race/sync/flags.h"

#include <ranges>

#include "analysis/race/report/explain.h"
#include "analysis/race/sync/sequences.h"

namespace sim::race {
namespace {

constexpr Rule kLostCount{"lost-signal"};
constexpr Rule kLostStore{kLostCount.kind, &idiom::kUnorderedFlagStores};
constexpr Rule kOvertaken{"overtaken-wait"};

// A lock is taken from under those who wait for it, by design.
bool MayOvertake(const Record& write) { return !write.updates() || write.inst->traits.counts; }

void ReportPair(World& world, const Rule& rule, const Record& write, Mask lanes, const Ref& ref,
                const Record& other, Mask other_lanes) {
  if (!world.Fresh(rule, *write.inst)) return;
  const Event at = EventOf(write, lanes);
  world.Report(rule, at,
               {{"verb", Verb(write)},
                {"place", Describe(ref)},
                {"space", SpaceName(ref.space)},
                {"other", world.Cite(EventOf(other, other_lanes))},
                {"other_verb", Verb(other)}});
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
  ReportPair(world, kOvertaken, missed, write.lanes, ref, now.record, Bit(agent.lane));
}

void CheckFlagWrite(World& world, Location& location, const Current& now, const Agent& agent,
                    const Ref& ref, bool changes) {
  const Record& later = now.record;
  auto check = [&](const Entry& entry, const Rule& rule) {
    const Record& earlier = world.records[entry.record];
    if (earlier.issuer == later.issuer || earlier.async() || later.async() ||
        Finished(earlier, later) || !ScopesMeet(earlier, later) ||
        entry.lanes & Ordered(earlier, now).all ||
        world.MayFollow(now.execution(), earlier.epoch)) {
      return;
    }
    ReportPair(world, rule, later, Bit(agent.lane), ref, earlier, entry.lanes);
  };

  if (changes && MayOvertake(later)) {
    for (const Entry& poll : location.awaited) check(poll, kOvertaken);
  }
  if (changes) location.awaited.clear();

  if (!NewestWrite(location) || (later.updates() && !Signals(later))) return;
  const auto head =
      location.head == location.version
          ? location.writes.end() - 1
          : std::ranges::lower_bound(location.writes, location.head, {}, &StrongAccess::version);
  const Record& first = world.records[head->record];
  if (later.updates()) {
    if (!first.updates()) check(*head, kLostCount);
    return;
  }
  if (changes && !first.updates() && (Releases(first.order.sem) || Releases(later.order.sem)))
    check(*head, kLostStore);
  for (const StrongAccess& write : std::span(head, location.writes.end())) {
    if (Signals(world.records[write.record])) check(write, kLostCount);
  }
}

}  // namespace sim::race
