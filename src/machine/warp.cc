#include "machine/warp.h"

#include <algorithm>

#include "machine/machine.h"
#include "machine/stepper.h"
#include "program/kernel.h"

namespace sim {
namespace {

// The path with the lowest program counter runs first, so that paths meet again where they join.
// The others get a turn after this many instructions.
constexpr uint64_t kStarvationLimit = 4096;
constexpr size_t kRowAlignment = 64;
constexpr size_t kLookAhead = 3;            // In instructions.
constexpr uint32_t kMostPrefetched = 2048;  // Bytes of registers.

const char kParked = 0, kRendezvous = 0, kStopped = 0;  // Their addresses are keys.

std::unique_ptr<uint8_t[]> Poisoned(size_t size) {
  auto bytes = std::make_unique_for_overwrite<uint8_t[]>(size);
  std::memset(bytes.get(), kPoison, size);
  return bytes;
}

uint8_t* AlignRows(uint8_t* bytes) {
  return reinterpret_cast<uint8_t*>(AlignUp(reinterpret_cast<uintptr_t>(bytes), kRowAlignment));
}

uint64_t ValueOf(const Preset& preset, const Warp& warp, int lane) {
  if (preset.kind == Preset::kSpecial) return preset.special(warp, lane, preset.argument);
  return preset.kind == Preset::kSharedAddress ? MapShared(preset.argument, warp.cta.rank)
                                               : warp.cta.launch.variables[preset.argument];
}

std::string DescribeRendezvous(const Warp& warp, const Wait& wait) {
  Mask missing = wait.a & warp.live;
  for (const Path& path : warp.paths()) {
    if (path.wait.key == wait.key && path.wait.a == wait.a && path.wait.b == wait.b) {
      missing &= ~path.lanes;
    }
  }
  return Str("lanes ", LaneList(missing), " of the same warp");
}

}  // namespace

void Extensions::OnCtaExit(Cta& cta) {
  for (size_t i = 0; i < slots_.size(); ++i) slots_[i].second->OnCtaExit(cta);
}

void Extensions::OnThreadExit(Warp& warp, const Inst& inst) {
  for (size_t i = 0; i < slots_.size(); ++i) slots_[i].second->OnThreadExit(warp, inst);
}

Warp::Warp(Cta& cta, int index)
    : machine(cta.machine),
      cta(cta),
      index(index),
      live(LowBits(cta.launch.block.Count() - index * kWarpSize)) {
  const Kernel& kernel = *cta.launch.kernel;
  code_ = kernel.code.data();
  registers_ = Poisoned(kernel.register_bytes + kRowAlignment);
  banks_[Operand::kRegisters] = AlignRows(registers_.get());
  banks_[Operand::kConstants] = const_cast<uint8_t*>(kernel.constants.data());
  local_bytes_ = kernel.local_bytes;
  if (local_bytes_) local_ = Poisoned(size_t{local_bytes_} * kWarpSize);
  for (const Preset& preset : kernel.presets) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const uint64_t value = ValueOf(preset, *this, lane) + preset.addend;
      if (preset.operand.bits == 1) {
        SetPred(preset.operand, Bit(lane), value ? kAllLanes : 0);
      } else {
        Set(preset.operand, lane, value);
      }
    }
  }
  Add({0, live, {}, code_});
}

// Its backlog must end before its registers do.
Warp::~Warp() { state = {}; }

void Warp::Remove(Mask lanes) {
  switch_pc_ = 0;
  const Mask parked = lanes & ~active_;
  active_ &= ~lanes;
  if (!parked) return;
  ready_ &= ~parked;
  for (Path& path : paths_) path.lanes &= ~parked;
  std::erase_if(paths_, [](const Path& path) { return path.lanes == 0; });
}

void Warp::Add(const Path& path) {
  if (!path.lanes) return;
  if (!path.wait.key) ready_ |= path.lanes;
  paths_.push_back(path);
}

void Warp::Move(const Path& to) {
  Remove(to.lanes);
  Add(to);
}

void Warp::Jump(Mask lanes, uint32_t pc) {
  if (pc < pc_) {
    if (machine.probe) {
      machine.probe->OnLoop(*this, lanes, pc_ - 1);
    } else if (code_[pc_ - 1].repeats_poll && !machine.stepper && polls.has_polled() &&
               polls.ShouldPark(*this)) {
      return Move({pc, lanes, {&kParked}, &code_[pc_ - 1]});
    }
  }
  if (lanes == active_) {
    pc_ = pc;
  } else {
    Move({pc, lanes, {}, &code_[pc]});
  }
}

void Warp::Exit(const Inst& inst, Mask lanes) {
  Remove(lanes);
  live &= ~lanes;
  machine.observers.Notify(&Observer::OnThreadExit, *this, lanes, inst);
  if (live) {
    Wake(&kRendezvous);
  } else {
    --cta.live_warps;
  }
  cta.state.OnThreadExit(*this, inst);
  cta.cluster.state.OnThreadExit(*this, inst);
  if (!cta.exited()) return;
  cta.ReleaseDependents();
  cta.state.OnCtaExit(cta);
  machine.observers.Notify(&Observer::OnCtaExit, cta);
}

void Warp::Retry(const Inst& inst, Mask lanes, const Wait& wait) {
  Move({PcOf(inst), lanes, wait, &inst});
}

void Warp::Suspend(const Inst& inst, Mask lanes, const Wait& wait) {
  Move({PcOf(inst) + 1, lanes, wait, &inst});
  // The warp that completes a barrier gets no head start on the others.
  if (!active_ && !ready_) stop_ = 0;
}

void Warp::Wake(const void* key) {
  for (Path& path : paths_) {
    if (path.wait.key != key) continue;
    if (machine.stepper) machine.stepper->OnWake(*this, path.lanes);
    cta.cluster.woken = true;
    path.wait = {};
    ready_ |= path.lanes;
    switch_pc_ = 0;
  }
}

bool Warp::Converge(const Inst& inst, Mask& lanes) {
  if (lanes == live && !machine.stepper) return true;
  Parties parties;
  if (!Rendezvous(inst, lanes, kAllLanes, reinterpret_cast<uintptr_t>(&inst), parties))
    return false;
  lanes = parties.lanes;
  return true;
}

bool Warp::Rendezvous(const Inst& inst, Mask lanes, Mask members, uint64_t key, Parties& parties) {
  parties.party[0] = {&inst, lanes};
  parties.count = 1;
  parties.lanes = lanes;
  if (!(members & live & ~lanes)) {
    if (machine.stepper) machine.stepper->OnRendezvous(*this, members, parties);
    return true;
  }
  for (const Path& path : paths_) {
    if (path.wait.key != &kRendezvous || path.wait.a != members || path.wait.b != key) continue;
    Party* end = parties.party + parties.count;
    Party* party = std::ranges::find(parties.party, end, path.at, &Party::inst);
    if (party == end) parties.party[parties.count++] = {path.at, 0};
    party->lanes |= path.lanes;
    parties.lanes |= path.lanes;
  }
  if (members & live & ~parties.lanes) {
    Retry(inst, lanes, {&kRendezvous, DescribeRendezvous, members, key});
    return false;
  }
  if (machine.stepper) machine.stepper->OnRendezvous(*this, members, parties);
  Remove(parties.lanes & ~lanes);
  active_ |= parties.party[0].lanes;
  for (const Party& party : parties) {
    if (party.inst != &inst) Add({PcOf(*party.inst) + 1, party.lanes, {}, party.inst});
  }
  return true;
}

void Warp::Sleep(uint32_t nanoseconds) {
  wake_time_ = machine.Now() + nanoseconds;
  stall += 1 + std::bit_width(nanoseconds);
  stop_ = 0;
}

void Warp::Unpark() {
  polls.Clear();
  Wake(&kParked);
}

// Makes the running path of the ready lanes at the lowest address that any `preferred` one has.
bool Warp::SwitchPath(Mask preferred) {
  if (!ready_) return false;
  if (!(ready_ & ~held_) || held_ & preferred) held_ = 0;
  const Mask eligible = ready_ & ~held_;
  const Mask candidates = eligible & preferred ? eligible & preferred : eligible;
  pc_ = switch_pc_ = UINT32_MAX;
  for (const Path& path : paths_) {
    if (path.lanes & candidates) pc_ = std::min(pc_, path.pc);
  }
  std::erase_if(paths_, [&](const Path& path) {
    if (!(path.lanes & eligible) || path.pc < pc_) return false;
    if (path.pc > pc_) switch_pc_ = std::min(switch_pc_, path.pc);
    if (path.pc == pc_) active_ |= path.lanes;
    return path.pc == pc_;
  });
  ready_ &= ~active_;
  return true;
}

// Holds back the running lanes if others are ready, or else some of them.
void Warp::Diverge(const Inst& inst) {
  const Mask drawn = machine.Choose(Choice::kLanesHeld, UINT32_MAX);
  Mask held = active_ & drawn;
  if (ready_ && (!held || std::popcount(drawn) % 2 || inst.traits.role == Role::kMBarrier)) {
    held = active_;
  } else if (!held || (!ready_ && held == active_)) {
    held = Bit(FirstLane(active_));
  }
  Move({pc_, held_ = held, {}, &inst});
}

// Whether any running lane goes on to `inst`, which synchronizes, in this turn.
[[gnu::noinline]] bool Warp::Admit(const Inst& inst, bool first_of_turn) {
  const Mask lanes = inst.guarded ? active_ & Pred(inst.guard) : active_;
  if (lanes && machine.stepper) {
    Retry(inst, machine.stepper->Stops(*this, inst, lanes), {&kStopped});
    return active_;
  }
  if (!lanes || machine.probe) return true;
  const bool splits = inst.traits.role != Role::kMBarrier && !IsOneLane(active_);
  const bool may_diverge = !inst.traits.collective && (ready_ || splits);
  const uint32_t answer = machine.Choose(Choice::kPreemption, kDiverge + may_diverge);
  if (answer == kDiverge) {
    Diverge(inst);
    return active_;
  }
  if (answer == kRunOn || (answer == kYield && first_of_turn)) return true;
  suspended = answer == kSuspend;
  stop_ = 0;
  return false;
}

void Warp::PrefetchState() const {
  __builtin_prefetch(paths_.data());
  Prefetch(banks_[Operand::kRegisters],
           std::min(cta.launch.kernel->register_bytes, kMostPrefetched));
}

void Warp::Run(uint32_t budget) {
  StepObserver* const probe = machine.stepper ? machine.stepper : machine.probe;
  uint64_t& steps = machine.steps;
  if (wake_time_ && !probe) {
    machine.idle_ns += wake_time_ - std::min(wake_time_, machine.Now());
    wake_time_ = 0;
  }
  const uint64_t start = steps;
  const size_t code_size = cta.launch.kernel->code.size();
  stop_ = start + budget;
  const Mask preferred = probe || starved_for_ > kStarvationLimit ? starved_ : 0;
  Mask unserved = starved_ ? starved_ : ready_;
  while (steps < stop_ && SwitchPath(preferred)) {
    unserved &= ~active_;
    do {
      const Inst& inst = code_[pc_];
      if (inst.synchronizes && !Admit(inst, steps == start)) [[unlikely]]
        break;
      // A long unrolled loop does not stay in the host's first cache.
      if (pc_ + 2 * kLookAhead < code_size) {
        const Inst& soon = (&inst)[kLookAhead];
        __builtin_prefetch(&soon + kLookAhead);
        if (soon.traits.role != Role::kOther) {
          __builtin_prefetch(&soon.order);
          __builtin_prefetch(soon.ops.data());
        }
      }
      ++pc_;
      if (probe) [[unlikely]]
        probe->OnStep(*this, active_, pc_ - 1);
      const Mask lanes = inst.guarded ? active_ & Pred(inst.guard) : active_;
      if (lanes) inst.exec(*this, inst, lanes);
    } while (++steps < stop_ && pc_ < switch_pc_);
    Add({pc_, active_, {}, &code_[pc_]});
    active_ = 0;
  }
  steps_since_wait_ = ready_ && stop_ ? steps_since_wait_ + steps - start : 0;
  starved_ = unserved & ready_;
  starved_for_ = starved_ ? starved_for_ + steps - start : 0;
}

void Warp::Step(const Inst& inst, Mask lanes) {
  Remove(lanes);
  active_ = lanes;
  pc_ = PcOf(inst) + 1;
  machine.stepper->OnStep(*this, lanes, pc_ - 1);
  inst.exec(*this, inst, lanes);
  ++machine.steps;
  if (!paths_.empty() && !paths_.back().wait.key && paths_.back().pc == pc_) {
    paths_.back().lanes |= active_;
    ready_ |= active_;
  } else {
    Add({pc_, active_, {}, &code_[pc_]});
  }
  active_ = 0;
}

void Warp::ResumeStopped() {
  Wake(&kStopped);
  Wake(&cta.cluster.async);
}

Mask Warp::gathered() const {
  Mask lanes = 0;
  for (const Path& path : paths_) {
    if (path.wait.key == &kRendezvous && path.wait.a == kAllLanes) lanes |= path.lanes;
  }
  return lanes;
}

void Warp::Compute(const Kernel& kernel, const Inst& inst, uint64_t* values) {
  static thread_local std::vector<uint64_t> scratch;
  scratch.resize(std::max(scratch.size(), (kernel.register_bytes + kRowAlignment) / 8 + 1));
  uint8_t* const own[] = {banks_[Operand::kRegisters], banks_[Operand::kConstants]};
  banks_[Operand::kRegisters] = AlignRows(reinterpret_cast<uint8_t*>(scratch.data()));
  banks_[Operand::kConstants] = const_cast<uint8_t*>(kernel.constants.data());
  for (size_t i = 0; i < inst.ops.size(); ++i) {
    const Operand& op = inst.ops[i];
    if (op.written || op.bank != Operand::kRegisters) continue;
    op.bits == 1 ? SetPred(op, 1, bool(values[i]) != op.negated) : Set(op, 0, values[i]);
  }
  (inst.wrapped ? inst.wrapped : inst.exec)(*this, inst, 1);
  for (size_t i = 0; i < inst.ops.size(); ++i) {
    const Operand& op = inst.ops[i];
    if (op.written) values[i] = op.bits == 1 ? Pred(op) & 1 : Get(op, 0);
  }
  std::ranges::copy(own, banks_);
}

}  // namespace sim
