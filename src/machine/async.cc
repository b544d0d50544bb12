#include "machine/async.h"

#include <algorithm>
#include <utility>

#include "machine/machine.h"

namespace sim {
namespace {

// An operation finishes up to 2^kMaxDelayBits of its cluster's instructions after its issue.
constexpr uint32_t kMaxDelayBits = 13;

// How many groups each lane has committed.
struct Groups : Extension {
  uint32_t committed[3][kWarpSize] = {};
};

uint32_t* Committed(Warp& warp, AsyncKind kind) {
  return warp.state.Get<Groups>().committed[int(kind) - int(AsyncKind::kCopy)];
}

}  // namespace

void AsyncQueue::Add(std::unique_ptr<AsyncOp> op, bool after_earlier) {
  Machine& machine = op->warp.machine;
  ++machine.changes;
  op->id = ++machine.next_id;
  op->ordered_ = after_earlier || op->kind == AsyncKind::kTensor;
  op->due_ = now_ + machine.Choose(Choice::kAsyncDelay, 1u << kMaxDelayBits);
  if (op->kind <= AsyncKind::kWgmma) {
    std::copy_n(Committed(op->warp, op->kind), kWarpSize, op->group_);
  }
  if (op->ordered_) {
    auto latest = std::ranges::find_if(pending_, [&](auto& other) {
      return &other->warp == &op->warp && other->kind == op->kind;
    });
    if (latest != pending_.end()) op->due_ = std::max(op->due_, (*latest)->due_);
  }
  machine.observers.Notify(&Observer::OnAsyncIssue, *op);
  auto place =
      std::ranges::partition_point(pending_, [&](auto& other) { return other->due_ > op->due_; });
  pending_.insert(place, std::move(op));
}

void AsyncQueue::Finish(std::unique_ptr<AsyncOp> op) {
  Machine& machine = op->warp.machine;
  ++machine.changes;
  if (!op->source_read_) op->ReadSource();
  op->Complete();
  machine.observers.Notify(&Observer::OnAsyncComplete, *op);
}

void AsyncQueue::CompleteNext() {
  std::unique_ptr<AsyncOp> op = std::move(pending_.back());
  pending_.pop_back();
  now_ = std::max(now_, op->due_);
  Finish(std::move(op));
}

void AsyncQueue::Advance(uint64_t steps) {
  now_ += steps;
  while (!pending_.empty() && pending_.back()->due_ < now_) CompleteNext();
}

void AsyncQueue::Drain(Warp& warp, Mask lanes, AsyncKind kind, uint32_t keep, bool read_only) {
  const uint32_t* committed = Committed(warp, kind);
  std::vector<std::unique_ptr<AsyncOp>> finished;
  bool all_earlier = false;
  for (std::unique_ptr<AsyncOp>& op : pending_) {
    if (&op->warp != &warp || op->kind != kind) continue;
    bool covered = all_earlier;
    for (int lane : Lanes(op->lanes & lanes)) covered |= committed[lane] - op->group_[lane] > keep;
    if (!covered) continue;
    all_earlier |= op->ordered_;
    if (!read_only) {
      finished.push_back(std::move(op));
    } else if (!std::exchange(op->source_read_, true)) {
      op->ReadSource();
    }
  }
  std::erase(pending_, nullptr);
  for (; !finished.empty(); finished.pop_back()) Finish(std::move(finished.back()));
}

void AsyncQueue::Flush(const Warp& warp, AsyncKind kind) {
  for (size_t i = pending_.size(); i-- > 0;) {
    if (&pending_[i]->warp != &warp || pending_[i]->kind != kind) continue;
    std::unique_ptr<AsyncOp> op = std::move(pending_[i]);
    pending_.erase(pending_.begin() + i);
    Finish(std::move(op));
  }
}

void Defer(std::unique_ptr<AsyncOp> op, bool after_earlier) {
  AsyncQueue& queue = op->warp.cta.cluster.async;
  queue.Add(std::move(op), after_earlier);
}

void CommitGroup(Warp& warp, const Inst& inst, Mask lanes, AsyncKind kind) {
  uint32_t* committed = Committed(warp, kind);
  for (int lane : Lanes(lanes)) ++committed[lane];
  warp.machine.observers.Notify(&Observer::OnGroup,
                                {warp, lanes, inst, GroupEvent::kCommit, kind, 0, warp});
}

void WaitGroup(Warp& warp, const Inst& inst, Mask lanes, AsyncKind kind, uint32_t keep,
               bool read_only) {
  warp.cta.cluster.async.Drain(warp, lanes, kind, keep, read_only);
  warp.machine.observers.Notify(
      &Observer::OnGroup,
      {warp, lanes, inst, read_only ? GroupEvent::kWaitRead : GroupEvent::kWait, kind, keep, warp});
}

}  // namespace sim
