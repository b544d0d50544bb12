#include "analysis/race/detector.h"

#include <algorithm>

#include "analysis/race/accesses.h"
#include "analysis/race/barriers.h"

namespace sim::race {
namespace {

constexpr Rule kFreeBeforePeer{"tmem-free-before-peer", Severity::kError,
                               "Put a cluster barrier between the pair's alloc and its dealloc."};

constexpr uint32_t kTensorLanes = 128, kTensorColumns = 512;

class Dispatcher : public Observer {
 public:
  explicit Dispatcher(Machine& machine) : machine_(machine) {}

  void OnLaunchBegin(Launch& launch) override {
    if (!parts_) parts_.emplace(machine_, written_);
    Stream& stream = Next().streams[launch.device];
    stream.known.Raise({DeviceActor(launch.device), stream.launches});
    stream.grid = Counted<Grid>(
        {*launch.kernel, launch.device, ++stream.launches, launch.block, stream.known});
  }

  // The host has waited for every GPU, so all that happened precedes all that will.
  void OnIdle() override {
    if (!parts_) return;
    parts_->accesses.KeepWritten();
    parts_.reset();
  }

  void OnCtaStart(Cta& cta) override { Next().Start(cta); }
  void OnThreadExit(Warp& warp, Mask lanes, const Inst&) override {
    Next().Of(warp).exited |= lanes;
  }
  void OnCtaExit(Cta& cta) override {
    World& world = Next();
    world.CheckExit(world.Of(cta));
  }
  void OnCtaRetire(Cta& cta) override {
    World& world = Next();
    world.Retire(cta);
    if (world.history.Due(world.actors)) world.Collect();
  }

  void OnAccess(const AccessEvent& event) override {
    parts_->mbarriers.Close();
    parts_->accesses.OnAccess(event);
    const Agent& agent = event.agent;
    if (agent.inst.traits.role == Role::kTensorAlloc) {
      Claim(agent);
    }
  }

  void OnFence(const FenceEvent& event) override {
    WarpState& warp = Next().Of(event.warp);
    if (event.order.sem == Sem::kSeqCst)
      warp.Acquire(event.lanes, event.order.scope, warp.cta.relayed);
    warp.Fence(event);
    if (event.kind == FenceKind::kMBarrierInit) parts_->mbarriers.OnInitFence(event);
  }
  void OnBarrier(const BarrierEvent& event) override { race::OnBarrier(Next(), event); }
  void OnGroup(const GroupEvent& event) override { Next().Of(event.warp).Group(event); }
  void OnMBarrier(const MBarrierEvent& event) override {
    if (event.barrier == MBarrier{}) return;
    parts_->accesses.Close();
    parts_->mbarriers.OnEvent(event);
  }

  void OnAsyncIssue(const AsyncOp& op) override {
    World& world = Next();
    WarpState& warp = world.Of(op.warp);
    constexpr Strand kStrands[] = {Strand::kThread, Strand::kCopy,  Strand::kBulkWrite,
                                   Strand::kCopy,   Strand::kAlone, Strand::kTensor};
    Strand strand = kStrands[static_cast<int>(op.kind)];
    if (strand == Strand::kBulkWrite) warp.ActorOf(Strand::kBulkRead);
    Actor actor = strand == Strand::kAlone ? world.actors.Take(warp.time) : warp.ActorOf(strand);
    OpState state{&warp, strand, {actor, warp.Tick().time}, {}, warp.flow, warp.after_fence};
    for (const View& view : warp.views) {
      if (view.lanes & op.lanes) state.knowledge.Join(view.knowledge);
    }
    if (strand == Strand::kBulkWrite) {
      Stamp read{warp.ActorOf(Strand::kBulkRead), state.stamp.time};
      warp.cta.bulk_stores[op.warp.index] = {read, warp.cta.block, &op.inst, op.warp.index,
                                             FirstLane(op.lanes)};
    }
    world.ops.insert_or_assign(&op, std::move(state));
  }

  void OnAsyncComplete(const AsyncOp& op) override {
    World& world = Next();
    const OpState& state = world.ops.at(&op);
    if (state.strand == Strand::kAlone) world.actors.Retire(state.stamp.actor, state.stamp.time);
    world.ops.erase(&op);
  }

  void OnTensorAlloc(const TensorAllocEvent& event) override {
    World& world = Next();
    CtaState& cta = world.Of(event.cta);
    if (event.freed) return Free(event, cta);
    cta.tensor_blocks.push_back({event.column, {}});
    for (uint32_t lane = 0; lane < kTensorLanes; ++lane) {
      uint64_t start = 4 * (lane * kTensorColumns + event.column);
      cta.tensor.Clear(world.history, start, start + 4 * event.columns);
    }
  }

 private:
  struct Parts {
    Parts(Machine& machine, WrittenBytes& written)
        : world(machine), accesses(world, written), mbarriers(world) {}
    World world;
    Accesses accesses;
    MBarriers mbarriers;
  };

  // The world, once the lanes of the last instruction are accounted for.
  World& Next() {
    parts_->accesses.Close();
    parts_->mbarriers.Close();
    return parts_->world;
  }

  // Either CTA of a pair may reserve the columns. Each one's own alloc writes the address.
  void Claim(const Agent& agent) {
    Source source = parts_->world.Of(agent);
    auto& blocks = source.warp.cta.tensor_blocks;
    auto block =
        std::ranges::find_if(blocks, [](const TensorBlock& block) { return !block.alloc; });
    if (block != blocks.end()) block->alloc = source.Now();
  }

  // A free acts as a write of the columns, in both CTAs of a pair.
  void Free(const TensorAllocEvent& event, CtaState& cta) {
    World& world = parts_->world;
    const Agent& agent = event.agent;
    auto block = std::ranges::find_if(cta.tensor_blocks, [&](const TensorBlock& block) {
      return block.column == event.column && !block.freed;
    });
    block->freed = true;
    Overwrite(event, event.cta);
    if (agent.inst.traits.cta_group == 1) return;
    CtaState& peer = world.Of(*event.cta.cluster.ctas[event.cta.rank ^ 1]);
    const TensorBlock& twin = peer.tensor_blocks[block - cta.tensor_blocks.begin()];
    if (!twin.freed) Overwrite(event, peer.cta);
    Source source = world.Of(agent);
    if (twin.alloc && !source.Follows(twin.alloc) && world.Fresh(kFreeBeforePeer, agent.inst)) {
      world.Report(kFreeBeforePeer, agent.inst,
                   Str(world.Name(source.Now()), " frees the pair's columns in no order with ",
                       world.Cite(twin.alloc)));
    }
  }

  void Overwrite(const TensorAllocEvent& event, Cta& cta) {
    for (uint32_t lane = 0; lane < kTensorLanes; ++lane) {
      Ref ref{nullptr, Space::kTensor, 4 * (lane * kTensorColumns + event.column), &cta};
      parts_->accesses.OnAccess({event.agent, ref, 4 * event.columns, AccessKind::kWrite, {}});
    }
  }

  Machine& machine_;
  WrittenBytes written_;
  std::optional<Parts> parts_;
};

}  // namespace

std::unique_ptr<Observer> MakeDetector(Machine& machine) {
  return std::make_unique<Dispatcher>(machine);
}

}  // namespace sim::race
