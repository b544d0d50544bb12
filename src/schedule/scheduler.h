// Chooses, from the seed alone, which GPU, cluster and warp runs next.
#pragma once

#include <chrono>

#include "machine/machine.h"
#include "schedule/sampler.h"

namespace sim {

class Scheduler {
 public:
  Scheduler(Machine& machine, Random& random, void (*poll)());
  // Runs every queued launch to its end.
  void Run();

 private:
  // A place for one cluster on a GPU.
  struct Slot {
    uint32_t index = 0;
    uint32_t stall = 0;
    bool idle = false;  // Only a change in what `dozing` watch can give it work.
    std::unique_ptr<Cluster> cluster = nullptr;
    std::vector<Warp*> warps = {}, dozing = {};
  };

  struct Gpu {
    int device = 0;
    uint32_t stall = 0;
    Launch* launch = nullptr;
    std::vector<Slot> slots;
  };

  // What a round achieved. Where nothing ran, something may have been held back on purpose.
  enum Progress { kIdle, kPolled, kHeldBack, kRan };

  // One turn in `odds` is followed by a stall. A short one lasts up to 2^`bits` rounds.
  struct Stalls {
    uint32_t odds, bits;
  };

  uint32_t Draw(Stalls stalls);
  template <class Item, class Turn>
  Progress Round(std::vector<Item>& items, Stalls stalls, Turn turn);
  Progress RunGpu(Gpu& gpu);
  Progress RunSlot(Launch& launch, Slot& slot);
  Progress RunWarp(Warp& warp);
  void Begin(Gpu& gpu, Launch& launch);
  bool OpenSlots(Gpu& gpu, uint32_t count);
  void Start(Launch& launch, Slot& slot);
  void Retire(Slot& slot);

  std::vector<Warp*> LiveWarps() const;
  bool OnlyWarpsCanProgress() const;
  void WakeDozing();
  void Idle();
  void LookForSpin();
  void CheckLimits();

  Machine& machine_;
  Random& random_;
  void (*const poll_)();
  std::vector<Gpu> gpus_;
  const bool in_step_;
  const Stalls gpu_stalls_, slot_stalls_, warp_stalls_;
  const uint32_t quantum_bits_;

  const uint64_t first_step_;
  uint64_t resident_bytes_ = 0;
  uint64_t resident_warps_ = 0;
  uint64_t turns_ = 0;
  uint64_t last_wake_ = 0;
  uint64_t idle_rounds_ = 0;  // Since a cluster last ended.
  uint64_t quiet_since_ = 0;  // Steps and turns, at that time.
  uint32_t probes_ = 0;       // Likewise.
  uint64_t time_skip_ = 0;    // The last jump of the clock.
  uint64_t checks_ = 0;
  std::chrono::steady_clock::time_point next_poll_;
};

}  // namespace sim
