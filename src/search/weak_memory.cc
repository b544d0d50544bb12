// The outcomes of an access that no order of steps gives: stale reads, and writes that take effect
// after later ones.
#include <algorithm>

#include "search/locations.h"

namespace sim::search {
namespace {

constexpr Name kFenceOrder = ~Name{0};

}  // namespace

// Suppose that a load only tests its value, and that several writes of one release sequence pass.
// The oldest of them orders the least, so the load need read only that one.
size_t Locations::OldestAlike(const Location& location, size_t index) const {
  const std::vector<Write>& writes = location.writes;
  if (!use_.value_unused || !tree_.Assumes(kPartialOrder) || !Passes(use_, writes[index].value))
    return index;
  while (index && (writes[index].extends || !use_.may_acquire) &&
         Passes(use_, writes[index - 1].value))
    --index;
  return index;
}

// The oldest write that the access could read in any order of the batches. A member that precedes
// the access hides the earlier members in this order, but not in every order.
size_t Locations::Floor(const Location& location, const History& history) const {
  const size_t newest = location.newest();
  auto oldest = [&](History::HiddenBy rule) {
    return newest - std::min<size_t>(history.Readable(rule) - 1, newest);
  };
  const size_t floor = oldest(History::kAnything);
  if (!location.writes[floor].unordered()) return floor;
  const size_t first = location.First(floor),
               last = location.writes[floor].batch->last() - location.base;
  if (floor == last && oldest(History::kReadsAlone) == last) return floor;
  for (size_t i = first; i <= last; ++i) {
    if (!history.Precedes(newest - i)) return first - 1;
  }
  return floor;
}

// An older write needs trying only if the one that overwrote it precedes the reader. If not, the
// reversal of their race leads to the same read, but at every replica at once.
bool Locations::NeedsStaleRead(const Location& location, size_t age) const {
  return location.irregular || use_.replicated || !tree_.Assumes(kPartialOrder) ||
         age > location.newest() ||
         trace_.MayPrecede(location.writes[location.newest() - age + 1].step);
}

// An execution that lacks edges may offer reads that the model forbids. If it has a choice to make,
// the search starts over with all edges.
bool Locations::IsExact() {
  if (tree_.lacks_edges) tree_.Withdraw(kAcquiringUpdatesCommute);
  return !tree_.lacks_edges;
}

void Locations::OnSeqCstFence() {
  has_fences_ = true;
  if (tree_.Assumes(kFencesCommute)) return;
  trace_.AddToFootprint({kFenceOrder, 0, 1, true});
  trace_.Conflicts(last_fence_);
  last_fence_ = trace_.now();
}

// The order of fence.sc only limits stale reads and late writes. So it matters only if it alone
// forbids one that the order of steps does not give.
void Locations::CheckFenceOrder(const Location& location, const History& history) {
  if (!has_fences_ || !tree_.Assumes(kFencesCommute)) return;
  const uint32_t end = history.Readable(History::kAllButFenceOrder);
  for (uint32_t age = history.Readable(); age < end; ++age) {
    const bool suspect =
        NeedsStaleRead(location, age) || location.writes[location.newest() - age + 1].unordered();
    if (suspect &&
        Passes(use_, Reading({0, 0, location.size, nullptr}, history.Value(age)).value)) {
      return tree_.Withdraw(kFencesCommute);
    }
  }
}

// An atomic takes effect as it runs. The model also lets two writes that nothing orders take effect
// in the other order than they ran. If they run in one order in every execution, the search cannot
// show that, and reports a gap. The newest `skipped` writes commute with this one.
void Locations::CheckOvertaking(Location& location, const History& history, size_t skipped) {
  const std::vector<Write>& writes = location.writes;
  const size_t newest = location.newest();
  if (location.overtaken || use_.newest_only || (!location.irregular && skipped >= newest)) return;
  if (skipped && !writes[newest - skipped].unordered() && history.Precedes(skipped)) return;
  CheckFenceOrder(location, history);
  const bool stores = use_.write->traits.update == UpdateOp::kOther &&
                      use_.write->traits.role != Role::kAtomic && !use_.write->traits.counts;
  for (size_t i = newest - skipped, floor = Floor(location, history); i > floor; --i) {
    const Write& earlier = writes[i];
    if ((stores && earlier.stored) || earlier.result_awaited) continue;
    if (!location.irregular && history.Precedes(newest - i)) continue;
    if (!use_.replicated && !trace_.MayPrecede(earlier.step)) continue;
    if (!Passes(use_, writes[i - 1].value) &&
        !(earlier.unordered() && PassesBetween(use_, *earlier.batch)))
      continue;
    location.overtaken = true;
    if (!IsExact()) return;
    const Inst &later = *use_.write, &first = *trace_.InstOf(earlier.step);
    tree_.gaps.insert(Str(later.origin->opcode, " at ", Where(later), " may take effect before ",
                          first.origin->opcode, " at ", Where(first),
                          ", which ran earlier. That is not searched: order them with a release "
                          "and an acquire, or a fence in each thread"));
    return;
  }
}

uint32_t Locations::ChooseWrite(const Place& place, const History& history) {
  Location& location = At(place);
  if (use_.as_load) {
    CheckOvertaking(location, history, 0);
    const size_t newest = location.newest();
    if (location.irregular || history.Readable() > newest + 1) return 0;
    const size_t age =
        std::min<size_t>(newest - OldestAlike(location, newest), history.Readable() - 1);
    seen_.push_back({&location, age, Floor(location, history), false});
    readings_.emplace_back(place, history.Value(age));
    return age;
  }
  if (use_.write) {
    const size_t batched = MayJoin(location) && tree_.Assumes(kUpdatesCommute, location.name)
                               ? location.open->members.size()
                               : 0;
    const bool follows = !batched || (!location.open->unordered && history.Precedes(0));
    follows_newest_ &= follows;
    commuting_writes_ = follows ? 0 : batched;
    CheckOvertaking(location, history, batched);
    if (follows || !use_.acquires() || !tree_.Assumes(kLeastAcquired)) return 0;
    tree_.lacks_edges = true;
    return batched;
  }
  if (!seen_.empty() && seen_.back().location == &location) {
    return std::min<size_t>(seen_.back().age, history.Readable() - 1);
  }
  auto value = [&](size_t age) { return Reading(place, history.Value(age)).value; };
  const size_t newest = location.newest(), offered = history.Readable();
  location.irregular |= offered > location.writes.size();
  for (size_t age = 0; age < offered && !location.irregular; ++age) {
    location.irregular = value(age) != location.writes[newest - age].value;
  }
  CheckFenceOrder(location, history);
  std::vector<size_t> ages;
  for (size_t age = 0; age < (use_.newest_only ? 1 : offered); ++age) {
    if (age && !Passes(use_, value(age))) continue;
    const bool needed = !age || NeedsStaleRead(location, age);
    if (!location.irregular && !use_.newest_only) {
      age = std::min(newest - OldestAlike(location, newest - age), offered - 1);
    }
    if (needed) ages.push_back(age);
  }
  const uint32_t option = ages.size() > 1 && IsExact() ? tree_.Choose(ages.size()) : 0;
  seen_.push_back(
      {&location, ages[option], location.irregular ? 0 : Floor(location, history), option > 0});
  readings_.emplace_back(place, history.Value(ages[option]));
  return ages[option];
}

uint32_t Locations::ChooseStorePosition(uint32_t count) {
  offered_late_ = true;
  const uint32_t position = IsExact() ? tree_.Choose(count) : 0;
  stored_late_ |= position > 0;
  return position;
}

}  // namespace sim::search
