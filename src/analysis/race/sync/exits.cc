#include "analysis/race/sync/exits.h"

namespace sim::race {
namespace {

constexpr Rule kExitedCta{"exited-cta/remote-access"};
constexpr Rule kPairLeavesArrival{kExitedCta.kind, &idiom::kPairLeavesArrival};
constexpr Rule kStoreInFlight{"exited-cta/bulk-store", &idiom::kExitUnderBulkStore};

void ReportAccess(World& world, const Rule& rule, const Event& access, const CtaState& target) {
  if (!world.Fresh(rule, *access.inst)) return;
  if (!rule.idiom) world.causes.OnError(*target.block);
  world.Report(rule, access, {{"target", Describe(target.cta)}});
}

// Once `cta` has exited, it is known which of its arrivals on `peer` precede its free.
void ReportUnseenArrivals(World& world, CtaState& cta, const CtaState& peer) {
  for (const Event& arrival : std::exchange(cta.unseen_by_peer, {})) {
    const bool precedes_free = cta.before_pair_free.executed.Has(arrival.epoch);
    ReportAccess(world, precedes_free ? kPairLeavesArrival : kExitedCta, arrival, peer);
  }
}

}  // namespace

void CheckExit(World& world, CtaState& cta) {
  for (const auto& [warp, store] : cta.bulk_stores) {
    if (!world.AnyWarpMayFollow(cta, store.epoch) && world.Fresh(kStoreInFlight, *store.inst))
      world.Report(kStoreInFlight, store, {});
  }
  world.PruneMulticastParts(cta);
  for (const Event& part : cta.multicast_parts) ReportAccess(world, kExitedCta, part, cta);
  world.PruneRemoteAccesses(cta);
  const auto& ctas = cta.cta.cluster.ctas;
  const uint32_t peer_rank = cta.cta.rank ^ 1;
  CtaState* peer = peer_rank < ctas.size() ? &world.Of(*ctas[peer_rank]) : nullptr;
  for (const Event& access : cta.remote_accesses) {
    if (peer && access.block == peer->block && access.inst->traits.role == Role::kMBarrier) {
      peer->unseen_by_peer.push_back(access);
    } else {
      ReportAccess(world, kExitedCta, access, cta);
    }
  }
  if (!peer) return;
  ReportUnseenArrivals(world, cta, *peer);
  // Without tensor memory to free, the peer need not be waited for, and may never exit.
  if (peer->cta.exited() || peer->tensor_blocks.empty()) ReportUnseenArrivals(world, *peer, cta);
}

}  // namespace sim::race
