#include "analysis/race/signals.h"

#include <algorithm>

namespace sim::race {
namespace {

// How many relaxed writers one atomic instruction follows. A histogram meets new ones in each lane.
constexpr int kRelaxedFollowed = 8;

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

// The summary for `scope` around `block`, made if there is none.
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

// Adds what `lanes` of `write` release to the summary for its scope.
void Fold(std::vector<Record>& summaries, const Record& write, Mask lanes) {
  const ByScope<Offer>& offers = *write.signal->offers;
  Scope scope = Scope::kCta;
  for (Scope wider : kScopes) {
    if (offers[wider]) scope = wider;
  }
  if (scope == Scope::kCta && write.block->retired) return;
  Signal& signal = *SummaryFor(summaries, write.block, scope).signal;
  Knowledge merged = std::move((*signal.offers)[scope].knowledge);
  // The nearest offer is the latest, and holds the others.
  Take(merged, write, offers[Scope::kCta], lanes);
  for (Scope within : kScopes) {
    if (within <= scope) (*signal.offers)[within] = {merged, 1};
  }
  Follow(signal.flow, write);
}

bool Synchronizes(const Record& write, const Current& now) {
  if (!write.inst) return true;
  return write.signal && !Finished(write, now) && MorallyStrong(write, now.record);
}

void GiveUp(Flow& flow) {
  if (!flow.executed.Has(kIncomplete)) flow.executed.Raise(kIncomplete);
}

// Follows one write that `now` has seen. What it acquires is added to `acquired`.
void Observe(const Current& now, const Record& write, const Entry& entry, Knowledge& acquired) {
  const Record& read = now.record;
  WarpState& warp = *now.warp;
  if (entry.lossy) GiveUp(warp.flow);
  if (!write.inst || !warp.flow.executed.Has(write.stamp)) Follow(warp.flow, write);

  const Offers& offers = write.signal->offers;
  Scope distance = Distance(*write.block, *read.block);
  if (!offers || !(*offers)[distance]) {
    if (write.inst && write.issuer != read.issuer) {
      warp.cta.weak_link = {write.inst, distance, static_cast<bool>(offers)};
    }
    return;
  }
  const Offer& offer = (*offers)[distance];
  if (Holds(now.knowledge, write, offer, entry.lanes)) return;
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

// A strong read and then an acquire of the same flag are a pattern, even if it changed between.
void ClosePattern(const Current& now, const uint8_t* flag, Knowledge& acquired) {
  WarpState& warp = *now.warp;
  Order order = now.record.order;
  if (!Acquires(order.sem)) {
    warp.seen_at = flag;
  } else if (warp.seen_by && warp.seen_at == flag) {
    for (Scope distance : kScopes) {
      if (distance <= order.scope) acquired.Join(warp.seen[distance]);
    }
  }
}

}  // namespace

void Acquirer::Read(const Current& now, const Agent& agent, const Ref& flag, List& writes,
                    bool whole) {
  bool updates = now.record.writes();
  // The first lane of an atomic may be an arrival that polls follow. The others are not worth it.
  bool arrives =
      Releases(now.record.order.sem) && !Acquires(now.record.order.sem) && !flag_ && !postponed_;
  if ((!updates || arrives) && whole && history_.Entries(writes).size() > 1) {
    return Postpone(now, agent, flag, writes);
  }
  now.warp->CatchUp();
  if (flag_ != flag.storage()) Flush();
  bool shares = flag_ && !updates && !(lanes_ & Bit(agent.lane));
  warp_ = now.warp;
  flag_ = flag.storage();
  lanes_ |= Bit(agent.lane);
  if (shares) return;
  bool pooled = false;
  for (Entry& entry : history_.Entries(writes)) {
    const Record& write = history_[entry.record];
    pooled |= entry.pooled;
    if (!Synchronizes(write, now)) continue;
    entry.observed = true;
    if (updates && !write.signal->offers && ++relaxed_followed_ > kRelaxedFollowed) {
      if (relaxed_followed_ == kRelaxedFollowed + 1) GiveUp(warp_->flow);
    } else {
      Observe(now, write, entry, acquired_);
    }
  }
  if (pooled && (Acquires(now.record.order.sem) || !std::exchange(pool_seen_, true))) {
    for (const Record& summary : pool_) Observe(now, summary, {}, acquired_);
  }
  ClosePattern(now, flag_, acquired_);
}

// Each poll of a counter sees all that the last one did. Following only the poll that ends the loop
// keeps the cost of a grid's barrier linear in the grid.
void Acquirer::Postpone(const Current& now, const Agent& agent, const Ref& flag, List& writes) {
  WarpState::Poll& poll = now.warp->poll;
  if (!poll.SupersededBy(agent, flag.storage())) now.warp->CatchUp();
  // Nothing has happened since another lane, or this one, read the same list.
  bool shares = poll.flag && postponed_ == &writes;
  poll.inst = now.record.inst;
  poll.flag = flag.storage();
  postponed_ = &writes;
  poll.lanes |= Bit(agent.lane);
  if (shares) return;
  std::vector<std::pair<Record, Entry>> sequence;
  sequence.reserve(history_.Entries(writes).size());
  bool pooled = false;
  for (Entry& entry : history_.Entries(writes)) {
    pooled |= entry.pooled;
    if (!Synchronizes(history_[entry.record], now)) continue;
    entry.observed = true;
    sequence.emplace_back(history_[entry.record], entry);
  }
  if (pooled) {
    for (const Record& summary : pool_) sequence.emplace_back(summary, Entry{});
  }
  poll.follow = [now, flag = flag.storage(), sequence = std::move(sequence)] {
    Knowledge acquired;
    for (const auto& [write, entry] : sequence) Observe(now, write, entry, acquired);
    ClosePattern(now, flag, acquired);
    return acquired;
  };
}

void Acquirer::Pool(Record& update, Mask lanes) {
  std::erase_if(pool_, [](const Record& summary) {
    return summary.order.scope == Scope::kCta && summary.block->retired;
  });
  Fold(pool_, update, lanes);
  update.signal->offers = {};
}

void Acquirer::Flush() {
  if (!flag_) return;
  if (acquired_ != Knowledge{}) warp_->Learn(lanes_, std::exchange(acquired_, {}));
  flag_ = nullptr;
  lanes_ = 0;
}

void Acquirer::Finish() {
  Flush();
  postponed_ = nullptr;
  relaxed_followed_ = 0;
  pool_seen_ = false;
}

void Summarize(History& history, List& writes) {
  std::span<Entry> entries = history.Entries(writes);
  size_t folded = entries.size() / 2, index = 0;
  std::vector<Record> summaries;
  bool lossy = false, pooled = false;
  history.EraseIf(writes, [&](const Entry& entry) {
    const Record& write = history[entry.record];
    if (index++ >= folded && write.inst) return false;
    bool releases = write.signal && write.signal->offers;
    lossy |= entry.lossy || !releases;
    pooled |= entry.pooled;
    if (releases) Fold(summaries, write, entry.lanes);
    return true;
  });
  for (Record& summary : summaries) {
    history.Push(writes, {.record = history.Add(std::move(summary)), .lanes = kAllLanes});
  }
  if (!writes.record) return;
  Entry& last = history.Entries(writes).back();
  last.lossy |= lossy;
  last.pooled |= pooled;
}

}  // namespace sim::race
