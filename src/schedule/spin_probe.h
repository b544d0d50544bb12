// Decides whether the threads that still run are in loops that can never end.
//
// It runs them for a while and watches only what steers them: the registers and bytes of memory
// that guards, addresses and branches depend on. If that state recurs in every thread that moves,
// while those bytes stay as they are, the same will happen for ever. A count of attempts or a
// growing back-off that steers nothing is ignored; one that could end the loop is not.
#pragma once

#include <functional>
#include <map>
#include <unordered_map>

#include "machine/observer.h"
#include "machine/poll_test.h"
#include "schedule/stuck.h"

namespace sim {

struct Kernel;

class SpinProbe : public StepObserver {
 public:
  enum Verdict { kMayProgress, kWaitsForClock, kStuck };

  // `warps` are all that are live, and none is parked. Each runs `window` instructions, a few times
  // over.
  SpinProbe(Machine& machine, const std::vector<Warp*>& warps, uint64_t window,
            std::function<void()> check_limits);
  ~SpinProbe();

  Verdict Run();
  // The looping lanes, once they are found to be stuck.
  std::vector<Waiter> Spins() const;
  uint64_t first_step() const override { return first_step_; }

  void OnStep(const Warp& warp, Mask lanes, uint32_t pc) override;
  void OnLoop(const Warp& warp, Mask lanes, uint32_t pc) override;
  void OnAccess(const AccessEvent& event) override;
  void OnMBarrier(const MBarrierEvent& event) override;

 private:
  // What steers one kernel, among the instructions that have run.
  struct Slice {
    std::vector<bool> visited, steers;  // By instruction.
    std::vector<uint32_t> registers;
  };

  // Brent's search for a cycle, in the hashes of a lane's state.
  struct Cycle {
    uint64_t anchor = 0, count = 0;
  };

  struct Watch {
    Slice* slice = nullptr;
    Mask moved = 0, cycled = 0;
    Cycle cycles[kWarpSize];
    const Inst* loop = nullptr;
    std::vector<Waiter> spins;
    std::shared_ptr<const PollTest> tests[kWarpSize];  // Of each lane's latest poll.
  };

  struct Byte {
    uint8_t value;
    bool changed = false, steers = false;
    std::vector<std::pair<Slice*, uint32_t>> writers = {};
  };

  bool RunWindow();
  static void Close(const Kernel& kernel, Slice& slice);
  bool AllCycled() const;
  bool AddSteeringWrites();
  std::string DescribeSpin(const AccessEvent& event);
  void NoteSpin(const Agent& agent, Mask lanes, const std::function<std::string()>& what);

  Machine& machine_;
  const std::vector<Warp*>& warps_;
  const uint64_t window_, first_step_, first_change_;
  const std::function<void()> check_limits_;
  std::map<const Kernel*, Slice> slices_;
  std::unordered_map<const Warp*, Watch> watches_;
  std::unordered_map<const uint8_t*, Byte> bytes_;
  bool met_new_code_ = false, watch_memory_ = false, reads_clock_ = false;
};

}  // namespace sim
