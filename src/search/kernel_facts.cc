#include "search/kernel_facts.h"

#include <algorithm>
#include <utility>

#include "machine/machine.h"
#include "program/special_registers.h"
#include "schedule/sampler.h"

namespace sim::search {
namespace {

constexpr int kMaxInstructionsToAwait = 4096;

// If the branch at `pc` closes a loop of arithmetic and clock reads alone, where that loop begins.
std::optional<uint32_t> DelayLoop(const Kernel& kernel, uint32_t pc) {
  auto target = [&](uint32_t branch) { return kernel.targets[kernel.code[branch].mode][0]; };
  if (kernel.code[pc].traits.role != Role::kBranch) return {};
  uint32_t first = target(pc);
  if (first > pc) {  // It leaves the loop, and the next instruction repeats it.
    const Inst& next = kernel.code[pc + 1];
    if (next.traits.role != Role::kBranch || next.guarded) return {};
    first = target(pc + 1);
  }
  for (uint32_t at = first; at < pc; ++at) {
    const Role role = kernel.code[at].traits.role;
    if (role != Role::kReadClock && role != Role::kSleep &&
        !OnlyComputes(kernel, kernel.code[at])) {
      return {};
    }
  }
  return first <= pc ? std::optional(first) : std::nullopt;
}

}  // namespace

KernelFacts::KernelFacts(const Kernel& kernel)
    : kernel(kernel), positions_(Positions(kernel)), delays_(kernel.code.size()) {
  bool reads_clock = false;
  for (const Inst& inst : kernel.code) {
    const Role role = inst.traits.role;
    const Sem sem = inst.order.sem;
    acquires |= (role == Role::kFence || (inst.traits.polls && role != Role::kMBarrier)) &&
                (sem == Sem::kAcquire || sem == Sem::kAcqRel || sem == Sem::kSeqCst);
    has_seq_cst_fence |= role == Role::kFence && sem == Sem::kSeqCst;
    reads_clock |= role == Role::kReadClock;
    allocates_tmem |= role == Role::kTensorAlloc;
    cancels_clusters |= role == Role::kCancel;
    elects |= role == Role::kElect;
  }
  clock_only_delays = !reads_clock || FindDelays();
  unwritten = LiveBefore(kernel.code[0]);
  for (const Preset& preset : kernel.presets) std::erase(unwritten, preset.operand.reg);
  for (const char* name : {"%smid", "%warpid", "%gridid"}) {
    const auto value = FindSpecialRegister(name)->value;
    for (const Preset& preset : kernel.presets) {
      if (preset.kind != Preset::kSpecial || preset.special != value) continue;
      if (std::ranges::binary_search(LiveBefore(kernel.code[0]), preset.operand.reg))
        placement_register = name;
    }
  }
}

// Follows what depends on a clock. All that a loop computes does, once a clock decides its end.
// Returns whether nothing else does.
bool KernelFacts::FindDelays() {
  std::vector<bool> timed(kernel.registers.size());
  auto is_timed = [&](const Operand& op) {
    return op.bank == Operand::kRegisters && timed[op.reg];
  };
  for (bool changed = true; std::exchange(changed, false);) {
    auto mark_results = [&](const Inst& inst) {
      delays_[&inst - kernel.code.data()] = true;
      for (const Operand& op : inst.ops) {
        if (op.written && !is_timed(op)) changed = timed[op.reg] = true;
      }
    };
    for (uint32_t pc = 0; pc < kernel.code.size(); ++pc) {
      const Inst& inst = kernel.code[pc];
      const Role role = inst.traits.role;
      const bool depends =
          (inst.guarded && is_timed(inst.guard)) ||
          std::ranges::any_of(inst.ops, [&](auto& op) { return !op.written && is_timed(op); });
      if (role == Role::kReadClock || (depends && OnlyComputes(kernel, inst))) {
        mark_results(inst);
      } else if (depends && role != Role::kSleep) {
        const std::optional<uint32_t> first = DelayLoop(kernel, pc);
        if (!first) return false;
        for (uint32_t at = *first; at <= pc; ++at) mark_results(kernel.code[at]);
      }
    }
  }
  return true;
}

const std::vector<uint32_t>& KernelFacts::LiveBefore(const Inst& inst) {
  const auto [live, fresh] = live_.try_emplace(&inst);
  if (!fresh) return live->second;
  if (!kernel.polling && !liveness_) liveness_.emplace(kernel);
  const Liveness& liveness = kernel.polling ? kernel.polling->liveness : *liveness_;
  return live->second = liveness.Before(&inst - kernel.code.data());
}

bool KernelFacts::ResultUnused(const Inst& poll) {
  const std::vector<uint32_t>& live = LiveBefore(*(&poll + 1));
  return std::ranges::none_of(poll.ops, [&](const Operand& op) {
    return op.written && std::ranges::binary_search(live, op.reg);
  });
}

bool KernelFacts::InLoop(const Inst& inst) const {
  const Position& position = positions_[&inst - kernel.code.data()];
  return position.loop_first != position.loop_last;
}

bool KernelFacts::AwaitsResult(const Inst& atomic) {
  const auto [known, fresh] = awaits_result_.try_emplace(&atomic);
  if (!fresh) return known->second;
  std::set<uint32_t> results;
  for (const Operand& op : atomic.ops) {
    if (op.written) results.insert(op.reg);
  }
  int budget = kMaxInstructionsToAwait;
  return known->second = AwaitsFrom(&atomic - kernel.code.data() + 1, results,
                                    atomic.guarded ? &atomic : nullptr, budget);
}

// `results` are the registers that depend on the atomic. A guard like that of `same_guard` holds.
bool KernelFacts::AwaitsFrom(uint32_t pc, std::set<uint32_t> results, const Inst* same_guard,
                             int& budget) const {
  auto is_result = [&](const Operand& op) {
    return op.bank == Operand::kRegisters && results.contains(op.reg);
  };
  while (pc < kernel.code.size() && budget-- > 0) {
    const Inst& inst = kernel.code[pc++];
    const Role role = inst.traits.role;
    if (inst.guarded && is_result(inst.guard)) return true;
    const bool runs = !inst.guarded || (same_guard && inst.guard.bank == Operand::kRegisters &&
                                        inst.guard.reg == same_guard->guard.reg &&
                                        inst.guard.negated == same_guard->guard.negated);
    const bool depends = runs && std::ranges::any_of(inst.ops, [&](const Operand& op) {
                           return !op.written && is_result(op);
                         });
    const bool addresses = std::ranges::any_of(
        inst.ops, [&](const Operand& op) { return op.is_address && is_result(op); });
    // A value that is stored for others to read, or shuffled to them, has arrived too.
    const bool shares =
        inst.traits.collective || (role == Role::kStore && inst.space == Space::kShared);
    if (depends && (addresses || shares || inst.synchronizes)) return true;
    if (inst.synchronizes || role == Role::kExit) return false;
    if (role == Role::kBranch) {
      if (!runs && !AwaitsFrom(pc, results, same_guard, budget)) return false;
      pc = kernel.targets[inst.mode][0];
    } else if (std::ranges::count(kernel.branches, pc - 1)) {
      return depends;
    }
    for (const Operand& op : inst.ops) {
      if (!op.written) continue;
      depends ? void(results.insert(op.reg)) : void(results.erase(op.reg));
      if (same_guard && op.reg == same_guard->guard.reg) same_guard = nullptr;
    }
  }
  return false;
}

Reach KernelFacts::ReachOf(const Inst& inst) const {
  const Traits& traits = inst.traits;
  const Role role = traits.role;
  if (traits.polls || role == Role::kLoad || role == Role::kStore || role == Role::kBranch ||
      role == Role::kFence || OnlyDelays(inst) || OnlyComputes(kernel, inst)) {
    return Reach::kThread;
  }
  if (role == Role::kBarrier) {
    return traits.waits && inst.order.scope != Scope::kCluster ? Reach::kCta : Reach::kMachine;
  }
  const bool exchanges = role == Role::kOther || role == Role::kElect;
  return traits.collective && exchanges && traits.async == AsyncKind::kNone && !inst.ops.empty() &&
                 std::ranges::none_of(inst.ops, &Operand::is_address)
             ? Reach::kWarp
             : Reach::kMachine;
}

bool KernelFacts::OnlyDelays(const Inst& inst) const {
  return inst.traits.role == Role::kSleep ||
         (clock_only_delays && delays_[&inst - kernel.code.data()]);
}

uint64_t Mix(uint64_t hash, uint64_t value) { return Random(Random(hash).Next() ^ value).Next(); }

uint64_t HashRegisters(uint64_t hash, const Warp& warp, int lane,
                       const std::vector<uint32_t>& registers) {
  for (uint32_t reg : registers) {
    const Operand& op = warp.cta.launch.kernel->registers[reg].operand;
    if (op.bits > 64) hash = Mix(hash, warp.U64(op)[kWarpSize + lane]);
    hash = Mix(hash, op.bits == 1 ? warp.Pred(op) >> lane & 1 : warp.Get(op, lane));
  }
  return hash;
}

}  // namespace sim::search
