// The edges that mbarriers make, and the errors of phase that would show in another schedule.
#pragma once

#include "analysis/race/world.h"

namespace sim::race {

class MBarriers {
 public:
  explicit MBarriers(World& world) : world_(world) {}

  void OnEvent(const MBarrierEvent& event);
  void OnInitFence(const FenceEvent& event);
  // An ordinary access to shared memory, which may hit a live mbarrier.
  void OnAccess(const AccessEvent& event, Mask lanes);
  // Releases the arrival whose lanes are being gathered. Call it before any other event.
  void Close() {
    if (arrival_.warp) CloseArrival();
  }

 private:
  // The lanes of one instruction that arrive on one barrier.
  struct Arrival {
    Warp* warp = nullptr;
    const Inst* inst = nullptr;
    MBarrierState* barrier = nullptr;
    Scope distance = Scope::kNone;
    Order order = {};
    uint64_t phase = 0;
    Mask lanes = 0, released = 0;
  };

  void CheckAccess(const AccessEvent& event, CtaState& owner);
  // Adds the event to the history in which the cause of an error is looked for.
  void LogStep(const MBarrierEvent& event, CtaState& owner, MBarrierState& state);
  void ReportPhaseError(const Rule& rule, const Event& at, Fields fields);
  void CheckUsers(const Source& source, const Ref& ref, const MBarrierState& state);
  void RecordUse(const MBarrierEvent& event, const Source& source, MBarrierState& state);
  void CheckInit(const MBarrierEvent& event, const Source& source, const MBarrierState& state);
  void Signal(const MBarrierEvent& event, const Source& source, MBarrierState& state);
  void SignalFromWork(const MBarrierEvent& event, const Source& source, MBarrierState& state);
  bool Continues(const MBarrierEvent& event, const MBarrierState& state) const;
  void ContinueArrival(const MBarrierEvent& event, MBarrierState& state);
  void ReleaseArrival();
  void CloseArrival();
  void CompletePhase(const MBarrierEvent& event, MBarrierState& state);
  void PassPhase(const MBarrierEvent& event, const Source& source, MBarrierState& state);
  void ReportAmbiguous(const MBarrierEvent& event, MBarrierState& state);

  World& world_;
  Arrival arrival_;
};

}  // namespace sim::race
