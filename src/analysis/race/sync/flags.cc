#include "analysis/race/sync/flags.h"

#include "analysis/race/report/explain.h"
#include "analysis/race/sync/sequences.h"

namespace sim::race {
namespace {

constexpr Rule kLostCount{"lost-signal"};
constexpr Rule kLostStore{kLostCount.kind, &idiom::kUnorderedFlagStores};
constexpr Rule kResetBesideCount{kLostCount.kind, &idiom::kResetBesideCount};
constexpr Rule kOvertaken{"overtaken-wait"};

// Stores and adds can overtake a wait. An exchange or a compare-and-swap is taken for a lock, whose
// waiters expect to lose to other threads.
bool MayOvertake(const Record& write) { return !write.updates() || write.inst->traits.counts; }

Fields PairFields(World& world, const Record& write, const Ref& ref, const Record& other,
                  Mask other_lanes) {
  return {{"verb", Verb(write)},
          {"place", Describe(ref)},
          {"space", SpaceName(ref.space)},
          {"other", world.Cite(EventOf(other, other_lanes))},
          {"other_verb", Verb(other)}};
}

void ReportPair(World& world, const Rule& rule, const Record& write, Mask lanes, const Ref& ref,
                const Record& other, Mask other_lanes) {
  if (!world.Fresh(rule, *write.inst)) return;
  world.Report(rule, EventOf(write, lanes), PairFields(world, write, ref, other, other_lanes));
}

// Whether a red and a store are part of a protocol: the red releases, or a thread polls the word.
bool IsProtocol(World& world, const Location& location, const Record& red) {
  const auto polls = [&](const StrongAccess& access) {
    const Record& record = world.records[access.record];
    return record.block->grid->facts.Polls(*record.inst);
  };
  return red.release->orders_memory() || std::ranges::any_of(location.reads, polls) ||
         std::ranges::any_of(location.writes, polls);
}

// An atom may be a poll, or a try for a lock. A red can only be a signal.
bool IsCountingRed(const Record& record) {
  return record.kind == AccessKind::kReduce && record.inst->traits.counts;
}

}  // namespace

void CheckStaleWait(World& world, const Entry& write, const Current& now, const Agent& agent,
                    const Ref& ref) {
  const Record& missed = world.records[write.record];
  if (missed.issuer == now.record.issuer || missed.async() || !MayOvertake(missed)) return;
  ReportPair(world, kOvertaken, missed, write.lanes, ref, now.record, Bit(agent.lane));
}

void CheckPoll(World& world, const Location& location, const Record& read) {
  const auto reset = world.unpolled_resets.find(location.id);
  if (reset == world.unpolled_resets.end() || !read.block->grid->facts.Polls(*read.inst)) return;
  auto [at, fields] = std::move(world.unpolled_resets.extract(reset).mapped());
  if (!world.Fresh(kLostCount, *at.inst)) return;
  std::erase_if(world.machine.findings, [inst = at.inst](const Finding& finding) {
    return finding.idiom == kResetBesideCount.idiom && finding.inst == inst;
  });
  world.Report(kLostCount, at, std::move(fields));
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
    const bool harmless =
        &rule == &kLostCount && !IsProtocol(world, location, later.updates() ? later : earlier);
    if (harmless && !world.unpolled_resets.contains(location.id)) {
      world.unpolled_resets[location.id] = {EventOf(later, Bit(agent.lane)),
                                            PairFields(world, later, ref, earlier, entry.lanes)};
    }
    ReportPair(world, harmless ? kResetBesideCount : rule, later, Bit(agent.lane), ref, earlier,
               entry.lanes);
  };

  if (changes && MayOvertake(later)) {
    for (const Entry& poll : location.awaited) check(poll, kOvertaken);
  }
  if (changes) location.awaited.clear();

  if (!NewestWrite(location) || (later.updates() && !IsCountingRed(later))) return;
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
    if (IsCountingRed(world.records[write.record])) check(write, kLostCount);
  }
}

}  // namespace sim::race
