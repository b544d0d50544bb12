#include "race/signals.h"

#include <algorithm>

namespace sim::race {
namespace {

// Whether `knowledge` is sure to hold what `lanes` of `write` offer.
bool Holds(const Knowledge& knowledge, const Record& write, const Offer& offer, Mask lanes) {
  Stamp stamp{write.issuer, offer.inherited ? write.stamp.time : offer.time};
  return write.inst && !(lanes & ~knowledge.known.Lanes(stamp));
}

void Take(Knowledge& into, const Record& write, const Offer& offer, Mask lanes) {
  if (Holds(into, write, offer, lanes)) return;
  into.Join(offer.knowledge);
  if (write.inst) into.known.Raise({write.issuer, offer.time}, lanes);
}

void Follow(Flow& flow, const Record& write) {
  flow.Join(write.signal->flow);
  if (write.inst) flow.executed.Raise(write.stamp);
}

// The summary for `scope` around `block`, made if there is none. It is never shared by two cells.
Record& SummaryFor(std::vector<Record>& summaries, const Counted<Block>& block, Scope scope) {
  for (Record& summary : summaries) {
    if (summary.order.scope == scope && Distance(*summary.block, *block) <= scope) return summary;
  }
  Record& summary = summaries.emplace_back();
  summary.block = block;
  summary.order = {Sem::kRelease, scope};
  summary.signal = Counted<Signal>({Offers(ByScope<Offer>{}), {}});
  return summary;
}

}  // namespace

void Observe(World& world, const Current& now, List& writes, Knowledge& acquired, int& budget) {
  const Record& read = now.record;
  WarpState& warp = *now.warp;
  bool incomplete = warp.flow.executed.Has(kIncomplete);
  auto give_up = [&] {
    if (!std::exchange(incomplete, true)) warp.flow.executed.Raise(kIncomplete);
  };
  for (Entry& entry : world.history.Entries(writes)) {
    const Record& write = world.history[entry.record];
    if (!write.signal || Finished(write, now)) continue;
    if (write.inst && !MorallyStrong(write, read)) continue;
    entry.observed = true;
    const Offers& offers = write.signal->offers;
    if (entry.lossy) give_up();
    if (!offers && read.writes() && (incomplete || budget-- <= 0)) {
      give_up();
      continue;
    }
    if (!write.inst || !warp.flow.executed.Has(write.stamp)) Follow(warp.flow, write);

    Scope distance = Distance(*write.block, *read.block);
    if (!offers || !(*offers)[distance]) {
      if (write.inst && write.issuer != read.issuer) {
        warp.cta.weak_link = {write.inst, distance, static_cast<bool>(offers)};
      }
      continue;
    }
    const Offer& offer = (*offers)[distance];
    if (Holds(now.knowledge, write, offer, entry.lanes)) continue;
    // A summary no longer knows how near its writers were.
    if (!write.inst) distance = Scope::kCta;
    if (Acquires(read.order.sem) && read.order.scope >= distance) {
      Take(acquired, write, offer, entry.lanes);
    } else {
      Take(warp.seen[distance], write, offer, entry.lanes);
      warp.seen_by = read.inst;
      warp.seen_is_news = true;
    }
  }
}

void Summarize(History& history, List& writes) {
  std::span<Entry> entries = history.Entries(writes);
  size_t folded = entries.size() / 2, index = 0;
  std::vector<Record> summaries;
  bool lossy = false;
  history.EraseIf(writes, [&](const Entry& entry) {
    const Record& write = history[entry.record];
    if (index++ >= folded && write.inst) return false;
    bool releases = write.signal && write.signal->offers;
    lossy |= entry.lossy || !releases;
    if (!releases) return true;
    const ByScope<Offer>& offers = *write.signal->offers;
    Scope scope = Scope::kCta;
    for (Scope wider : kScopes) {
      if (offers[wider]) scope = wider;
    }
    if (scope == Scope::kCta && write.block->retired) return true;
    Signal& signal = *SummaryFor(summaries, write.block, scope).signal;
    Offer merged = (*signal.offers)[scope];
    // The nearest offer is the latest, and holds the others.
    Take(merged.knowledge, write, offers[Scope::kCta], entry.lanes);
    for (Scope within : kScopes) {
      if (within <= scope) (*signal.offers)[within] = {merged.knowledge, 1};
    }
    Follow(signal.flow, write);
    return true;
  });
  for (Record& summary : summaries) {
    history.Push(writes, {.record = history.Add(std::move(summary)), .lanes = kAllLanes});
  }
  if (lossy && writes.record) history.Entries(writes).back().lossy = true;
}

}  // namespace sim::race
