#include "program/special_registers.h"

#include "machine/machine.h"
#include "program/kernel.h"

namespace sim {
namespace {

#define SIM_VALUE(expression)                                      \
  []([[maybe_unused]] const Warp& warp, [[maybe_unused]] int lane, \
     [[maybe_unused]] uint64_t argument) -> uint64_t {             \
    [[maybe_unused]] const Launch& launch = warp.cta.launch;       \
    return expression;                                             \
  }

struct Entry {
  std::string_view name;
  SpecialRegister reg;
};

// These take the axis as their argument.
const Entry kVectors[] = {
    {"%tid", {SIM_VALUE(launch.block.At(warp.index * kWarpSize + lane)[argument])}},
    {"%ntid", {SIM_VALUE(launch.block[argument])}},
    {"%ctaid", {SIM_VALUE(warp.cta.id[argument])}},
    {"%nctaid", {SIM_VALUE(launch.grid[argument])}},
    {"%clusterid", {SIM_VALUE(warp.cta.cluster.id[argument])}},
    {"%nclusterid", {SIM_VALUE(launch.clusters()[argument])}},
    {"%cluster_ctaid", {SIM_VALUE(launch.cluster.At(warp.cta.rank)[argument])}},
    {"%cluster_nctaid", {SIM_VALUE(launch.cluster[argument])}},
};

constexpr auto kClock = SIM_VALUE(warp.machine.Now() >> argument);

void ReadClock(Warp& warp, const Inst& inst, Mask lanes) {
  const auto& clock = inst.Attached<SpecialRegister>();
  for (int lane : Lanes(lanes)) warp.Set(inst.ops[0], lane, clock.value(warp, 0, clock.argument));
}

const Entry kScalars[] = {
    {"%laneid", {SIM_VALUE(lane)}},
    {"%warpid", {SIM_VALUE(warp.index)}},
    {"%nwarpid", {SIM_VALUE(launch.gpu.threads_per_sm / kWarpSize)}},
    {"%smid", {SIM_VALUE(warp.cta.sm)}},
    {"%nsmid", {SIM_VALUE(launch.gpu.sm_count)}},
    {"%gridid", {SIM_VALUE(launch.id), 0, 64}},
    {"%is_explicit_cluster", {SIM_VALUE(launch.explicit_cluster), 0, 1}},
    {"%cluster_ctarank", {SIM_VALUE(warp.cta.rank)}},
    {"%cluster_nctarank", {SIM_VALUE(launch.cluster.Count())}},
    {"%lanemask_eq", {SIM_VALUE(Bit(lane))}},
    {"%lanemask_lt", {SIM_VALUE(LowBits(lane))}},
    {"%lanemask_le", {SIM_VALUE(LowBits(lane + 1))}},
    {"%lanemask_gt", {SIM_VALUE(~LowBits(lane + 1))}},
    {"%lanemask_ge", {SIM_VALUE(~LowBits(lane))}},
    {"%dynamic_smem_size", {SIM_VALUE(launch.dynamic_shared)}},
    {"%total_smem_size", {SIM_VALUE(AlignUp(launch.shared_bytes() - kSharedStart, 128))}},
    {"%aggr_smem_size", {SIM_VALUE(AlignUp(launch.shared_bytes(), 128))}},
    // Where cooperative groups look for the barriers of tiles, and for that of the grid.
    {"%reserved_smem_offset_1", {SIM_VALUE(OpenReservedShared(warp.cta))}},
    {"%envreg1", {SIM_VALUE(launch.grid_workspace >> 32)}},
    {"%envreg2", {SIM_VALUE(launch.grid_workspace)}},
    {"%clock", {kClock, 0, 32, ReadClock}},
    {"%clock_hi", {kClock, 32, 32, ReadClock}},
    {"%clock64", {kClock, 0, 64, ReadClock}},
    {"%globaltimer", {kClock, 0, 64, ReadClock}},
    {"%globaltimer_lo", {kClock, 0, 32, ReadClock}},
    {"%globaltimer_hi", {kClock, 32, 32, ReadClock}},
};

}  // namespace

std::optional<SpecialRegister> FindSpecialRegister(std::string_view name) {
  for (const Entry& entry : kScalars) {
    if (entry.name == name) return entry.reg;
  }
  for (Entry entry : kVectors) {
    for (std::string_view suffix : {".x", ".y", ".z"}) {
      if (name.ends_with(suffix) && name.substr(0, name.size() - 2) == entry.name) return entry.reg;
      ++entry.reg.argument;
    }
  }
  return std::nullopt;
}

}  // namespace sim
