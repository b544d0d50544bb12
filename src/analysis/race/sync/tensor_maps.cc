#include "analysis/race/sync/tensor_maps.h"

#include "runtime/tensor_map.h"

namespace sim::race {
namespace {

constexpr Rule kNotAcquired{"proxy-fence/map-not-acquired"};
constexpr Rule kNotAcquiredInLaunch{"proxy-fence/map-of-earlier-launch",
                                    &idiom::kMapRewrittenBetweenLaunches};

std::string BytesAt(const Ref& ref) {
  return {ref.storage(), ref.storage() + TensorMap::kUsedBytes};
}

// Whether a launch that had not ended when this one began wrote the map.
bool IsWrittenByOverlappingLaunch(World& world, const Ref& map, const Grid& grid) {
  bool written = false;
  world.ShadowOf(map).ForRange(
      map.address - map.allocation->address, TensorMap::kUsedBytes,
      [&](Page& page, uint32_t begin, uint32_t end, uint64_t) {
        for (uint32_t index = begin >> page.cell_bits;
             index < page.cells.size() && index << page.cell_bits < end; ++index) {
          for (const Entry& write : world.lists.Entries(page.cells[index].writes)) {
            written |= !grid.start.Has(world.records[write.record].block->grid->end);
          }
        }
      });
  return written;
}

}  // namespace

void TensorMaps::OnAcquire(World& world, const FenceEvent& event) {
  for (int lane : Lanes(event.lanes)) {
    const Agent agent{event.warp, lane, event.inst};
    const Ref ref = Resolve(agent, Space::kGeneric, event.warp.Address(event.inst.ops[0], lane),
                            TensorMap::kUsedBytes, 1);
    if (!ref.allocation) continue;
    const Source source = world.Of(agent);
    auto& acquired = source.warp.cta.acquired_maps[ref.address];
    const std::string bytes = BytesAt(ref);
    if (std::exchange(acquired.bytes, bytes) != bytes) acquired.fences.clear();
    acquired.fences.try_emplace(event.warp.index, source.Now());
  }
}

void TensorMaps::OnRead(World& world, const AccessEvent& event) {
  const Ref& ref = event.ref;
  if (!ref.allocation) return;
  const std::string bytes = BytesAt(ref);
  Map& map = maps_.try_emplace(ref.address, Map{bytes}).first->second;
  map.rewritten |= std::exchange(map.bytes, bytes) != bytes;
  const Source source = world.Of(event.agent);
  const bool written = IsWrittenByOverlappingLaunch(world, ref, *source.warp.block->grid);
  if (!written && !map.rewritten) return;
  const MapAcquires& acquired = source.warp.cta.acquired_maps[ref.address];
  const auto precedes = [&](const auto& fence) { return world.Follows(source, fence.second); };
  if (acquired.bytes == bytes && std::ranges::any_of(acquired.fences, precedes)) return;
  const Rule& rule = written ? kNotAcquired : kNotAcquiredInLaunch;
  if (!world.Fresh(rule, event.agent.inst)) return;
  world.Report(rule, source.Now(), {{"place", Describe(ref)}, {"space", "global"}});
}

}  // namespace sim::race
