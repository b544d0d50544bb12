// What each thread knows to have happened before it.
#pragma once

#include <functional>
#include <map>

#include "analysis/race/clock.h"
#include "machine/machine.h"

namespace sim::race {

// An entry for this actor says that a clock lacks some edges, which were too many to follow.
constexpr Stamp kIncomplete{0, 1};
// A GPU is an actor whose events are the ends of its launches.
constexpr Actor DeviceActor(int device) { return 1 + device; }

// Causality order. It travels only through release and acquire patterns and barriers.
struct Knowledge {
  enum Fence { kAsyncShared, kAsyncGlobal, kAlias, kFences };
  Clock known;
  std::array<Clock, kFences> proxied;  // The part of `known` that each proxy fence has followed.

  // The part that a fence.sc has performed for the GPU, and for the system. Any strong write that
  // follows releases it, in whichever thread: `__threadfence(); __syncthreads();` relies on that.
  std::array<Clock, 2> performed;

  void Join(const Knowledge& other) {
    known.Join(other.known);
    for (int i = 0; i < 2; ++i) performed[i].Join(other.performed[i]);
    JoinProxied(other);
  }
  void JoinProxied(const Knowledge& other) {
    for (int i = 0; i < kFences; ++i) proxied[i].Join(other.proxied[i]);
  }
  bool operator==(const Knowledge&) const = default;
};

// Execution order, kept by warp. It travels through relaxed signals too. It makes no ordinary write
// visible, but it orders tensor memory, finished asynchronous reads and the phases of barriers.
struct Flow {
  Clock executed;
  Clock fenced;  // What a tcgen05.fence::before_thread_sync has followed.

  void Join(const Flow& other) {
    executed.Join(other.executed);
    fenced.Join(other.fenced);
  }
  // Whether `stamp` is not known to be concurrent.
  bool MayFollow(Stamp stamp) const { return executed.Has(stamp) || executed.Has(kIncomplete); }
};

template <class T>
struct ByScope {
  std::array<T, 4> items;
  T& operator[](Scope scope) { return items[static_cast<int>(scope) - 1]; }
  const T& operator[](Scope scope) const { return items[static_cast<int>(scope) - 1]; }
};
constexpr Scope kScopes[] = {Scope::kCta, Scope::kCluster, Scope::kGpu, Scope::kSys};

// What a release hands over: `knowledge`, and the releasing lane's own events up to `time`.
struct Offer {
  Knowledge knowledge;
  Time time = 0;
  bool inherited = false;  // It holds what another thread's fence.sc performed.
  explicit operator bool() const { return time || inherited; }
};
// The latest release that reaches a thread at each distance.
using Offers = Counted<ByScope<Offer>>;

// Lanes of one warp that know the same. Each also knows its own past.
struct View {
  Mask lanes;
  Knowledge knowledge;
  Offers fenced;  // By release fences, for the strong writes that follow them.

  // What a strong write by these lanes at `time` releases.
  Offers Release(Order order, Time time) const;
};

// A launch and a CTA, as far as the record of an access needs them. They outlive the real ones.
struct Grid {
  const Kernel& kernel;
  int device;
  Time serial;  // Among the launches of its GPU.
  Dim3 block;
  Clock start;
  std::map<const Inst*, bool> uses_result_first{};  // Of each tcgen05.ld that was asked about.
};
struct Block {
  Counted<Grid> grid;
  Dim3 id;
  uint64_t cluster;
  bool retired = false;
};

// The narrowest scope that holds both.
Scope Distance(const Block& a, const Block& b);

constexpr bool Releases(Sem sem) { return sem >= Sem::kRelease; }
constexpr bool Acquires(Sem sem) { return sem == Sem::kAcquire || sem >= Sem::kAcqRel; }

// The sequences in which a warp's accesses complete. All are numbered by the warp's time.
enum class Strand : uint8_t {
  kThread,
  kCopy,
  kBulkRead,
  kBulkWrite,
  kTensor,
  kTensorLoad,
  kTensorStore,
  kAlone,  // An operation that signals an mbarrier, in no order with others. It has its own actor.
};

struct CtaState;

struct WarpState {
  WarpState(CtaState& cta, Actors& actors, const Knowledge& start);

  CtaState& cta;
  Time time = 1;
  std::vector<View> views;
  Flow flow;
  Flow after_fence;  // `flow` at the last tcgen05.fence::after_thread_sync.

  // What strong reads have seen released, by distance, for an acquire fence to take.
  ByScope<Knowledge> seen;
  const Inst* seen_by = nullptr;
  bool seen_is_news = false;         // Since the warp last came to a CTA barrier.
  const uint8_t* seen_at = nullptr;  // The flag of the last strong read.

  // A poll whose edges have not been followed yet. `CatchUp` must precede the warp's other events.
  struct Poll {
    const Inst* inst = nullptr;
    const uint8_t* flag = nullptr;
    Mask lanes = 0;
    std::function<Knowledge()> follow;

    // Whether a strong read of `at` by `agent` sees all that this poll saw, and takes as much.
    bool SupersededBy(const Agent& agent, const uint8_t* at) const {
      if (at != flag) return false;
      if (inst == &agent.inst) return true;
      return !Acquires(inst->order.sem) && lanes == Bit(agent.lane);
    }
  } poll;
  void CatchUp() {
    if (!poll.flag) return;
    Learn(poll.lanes, poll.follow());
    poll = {};
  }

  Mask exited = 0;

  Actor actor() const { return strands_[0]; }
  Actor ActorOf(Strand strand);
  // Ends the current event: what follows is not covered by the stamp returned.
  Stamp Tick() { return {actor(), time++}; }
  const View& ViewOf(int lane) const;

  // Applies `change` to what `lanes` know.
  template <class Change>
  void Update(Mask lanes, Change change) {
    Split(lanes);
    for (View& view : views) {
      if (view.lanes & lanes) change(view);
    }
    Coalesce();
  }
  void Learn(Mask lanes, const Knowledge& knowledge);
  // Adds to `into` all that `lanes` know, and their own events up to `stamp`.
  void Publish(Mask lanes, Stamp stamp, Knowledge& into) const;
  void Publish(Stamp stamp, Flow& into) const;
  // Every lane learns what the others know, apart from their own pasts.
  void Pool();
  void Synchronize(Mask lanes);

  void Fence(const FenceEvent& event);
  void Acquire(Mask lanes, Scope scope, const ByScope<Knowledge>& from);
  void Group(const GroupEvent& event);
  void Retire();

 private:
  struct Committed {
    Mask lanes;
    Time time;
  };

  void Split(Mask lanes);
  void Coalesce();
  void MemoryFence(const FenceEvent& event);
  void ProxyFence(const FenceEvent& event);
  void Complete(Strand strand, Time until, Mask lanes);

  Actors& actors_;
  std::array<Actor, static_cast<int>(Strand::kAlone)> strands_{};
  std::vector<Committed> copy_groups_, bulk_groups_;
};

// An asynchronous operation knows what its thread knew when it issued it.
struct OpState {
  WarpState* warp;
  Strand strand;
  Stamp stamp;
  Knowledge knowledge;
  Flow flow, after_fence;
};

}  // namespace sim::race
