#include "search/barriers.h"

#include <algorithm>
#include <utility>

namespace sim::search {
namespace {

// Named barriers take addresses in the reserved start of shared memory.
uint64_t AddressOfNamed(uint32_t id) { return 8 * id; }

void AddOnce(std::vector<Step>& steps, Step step) {
  if (steps.empty() || steps.back() != step) steps.push_back(step);
}

}  // namespace

std::optional<uint64_t> Barriers::Phase(Name cta, uint64_t address) const {
  const auto found = barriers_.find({cta, address});
  if (found == barriers_.end() || !found->second.count) return {};
  return found->second.rounds.size() - 1;
}

// A signal conflicts with each concurrent signal of the previous phase, whose place it could take.
void Barriers::Signal(Barrier& barrier) {
  if (barrier.rounds.size() > 1) {
    for (Step step : barrier.rounds.end()[-2].signals) trace_.Conflicts(step);
  }
  std::vector<Step>& signals = barrier.rounds.back().signals;
  if (!tree_.Assumes(kArrivalsCommute)) {
    if (!signals.empty()) trace_.Conflicts(signals.back());
    for (Step wait : barrier.waits) trace_.Conflicts(wait);
  }
  AddOnce(signals, trace_.now());
}

// Repeating an init that nothing has used changes nothing.
void Barriers::Reset(Barrier& barrier, uint32_t count) {
  if (barrier.used || count != barrier.count) {
    barrier.before_inits = std::move(barrier.inits);
    auto add = [&](const std::vector<Step>& steps) {
      barrier.before_inits.insert(barrier.before_inits.end(), steps.begin(), steps.end());
    };
    add(barrier.waits);
    for (const Round& round : barrier.rounds) add(round.signals);
    barrier = {.before_inits = std::move(barrier.before_inits), .count = count};
  }
  for (Step step : barrier.before_inits) trace_.Conflicts(step);
  barrier.inits.push_back(trace_.now());
}

// A wait conflicts with the completion of a phase, and not with each signal that leads to it.
void Barriers::Complete(Barrier& barrier) {
  const std::vector<Step>& signals = barrier.rounds.back().signals;
  const View others = trace_.UnionOf(signals);
  for (Step wait : std::exchange(barrier.waits, {})) {
    if (!trace_.Knows(others, wait)) trace_.Conflicts(wait);
  }
  for (Step signal : signals) trace_.Completes(signal);
  barrier.rounds.emplace_back();
}

// The latest signal without which the wait would have run in an earlier round.
Step Barriers::BlockingSignal(Warp& any_warp, const Barrier& barrier, uint32_t parity,
                              const View& view, const PollTest* test) const {
  for (size_t phase = barrier.rounds.size() - 1; phase-- > 0;) {
    const std::vector<Step>& signals = barrier.rounds[phase].signals;
    const auto unknown = std::find_if(signals.rbegin(), signals.rend(),
                                      [&](Step step) { return !trace_.Knows(view, step); });
    if (unknown == signals.rend()) break;
    const uint8_t passed = phase % 2 != parity;
    if (!test || test->Passes(any_warp, &passed)) return *unknown;
  }
  return 0;
}

void Barriers::Unblock(Warp& any_warp, Name cta, uint64_t address, uint32_t parity,
                       const Process& process, const PollTest& test) {
  const Step signal =
      BlockingSignal(any_warp, barriers_[{cta, address}], parity, process.view, &test);
  if (signal) trace_.Reverse(signal, process.view, process.name);
}

void Barriers::OnMBarrier(Name cta, const MBarrierEvent& event, const PollTest* test) {
  using enum MBarrierEvent::Kind;
  const uint64_t address = event.ref.address;
  Barrier& barrier = barriers_[{cta, address}];
  const bool waits = event.kind == kWaitPassed || event.kind == kWaitFailed;
  trace_.AddToFootprint({cta, address, address + 8, !waits});
  if (event.kind == kInit || event.kind == kInvalidate) {
    return Reset(barrier, event.kind == kInit ? event.value : 0);
  }
  barrier.used = true;
  for (Step init : barrier.inits) trace_.Conflicts(init);
  if (event.kind == kPhaseComplete) return Complete(barrier);
  if (waits) {
    trace_.Races(
        BlockingSignal(event.agent.warp, barrier, event.value, trace_.process().view, test));
    if (barrier.rounds.size() > 1) {
      Round& last = barrier.rounds.end()[-2];
      if (!last.view) last.view = trace_.UnionOf(last.signals);
      trace_.Needs(*last.view);
    }
    return AddOnce(barrier.waits, trace_.now());
  }
  Signal(barrier);
  Round& round = barrier.rounds.back();
  if (event.kind == kExpectTx) AddOnce(round.expects, trace_.now());
  if (event.kind == kArrive) {
    AddOnce(round.arrivals, trace_.now());
    std::erase(round.expects, trace_.now());
    // What such an arrival does depends on the count that it finds.
    if (event.agent.inst.traits.update == UpdateOp::kExchange) tree_.Withdraw(kArrivalsCommute);
  }
  if (event.barrier.pending) return;
  // With more bytes than it expects, the phase could have completed on some of them.
  if (event.barrier.tx < 0) tree_.Withdraw(kArrivalsCommute);
  // If no arrival follows an expect_tx, the phase could have completed before it.
  if (round.expects.empty()) return;
  const View arrivals = trace_.UnionOf(round.arrivals);
  for (Step expect : round.expects) {
    const bool followed =
        expect != trace_.now() &&
        (trace_.Knows(arrivals, expect) || (event.kind == kArrive && trace_.Precedes(expect)));
    if (!followed) tree_.Withdraw(kArrivalsCommute);
  }
}

void Barriers::OnNamedArrival(Name cta, uint32_t id) {
  const uint64_t address = AddressOfNamed(id);
  trace_.AddToFootprint({cta, address, address + 8, true});
  Barrier& barrier = barriers_[{cta, address}];
  if (barrier.rounds.size() > 1) {
    for (Step step : barrier.rounds[0].signals) trace_.Conflicts(step);
  }
  AddOnce(barrier.rounds.back().signals, trace_.now());
}

std::vector<Step> Barriers::CompleteNamed(Name cta, uint32_t id) {
  std::vector<Round>& rounds = barriers_[{cta, AddressOfNamed(id)}].rounds;
  rounds = {std::move(rounds.back()), {}};
  return rounds[0].signals;
}

}  // namespace sim::search
