#include "machine/async.h"

#include <algorithm>
#include <utility>

#include "machine/machine.h"
#include "machine/stepper.h"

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

bool CompletesBefore(const AsyncOp& earlier, const AsyncOp& later) {
  if (earlier.kind != later.kind) return false;
  if (&earlier.warp == &later.warp) return later.after_earlier || later.kind == AsyncKind::kTensor;
  // The tensor core of a CTA or a pair keeps a pipelined pair in order, whichever warps issued it.
  const uint32_t group = later.inst.traits.cta_group;
  return earlier.warp.cta.rank / group == later.warp.cta.rank / group &&
         &earlier.warp.cta.cluster == &later.warp.cta.cluster &&
         ArePipelined(earlier.inst.traits.role, later.inst.traits.role,
                      earlier.pipeline == later.pipeline);
}

void AsyncQueue::Add(std::unique_ptr<AsyncOp> op) {
  Machine& machine = op->warp.machine;
  ++machine.changes;
  op->id = ++machine.next_id;
  op->multicasts = !IsOneLane(op->parts);
  op->due_ = now_ + machine.Choose(Choice::kAsyncDelay, 1u << kMaxDelayBits);
  if (op->kind <= AsyncKind::kWgmma) {
    std::copy_n(Committed(op->warp, op->kind), kWarpSize, op->group_);
  }
  if (op->after_earlier || op->kind == AsyncKind::kTensor) {
    auto latest =
        std::ranges::find_if(pending_, [&](auto& other) { return CompletesBefore(*other, *op); });
    if (latest != pending_.end()) op->due_ = std::max(op->due_, (*latest)->due_);
  }
  machine.observers.Notify(&Observer::OnAsyncIssue, *op);
  op->Start();
  auto place =
      std::ranges::partition_point(pending_, [&](auto& other) { return other->due_ > op->due_; });
  pending_.insert(place, std::move(op));
}

void AsyncQueue::Requeue(std::unique_ptr<AsyncOp> op) {
  op->due_ = now_ + op->warp.machine.Choose(Choice::kAsyncDelay, 1u << kMaxDelayBits);
  for (const auto& later : pending_) {
    if (CompletesBefore(*op, *later)) op->due_ = std::min(op->due_, later->due_);
  }
  auto place =
      std::ranges::partition_point(pending_, [&](auto& other) { return other->due_ >= op->due_; });
  pending_.insert(place, std::move(op));
}

void AsyncQueue::Finish(std::unique_ptr<AsyncOp> op, Mask parts) {
  Machine& machine = op->warp.machine;
  ++machine.changes;
  if (!std::exchange(op->source_read_, true)) op->ReadSource();
  for (int part : Lanes(op->parts & parts)) {
    op->part = part;
    op->Complete();
  }
  if (op->parts &= ~parts) return Requeue(std::move(op));
  machine.observers.Notify(&Observer::OnAsyncComplete, *op);
  if (machine.stepper) op->warp.Wake(this);
}

void AsyncQueue::CompleteNext() {
  std::unique_ptr<AsyncOp> op = std::move(pending_.back());
  pending_.pop_back();
  now_ = std::max(now_, op->due_);
  Mask parts = op->parts;
  if (!IsOneLane(parts)) {
    uint32_t skipped = op->warp.machine.Choose(Choice::kReceiver, std::popcount(parts));
    for (; skipped; --skipped) parts &= parts - 1;
  }
  Finish(std::move(op), Bit(FirstLane(parts)));
}

void AsyncQueue::Advance(uint64_t steps) {
  now_ += steps;
  while (!pending_.empty() && pending_.back()->due_ < now_) CompleteNext();
}

void AsyncQueue::Complete(const AsyncOp& op, Mask parts) {
  for (auto precedes =
           [&](auto& other) { return other->id < op.id && CompletesBefore(*other, op); };
       ;) {
    const auto earlier = std::ranges::find_if(pending_, precedes);
    if (earlier == pending_.end()) break;
    Complete(**earlier, (*earlier)->parts);
  }
  const auto position = std::ranges::find(pending_, &op, &std::unique_ptr<AsyncOp>::get);
  std::unique_ptr<AsyncOp> taken = std::move(*position);
  pending_.erase(position);
  Finish(std::move(taken), parts);
}

bool AsyncQueue::Covers(const AsyncOp& op, Warp& warp, Mask lanes, AsyncKind kind, uint32_t keep) {
  if (&op.warp != &warp || op.kind != kind) return false;
  const uint32_t* committed = Committed(warp, kind);
  for (int lane : Lanes(op.lanes & lanes)) {
    if (committed[lane] - op.group_[lane] > keep) return true;
  }
  return false;
}

bool AsyncQueue::MustBlock(Warp& warp, Mask lanes, AsyncKind kind, uint32_t keep) const {
  const Stepper* stepper = warp.machine.stepper;
  return stepper && std::ranges::any_of(pending_, [&](auto& op) {
           return Covers(*op, warp, lanes, kind, keep) && stepper->Schedules(*op);
         });
}

void AsyncQueue::Drain(Warp& warp, Mask lanes, AsyncKind kind, uint32_t keep, bool read_only) {
  std::vector<std::unique_ptr<AsyncOp>> finished;
  bool all_earlier = false;
  for (std::unique_ptr<AsyncOp>& op : pending_) {
    if (&op->warp != &warp || op->kind != kind) continue;
    if (!all_earlier && !Covers(*op, warp, lanes, kind, keep)) continue;
    all_earlier |= op->after_earlier;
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
  op->after_earlier = after_earlier;
  queue.Add(std::move(op));
}

void CommitGroup(Warp& warp, const Inst& inst, Mask lanes, AsyncKind kind) {
  uint32_t* committed = Committed(warp, kind);
  for (int lane : Lanes(lanes)) ++committed[lane];
  warp.machine.observers.Notify(&Observer::OnGroup,
                                {warp, lanes, inst, GroupEvent::kCommit, kind, 0, warp});
}

void WaitGroup(Warp& warp, const Inst& inst, Mask lanes, AsyncKind kind, uint32_t keep,
               bool read_only) {
  AsyncQueue& queue = warp.cta.cluster.async;
  if (!read_only && queue.MustBlock(warp, lanes, kind, keep)) {
    return warp.Retry(inst, lanes, {&queue});
  }
  queue.Drain(warp, lanes, kind, keep, read_only);
  warp.machine.observers.Notify(
      &Observer::OnGroup,
      {warp, lanes, inst, read_only ? GroupEvent::kWaitRead : GroupEvent::kWait, kind, keep, warp});
}

}  // namespace sim
