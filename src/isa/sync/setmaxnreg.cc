// setmaxnreg: warps hand registers to one another through their CTA's pool.
#include <algorithm>
#include <utility>

#include "machine/machine.h"
#include "machine/stepper.h"
#include "program/decoder.h"
#include "program/kernel.h"

namespace sim {
namespace {

constexpr int kWarpsInGroup = 4;

// Registers per thread at launch: the kernel's `.maxnreg`, or else the most that its launch bounds
// leave. Zero unless it has `.maxnreg` or `.minnctapersm`, since ptxas then drops setmaxnreg.
int32_t InitialRegisters(const Kernel& kernel) {
  const ptx::Attributes& bounds = kernel.attributes();
  if (bounds.max_registers) return AlignUp(bounds.max_registers, 8);
  const uint64_t threads =
      bounds.required_block ? bounds.required_block->Count() : bounds.max_threads;
  if (!threads || !bounds.min_ctas_per_sm) return 0;
  return std::min<uint64_t>(65536 / (AlignUp(threads, 128) * bounds.min_ctas_per_sm) / 8 * 8, 256);
}

// Counts are per thread of one warp, and relative to the count at launch.
struct Pool : Extension {
  bool counts_exits = false;  // Warps may have exited before the first setmaxnreg.
  int32_t free = 0;
  int32_t taken[kWarpSize] = {};
  uint32_t runs[kWarpSize] = {};     // How many setmaxnreg each warp has come to.
  const Inst* last[kWarpSize] = {};  // The last of them.
  Mask blocked = 0;                  // The warps that wait at theirs.

  void OnThreadExit(Warp& warp, const Inst&) override {
    if (warp.live) return;
    CheckWarpgroup(warp);
    free += InitialRegisters(*warp.cta.launch.kernel) + taken[warp.index];
    warp.cta.Wake(this);
  }

  // Each warp of a warpgroup runs the same ones, if the block has that warp.
  void CheckWarpgroup(const Warp& warp) const {
    const size_t first = warp.index / kWarpsInGroup * kWarpsInGroup;
    const auto group = std::span(warp.cta.warps).subspan(first);
    for (const auto& other : group.first(std::min<size_t>(group.size(), kWarpsInGroup))) {
      const bool ahead = runs[other->index] > runs[warp.index];
      Warp& runner = *warp.cta.warps[ahead ? other->index : warp.index];
      const Warp& rest = ahead ? warp : *other;
      if (!runs[runner.index]) continue;
      const Agent agent{runner, 0, *last[runner.index]};
      if (runs[runner.index] > runs[rest.index] && !rest.live) {
        Flag(agent, "partial-warp/warpgroup",
             Str("warp ", rest.index, " exits without it, and it needs the whole warpgroup"));
      } else if (runs[runner.index] == runs[rest.index] &&
                 CountOf(runner, agent.inst) != CountOf(rest, *last[rest.index])) {
        Flag(agent, idiom::kRegistersByWarp,
             Str("it gives ", CountOf(runner, agent.inst), " registers, and warp ", rest.index,
                 " of the same warpgroup gave ", CountOf(rest, *last[rest.index]), " at ",
                 Where(*last[rest.index])));
      }
    }
  }

  static int32_t CountOf(const Warp& warp, const Inst& inst) { return warp.U32(inst.ops[0])[0]; }
};

std::string DescribeWait(const Warp& warp, const Wait& wait) {
  const Pool& pool = *static_cast<const Pool*>(wait.key);
  const int32_t initial = InitialRegisters(*warp.cta.launch.kernel);
  int32_t asked = 0;
  for (const auto& each : warp.cta.warps) {
    const Inst* last = pool.last[each->index];
    asked += !each->live ? 0 : last ? Pool::CountOf(*each, *last) : initial;
  }
  return Str(wait.a * kWarpSize, " more registers, but the block's pool has ",
             pool.free * kWarpSize, ": its warps ask for ", asked * kWarpSize,
             " in all, and it began with ", initial * kWarpSize * warp.cta.warps.size(), ", or ",
             initial, " a thread");
}

// Takes the count as its operand. `inst.mode` is set for `.inc`.
void SetMaxRegisters(Warp& warp, const Inst& inst, Mask lanes) {
  const Kernel& kernel = *warp.cta.launch.kernel;
  const int32_t initial = InitialRegisters(kernel);
  if (!warp.Converge(inst, lanes) || !initial) return;
  Pool& pool = warp.cta.state.Get<Pool>();
  if (!std::exchange(pool.counts_exits, true)) {
    pool.free = initial * (warp.cta.warps.size() - warp.cta.live_warps);
  }
  if (!(pool.blocked & Bit(warp.index))) {
    ++pool.runs[warp.index];
    pool.last[warp.index] = &inst;
    pool.CheckWarpgroup(warp);
  }
  const int32_t held = initial + pool.taken[warp.index];
  const int32_t more = Pool::CountOf(warp, inst) - held;
  const bool held_is_known = kernel.attributes().max_registers || pool.taken[warp.index];
  if (held_is_known && (inst.mode ? more < 0 : more > 0)) {
    Flag({warp, FirstLane(lanes), inst}, "setmaxnreg",
         Str("the warp holds ", held, " registers, so it cannot ", inst.mode ? "rise" : "fall",
             " to ", held + more));
  }
  pool.blocked |= Bit(warp.index);
  if (more > pool.free) return warp.Retry(inst, lanes, {&pool, DescribeWait, uint64_t(more)});
  pool.blocked &= ~Bit(warp.index);
  if (warp.machine.stepper) warp.machine.stepper->OnRegistersTaken(warp, more);
  pool.free -= more;
  pool.taken[warp.index] += more;
  if (more < 0) warp.cta.Wake(&pool);
}

void DecodeSetMaxRegisters(Decoder& d) {
  d.inst.mode = d.ExpectOneOf({"dec", "inc"});
  for (std::string_view modifier : {"sync", "aligned", "u32"}) d.Expect(modifier);
  const int64_t count = d.Immediate();
  if (count < 24 || count > 256 || count % 8) {
    d.Refuse(Str("the count must be a multiple of 8 in 24..256, got ", count));
  }
  d.Constant(Type::kU32, count);
  d.inst.traits.role = Role::kSetRegisters;
  d.inst.traits.collective = true;
  d.inst.exec = SetMaxRegisters;
}

const Family kSetMaxRegisters{{"setmaxnreg", DecodeSetMaxRegisters}};

}  // namespace
}  // namespace sim
