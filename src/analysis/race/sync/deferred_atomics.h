// Puts off the atomics on a buffer that only accumulates, until something depends on their order.
//
// A split-K product, a gradient or a histogram has thousands of atomics. In Triton each is acq_rel,
// and so gives its lane a past of its own, which nothing asks about. Such an atomic cannot race
// while only others like it have touched its buffer in this launch. So it is only written down, and
// its warp goes on with clocks that lack its edges, as do the warps that it meets at a barrier.
// An access that is ordered even so is entered as usual. Any other event of these warps, and any
// other access to the buffer, first has the clocks rolled back and the steps replayed in order,
// through the code that would have run them. The verdicts are thus the same.
#pragma once

#include <variant>

#include "analysis/race/shadow/accesses.h"
#include "analysis/race/sync/barriers.h"

namespace sim::race {

class DeferredAtomics {
 public:
  // A replay calls `check_memory` as it goes.
  DeferredAtomics(World& world, Accesses& accesses, std::function<void()> check_memory);

  // Each of these returns whether it has dealt with the event. If not, the caller does, and
  // whatever that needs has been replayed.
  bool Defer(const AccessEvent& event) {
    return (event.ref.allocation || !steps_.empty()) && DeferAccess(event);
  }
  bool Defer(const BarrierEvent& event);
  bool DeferExit(const Warp& warp, Mask lanes);
  // Keeps the state of a CTA that has retired with steps still to replay.
  void Keep(std::unique_ptr<CtaState> cta);

 private:
  // `size` bytes for each of `lanes`, at `offsets` from `start` in `buffer`.
  struct Places {
    BufferShadow* buffer;
    uint64_t start, size;
    const uint8_t* storage;  // Of `start`. It is only compared.
    Mask lanes;
    int32_t offsets[kWarpSize];
  };
  struct Atomic {
    const Inst* inst;
    AccessKind kind;
  };
  struct Overwrite {};  // By a weak write of a later launch, which ends the release sequences.
  struct Exit {
    Mask lanes;
  };
  struct Retirement {
    std::unique_ptr<CtaState> cta;
  };
  struct Step {
    WarpState* warp;  // Null unless it is one warp's step.
    Time time;        // That warp's, before the step.
    // An atomic and an overwrite each take the next of `places_`.
    std::variant<Atomic, Overwrite, CtaBarrierStep, Exit, Retirement> what;
    CtaState* cta = nullptr;
  };

  bool DeferAccess(const AccessEvent& event);
  bool ExtendLastAtomic(const AccessEvent& event);
  bool MayDefer(const AccessEvent& event, const WarpState& warp, const BufferShadow& buffer) const;
  // Whether the access of a warp whose clocks lack edges gets the same verdict without them.
  bool NeedsNoEdges(const AccessEvent& event, const WarpState& warp);
  void AddStep(WarpState& warp, decltype(Step::what) what);
  void AddPlaces(const AccessEvent& event, BufferShadow& buffer);
  bool IsFull() const;
  void LogSignal(const Record& access, int lane);

  void Replay();
  void RollBack(const Step& step);
  void ReplayStep(Step& step);
  void ReplayAtomic(WarpState& warp, const Atomic& atomic, const Places& places);
  void ReplayOverwrite(const Places& places);

  World& world_;
  Accesses& accesses_;
  const std::function<void()> check_memory_;
  Deque<Step> steps_;
  Deque<Places> places_;
  size_t kept_warps_ = 0;
  // The machine's step and the buffer of the last of `steps_`, if more lanes may join it.
  uint64_t open_step_ = 0;
  const Allocation* open_buffer_ = nullptr;
  const Warp* open_warp_ = nullptr;
};

}  // namespace sim::race
