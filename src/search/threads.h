// The threads and asynchronous operations of one execution, as processes that take steps.
//
// A thread's step is one synchronizing instruction. What lies between two of those conflicts with
// nothing unless it races, so it runs at once, and for all converged lanes together.
#pragma once

#include "machine/machine.h"
#include "machine/stepper.h"
#include "search/barriers.h"
#include "search/kernel_facts.h"
#include "search/locations.h"

namespace sim::search {

struct WarpState;

// A process, and what it stands for.
struct Actor : Process {
  enum Kind : uint8_t { kThread, kAsync, kStart, kRetire } kind = kThread;
  bool done = false;
  WarpState* warp = nullptr;  // Of a thread.
  int lane = 0;
  const AsyncOp* op = nullptr;
  const Actor* after = nullptr;  // The operation that `op` follows.
  Launch* launch = nullptr;      // Of a start.
  uint32_t cluster_index = 0;
  Cluster* cluster = nullptr;  // Of a retirement.
};

struct Thread {
  struct Visit {
    const Inst* inst;
    uint64_t registers;  // A hash of those that are live.
    size_t readings;     // How many it had made before.
  };
  struct Issued {
    const Actor* actor;
    AsyncKind kind;
    bool in_order;
    uint32_t commits = 0;  // Since its issue.
  };

  Actor* actor = nullptr;
  const Inst* at = nullptr;  // Where it has stopped.
  Mask with = 0;             // The lanes that take that step as one, under the lowest.
  std::shared_ptr<const PollTest> test;
  std::optional<Locations::Reading> blocked_on;
  // Its polls since it last had an effect, to find a loop that the static analysis does not.
  std::vector<Visit> visits;
  std::vector<Locations::Reading> readings;
  std::optional<size_t> repeats_from;  // In `readings`, if it has come round to where it was.
  bool repeating = false;              // It has done so, and now reads the newest values.
  const uint8_t* loaded_as_one = nullptr;
  std::vector<Issued> issued;
  uint64_t issues = 0;
};

struct WarpState {
  Warp& warp;
  KernelFacts& facts;
  Mask leaders = 0;          // Stopped lanes that take a step.
  Mask polling = 0;          // Those with `Thread::visits`.
  Mask cluster_arrived = 0;  // In this round of the cluster barrier.
  int next_lane = 0;         // The first to be offered a step.
  Thread threads[kWarpSize] = {};
};

class Threads : public Stepper {
 public:
  Threads(Machine& machine, Tree& tree, Trace& trace)
      : machine_(machine),
        tree_(tree),
        trace_(trace),
        locations_(tree, trace),
        barriers_(tree, trace) {}

  struct Grid {
    Name name;
    KernelFacts* facts;
    View begin = {};
    Trace::Union end = {};       // Of its clusters that have retired.
    Trace::Union released = {};  // Of its CTAs that exited without releasing its dependents.
  };
  // By `Launch::id`. A launch is added in the order of queueing.
  Grid& GridOf(const Launch& launch);
  Grid* FindGrid(uint64_t id);
  static Name NameOf(const Grid& grid, const Launch& launch, uint64_t cluster, uint32_t rank);

  Actor& NewActor(Name name, Actor::Kind kind, const View& view);
  Actor* Find(Name name);
  Actor* Find(uint32_t index) { return index < actors_.size() ? &actors_[index] : nullptr; }

  void AddCluster(Cluster& cluster, const View& view);
  // All that its threads and their operations have done.
  View Finished(const Cluster& cluster);
  void RemoveCluster(const Cluster& cluster);
  const std::vector<WarpState*>& warps() const { return order_; }
  const std::vector<Actor*>& pending() const { return pending_; }

  bool Enabled(const Actor& actor);
  // `before` runs within the step of an asynchronous operation, ahead of its completion.
  void TakeStep(Actor& actor, bool settled, const std::function<void()>& before);
  // Reverses the races that have left threads blocked.
  void UnblockAll();
  uint32_t ChooseWrite(const Ref& ref, uint64_t size, std::span<const uint8_t* const> values);
  uint32_t ChooseStorePosition(uint32_t count) { return locations_.ChooseStorePosition(count); }

  Mask Stops(Warp& warp, const Inst& inst, Mask lanes) override;
  bool Schedules(const AsyncOp& op) const override;
  void OnRendezvous(const Warp& warp, Mask members) override;
  void OnWake(const Warp& warp, Mask lanes) override;
  void OnAcquireOrdersItself() override;
  void OnStep(const Warp& warp, Mask lanes, uint32_t pc) override;
  void OnLoop(const Warp&, Mask, uint32_t) override {}
  uint64_t first_step() const override { return machine_.steps; }
  void OnAccess(const AccessEvent& event) override;
  void OnFence(const FenceEvent& event) override;
  void OnBarrier(const BarrierEvent& event) override;
  void OnMBarrier(const MBarrierEvent& event) override;
  void OnAsyncIssue(const AsyncOp& op) override;
  void OnAsyncComplete(const AsyncOp& op) override;
  void OnGroup(const GroupEvent& event) override;
  void OnThreadExit(Warp& warp, Mask lanes, const Inst& inst) override;
  void OnCtaExit(Cta& cta) override;

 private:
  struct TmemUse {
    Step step;
    Role role;
    size_t number;  // How many of that role its CTA had completed before.
    bool completed = true;
  };

  struct CtaState {
    Name name;
    Trace::Union exited = {};
    bool signalled = false;           // Whether it released its dependents before it exited.
    std::vector<Step> visitors = {};  // Steps of other CTAs that need it alive.
    std::vector<TmemUse> tmem = {};   // Its allocs and deallocs.
    Step permit = 0,
         pair_permit = 0;  // The last to use its right to allocate, and to give up the pair's.
    View round = {};       // Of the named barrier that has just completed.
  };

  struct ClusterState {
    Trace::Union arrived;  // At the cluster barrier, in any round, or by exiting.
    std::vector<View> exited_after_arriving;
    std::map<uint64_t, View> rounds;
    Trace::Union operations;
  };

  // Lanes that come to know the current step, and `view`, once that step has its number.
  struct Follower {
    WarpState* warp;
    Mask lanes;
    View view;
  };

  WarpState& StateOf(const Warp& warp);
  Locations::Place PlaceOf(const Ref& ref, uint64_t size);
  Locations::Place PolledPlace(const Thread& thread);
  void Follow(const Warp& warp, Mask lanes, const View& view);
  void Meet(WarpState& state, Mask lanes);
  void Visit(const Cta& cta, const Warp& visitor);
  void PreparePoll(WarpState& state, int lane, const Inst& inst);
  void MergeLoads(WarpState& state, const Inst& inst, Mask lanes);
  bool PollEnabled(Thread& thread);
  void RunThread(Actor& actor, bool settled);
  void UseTmem(const Warp& warp, const Inst& inst);
  void UsePermit(const Warp& warp, const Inst& inst);
  void Doubt(const Inst& inst, std::string_view why);

  Machine& machine_;
  Tree& tree_;
  Trace& trace_;
  Locations locations_;
  Barriers barriers_;

  std::deque<Actor> actors_;
  std::unordered_map<Name, Actor*> by_name_;
  std::map<const Kernel*, KernelFacts> facts_;
  std::unordered_map<uint64_t, Grid> grids_;
  std::unordered_map<const Cluster*, ClusterState> clusters_;
  std::unordered_map<const Cta*, CtaState> ctas_;
  std::unordered_map<const Warp*, WarpState> warps_;
  std::vector<WarpState*> order_;
  WarpState* last_warp_ = nullptr;
  std::vector<Actor*> pending_;  // Asynchronous operations.

  const Actor* stepping_ = nullptr;
  bool wakes_in_order_ = true;  // Whether those whom the step wakes come after it.
  std::vector<Follower> followers_;
};

}  // namespace sim::search
