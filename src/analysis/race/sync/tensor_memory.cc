#include "analysis/race/sync/tensor_memory.h"

#include <algorithm>

#include "machine/tmem.h"

namespace sim::race {
namespace {

constexpr Rule kFreeBeforePeer{"tmem-free-before-peer/unordered"};
constexpr Rule kAllocBeforePeer{"tmem-address-race/peer-not-started", &idiom::kPairAllocAtStart};

uint64_t Offset(uint32_t lane, uint32_t column) { return 4 * (lane * kTmemColumns + column); }

CtaState& PeerOf(World& world, const Cta& cta) { return world.Of(*cta.cluster.ctas[cta.rank ^ 1]); }

void Overwrite(Accesses& accesses, const TensorAllocEvent& event, Cta& cta) {
  for (uint32_t lane = 0; lane < kTmemLanes; ++lane) {
    const Ref ref{nullptr, Space::kTensor, Offset(lane, event.column), &cta};
    accesses.OnAccess({event.agent, ref, 4 * event.columns, AccessKind::kWrite, {}});
  }
  accesses.Close();
}

// A free acts as a write of the columns, in both CTAs of a pair.
void Free(World& world, Accesses& accesses, const TensorAllocEvent& event, CtaState& cta) {
  const Agent& agent = event.agent;
  const auto block = std::ranges::find_if(cta.tensor_blocks, [&](const TensorBlock& block) {
    return block.column == event.column && !block.freed;
  });
  block->freed = true;
  Overwrite(accesses, event, event.cta);
  if (agent.inst.traits.cta_group == 1) return;
  CtaState& peer = PeerOf(world, event.cta);
  const TensorBlock& peers = peer.tensor_blocks[block - cta.tensor_blocks.begin()];
  if (!peers.freed) Overwrite(accesses, event, peer.cta);
  const Source source = world.Of(agent);
  source.warp.Publish(source.warp.Tick(), cta.before_pair_free);
  if (peers.alloc && !world.Follows(source, peers.alloc) &&
      world.Fresh(kFreeBeforePeer, agent.inst)) {
    world.Report(kFreeBeforePeer, source.Now(), {{"other", world.Cite(peers.alloc)}});
  }
}

}  // namespace

void BeforeAddressStore(World& world, const AccessEvent& event) {
  const Source source = world.Of(event.agent);
  CtaState& cta = source.warp.cta;
  if (event.ref.cta != &cta.cta) return;
  const auto block = std::ranges::find_if(cta.tensor_blocks,
                                          [](const TensorBlock& block) { return !block.alloc; });
  if (block != cta.tensor_blocks.end()) block->alloc = source.Now();
  if (event.agent.inst.traits.cta_group == 1) return;

  const CtaState& peer = PeerOf(world, cta.cta);
  const auto known = [&](Epoch start) { return source.warp.execution.executed.Has(start); };
  if (std::ranges::none_of(peer.starts, known) &&
      !world.MayFollow(source.warp.execution, peer.starts[0]) &&
      world.Fresh(kAllocBeforePeer, event.agent.inst)) {
    world.Report(kAllocBeforePeer, source.Now(), {{"target", Describe(peer.cta)}});
  }
  if (cta.peer_stores.empty()) return;
  const Epoch store = cta.peer_stores.front();
  cta.peer_stores.pop_front();
  Past past;
  past.clocks[kCausality].Raise(store);
  source.warp.Learn(kAllLanes, past);
  source.warp.execution.executed.Raise(store);
  world.actors.Retire(store.actor, store.time);
}

void OnTensorAlloc(World& world, Accesses& accesses, const TensorAllocEvent& event) {
  CtaState& cta = world.Of(event.cta);
  if (event.freed) return Free(world, accesses, event, cta);
  cta.tensor_blocks.push_back({event.column, {}});
  for (uint32_t lane = 0; lane < kTmemLanes; ++lane)
    cta.tensor.Clear(world.lists, Offset(lane, event.column), 4 * event.columns);
}

}  // namespace sim::race
