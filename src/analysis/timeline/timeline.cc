#include "analysis/timeline/timeline.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "machine/machine.h"
#include "machine/places.h"
#include "program/kernel.h"

namespace sim {
namespace {

constexpr size_t kSpansKept = 1 << 16;
constexpr size_t kNamesKept = 1 << 10;

struct LastSpan : Extension {
  uint64_t number = 0;
  const Inst* inst = nullptr;
  std::vector<std::pair<const Inst*, uint64_t>> polls;  // The latest span of each that it has run.
};

void NotePoll(LastSpan& last) {
  std::erase_if(last.polls, [&](const auto& poll) { return poll.first == last.inst; });
  last.polls.emplace_back(last.inst, last.number);
}

}  // namespace

Timeline::Result Timeline::Take() {
  Result result{"", std::exchange(names_, {""}), std::exchange(dropped_, 0)};
  for (const Span& span : spans_)
    result.spans.append(reinterpret_cast<const char*>(&span), sizeof span);
  gone_ += std::exchange(spans_, {}).size();
  insts_.clear();
  objects_.clear();
  return result;
}

void Timeline::Stop(const std::vector<Warp*>& warps) {
  std::map<const Kernel*, std::vector<Position>> positions;
  for (Warp* warp : warps) {
    const Kernel& kernel = *warp->cta.launch.kernel;
    if (!positions.contains(&kernel)) positions[&kernel] = Positions(kernel);
    for (const auto& [poll, number] : warp->state.Get<LastSpan>().polls) {
      const Position& loop = positions[&kernel][warp->PcOf(*poll)];
      Span* span = Find(number);
      for (const Path& path : warp->paths()) {
        const bool spins = !path.wait.describe || path.at->repeats_poll;
        if (!span || !spins || !(path.lanes & span->lanes)) continue;
        if (loop.loop_first == loop.loop_last) continue;
        if (path.pc < loop.loop_first || path.pc > loop.loop_last) continue;
        span->kind = kWait;
        span->open = true;
      }
    }
  }
}

Timeline::Span* Timeline::Find(uint64_t number) {
  return number > gone_ ? &spans_[number - gone_ - 1] : nullptr;
}

Timeline::Span* Timeline::Last(Warp& warp, const Inst& inst) {
  LastSpan& last = warp.state.Get<LastSpan>();
  return last.inst == &inst ? Find(last.number) : nullptr;
}

Timeline::Span& Timeline::Add(Warp& warp, Mask lanes, const Inst& inst, Kind kind) {
  auto [name, fresh] = insts_.try_emplace(&inst, names_.size());
  if (fresh) names_.push_back(Str(inst.origin->opcode, " ", Where(inst)));
  if (spans_.size() == kSpansKept) {
    spans_.pop_front();
    ++gone_;
    ++dropped_;
  }
  const Cta& cta = warp.cta;
  uint64_t now = warp.machine.steps;
  return spans_.emplace_back(Span{now,
                                  now,
                                  0,
                                  {cta.id.x, cta.id.y, cta.id.z},
                                  name->second,
                                  0,
                                  0,
                                  lanes,
                                  uint8_t(cta.launch.device),
                                  uint8_t(warp.index),
                                  kind,
                                  false});
}

Timeline::Span& Timeline::Note(Warp& warp, Mask lanes, const Inst& inst, Kind kind) {
  Span& span = Add(warp, lanes, inst, kind);
  LastSpan& last = warp.state.Get<LastSpan>();
  last.number = gone_ + spans_.size();
  last.inst = &inst;
  return span;
}

// A flag in global memory goes by its array alone once there are many names.
uint32_t Timeline::NameOf(const Ref& ref) {
  using Key = std::pair<const void*, uint64_t>;
  Key key = ref.cta ? Key{ref.cta->launch.kernel.get(), MapShared(ref.address, ref.cta->rank)}
                    : Key{ref.allocation, names_.size() < kNamesKept ? ref.address : 0};
  auto [name, fresh] = objects_.try_emplace(key, names_.size());
  if (fresh && ref.cta) {
    names_.push_back(Str(DescribeShared(*ref.cta, ref.address), " of rank ", ref.cta->rank));
  } else if (fresh) {
    const std::string place = Describe(ref);
    names_.push_back(key.second ? place : place.substr(0, place.find('[')));
  }
  return name->second;
}

// Polls of a flag make one span, from the first to the last. So do the lanes that signal in one
// step, but a multimem signal has a span for each lane and GPU.
void Timeline::OnAccess(const AccessEvent& event) {
  const Agent& agent = event.agent;
  if (event.order.sem == Sem::kWeak || agent.op || !(event.ref.cta || event.ref.allocation)) return;
  bool polls = event.kind == AccessKind::kRead;
  Span* span = Last(agent.warp, agent.inst);
  const bool joins =
      span && (polls || (span->lanes < Bit(agent.lane) && span->end == agent.warp.machine.steps &&
                         event.order.proxy != Proxy::kAlias));
  if (!joins) {
    span = &Note(agent.warp, 0, agent.inst, polls ? kWait : kSignal);
    span->object = NameOf(event.ref);
    if (!polls && event.kind != AccessKind::kWrite)
      std::memcpy(&span->found, event.ref.storage(), std::min(event.size, sizeof span->found));
    if (polls || event.kind == AccessKind::kAtomic) NotePoll(agent.warp.state.Get<LastSpan>());
  }
  span->lanes |= Bit(agent.lane);
  span->end = agent.warp.machine.steps;
}

void Timeline::OnBarrier(const BarrierEvent& event) {
  if (event.step == BarrierEvent::kComplete) return;

  Span* span = event.step == BarrierEvent::kResume ? Last(event.warp, event.inst) : nullptr;
  if (!span) {
    bool waits = event.inst.traits.waits;
    span = &Note(event.warp, event.lanes, event.inst, waits ? kWait : kSignal);
    span->phase = static_cast<uint32_t>(event.round);
  }
  span->end = event.warp.machine.steps;
  span->open = span->kind == kWait && event.step == BarrierEvent::kArrive;
}

void Timeline::OnMBarrier(const MBarrierEvent& event) {
  const Agent& agent = event.agent;
  bool passed = event.kind == MBarrierEvent::kWaitPassed;
  bool waits = passed || event.kind == MBarrierEvent::kWaitFailed;
  if (!waits && event.kind != MBarrierEvent::kArrive && event.kind != MBarrierEvent::kCompleteTx)
    return;
  Span* span = agent.op ? nullptr : Last(agent.warp, agent.inst);
  if (!span || (waits ? !span->open : span->lanes >= event.lanes)) {
    span = agent.op ? &Add(agent.warp, 0, agent.inst, kSignal)
                    : &Note(agent.warp, 0, agent.inst, waits ? kWait : kSignal);
    span->object = NameOf(event.ref);
  }
  span->lanes |= event.lanes;
  span->phase = static_cast<uint32_t>(event.barrier.phase - (passed && event.barrier.phase));
  span->end = agent.warp.machine.steps;
  span->open = waits && !passed;
}

void Timeline::OnAsyncIssue(const AsyncOp& op) {
  Note(op.warp, op.lanes, op.inst, kAsync).open = true;
  ops_[&op] = gone_ + spans_.size();
}

void Timeline::OnAsyncComplete(const AsyncOp& op) {
  if (Span* span = Find(ops_.extract(&op).mapped())) {
    span->end = op.warp.machine.steps;
    span->open = false;
  }
}

}  // namespace sim
