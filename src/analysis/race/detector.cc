#include "analysis/race/detector.h"

#include "analysis/race/sync/barriers.h"
#include "analysis/race/sync/deferred_atomics.h"
#include "analysis/race/sync/exits.h"
#include "analysis/race/sync/mbarriers.h"
#include "analysis/race/sync/swizzles.h"
#include "analysis/race/sync/tensor_maps.h"
#include "analysis/race/sync/tensor_memory.h"

namespace sim::race {
namespace {

Strand StrandOf(AsyncKind kind) {
  switch (kind) {
      // clang-format off
    case AsyncKind::kCopy:      return Strand::kCopy;
    case AsyncKind::kBulkGroup: return Strand::kBulkWrite;
    case AsyncKind::kWgmma:     return Strand::kWgmma;
    case AsyncKind::kTensor:    return Strand::kTensor;
    default:                    return Strand::kIndependent;
      // clang-format on
  }
}

// Sends each event to the part that it concerns.
class RaceDetector : public Detector {
 public:
  explicit RaceDetector(Machine& machine) : machine_(machine) {}
  ~RaceDetector() override { Forget(); }

  uint64_t bytes() const override { return std::max<int64_t>(bytes_, 0); }
  uint8_t* TakeStaleBytes() override { return parts_->accesses.TakeStaleBytes(); }
  std::vector<Finding> TakeStaleReads() override { return stale_.Take(); }
  void OnFault(const Finding& fault, bool may_resume) override {
    if (parts_) parts_->world.causes.OnFault(fault, may_resume);
  }

  void MarkWritten(const Allocation& buffer, uint64_t offset, uint64_t size) override {
    std::vector<bool>& bytes = written_[buffer.address];
    bytes.resize(std::max<size_t>(bytes.size(), offset + size));
    std::fill_n(bytes.begin() + offset, size, true);
  }
  bool IsWritten(const Allocation& buffer, uint64_t offset) override {
    std::vector<bool>& bytes = written_[buffer.address];
    const auto known = [&] { return offset < bytes.size() && bytes[offset]; };
    if (!known() && parts_ && Settled().buffers.contains(&buffer))
      Settled().buffers.at(&buffer).MarkWritten(Settled().records, bytes);
    return known();
  }

  void OnLaunchBegin(Launch& launch) override {
    if (!parts_) parts_.emplace(machine_, written_, stale_, [this] { CountBytes(); });
    World& world = Settled();
    world.weak_memory = machine_.strategy->weak_memory();
    world.Begin(launch);
  }
  void OnLaunchEnd(Launch& launch) override { Settled().End(launch); }

  // The host has waited for every GPU, so all that happened precedes all that will.
  void OnIdle() override {
    if (parts_) parts_->accesses.KeepWritten();
    Forget();
    // Looking for freed buffers only when the map has doubled keeps the cost of each one constant.
    if (written_.size() < prune_written_at_) return;
    std::erase_if(written_, [&](const auto& item) {
      const Allocation* buffer = machine_.memory.Find(item.first);
      return !buffer || !buffer->data;
    });
    prune_written_at_ = 2 * written_.size();
  }

  void OnCtaStart(Cta& cta) override { Settled().Start(cta); }
  void OnThreadExit(Warp& warp, Mask lanes, const Inst&) override {
    World& world = Settled();
    if (parts_->deferred.DeferExit(warp, lanes)) return;
    WarpState& state = world.Of(warp);
    state.exited |= lanes;
    if (!warp.live) return;
    // A cluster barrier waits for this exit, and not for what the warp's other lanes do after it.
    SplitBarrier& barrier = world.Of(*warp.cta.cluster.ctas[0]).cluster_barrier;
    state.Publish(state.Tick(), barrier.open.sequence.Mutable().execution);
  }
  void OnCtaExit(Cta& cta) override {
    World& world = Settled();
    world.OnTrigger(world.Of(cta), nullptr);
    CheckExit(world, world.Of(cta));
  }
  void OnCtaRetire(Cta& cta) override {
    World& world = Settled();
    world.causes.OnRetire(cta.cluster);
    if (auto state = world.Retire(cta)) parts_->deferred.Keep(std::move(state));
    world.SweepIfDue();
  }

  void OnAccess(const AccessEvent& event) override {
    const Space space = event.ref.space;
    if (space == Space::kLocal || space == Space::kParam) return;
    parts_->mbarriers.Close();
    if (++accesses_ % kAccessesPerCount == 0) CountBytes();
    if (parts_->deferred.Defer(event)) return;
    if (event.agent.inst.traits.role == Role::kTensorAlloc) BeforeAddressStore(Settled(), event);
    if (event.order.proxy == Proxy::kTensorMap) maps_.OnRead(Settled(), event);
    const Mask lanes = parts_->accesses.OnAccess(event);
    if (space == Space::kShared) parts_->mbarriers.OnAccess(event, lanes);
  }

  void OnFence(const FenceEvent& event) override {
    World& world = Settled();
    WarpState& warp = world.Of(event.warp);
    switch (event.kind) {
      case FenceKind::kProxy:
        warp.ProxyFence(event);
        if (event.order.proxy == Proxy::kTensorMap && Acquires(event.order.sem))
          maps_.OnAcquire(world, event);
        // The forms with .sync_restrict also release and acquire.
        if (event.order.proxy != Proxy::kAsync || event.order.sem == Sem::kWeak) return;
        [[fallthrough]];
      case FenceKind::kMemory:
        if (Acquires(event.order.sem))
          Log(EdgeEnd::kFence, event.warp, event.lanes, event.inst, event.order.scope, {});
        return warp.MemoryFence(event, world.weak_memory ? &world.sc_order : nullptr);
      case FenceKind::kMBarrierInit:
        return parts_->mbarriers.OnInitFence(event);
      case FenceKind::kTensorBefore:
        return warp.execution.fenced.Raise(warp.Tick());
      case FenceKind::kTensorAfter:
        warp.after_fence = warp.execution;
        return;
      case FenceKind::kTensorWaitLoad:
      case FenceKind::kTensorWaitStore: {
        const bool loads = event.kind == FenceKind::kTensorWaitLoad;
        const Actor actor = warp.ActorOf(loads ? Strand::kTensorLoad : Strand::kTensorStore);
        return warp.execution.executed.Raise({actor, warp.Tick().time});
      }
      case FenceKind::kTensorLoadIssued:
        warp.tensor_loads[&event.inst] = warp.Tick().time;
        return;
      case FenceKind::kTensorLoadUsed:
        return warp.execution.used.Raise(
            {warp.ActorOf(Strand::kTensorLoad), warp.tensor_loads[&event.inst]});
      case FenceKind::kLaunchDependents:
        return world.OnTrigger(warp.cta, &warp);
      case FenceKind::kGridDependency:
        if (const Past* end = world.EndOf(event.warp.cta.launch.primary)) {
          warp.Learn(event.lanes, *end);
          warp.execution.executed.Join(end->clocks[kCausality]);
        }
        return;
    }
  }

  void OnBarrier(const BarrierEvent& event) override {
    World& world = Settled();
    if (!parts_->deferred.Defer(event)) race::OnBarrier(world, event);
  }

  void OnGroup(const GroupEvent& event) override {
    World& world = Settled();
    WarpState& warp = world.Of(event.warp);
    if (event.kind == GroupEvent::kCommit) return warp.Commit(event);
    WarpState& issuer = world.Of(event.issuer);
    warp.Wait(event, issuer, [&](Epoch work, Mask lanes) {
      // A warpgroup's wgmma is complete only once each of its warps has come as far as the commit.
      if (&issuer != &warp && work.time) warp.execution.executed.Raise({issuer.actor(), work.time});
      Log(EdgeEnd::kCompletion, event.warp, lanes, event.inst, Scope::kNone, work);
    });
  }

  void OnMBarrier(const MBarrierEvent& event) override {
    if (event.barrier == MBarrier{}) return;
    if (parts_->world.Of(event.agent.warp.cta).deferred) Settled().replay_deferred();
    if (event.kind == MBarrierEvent::kInit || event.kind == MBarrierEvent::kInvalidate) {
      parts_->mbarriers.Close();
      parts_->accesses.OnAccess({event.agent, event.ref, sizeof(uint64_t), AccessKind::kWrite, {}});
    }
    parts_->accesses.Close();
    parts_->mbarriers.OnEvent(event);
  }

  void OnAsyncIssue(const AsyncOp& op) override {
    World& world = Settled();
    WarpState& warp = world.Of(op.warp);
    const Strand strand = StrandOf(op.kind);
    // Taking an actor may advance the warp's time, so it comes first.
    const bool is_bulk = strand == Strand::kBulkWrite || strand == Strand::kIndependent;
    const Actor bulk_reads = is_bulk ? warp.ActorOf(Strand::kBulkRead) : 0;
    const Actor actor =
        strand == Strand::kIndependent ? world.actors.Take(warp.time) : warp.ActorOf(strand);
    const Time time = warp.Tick().time;
    OpState state{&warp, strand, {actor, time}, {}, warp.execution, warp.after_fence};
    for (const LaneGroup& group : warp.groups) {
      if (group.lanes & op.lanes)
        state.groups.push_back({group.lanes & op.lanes, group.past.Until(time), group.fences, {}});
    }
    if (strand == Strand::kBulkWrite) {
      warp.cta.bulk_stores[op.warp.index] = {
          {bulk_reads, time}, warp.block, &op.inst, op.warp.index, FirstLane(op.lanes)};
    }
    world.ops.insert_or_assign(&op, std::move(state));
  }

  void OnAsyncComplete(const AsyncOp& op) override {
    World& world = Settled();
    const OpState& state = world.ops.at(&op);
    if (state.strand == Strand::kIndependent)
      world.actors.Retire(state.epoch.actor, state.epoch.time);
    world.ops.erase(&op);
  }

  void OnDescriptor(const DescriptorEvent& event) override { CheckSwizzle(Settled(), event); }

  void OnTensorAlloc(const TensorAllocEvent& event) override {
    race::OnTensorAlloc(Settled(), parts_->accesses, event);
  }

 private:
  static constexpr uint32_t kAccessesPerCount = 256;

  struct Parts {
    Parts(Machine& machine, WrittenBytes& written, StaleReads& stale,
          std::function<void()> check_memory)
        : world(machine),
          accesses(world, written, stale),
          mbarriers(world),
          deferred(world, accesses, std::move(check_memory)) {}
    World world;
    Accesses accesses;
    MBarriers mbarriers;
    DeferredAtomics deferred;
  };

  // The world, once the lanes of the last instruction are accounted for.
  World& Settled() {
    parts_->accesses.Close();
    parts_->mbarriers.Close();
    return parts_->world;
  }

  void Log(EdgeEnd::Kind kind, const Warp& warp, Mask lanes, const Inst& inst, Scope acquires,
           Epoch work) {
    const WarpState& state = parts_->world.Of(warp);
    parts_->world.edges.Add({kind,
                             &inst,
                             state.block,
                             uint8_t(warp.index),
                             lanes,
                             state.time,
                             0,
                             0,
                             0,
                             acquires,
                             {},
                             work});
  }

  void CountBytes() {
    bytes_ += std::exchange(allocated_bytes, 0);
    const uint64_t limit = machine_.config.max_memory, buffers = machine_.memory.owned_bytes();
    if (bytes() + buffers <= limit) return;
    Reject("memory-limit", Str("the race detector's history takes ", bytes(), " bytes, beside ",
                               buffers, " in buffers; the simulator may use ", limit));
  }

  void Forget() {
    parts_.reset();
    allocated_bytes = bytes_ = 0;
  }

  Machine& machine_;
  WrittenBytes written_;
  size_t prune_written_at_ = 0;
  TensorMaps maps_;
  StaleReads stale_;
  std::optional<Parts> parts_;
  int64_t bytes_ = 0;
  uint32_t accesses_ = 0;
};

}  // namespace

std::unique_ptr<Detector> MakeDetector(Machine& machine) {
  return std::make_unique<RaceDetector>(machine);
}

}  // namespace sim::race
