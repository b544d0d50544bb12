// The registers of a wgmma: nothing may touch them until its wait, and a wgmma.fence must separate
// it from what touched them before.
//
// Compilers copy these registers with `mov` at any point, and ptxas merges the copies with their
// sources. So a `mov` is no access of its own: its result takes on the state of its source.
#include <algorithm>

#include "isa/matrix/wgmma.h"
#include "machine/backlog.h"
#include "machine/machine.h"
#include "program/kernel.h"

namespace sim {
namespace {

// An access, and how many fences its warp had executed by then.
struct Access {
  const Inst* inst = nullptr;
  uint32_t fences = 0;
};

struct State {
  uint32_t reg = UINT32_MAX;  // The virtual register that last used the row.
  Access read, write;
  const Inst* wgmma = nullptr;  // The last that used it, until it is written.
  uint32_t group = 0;           // Of that wgmma, counted from one.
  uint32_t fences = 0;          // Before that wgmma.
  bool accumulates = false;     // Whether it is that wgmma's D, or its A.
  bool copied = false;          // Whether it is a copy of that D, or has been copied.
};

bool IsWatchable(const Operand& op) { return op.bank == Operand::kRegisters && op.bits > 1; }
bool IsWgmma(const Inst& inst) { return inst.traits.async == AsyncKind::kWgmma; }

struct Rows : Extension {
  std::vector<State> states;
};

class Checker {
 public:
  Checker(Warp& warp, const Inst& inst, Mask lanes)
      : agent_{warp, FirstLane(lanes), inst},
        progress_(warp.state.Get<WgmmaProgress>()),
        states_(warp.state.Get<Rows>().states),
        now_{&inst, progress_.fences} {
    states_.resize(warp.cta.launch.kernel->register_bytes / kRowBytes + 1);
  }

  void CheckOrdinary() {
    for (const Operand& op : agent_.inst.ops) {
      if (!IsWatchable(op)) continue;
      op.written ? Write(op, {0, {}, now_}) : Read(StateOf(op));
    }
  }

  // A vector is moved element by element. Otherwise each result has a part of each source.
  void CheckMove() {
    const std::span ops(agent_.inst.ops);
    const size_t results = std::ranges::count(ops, true, &Operand::written);
    if (2 * results != ops.size()) return Copy(ops.first(results), ops.subspan(results));
    for (size_t i = 0; i < results; ++i) {
      if (!RestoresA(ops[i], ops[results + i]))
        Copy(ops.subspan(i, 1), ops.subspan(results + i, 1));
    }
  }

  void CheckWgmma() {
    const Inst& inst = agent_.inst;
    const WgmmaForm& form = inst.Attached<WgmmaForm>();
    if (!progress_.fences) {
      Flag(agent_, "wgmma-fence", "no wgmma.fence comes before the warpgroup's first wgmma");
    }
    for (const Operand& op : form.A(inst)) {
      if (!IsWatchable(op)) continue;
      State& state = StateOf(op);
      if (InFlight(state) && state.accumulates) FlagInFlight(state, "reads");
      RequireFence(state.write, "wrote a register of its A");
      state = {op.reg, state.read, state.write, &inst, progress_.commits + 1, now_.fences};
    }
    const Inst* same_shape = nullptr;  // A wgmma that needs no fence before this one.
    for (const Operand& op : form.D(inst)) {
      State& state = StateOf(op);
      if (InFlight(state) && !state.accumulates) FlagInFlight(state, "writes");
      if (IsUnfenced(state.write) && state.write.inst != same_shape) {
        if (HasShape(*state.write.inst, form)) {
          same_shape = state.write.inst;
        } else {
          RequireFence(state.write, "wrote one of its accumulators");
        }
      }
      RequireFence(state.read, "read one of its accumulators");
      state.read = {};
      state.write = now_;
      state.wgmma = &inst;
      state.group = progress_.commits + 1;
      state.fences = now_.fences;
      state.accumulates = true;
      state.copied = false;
    }
  }

 private:
  static constexpr uint32_t kRowBytes = RowBytes(32);

  static bool HasShape(const Inst& inst, const WgmmaForm& form) {
    if (!IsWgmma(inst)) return false;
    const WgmmaForm& other = inst.Attached<WgmmaForm>();
    return other.n == form.n && other.k == form.k;
  }

  State& StateOf(const Operand& op) {
    State& state = states_[op.offset / kRowBytes];
    if (state.reg != op.reg) state = {op.reg, {}, {}};
    return state;
  }

  bool InFlight(const State& state) const { return state.group > progress_.awaited; }
  bool IsUnfenced(Access access) const { return access.inst && access.fences == progress_.fences; }

  // An uncommitted 8-bit product that starts from zero, to be added in full precision.
  bool IsPartialSum(const State& state) const {
    const Operand& keep_d = state.wgmma->ops.back();
    return state.accumulates && state.group > progress_.commits &&
           IsFp8(state.wgmma->Attached<WgmmaForm>().arithmetic.a) &&
           keep_d.bank == Operand::kConstants && !agent_.warp.Pred(keep_d);
  }

  // Completing early is one of the legal timings, and gives the accumulators their final values.
  void Flush() const { agent_.warp.cta.cluster.async.Flush(agent_.warp, AsyncKind::kWgmma); }

  void Read(State& state) {
    if (InFlight(state) && IsPartialSum(state)) {
      Flag(agent_, idiom::kUnawaitedPartialSum, InFlightMessage(state, "reads"));
      Flush();
    } else if (InFlight(state)) {
      FlagInFlight(state, "reads");
    }
    state.read = now_;
  }

  // A compiler may copy a constant or loop-invariant A into place again on each trip of a loop.
  bool RestoresA(const Operand& to, const Operand& from) {
    if (!IsWatchable(to) || to.bits != 32) return false;
    const State& state = StateOf(to);
    if (IsWatchable(from) && StateOf(from).write.fences >= state.fences) return false;
    if (!state.wgmma || state.accumulates) return false;
    for (const Operand* op : {&to, &from}) AwaitRegister(agent_.warp, *op);
    return !std::memcmp(agent_.warp.U32(to), agent_.warp.U32(from), kRowBytes);
  }

  void Copy(std::span<const Operand> results, std::span<const Operand> sources) {
    // A compiler may sink a constant or a copy below the fence that follows it in the source.
    State copy{0, {}, progress_.waited_since_fence ? now_ : Access{}};
    for (const Operand& op : sources) {
      if (!IsWatchable(op)) continue;
      State& source = StateOf(op);
      source.copied = source.accumulates;
      if (source.accumulates && source.group > copy.group) {
        copy = source;
      } else if (IsUnfenced(source.write)) {
        copy.write = source.write;
      }
    }
    if (InFlight(copy)) Flush();
    for (const Operand& op : results) {
      if (IsWatchable(op)) Write(op, copy);
    }
  }

  void Write(const Operand& op, const State& next) {
    State& state = StateOf(op);
    if (InFlight(state) && !state.copied) FlagInFlight(state, "writes");
    state = next;
    state.reg = op.reg;
  }

  std::string InFlightMessage(const State& state, const char* verb) const {
    const bool committed = state.group <= progress_.commits;
    return Str("it ", verb, state.accumulates ? " an accumulator" : " a register of A",
               " of the wgmma at ", Where(*state.wgmma),
               committed ? ", which no wgmma.wait_group has covered"
                         : ", which has been neither committed nor waited for");
  }

  [[gnu::noinline]] void FlagInFlight(const State& state, const char* verb) const {
    progress_.touched_in_flight = true;
    Flag(agent_, "wgmma-wait", InFlightMessage(state, verb));
  }

  void RequireFence(Access access, const char* what) const {
    if (IsUnfenced(access)) FlagUnfenced(access, what);
  }

  [[gnu::noinline]] void FlagUnfenced(Access access, const char* what) const {
    Flag(agent_, "wgmma-fence",
         Str(access.inst->origin->opcode, " at ", Where(*access.inst), " ", what,
             ", with no wgmma.fence in between"));
  }

  const Agent agent_;
  WgmmaProgress& progress_;
  std::vector<State>& states_;
  const Access now_;
};

template <void (Checker::*kCheck)(), bool kNamesAccumulator>
void CheckThenRun(Warp& warp, const Inst& inst, Mask lanes) {
  (Checker(warp, inst, lanes).*kCheck)();
  if (kNamesAccumulator) warp.state.Get<Backlog>().Finish();
  inst.wrapped(warp, inst, lanes);
}

template <void (Checker::*kCheck)()>
Handler Checked(bool names_accumulator) {
  return names_accumulator ? CheckThenRun<kCheck, true> : CheckThenRun<kCheck, false>;
}

std::vector<bool> FindAccumulators(const Kernel& kernel) {
  std::vector<bool> accumulators(kernel.registers.size());
  for (const Inst& inst : kernel.code) {
    if (!IsWgmma(inst)) continue;
    for (const Operand& op : inst.Attached<WgmmaForm>().D(inst)) accumulators[op.reg] = true;
  }
  return accumulators;
}

// The registers of every wgmma, and all that moves connect with them.
std::vector<bool> FindWatched(const Kernel& kernel) {
  std::vector<std::vector<const Inst*>> moves(kernel.registers.size());
  std::vector<bool> watched(kernel.registers.size());
  std::vector<uint32_t> unvisited;
  auto watch = [&](std::span<const Operand> ops) {
    for (const Operand& op : ops) {
      if (!IsWatchable(op) || watched[op.reg]) continue;
      watched[op.reg] = true;
      unvisited.push_back(op.reg);
    }
  };
  for (const Inst& inst : kernel.code) {
    if (IsWgmma(inst)) {
      watch(inst.Attached<WgmmaForm>().D(inst));
      watch(inst.Attached<WgmmaForm>().A(inst));
    } else if (inst.traits.role == Role::kMove) {
      for (const Operand& op : inst.ops) {
        if (IsWatchable(op)) moves[op.reg].push_back(&inst);
      }
    }
  }
  while (!unvisited.empty()) {
    const uint32_t reg = unvisited.back();
    unvisited.pop_back();
    for (const Inst* move : moves[reg]) watch(move->ops);
  }
  return watched;
}

}  // namespace

void ClaimRegisters(Warp& warp, const Inst& inst) { Checker(warp, inst, kAllLanes).CheckWgmma(); }

void WatchWgmmaRegisters(Kernel& kernel) {
  const std::vector<bool> watched = FindWatched(kernel);
  auto is_watched = [&](const Operand& op) { return IsWatchable(op) && watched[op.reg]; };
  const std::vector<bool> accumulators = FindAccumulators(kernel);
  auto is_accumulator = [&](const Operand& op) { return IsWatchable(op) && accumulators[op.reg]; };
  for (Inst& inst : kernel.code) {
    if (IsWgmma(inst)) {
      const auto sources = std::span(inst.ops).subspan(inst.Attached<WgmmaForm>().d_registers);
      if (std::ranges::any_of(sources, is_accumulator)) inst.mode |= kReadsAccumulator;
    } else if (std::ranges::any_of(inst.ops, is_watched)) {
      const bool names_accumulator = std::ranges::any_of(inst.ops, is_accumulator);
      inst.wrapped = inst.exec;
      inst.exec = inst.traits.role == Role::kMove
                      ? Checked<&Checker::CheckMove>(names_accumulator)
                      : Checked<&Checker::CheckOrdinary>(names_accumulator);
    }
  }
}

}  // namespace sim
