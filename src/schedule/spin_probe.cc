#include "schedule/spin_probe.h"

#include <algorithm>
#include <utility>

#include "machine/backlog.h"
#include "machine/machine.h"
#include "program/kernel.h"
#include "schedule/sampler.h"

namespace sim {
namespace {

constexpr uint32_t kQuantum = 16;
constexpr int kMaxWindows = 12;
constexpr size_t kMaxBytes = 1 << 22;

// Whether every operand of `inst` can affect where some thread goes, whatever becomes of its
// result.
bool AlwaysSteers(const Inst& inst) {
  if (inst.traits.role == Role::kSleep || inst.traits.role == Role::kReadClock) return false;
  if (inst.traits.collective) return true;
  return std::ranges::none_of(inst.ops, [](auto& op) { return op.written || op.is_address; });
}

uint64_t Mix(uint64_t hash, uint64_t value) { return Random(hash ^ value).Next(); }

uint64_t MixLane(uint64_t hash, const Warp& warp, const Operand& op, int lane) {
  AwaitRegister(warp, op);
  if (op.bits == 1) return Mix(hash, warp.Pred(op) >> lane & 1);
  if (op.bits > 64) hash = Mix(hash, warp.U64(op)[kWarpSize + lane]);
  return Mix(hash, warp.Get(op, lane));
}

}  // namespace

SpinProbe::SpinProbe(Machine& machine, const std::vector<Warp*>& warps, uint64_t window,
                     std::function<void()> check_limits)
    : machine_(machine),
      warps_(warps),
      window_(window),
      first_step_(machine.steps),
      first_change_(machine.changes),
      check_limits_(std::move(check_limits)) {
  for (Warp* warp : warps) {
    const Kernel& kernel = *warp->cta.launch.kernel;
    Slice& slice = slices_[&kernel];
    slice.visited.resize(kernel.code.size());
    slice.steers.resize(kernel.code.size());
    watches_[warp].slice = &slice;
  }
  machine.probe = this;
  machine.observers.Add(*this);
}

SpinProbe::~SpinProbe() {
  machine_.probe = nullptr;
  machine_.observers.Remove(*this);
}

SpinProbe::Verdict SpinProbe::Run() {
  for (int window = 0; window < kMaxWindows; ++window) {
    if (!RunWindow()) return kMayProgress;
    if (met_new_code_) continue;
    if (!AllCycled()) return kMayProgress;
    // Watching memory is slow, so it waits until the registers alone suggest a spin.
    if (!std::exchange(watch_memory_, true) || AddSteeringWrites()) continue;
    for (auto& [data, byte] : bytes_) {
      if (byte.steers && (byte.changed || *data != byte.value)) return kMayProgress;
    }
    return reads_clock_ ? kWaitsForClock : kStuck;
  }
  return kMayProgress;
}

// False as soon as something happens that a spin cannot do.
bool SpinProbe::RunWindow() {
  for (auto& [kernel, slice] : slices_) Close(*kernel, slice);
  for (auto& [warp, watch] : watches_) watch = {watch.slice, 0, 0, {}, nullptr, {}, {}};
  bytes_.clear();
  met_new_code_ = reads_clock_ = false;
  for (uint64_t done = 0; done < window_; done += kQuantum) {
    for (Warp* warp : warps_) {
      if (!warp->ready()) continue;
      const Mask live = warp->live;
      const uint32_t stall = warp->stall;
      // A sleep ends a turn early, and is pointless while the clock stands still.
      for (const uint64_t end = machine_.steps + kQuantum; machine_.steps < end && warp->ready();) {
        warp->Run(end - machine_.steps);
      }
      warp->stall = stall;
      if (warp->live != live || machine_.changes != first_change_) return false;
      check_limits_();
    }
  }
  return bytes_.size() < kMaxBytes;
}

// Marks every instruction and register that those already marked depend on.
void SpinProbe::Close(const Kernel& kernel, Slice& slice) {
  std::vector<bool> marked(kernel.registers.size());
  slice.registers.clear();
  auto mark = [&](const Operand& op) {
    if (op.bank != Operand::kRegisters || marked[op.reg]) return;
    marked[op.reg] = true;
    slice.registers.push_back(op.reg);
  };
  for (size_t known = SIZE_MAX;
       std::exchange(known, slice.registers.size()) != slice.registers.size();) {
    for (size_t pc = kernel.code.size(); pc-- > 0;) {
      if (!slice.visited[pc]) continue;
      const Inst& inst = kernel.code[pc];
      if (inst.guarded) mark(inst.guard);
      if (AlwaysSteers(inst) ||
          std::ranges::any_of(inst.ops, [&](auto& op) { return op.written && marked[op.reg]; })) {
        slice.steers[pc] = true;
      }
      for (const Operand& op : inst.ops) {
        if (op.is_address || (slice.steers[pc] && !op.written)) mark(op);
      }
    }
  }
}

bool SpinProbe::AllCycled() const {
  return std::ranges::all_of(watches_, [](auto& entry) {
    auto& [warp, watch] = entry;
    Mask must_cycle = watch.moved;
    for (const Path& path : warp->paths()) must_cycle |= path.wait.key ? 0 : path.lanes;
    return (must_cycle & ~watch.cycled) == 0;
  });
}

// A write to a byte that steers is itself steering. Returns whether any was not yet marked so.
bool SpinProbe::AddSteeringWrites() {
  bool added = false;
  for (auto& [data, byte] : bytes_) {
    if (!byte.steers) continue;
    for (auto [slice, pc] : byte.writers) {
      added |= !slice->steers[pc];
      slice->steers[pc] = true;
    }
  }
  return added;
}

void SpinProbe::OnStep(const Warp& warp, Mask lanes, uint32_t pc) {
  Watch& watch = watches_[&warp];
  watch.moved |= lanes;
  met_new_code_ |= !watch.slice->visited[pc];
  watch.slice->visited[pc] = true;
  const Inst& inst = warp.cta.launch.kernel->code[pc];
  reads_clock_ |= watch.slice->steers[pc] && inst.traits.role == Role::kReadClock;
  if (!watch_memory_ || !inst.traits.polls) return;
  for (int lane : Lanes(lanes)) {
    watch.tests[lane] = PollTest::Next(watch.tests[lane].get(), warp, lane, inst);
  }
}

void SpinProbe::OnLoop(const Warp& warp, Mask lanes, uint32_t pc) {
  Watch& watch = watches_[&warp];
  const Kernel& kernel = *warp.cta.launch.kernel;
  watch.loop = &kernel.code[pc];
  for (int lane : Lanes(lanes & ~watch.cycled)) {
    uint64_t hash = pc;
    for (uint32_t index : watch.slice->registers) {
      const Register& reg = kernel.registers[index];
      if (reg.first <= pc && pc <= reg.last) hash = MixLane(hash, warp, reg.operand, lane);
    }
    Cycle& cycle = watch.cycles[lane];
    if (cycle.count && hash == cycle.anchor) watch.cycled |= Bit(lane);
    if (std::has_single_bit(++cycle.count)) cycle.anchor = hash;
  }
}

void SpinProbe::OnAccess(const AccessEvent& event) {
  const auto& [agent, ref, size, kind, order, value, spread] = event;
  if (spread) return event.ForEachLane([&](const AccessEvent& lane) { OnAccess(lane); });
  if (!watch_memory_ || bytes_.size() >= kMaxBytes) return;
  Slice* slice = watches_[&agent.warp].slice;
  const std::pair source(slice, agent.warp.PcOf(agent.inst));
  const bool steers =
      slice->steers[source.second] && (kind == AccessKind::kRead || kind == AccessKind::kAtomic);
  for (const uint8_t* data = ref.storage(); data < ref.storage() + size; ++data) {
    Byte& byte = bytes_.try_emplace(data, Byte{*data}).first->second;
    byte.changed |= *data != byte.value;
    byte.steers |= steers;
    if (kind != AccessKind::kRead && !std::ranges::count(byte.writers, source)) {
      byte.writers.push_back(source);
    }
  }
  if (!steers || (ref.space != Space::kGlobal && ref.space != Space::kShared)) return;
  NoteSpin(agent, Bit(agent.lane), [&] { return DescribeSpin(event); });
}

std::string SpinProbe::DescribeSpin(const AccessEvent& event) {
  const auto& [warp, lane, inst, op] = event.agent;
  const uint8_t* bytes = event.ref.storage();
  const uint64_t size = std::min<uint64_t>({Bytes(inst.type), event.size, 8});
  auto describe = [&](uint32_t element, const std::string& awaited) {
    uint64_t seen = 0;
    std::memcpy(&seen, bytes + element * size, size);
    return Str("spinning on ", Describe(event.ref + element * size), ", which stays at ",
               DescribeValue(seen), awaited.empty() ? "" : "; the loop waits for ", awaited);
  };
  const PollTest* test = watches_[&warp].tests[lane].get();
  if (test && &test->inst() == &inst) {
    for (uint32_t element = 0; element < event.size / size; ++element) {
      const std::string awaited = test->DescribeAwaited(warp, bytes, element);
      if (!awaited.empty()) return describe(element, awaited);
    }
  }
  return describe(0, "");
}

void SpinProbe::OnMBarrier(const MBarrierEvent& event) {
  if (event.kind != MBarrierEvent::kWaitFailed) return;
  NoteSpin(event.agent, event.lanes,
           [&] { return "waiting for " + DescribeWait(event.ref, event.barrier, event.value); });
}

void SpinProbe::NoteSpin(const Agent& agent, Mask lanes, const std::function<std::string()>& what) {
  std::vector<Waiter>& spins = watches_[&agent.warp].spins;
  for (const Waiter& spin : spins) {
    if (spin.inst == &agent.inst) lanes &= ~spin.lanes;
  }
  if (!lanes) return;
  const std::string text = what();
  if (!spins.empty() && spins.back().inst == &agent.inst && spins.back().what == text) {
    spins.back().lanes |= lanes;
  } else {
    spins.push_back({&agent.warp, lanes, &agent.inst, text});
  }
}

std::vector<Waiter> SpinProbe::Spins() const {
  std::vector<Waiter> polling, looping;
  for (const Warp* warp : warps_) {
    const Watch& watch = watches_.at(warp);
    Mask rest = watch.moved;
    for (const Waiter& spin : watch.spins) {
      polling.push_back(spin);
      rest &= ~spin.lanes;
    }
    if (rest) looping.push_back({warp, rest, watch.loop, "in a loop that never ends"});
  }
  polling.insert(polling.end(), looping.begin(), looping.end());
  return polling;
}

}  // namespace sim
