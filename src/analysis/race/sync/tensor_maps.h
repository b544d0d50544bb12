// A tensor map in global memory that has changed must be acquired by each CTA that uses it, since
// an SM caches maps by their address (ISA 9.7.13.4). `Ordered` checks the release.
#pragma once

#include "analysis/race/world.h"

namespace sim::race {

// This outlives the `World`, since an SM keeps its cache of maps between launches.
class TensorMaps {
 public:
  void OnAcquire(World& world, const FenceEvent& event);
  // A copy reads its map.
  void OnRead(World& world, const AccessEvent& event);

 private:
  struct Map {
    std::string bytes;  // As last used.
    bool rewritten = false;
  };
  std::unordered_map<uint64_t, Map> maps_;
};

}  // namespace sim::race
