// What the detector keeps until the host has waited for every launch.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <set>
#include <unordered_map>

#include "analysis/race/report/causes.h"
#include "analysis/race/report/edges.h"
#include "analysis/race/shadow/shadow.h"
#include "machine/machine.h"

namespace sim::race {

// One kind of finding of the catalogue, and the idiom that lowers its grade, if any.
struct Rule {
  const char* kind;
  const Idiom* idiom = nullptr;
  // It is an idiom in Triton's or Gluon's lowering alone, and so must not hide an error of its
  // line. See LOWERINGS in sim/findings/catalogue.py.
  bool in_lowering = false;
};

// What must be ordered to mend a race, which decides the fix. `kOneStore` is a store that several
// threads of a CTA make to one place, which no barrier mends.
enum class Span : uint8_t { kWarp, kCta, kOneStore, kCluster, kGrid };
constexpr std::array<std::string_view, 5> kSpanNames{"warp", "cta", "store", "cluster", "grid"};

// A past event, for a check of order and for its message.
struct Event {
  Epoch epoch;
  Counted<Block> block;
  const Inst* inst = nullptr;
  int warp = 0, lane = 0;
  explicit operator bool() const { return inst != nullptr; }
};
// `lanes` are those of an entry of `record`.
Event EventOf(const Record& record, Mask lanes);

// A CTA's named barrier.
struct BarrierState {
  uint64_t id = 0;
  Past arrived, completed;  // Of this round and the last.
  ExecutionOrder executed, completed_execution;
  std::vector<Event> arrivals, previous_arrivals;
  std::array<Mask, 32> lanes{};  // Of each warp, that have arrived in this round.
  uint32_t unwaited = 0;         // Warps that have not waited since they last arrived.
  bool repeated = false, previous_repeated = false;  // A warp was counted twice.
};

// What the arrivals at an mbarrier or a cluster barrier hand to those who wait.
struct Phase {
  Counted<ReleaseSequence> sequence;
  Clocks unreleased;  // What policy lets a waiter count on, whatever the semantics.
};
struct SplitBarrier {
  uint64_t id = 0;
  Phase open, completed;
};

struct MBarrierState : SplitBarrier {
  Event init;
  bool init_fenced = false;
  Event latest;                       // The last arrival or complete_tx.
  std::array<Event, 2> completers;    // What completed the last phase, and the one before.
  std::vector<Event> waiters;         // The warps that have seen the last phase complete.
  std::vector<Event> users;           // The last use by each warp.
  uint64_t phase = 0;                 // How many phases have completed.
  uint32_t failed_warps = 0;          // Those whose wait has failed in this phase.
  uint64_t awaited = 0;               // One more than the last phase that a wait saw.
  bool used = false;                  // Whether anyone has waited.
  std::pair<Event, Event> ambiguous;  // A signal and a completer in no order, until someone waits.
};

struct TensorBlock {
  uint32_t column;
  Event alloc;  // Empty while only the peer has allocated it.
  bool freed = false;
};

// A tensor map as it was last acquired, and the first fence of each warp that acquired that.
struct MapAcquires {
  std::string bytes;
  std::map<int, Event> fences;
};

// What a CTA's barriers have changed since it began to lack edges; see sync/deferred_atomics.h.
struct Checkpoint {
  struct OfWarp {
    WarpState* warp;
    Vector<LaneGroup> groups;
    ExecutionOrder execution;
  };
  std::map<uint32_t, BarrierState> barriers;
  std::vector<OfWarp> warps;
};

struct CtaState {
  Cta& cta;
  Counted<Block> block;
  std::vector<std::unique_ptr<WarpState>> warps{};
  std::vector<Epoch> starts{};  // Each warp's first.
  Shadow shared{}, tensor{};
  std::map<uint32_t, BarrierState> barriers{};
  SplitBarrier cluster_barrier{};  // In the CTA of rank 0.
  std::map<uint64_t, MBarrierState> mbarriers{};
  uint64_t mbarriers_begin = UINT64_MAX, mbarriers_end = 0;  // Around them all.
  std::vector<TensorBlock> tensor_blocks{};
  std::deque<Epoch>
      peer_stores{};  // Of a pair's address to this CTA, which its alloc has yet to await.
  std::map<uint64_t, MapAcquires> acquired_maps{};
  std::vector<Event> multicast_parts{};  // Those that it has received, and has not yet awaited.
  std::vector<Event> remote_accesses{};  // By other CTAs. They must precede this one's exit.
  size_t prune_remote_at = 0;
  std::map<int, Event> bulk_stores{};  // The last of each warp, whose read must precede it too.
  // What its last free of a pair's tensor memory follows, and its arrivals that the peer never saw.
  ExecutionOrder before_pair_free{};
  std::vector<Event> unseen_by_peer{};
  BarrierHistory barrier_history{};
  // Whether it has let the next launch begin, and whether only after a griddepcontrol.wait.
  bool triggered = false, triggered_after_wait = false;
  bool deferred = false;  // Whether some warp is `WarpState::deferred`.
  std::unique_ptr<Checkpoint> checkpoint{};

  // Gives back its actors and its scope instances, after its last step.
  void Retire();
};

struct LaunchState {
  Counted<Grid> grid;
  Past start, end;
  uint64_t primary = 0;
  uint32_t triggers_after_wait = 0;  // How many CTAs have `triggered_after_wait`.
};

// Whoever sent an event: a thread, or its asynchronous operation.
struct Source {
  const Agent& agent;
  WarpState& warp;
  OpState* op;

  const ExecutionOrder& execution() const { return op ? op->execution : warp.execution; }
  Event Now() const {
    return {op ? op->epoch : Epoch{warp.actor(), warp.time}, warp.block, &agent.inst,
            agent.warp.index, agent.lane};
  }
};

class World {
 public:
  explicit World(Machine& machine) : machine(machine), causes(*this) {}

  Machine& machine;
  Causes causes;
  Actors actors;
  Records records;
  Lists lists;
  EdgeLog edges;
  std::unordered_map<const Cta*, std::unique_ptr<CtaState>> ctas;
  HashMap<const AsyncOp*, OpState> ops;
  std::unordered_map<const Allocation*, BufferShadow> buffers;
  // By `Location::id`, a reset and a count in no order that no thread has yet been seen to poll.
  std::unordered_map<uint64_t, std::pair<Event, Fields>> unpolled_resets;
  bool weak_memory = false;
  ByInstance<Clock> sc_order;  // What the fence.sc so far have ordered, if memory is weak.
  uint64_t last_id = 0;        // Of a barrier or a location.
  uint64_t sweeps = 0;         // Each may reuse the numbers of records.
  std::function<void()> replay_deferred;  // Brings every warp's clocks up to date.
  // Adds to `edges` the last atomic that releases that lane's access and has been put off, if any.
  std::function<void(const Record&, int lane)> log_deferred_signal;

  CtaState& Of(const Cta& cta) {
    if (last_cta_key_ != &cta) SwitchTo(cta);
    return *last_cta_;
  }
  WarpState& Of(const Warp& warp);
  Source Of(const Agent& agent);
  Shadow& ShadowOf(const Ref& ref);
  BufferShadow& ShadowOf(const Allocation& buffer) {
    if (last_buffer_.first != &buffer) last_buffer_ = {&buffer, &buffers[&buffer]};
    return *last_buffer_.second;
  }

  void Begin(const Launch& launch);
  void End(const Launch& launch);
  // What follows the end of that launch. Null if the host has since waited for everything.
  const Past* EndOf(uint64_t launch) const;
  void Start(Cta& cta);
  // `warp` has run griddepcontrol.launch_dependents. Null stands for the CTA's exit.
  void OnTrigger(CtaState& cta, const WarpState* warp);
  // Returns its state if that has deferred steps, after which it must be retired.
  std::unique_ptr<CtaState> Retire(Cta& cta);
  void SweepIfDue();

  // Whether `epoch` is in `order`, or may be. The second case leaves a note.
  bool MayFollow(const ExecutionOrder& order, Epoch epoch);
  // Whether `event` comes before `source`'s in execution order, or in its warp's own order.
  bool Follows(const Source& source, const Event& event);

  // Notes that `source` has used memory or an mbarrier of `owner`.
  void AddRemoteAccess(const Source& source, Epoch epoch, CtaState& owner);
  // Forgets the remote accesses that some warp of `cta` follows.
  void PruneRemoteAccesses(CtaState& cta);
  bool AnyWarpMayFollow(const CtaState& cta, Epoch epoch);
  // The multicast `source` has written to the CTA of rank `rank`, which must await that part.
  void AddMulticastPart(const Source& source, uint32_t rank);
  void PruneMulticastParts(CtaState& cta);

  // Whether to report `rule` at `inst`. Copies of a line that unrolling made count as one.
  bool Fresh(const Rule& rule, const Inst& inst);
  // Adds the field `access`, which names `at`.
  void Report(const Rule& rule, const Event& at, Fields fields);
  // Raises the `span` of the race that was reported at the line of `inst`, so that its fix also
  // mends the races that the line has had since. Returns the widest span of `inst` so far.
  Span Widen(const Inst& inst, Span span);
  // "st.global.u32 by thread (3, 0, 0) of block (1, 0, 0)".
  std::string Name(const Event& event) const;
  // "thread (3, 0, 0) of block (1, 0, 0)".
  std::string NameThread(const Block& block, int warp, int lane) const;
  // `Name`, with "at kernel.py:12".
  std::string Cite(const Event& event) const {
    return Str(Name(event), " at ", Where(*event.inst));
  }

 private:
  bool HasWaited(const WarpState& warp, const LaunchState& launch) const;
  // Whether some CTA of the launch has triggered, and could not have before a griddepcontrol.wait.
  bool TriggersOnlyAfterWait(uint64_t launch);

  void SwitchTo(const Cta& cta);
  std::map<const Kernel*, CodeFacts> facts_;
  std::unordered_map<uint64_t, LaunchState> launches_;
  std::set<uint64_t> latest_launches_;  // Those that no other follows.
  const Cta* last_cta_key_ = nullptr;
  CtaState* last_cta_ = nullptr;
  std::pair<const Allocation*, BufferShadow*> last_buffer_{};
  std::set<std::pair<const Inst*, const Rule*>> asked_;
  std::unordered_map<const Inst*, Span> widest_;
  std::map<const Rule*, std::set<std::pair<const void*, int>>> reported_;  // By source line.
};

}  // namespace sim::race
