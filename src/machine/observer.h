// The one place through which every memory access and every synchronization event passes.
#pragma once

#include "machine/async.h"
#include "machine/mbarrier.h"
#include "machine/memory.h"

namespace sim {

struct Launch;

// Sent before the bytes move. It is of one thread or operation, or with a `spread`, of several
// lanes that each access `size` bytes. `agent`, `ref` and `value` are then the first lane's, the
// access is weak, and no two lanes write one byte.
struct AccessEvent {
  const Agent& agent;
  const Ref& ref;
  uint64_t size;
  AccessKind kind;
  Order order;
  const uint8_t* value = nullptr;  // What it leaves. Null for a bulk update, and for a tile.
  const Spread* spread = nullptr;

  Mask lanes() const { return spread ? spread->lanes : Bit(agent.lane); }
  int32_t OffsetOf(int lane) const { return spread ? spread->offsets[lane] : 0; }
  const uint8_t* ValueOf(int lane) const {
    return value ? value + (lane - agent.lane) * size : nullptr;
  }
  // Whether it may leave memory other than it finds it.
  bool Changes() const {
    if (kind == AccessKind::kRead || !value) return kind != AccessKind::kRead;
    for (int lane : Lanes(lanes())) {
      if (std::memcmp(ref.storage() + OffsetOf(lane), ValueOf(lane), size)) return true;
    }
    return false;
  }
  // Calls `visit(event)` with the access of `lane` alone.
  template <class Visit>
  decltype(auto) OfLane(int lane, Visit visit) const {
    return visit(AccessEvent{{agent.warp, lane, agent.inst, agent.op},
                             ref + OffsetOf(lane),
                             size,
                             kind,
                             order,
                             ValueOf(lane)});
  }
  template <class Visit>
  void ForEachLane(Visit visit) const {
    for (int lane : Lanes(lanes())) OfLane(lane, visit);
  }
};

enum class FenceKind : uint8_t {
  kMemory,        // fence and membar; see `order`. `inst.space` holds any `.sync_restrict` space.
  kProxy,         // See `order.proxy`, and `inst.space` for fence.proxy.async's state space.
  kMBarrierInit,  // fence.mbarrier_init.
  kTensorBefore,  // tcgen05.fence::before_thread_sync.
  kTensorAfter,   // tcgen05.fence::after_thread_sync.
  kTensorWaitLoad,
  kTensorWaitStore,
  // These two are sent for a tcgen05.ld that no wait follows at once. `inst` is the load in both.
  kTensorLoadIssued,
  kTensorLoadUsed,    // An instruction has needed its result.
  kLaunchDependents,  // griddepcontrol.launch_dependents.
  kGridDependency,    // A griddepcontrol.wait has passed: `Launch::primary` has ended.
};

struct FenceEvent {
  Warp& warp;
  Mask lanes;
  const Inst& inst;
  FenceKind kind;
  Order order;
};

// Arrivals come one by one, then one `kComplete`, then a `kResume` for all who waited.
struct BarrierEvent {
  enum Kind : uint8_t { kWarp, kCta, kCluster };
  enum Step : uint8_t { kArrive, kComplete, kResume };
  Warp& warp;
  Mask lanes;
  const Inst& inst;
  Kind kind;  // bar.warp.sync sends one `kComplete` for all of its lanes, and nothing else.
  Step step;
  uint32_t id;                // Of a CTA barrier.
  uint64_t round;             // How often the barrier had completed before this use.
  Order order;                // Relaxed for barrier.cluster.arrive.relaxed.
  bool counts_exits = false;  // Of `kComplete`: it was for all threads that have not exited.
};

struct MBarrierEvent {
  enum Kind : uint8_t {
    kInit,
    kInvalidate,
    kArrive,
    kExpectTx,
    kCompleteTx,
    kPhaseComplete,  // Follows the arrive or complete_tx that caused it.
    kWaitPassed,
    kWaitFailed,  // Also on a barrier that is not initialized, whose `expected` is zero.
  };
  const Agent& agent;
  Mask lanes;  // A wait is sent once for all lanes that name the same barrier and parity.
  const Ref& ref;
  Kind kind;
  uint32_t value;           // The count, the bytes or the parity.
  const MBarrier& barrier;  // After the event. An arrive counts toward phase `barrier.phase`.
  Order order;
};

// commit_group and wait_group. A wait is sent after the work that it covers has completed.
struct GroupEvent {
  enum Kind : uint8_t { kCommit, kWait, kWaitRead };
  Warp& warp;
  Mask lanes;
  const Inst& inst;
  Kind kind;
  AsyncKind work;
  uint32_t keep;  // How many of the latest groups a wait leaves pending.
  Warp& issuer;   // Whose groups: `warp`'s own, or for wgmma those of any warp in its warpgroup.
};

struct TensorAllocEvent {
  const Agent& agent;
  Cta& cta;
  bool freed;
  uint32_t column, columns;
};

// An MMA or a tcgen05.cp has been given a tile of shared memory.
struct DescriptorEvent {
  const Agent& agent;
  const Ref& start;  // It has no storage, and may be out of bounds.
  SwizzleMode swizzle;
};

class Observer {
 public:
  virtual ~Observer() = default;
  virtual void OnLaunchBegin(Launch&) {}
  virtual void OnLaunchEnd(Launch&) {}
  // Every launch has ended, or a fault has stopped them all and their CTAs are gone.
  virtual void OnIdle() {}
  virtual void OnCtaStart(Cta&) {}
  virtual void OnThreadExit(Warp&, Mask, const Inst&) {}
  virtual void OnCtaExit(Cta&) {}
  // Its cluster has ended and has no work pending. The CTA and its warps are about to be destroyed.
  virtual void OnCtaRetire(Cta&) {}
  virtual void OnAccess(const AccessEvent&) {}
  virtual void OnFence(const FenceEvent&) {}
  virtual void OnBarrier(const BarrierEvent&) {}
  virtual void OnMBarrier(const MBarrierEvent&) {}
  virtual void OnAsyncIssue(const AsyncOp&) {}
  // Sent after the operation's own accesses and signals.
  virtual void OnAsyncComplete(const AsyncOp&) {}
  virtual void OnGroup(const GroupEvent&) {}
  virtual void OnDescriptor(const DescriptorEvent&) {}
  virtual void OnTensorAlloc(const TensorAllocEvent&) {}
  // Asked after a strong access: other bytes to take the place of memory's, or null. They are an
  // older value for a load to return, or room for a store that a newer one has overwritten.
  virtual uint8_t* TakeStaleBytes() { return nullptr; }
  // The host memory that it holds, which counts toward `MachineConfig::max_memory`.
  virtual uint64_t bytes() const { return 0; }
};

// An observer that also sees each instruction. While one watches, the clock stands still.
class StepObserver : public Observer {
 public:
  virtual void OnStep(const Warp& warp, Mask lanes, uint32_t pc) = 0;
  // `lanes` take the backward branch at `pc`.
  virtual void OnLoop(const Warp& warp, Mask lanes, uint32_t pc) = 0;
  virtual uint64_t first_step() const = 0;
};

// Whoever adds an observer keeps it alive until it is removed.
class Observers {
 public:
  bool empty() const { return all_.empty(); }
  void Add(Observer& observer) { all_.push_back(&observer); }
  void Remove(Observer& observer) { std::erase(all_, &observer); }
  uint64_t bytes() const {
    uint64_t total = 0;
    for (const Observer* observer : all_) total += observer->bytes();
    return total;
  }

  uint8_t* TakeStaleBytes() const {
    for (Observer* observer : all_) {
      if (uint8_t* bytes = observer->TakeStaleBytes()) return bytes;
    }
    return nullptr;
  }

  // For example, `observers.Notify(&Observer::OnFence, {warp, lanes, inst, kind, order})`.
  template <class... Args>
  void Notify(void (Observer::*handler)(Args...), std::type_identity_t<Args>... args) const {
    for (Observer* observer : all_) (observer->*handler)(args...);
  }

 private:
  std::vector<Observer*> all_;
};

}  // namespace sim
