#include "analysis/race/clocks/causality.h"

namespace sim::race {

Clocks Clocks::Through(Relation weaker) const {
  Clocks result = *this;
  result[weaker].Join(std::exchange(result[kCausality], {}));
  if (weaker >= kViaExit) {
    result[kViaAnyAsyncShared].Join(std::exchange(result[kAsyncShared], {}));
    for (const auto& instance : async_in_cta) result[kViaAnyAsyncShared].Join(instance.value);
    result.async_in_cta = {};
    for (Relation fenced : {kAsyncGlobal, kAlias, kTensorMap})
      result[kViaAnyOtherProxy].Join(std::exchange(result[fenced], {}));
  }
  if (weaker == kViaExit || weaker == kViaRelayedFence) return result;
  if (weaker == kViaUnscopedArrival) {  // A restricted release needs its acquire, as any other.
    for (Relation restricted : {kOwnShared, kAnyShared})
      result[weaker].Join(std::exchange(result[restricted], {}));
  }
  // The remaining edges order only some kinds of access, so the relations that order every kind
  // stop here.
  for (Relation wider : {kViaExit, kViaRelayedFence, kFenceOrder}) {
    const Clock clock = std::exchange(result[wider], {});
    if (weaker == kViaUnscopedArrival && wider != kFenceOrder) result[weaker].Join(clock);
  }
  return result;
}

void ThreadPast::Publish(Mask lanes, Clocks& into, Time now) const {
  into.Join(common.clocks);
  for (int relation = 0; relation < kProxyRelations; ++relation) {
    if (!own[relation][0]) continue;
    for (int strand = 0; strand < kLaneStrands; ++strand) {
      const Time time = std::min(own[relation][strand], now);
      if (time) into[relation].Raise({actors[strand], time}, lanes);
    }
  }
}

void ThreadPast::Publish(Mask lanes, Past& into, Time now) const {
  Publish(lanes, into.clocks, now);
  into.before_sc.Join(common.before_sc);
  into.for_sc.Join(common.for_sc);
  if (sc_fences) PublishScFences(*sc_fences, lanes, into.before_sc);
}

void PublishScFences(const ScFences& fences, Mask lanes, ByInstance<Clocks>& into) {
  ForEachScope(fences.snapshots, *fences.block, Scope::kCta, Scope::kSys,
               [&](Scope scope, const ThreadPast& past) {
                 past.Publish(lanes, into.At(fences.block, scope));
               });
}

}  // namespace sim::race
