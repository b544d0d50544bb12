#include "analysis/race/sync/swizzles.h"

namespace sim::race {
namespace {

constexpr Rule kMismatch{"swizzle-mismatch"};

std::string Name(SwizzleMode mode) {
  if (mode.span == kChunk) return "no swizzle";
  return Str("the ", int{mode.span}, "-byte swizzle",
             mode.atom == kChunk ? "" : Str(" with atoms of ", int{mode.atom}, " bytes"));
}

}  // namespace

void CheckSwizzle(World& world, const DescriptorEvent& event) {
  const Page& page = world.ShadowOf(event.start).PageAt(event.start.address);
  if (page.cells.empty()) return;
  const Cell& cell = page.cells[event.start.address % Page::kSize >> page.cell_bits];
  for (const Entry& entry : world.lists.Entries(cell.writes)) {
    const Record& write = world.records[entry.record];
    if (!write.swizzle.span || write.swizzle == event.swizzle) continue;
    if (!world.Fresh(kMismatch, event.agent.inst)) return;
    world.Report(kMismatch, world.Of(event.agent).Now(),
                 {{"place", Describe(event.start)},
                  {"swizzle", Name(event.swizzle)},
                  {"other_line", Where(*write.inst)},
                  {"other_swizzle", Name(write.swizzle)}});
  }
}

}  // namespace sim::race
