// The threads and asynchronous operations of one execution, as processes that take steps.
//
// A thread's step is one synchronizing instruction. What lies between two of those conflicts with
// nothing unless it races, so it runs at once, and for all converged lanes together.
#pragma once

#include "machine/machine.h"
#include "machine/stepper.h"
#include "search/barriers.h"
#include "search/locations.h"
#include "search/register_pool.h"
#include "search/residency.h"
#include "search/unwritten_registers.h"

namespace sim::search {

struct WarpState;

// A process of the search, and the part of the machine that it runs.
struct Actor : Process {
  enum Kind : uint8_t { kThread, kAsync, kStart, kRetire } kind = kThread;
  bool done = false;
  int lane = 0;               // Of a thread, or the part of an operation.
  WarpState* warp = nullptr;  // Of a thread.
  const AsyncOp* op = nullptr;
  std::vector<const Actor*> after = {};  // The parts of the operation that `op` follows.
  Launch* launch = nullptr;              // Of a start.
  uint32_t cluster_index = 0;
  Cluster* retired = nullptr;  // Of a retirement.
};

struct Thread {
  struct Issued {
    const Actor* actor;
    AsyncKind kind;
    uint32_t commits = 0;  // How many groups the thread has committed since.
  };

  Actor actor;
  const Inst* at = nullptr;  // Where it has stopped.
  Mask with = 0;             // The lanes that take that step together. The lowest leads.
  std::shared_ptr<const PollTest> test;
  std::optional<Reading> blocked_on;
  uint64_t failed_writes = 0;  // See `Locations::MayPassOnStale`.
  Repetition repetition;
  const uint8_t* loaded_as_one = nullptr;
  std::vector<Issued> issued;  // Its operations that a wait for a group may yet cover.
  // For each kind whose operations complete in order, the parts of its latest.
  std::map<AsyncKind, std::vector<const Actor*>> in_order;
  uint64_t issues = 0;
};

struct CtaState {
  struct TmemUse {
    Step step;
    Role role;
    size_t number;  // How many of that role its CTA had completed before.
    bool completed = true;
  };

  Name name;
  Trace::Union exited = {};
  bool signalled = false;               // Whether it released its dependents before it exited.
  std::vector<Step> remote_steps = {};  // Steps of other CTAs that need it alive.
  std::vector<Step> remote_marks = {};  // Likewise the marks of their weak accesses.
  std::vector<TmemUse> tmem = {};       // Its allocs and deallocs.
  Step permit = 0;                      // The last to use its right to allocate.
  Step pair_permit = 0;                 // The last to give up the pair's.
  View round = {};                      // Of the named barrier that has just completed.
  Repetition repetition = {};
  // The blocking poll whose result is on its way to the other threads, until the next barrier.
  std::shared_ptr<const PollTest> broadcasting = {};
  const Inst* broadcast_load = nullptr;  // Where they load it, until the barrier after that.
  bool polls_every_attempt = false;      // A broadcast has failed its check in this execution.
  // The bytes of shared memory that still hold a polled value that counts as unused, and the poll.
  std::map<const uint8_t*, const Inst*> polled_bytes = {};
};

struct WarpState {
  Warp& warp;
  Grid& grid;
  CtaState& cta;
  const Mask lanes;          // Those that exist.
  Mask leaders = 0;          // Stopped lanes that take a step.
  Mask polling = 0;          // Lanes that have had no effect since their last poll.
  Mask cluster_arrived = 0;  // In this round of the cluster barrier.
  Mask marked = 0;           // Lanes whose view ends in a mark that no other thread can know yet.
  int next_lane = 0;         // The first to be offered a step.
  Repetition repetition = {};
  Mask repeating = 0;              // The lanes of the rendezvous that `repetition` last visited.
  const Inst* waits_at = nullptr;  // The CTA barrier at which all its lanes last waited.
  std::vector<View> wgmma_commits = {};
  Tickets::Registers tickets = {};
  Elections::Profile profile = {};
  std::vector<bool> written = {};  // By byte of local memory, lane after lane.
  UnwrittenRegisters unwritten = {};
  Thread threads[kWarpSize] = {};
};

class Threads : public Stepper {
 public:
  Threads(Machine& machine, Tree& tree, Trace& trace, Grids& grids)
      : machine_(machine), tree_(tree), trace_(trace), grids_(grids) {}

  Actor& NewActor(Name name, Name cluster, Actor::Kind kind, const View& view);
  Actor* Find(Name name);
  Actor* Find(uint32_t index) { return index < by_index_.size() ? by_index_[index] : nullptr; }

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
  uint32_t ChooseWrite(const Ref& ref, uint64_t size, const History& history);
  uint32_t ChooseStorePosition(uint32_t count) { return locations_.ChooseStorePosition(count); }
  uint32_t ChooseLeader(uint32_t count) { return elections_.Choose(count); }

  Mask Stops(Warp& warp, const Inst& inst, Mask lanes) override;
  bool Schedules(const AsyncOp& op) const override;
  void OnRendezvous(const Warp& warp, Mask members, const Parties& parties) override;
  void OnRegistersTaken(const Warp& warp, int32_t count) override;
  void OnWake(const Warp& warp, Mask lanes) override;
  void OnAcquireOrdersItself() override;
  uint32_t CommutingWrites() const override { return locations_.commuting_writes(); }
  void OnOrderedByCommutingWrite(const Ref& ref) override;
  void OnEqualStores() override { tickets_.OnEqualStores(); }
  void OnFollowsOneOfEqualStores() override;
  void OnEqualStoresPartlyInOrder() override;
  bool AtomicRunsAsLoad() const override { return locations_.as_load(); }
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

  // threads.cc
  void AssignIndex(Actor& actor);
  WarpState& StateOf(const Warp& warp);
  Place PlaceOf(const Ref& ref, uint64_t size);
  void MergeViews(WarpState& state, Mask lanes);
  Use UseOf(WarpState& state, const Thread& thread);
  void RunThread(Actor& actor, bool settled);

  // thread_polls.cc
  Place PolledPlace(const Thread& thread);
  void PreparePoll(WarpState& state, int lane, const Inst& inst);
  void MergeLoads(WarpState& state, const Inst& inst, Mask lanes);
  bool PollEnabled(Thread& thread);
  // Returns whether an iteration of the thread's loop has changed nothing.
  bool ResumePolling(WarpState& state, Thread& thread);
  void NoteReadings(WarpState& state, const Thread& thread, std::span<const Reading> readings);
  void NoteEffect(WarpState& state, Mask lanes, Reach reach);
  void VisitWarp(WarpState& state, const Parties& parties);
  void VisitCta(const Cta& cta, size_t arrivals);
  void NoteWait(const Thread& thread, Step write);

  // thread_broadcasts.cc
  std::shared_ptr<const PollTest> StartBroadcast(WarpState& state, int lane, const Inst& poll);
  void FinishBroadcast(Cta& cta, size_t arrivals);
  void CheckPolledBytes(const AccessEvent& event);

  // thread_events.cc
  void Follow(const Warp& warp, Mask lanes, const View& view);
  void NoteRemoteStep(const Cta& cta, const Warp& accessor);
  void MarkRemoteAccess(const AccessEvent& event);
  void UseTmem(const Warp& warp, const Inst& inst);
  void UsePermit(const Warp& warp, const Inst& inst);
  void OnWeakAccess(const AccessEvent& event);
  void OnLocalAccess(const AccessEvent& event);
  void AddGap(const Inst& inst, std::string_view why);
  void CheckEqualStores();

  Machine& machine_;
  Tree& tree_;
  Trace& trace_;
  bool read_is_excused_ = false;  // By a store of the value with which it races.
  const Inst* partly_ordered_store_ = nullptr;
  Grids& grids_;
  Tickets tickets_{tree_};
  Locations locations_{tree_, trace_, tickets_};
  Barriers barriers_{tree_, trace_};
  Elections elections_{tree_};
  RegisterPools pools_{trace_};

  std::deque<Actor> actors_;  // All but threads.
  // Those that have had a step to take, until their cluster retires.
  std::unordered_map<Name, Actor*> by_name_;
  std::vector<Actor*> by_index_;
  std::unordered_map<const Cluster*, ClusterState> clusters_;
  std::unordered_map<const Cta*, CtaState> ctas_;
  std::unordered_map<const Warp*, std::unique_ptr<WarpState>> warps_;
  std::vector<WarpState*> order_;
  WarpState* last_warp_ = nullptr;
  std::vector<Actor*> pending_;  // The parts of asynchronous operations.

  bool has_polled_bytes_ = false;  // Some CTA has had any.

  const Actor* stepping_ = nullptr;
  bool wakes_in_order_ = true;  // Whether the step happens before the threads that it wakes.
  std::vector<Follower> followers_;
};

}  // namespace sim::search
