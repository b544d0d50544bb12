// The edges that barriers make, and the ways to misuse them that need not show in this schedule.
#pragma once

#include "analysis/race/world.h"

namespace sim::race {

void OnBarrier(World& world, const BarrierEvent& event);

// What `lanes` hand to a barrier at `distance` by an arrival with `order`. Returns false if the
// arrival releases nothing that far.
bool Arrive(const WarpState& warp, Mask lanes, Stamp stamp, Order order, Scope distance,
            Knowledge& into);
void Depart(WarpState& warp, Mask lanes, const Inst& inst, Order order, const Gate& gate);

class MBarriers {
 public:
  explicit MBarriers(World& world) : world_(world) {}

  void OnEvent(const MBarrierEvent& event);
  void OnInitFence(const FenceEvent& event);
  // Must precede every other event.
  void Close() { burst_ = {}; }

 private:
  // The lanes of one instruction that arrive on one barrier.
  struct Burst {
    const WarpState* warp = nullptr;
    const Inst* inst = nullptr;
    const MBarrierState* barrier = nullptr;
    Mask lanes = 0;
    uint64_t phase = 0;
    Stamp stamp;
  };

  void CheckInit(const MBarrierEvent& event, const Source& source, const MBarrierState& state);
  void Signal(const MBarrierEvent& event, const Source& source, MBarrierState& state);
  void ArriveThread(const MBarrierEvent& event, const Source& source, MBarrierState& state);
  void CompletePhase(const MBarrierEvent& event, MBarrierState& state);
  void Pass(const MBarrierEvent& event, const Source& source, MBarrierState& state);
  void ReportStrays(const MBarrierEvent& event, MBarrierState& state);

  World& world_;
  Burst burst_;
};

}  // namespace sim::race
