// setmaxnreg: warps hand registers to one another through their CTA's pool.
#include <algorithm>
#include <utility>

#include "machine/machine.h"
#include "program/decoder.h"
#include "program/kernel.h"

namespace sim {
namespace {

// Registers per thread at launch: the kernel's `.maxnreg`, or else the most that its launch bounds
// leave. Zero with neither, where ptxas ignores setmaxnreg.
int32_t InitialRegisters(const Kernel& kernel) {
  const ptx::Attributes& bounds = kernel.attributes();
  if (bounds.max_registers) return AlignUp(bounds.max_registers, 8);
  const uint64_t threads =
      bounds.required_block ? bounds.required_block->Count() : bounds.max_threads;
  if (!threads) return 0;
  const uint64_t resident = AlignUp(threads, 128) * std::max(bounds.min_ctas_per_sm, 1u);
  return std::min<uint64_t>(65536 / resident / 8 * 8, 256);
}

// Counts are per thread of one warp, and relative to the count at launch.
struct Pool : Extension {
  bool counts_exits = false;  // Warps may have exited before the first setmaxnreg.
  int32_t free = 0;
  int32_t taken[kWarpSize] = {};

  void OnThreadExit(Warp& warp, const Inst&) override {
    if (warp.live) return;
    free += InitialRegisters(*warp.cta.launch.kernel) + taken[warp.index];
    warp.cta.Wake(this);
  }
};

std::string DescribeWait(const Warp&, const Wait& wait) {
  return Str(wait.a * kWarpSize, " more registers, but the block's pool has ",
             static_cast<const Pool*>(wait.key)->free * kWarpSize);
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
  const int32_t held = initial + pool.taken[warp.index];
  const int32_t more = warp.U32(inst.ops[0])[0] - held;
  const bool held_is_known = kernel.attributes().max_registers || pool.taken[warp.index];
  if (held_is_known && (inst.mode ? more < 0 : more > 0)) {
    Flag({warp, FirstLane(lanes), inst}, "setmaxnreg",
         Str("the warp holds ", held, " registers, so it cannot ", inst.mode ? "rise" : "fall",
             " to ", held + more));
  }
  if (more > pool.free) return warp.Retry(inst, lanes, {&pool, DescribeWait, uint64_t(more)});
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
  d.inst.exec = SetMaxRegisters;
}

const Family kSetMaxRegisters{{"setmaxnreg", DecodeSetMaxRegisters}};

}  // namespace
}  // namespace sim
