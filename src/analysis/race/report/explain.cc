#include "analysis/race/report/explain.h"

namespace sim::race {
namespace {

// Races, by where the chain of edges between the two accesses ends.
constexpr Rule kNoEdge{"data-race/no-edge"};
constexpr Rule kNoEdgeOut{"data-race/no-edge-out"};
constexpr Rule kShortChain{"data-race/short-chain"};
constexpr Rule kSameWarp{"data-race/same-warp"};
constexpr Rule kNoLaunchOrder{"data-race/no-launch-order"};
constexpr Rule kNoGridWait{"data-race/no-grid-wait"};
constexpr Rule kNoRelease{"data-race/no-release"};
constexpr Rule kEarlyFence{"data-race/early-fence"};
constexpr Rule kNoAcquire{"data-race/no-acquire"};
constexpr Rule kUnfinished{"data-race/unfinished"};
constexpr Rule kUnfinishedStore{"data-race/unfinished-store"};
constexpr Rule kUnfinishedSource{"data-race/unfinished-source"};
constexpr Rule kIssuedFirst{"data-race/issued-first"};
constexpr Rule kNarrowRelease{"narrow-scope/release"};
constexpr Rule kNarrowAcquire{"narrow-scope/acquire"};
constexpr Rule kNarrowScopes{"narrow-scope/both"};
constexpr Rule kMixedSize{"mixed-size"};
constexpr Rule kReadBeforeShuffle{.kind = "data-race/read-before-shuffle", .in_lowering = true};
constexpr Rule kReplicas{.kind = "data-race/replicas", .in_lowering = true};
// Stands for whichever rule `ExplainChain` picks, so that each instruction is traced once.
constexpr Rule kChain{"data-race"};
// Likewise, where a CTA of a cluster overwrites its shared memory after a load that is known to
// have run.
constexpr Rule kChainAfterLoad{.kind = "narrow-scope", .in_lowering = true};

// Races with the host's work, by `HostWork::Kind`.
constexpr Rule kHostRaces[] = {
    {"data-race/no-stream-order"}, {"data-race/no-host-wait"}, {"data-race/reused-memory"}};

constexpr Rule kExit{"data-race/exit", &idiom::kExitBeforeBarrier};
constexpr Rule kRelayedFence{"data-race/relayed-fence", &idiom::kRelayedFence};
constexpr Rule kUnscopedArrival{"narrow-scope/arrival", &idiom::kUnscopedArrival};
constexpr Rule kSameStore{"data-race/same-value", &idiom::kOneValueOneStore};
constexpr Rule kSameValue{kSameStore.kind, &idiom::kOneValue};
constexpr Rule kSameReduction{"data-race/same-reduction", &idiom::kOneReduction};
constexpr Rule kUnusedValue{"data-race/unused-value", &idiom::kUnusedValue};
constexpr Rule kPackedElements{"mixed-size/packed", &idiom::kPackedElements};
constexpr Rule kMixedSizeAtomics{"mixed-size/atomics", &idiom::kMixedSizeAtomics};
constexpr Rule kBulkReduction{"data-race/bulk-reduction", &idiom::kBulkReductionBesideAtomics};
constexpr Rule kConvergedWarp{"data-race/converged-warp", &idiom::kConvergedWarp};

constexpr Rule kProxyFence{"proxy-fence/async"};
constexpr Rule kReuseAfterMap{.kind = kProxyFence.kind, .in_lowering = true};
constexpr Rule kRefillAfterLoads{kProxyFence.kind, &idiom::kRefillAfterLoads};
constexpr Rule kRefillAfterAddress{"proxy-fence/after-address", &idiom::kRefillAfterLoads};
constexpr Rule kProxyFenceOmitted{kProxyFence.kind, &idiom::kNoProxyFence};
constexpr Rule kProxyFenceAfterSetup{"proxy-fence/after-setup", &idiom::kNoProxyFenceAfterSetup};
constexpr Rule kAliasFence{"alias-fence", &idiom::kNoAliasFence};
constexpr Rule kMapFence{"proxy-fence/map-not-released"};
constexpr Rule kMapInUse{"data-race/map-in-use", &idiom::kMapRewrittenUnderLoad};
constexpr Rule kStaleLoad{"non-coherent-load"};
constexpr Rule kWriteAfterLoad{kStaleLoad.kind, &idiom::kWriteAfterNonCoherentLoad};

constexpr Rule kFenceBefore{"tcgen05-fence/before", &idiom::kNoTensorFence};
constexpr Rule kFenceAfter{"tcgen05-fence/after", &idiom::kNoTensorFence};
constexpr Rule kTensorRace{"data-race/tmem"};
constexpr Rule kTensorWait{"tcgen05-wait/unfinished"};
constexpr Rule kTensorWaitOmitted{kTensorWait.kind, &idiom::kNoTensorWait};
constexpr Rule kResultUsed{"tcgen05-wait/result-used", &idiom::kNoTensorWait};
constexpr Rule kNotPipelined{"tcgen05-wait/not-pipelined"};
constexpr Rule kTensorInOrder{kNotPipelined.kind, &idiom::kTensorWorkInOrder};
constexpr Rule kFreeUnderAccess{"tmem-free-under-access/unordered"};
constexpr Rule kFreeUnderPeer{"tmem-free-under-access/peer", &idiom::kPairFreesApart};
constexpr Rule kAddressRace{"tmem-address-race"};

// The rule for a race in which the host's work takes part, or null.
const Rule* HostRace(const Record& earlier, const Record& later) {
  const auto kind = [](const Record& of) { return of.Is(Role::kHost) ? int(of.inst->mode) : -1; };
  const int rarest = std::max(kind(earlier), kind(later));
  return rarest < 0 ? nullptr : &kHostRaces[rarest];
}

std::string NameEnd(const World& world, const EdgeEnd& end) {
  const bool is_barrier = end.inst->traits.collective && end.kind != EdgeEnd::kCompletion;
  const char* what = is_barrier                     ? "barrier"
                     : end.kind == EdgeEnd::kSignal ? "signal"
                     : end.kind == EdgeEnd::kFence  ? "fence"
                                                    : "wait";
  const char* lanes = std::has_single_bit(end.lanes) ? "" : " and others of its warp";
  return Str("the ", what, " at ", Where(*end.inst), ", in ",
             world.NameThread(*end.block, end.warp, FirstLane(end.lanes)), lanes);
}

Span SpanBetween(const Block& a, const Block& b, bool same_warp) {
  if (&a == &b) return same_warp ? Span::kWarp : Span::kCta;
  return Distance(a, b) == Scope::kCluster ? Span::kCluster : Span::kGrid;
}

Span SpanBetween(const Record& earlier, const Record& later) {
  if (earlier.block == later.block && earlier.inst == later.inst && !later.async())
    return Span::kOneStore;
  return SpanBetween(*earlier.block, *later.block, earlier.issuer == later.issuer);
}

Explanation ExplainDefect(const World& world, const Chain& chain) {
  Fields fields{{"broken", Where(*chain.broken->inst)}, {"needed", ScopeName(chain.needed)}};
  if (chain.last) fields.emplace_back("reached", NameEnd(world, *chain.last));
  switch (chain.defect) {
    case Chain::kEarlyFence:
      return {&kEarlyFence, fields};
    case Chain::kNoAcquire:
      return {&kNoAcquire, fields};
    case Chain::kNarrowAcquire:
      fields.emplace_back("scope", ScopeName(chain.broken->acquires));
      return {&kNarrowAcquire, fields};
    default:
      return {chain.defect == Chain::kNarrowRelease ? &kNarrowRelease : &kNoRelease, fields};
  }
}

// The rule for a conflict, as far as that needs no search of the log of edges.
class Diagnosis {
 public:
  Diagnosis(const Conflict& conflict, const Current& now)
      : conflict_(conflict), earlier_(conflict.earlier), later_(now.record), now_(now) {}

  const Rule& Make() const {
    switch (conflict_.hazard) {
        // clang-format off
      case Hazard::kExit:              return kExit;
      case Hazard::kRelayedFence:      return kRelayedFence;
      case Hazard::kUnscopedArrival:   return kUnscopedArrival;
      case Hazard::kSameReduction:     return kSameReduction;
      case Hazard::kPackedElements:    return kPackedElements;
      case Hazard::kMixedSizeAtomics:  return kMixedSizeAtomics;
      case Hazard::kBulkReduction:     return kBulkReduction;
      case Hazard::kConvergedWarp:     return kConvergedWarp;
      case Hazard::kMapReadWaited:     return kMapInUse;
      case Hazard::kUnusedValue:       return kUnusedValue;
      case Hazard::kProxyFence:        return ProxyRule();
      case Hazard::kAliasFence:        return kAliasFence;
      case Hazard::kTensorMapFence:    return kMapFence;
      case Hazard::kTensorFenceBefore: return kFenceBefore;
      case Hazard::kTensorFenceAfter:  return kFenceAfter;
      case Hazard::kNonCoherent:       return later_.writes() ? kWriteAfterLoad : kStaleLoad;
        // clang-format on
      case Hazard::kSameValue:
        return earlier_.inst->exec == later_.inst->exec ? kSameStore : kSameValue;
      case Hazard::kNotPipelined:
        return !earlier_.writes() || earlier_.inst->traits.role == later_.inst->traits.role
                   ? kTensorInOrder
                   : kNotPipelined;
      default:
        return Race();
    }
  }

 private:
  // Hardware gives wrong results when the async proxy misses an ordinary store to shared memory.
  const Rule& ProxyRule() const {
    if (earlier_.Is(Role::kTensorAlloc) || earlier_.Is(Role::kMBarrier))
      return kProxyFenceAfterSetup;
    if (earlier_.async() || now_.space != Space::kShared) return kProxyFenceOmitted;
    if (earlier_.writes())
      return earlier_.Is(Role::kOther) && !earlier_.collective ? kReuseAfterMap : kProxyFence;
    return earlier_.Is(Role::kLoad) && LoadsAllocatedAddress() ? kRefillAfterAddress
                                                               : kRefillAfterLoads;
  }

  // Whether the earlier load closely follows a tcgen05.alloc of its own line, as in the prologue
  // that Triton gives a kernel.
  bool LoadsAllocatedAddress() const {
    constexpr ptrdiff_t kNear = 16;
    const Inst* const load = earlier_.inst;
    const ptrdiff_t pc = load - earlier_.block->grid->facts.kernel.code.data();
    return std::any_of(load - std::min(pc, kNear), load, [&](const Inst& inst) {
      return inst.traits.role == Role::kTensorAlloc && inst.origin->line == load->origin->line;
    });
  }

  const Rule& Race() const {
    const bool same_warp = earlier_.issuer == later_.issuer;
    const bool issued =
        same_warp || now_.execution().executed.Has({earlier_.issuer, earlier_.epoch.time});
    if (earlier_.strand == Strand::kTensorLoad && now_.execution().used.Has(earlier_.epoch))
      return kResultUsed;
    if (earlier_.Is(Role::kTensorFree) || later_.Is(Role::kTensorFree)) {
      const Record& access = earlier_.Is(Role::kTensorFree) ? later_ : earlier_;
      const bool by_peer = earlier_.block != later_.block && access.strand != Strand::kTensor;
      return by_peer ? kFreeUnderPeer : kFreeUnderAccess;
    }
    if (earlier_.Is(Role::kTensorAlloc) || later_.Is(Role::kTensorAlloc)) return kAddressRace;
    if (now_.space == Space::kTensor) {
      if (!issued) return kTensorRace;
      const bool omitted =
          same_warp && later_.strand == Strand::kTensorStore && earlier_.strand != Strand::kTensor;
      return omitted ? kTensorWaitOmitted : kTensorWait;
    }
    if (earlier_.element && later_.element)
      return ScopesMeet(earlier_, later_) ? kMixedSize : kNarrowScopes;
    if (same_warp)
      return ReadsBeforeShuffle() ? kReadBeforeShuffle : AreReplicas() ? kReplicas : kChain;
    const bool own_load = earlier_.Is(Role::kLoad) && now_.space == Space::kShared &&
                          earlier_.block == later_.block && !now_.op;
    return issued && own_load && later_.block->grid->has_clusters ? kChainAfterLoad : kChain;
  }

  // Whether the code has a load, an exchange among lanes and a store, in that order.
  bool ReadsBeforeShuffle() const {
    return earlier_.Is(Role::kLoad) && later_.Is(Role::kStore) && earlier_.block == later_.block &&
           earlier_.inst < later_.inst &&
           std::any_of(earlier_.inst, later_.inst, ComputesAcrossLanes);
  }

  // Whether they are a load and a guarded store through one address register. Triton gives one
  // element to several lanes in that way.
  bool AreReplicas() const {
    const Inst &load = *(later_.writes() ? earlier_ : later_).inst,
               &store = *(later_.writes() ? later_ : earlier_).inst;
    if (load.traits.role != Role::kLoad || store.traits.role != Role::kStore || !store.guarded ||
        earlier_.block != later_.block)
      return false;
    const Operand &from = *std::ranges::find_if(load.ops, &Operand::is_address), &to = store.ops[0];
    return from.bank == Operand::kRegisters && to.bank == from.bank && to.reg == from.reg &&
           to.displacement == from.displacement;
  }

  const Conflict& conflict_;
  const Record &earlier_, &later_;
  const Current& now_;
};

// The fields that only the words of `rule` need.
Fields ExtraFields(const Rule& rule, const Record& earlier, const Record& later) {
  if (&rule == &kMixedSize) return {{"size", later.element}, {"other_size", earlier.element}};
  if (&rule == &kNarrowScopes) {
    return {{"scope", ScopeName(later.order.scope)},
            {"other_scope", ScopeName(earlier.order.scope)},
            {"needed", ScopeName(Distance(*earlier.block, *later.block))}};
  }
  if (&rule != &kTensorWait && &rule != &kTensorWaitOmitted) return {};
  return {{"wait", earlier.strand == Strand::kTensorLoad    ? "tcgen05.wait::ld"
                   : earlier.strand == Strand::kTensorStore ? "tcgen05.wait::st"
                                                            : "wait for a tcgen05.commit"}};
}

// Whether the finding says only that an edge is missing, and not which instruction is at fault.
bool LacksEdge(const Rule& rule) {
  return std::ranges::count(
      std::array{&kNoEdge, &kNoEdgeOut, &kShortChain, &kUnfinished, &kUnfinishedSource,
                 &kIssuedFirst, &kTensorRace, &kTensorWait},
      &rule);
}

Field SpanField(std::string_view name, Span span) { return {name, kSpanNames[int(span)]}; }

}  // namespace

std::string_view Verb(const Record& record) {
  if (record.Is(Role::kTensorFree)) return "frees";
  return record.updates() ? "updates" : record.writes() ? "writes" : "reads";
}

std::string_view SpaceName(Space space) {
  return space == Space::kShared ? "shared" : space == Space::kTensor ? "tensor" : "global";
}

Explanation ExplainChain(World& world, const Record& earlier, Mask lanes, const Current& now,
                         int lane) {
  const Record& later = now.record;
  const int earlier_lane = EventOf(earlier, lanes).lane;
  world.log_deferred_signal(earlier, earlier_lane);
  const Chain chain = world.edges.Trace(earlier, earlier_lane, later, lane);
  if (chain.arrives) return ExplainDefect(world, chain);
  if (const Rule* rule = HostRace(earlier, later)) return {rule};
  const Grid& grid = *later.block->grid;
  if (earlier.block->grid != later.block->grid && !chain.last)
    return {grid.dependent || earlier.block->grid->dependent ? &kNoGridWait : &kNoLaunchOrder};
  const bool same_warp = earlier.issuer == later.issuer;
  const Field asynchronous{"asynchronous", now.op != nullptr};
  Fields waits{asynchronous};
  if (chain.short_wait) {
    waits.emplace_back("short_wait", Where(*chain.short_wait->inst));
  } else if (chain.latest_wait) {
    waits.emplace_back("wait", Where(*chain.latest_wait->inst));
  }
  if (earlier.async() && !now.execution().executed.Has(earlier.epoch)) {
    return {earlier.strand == Strand::kBulkWrite  ? &kUnfinishedStore
            : earlier.strand == Strand::kBulkRead ? &kUnfinishedSource
                                                  : &kUnfinished,
            waits};
  }
  if (now.op && same_warp && !earlier.async() && earlier.epoch.time > later.epoch.time)
    return {&kIssuedFirst, waits};
  Fields fields{SpanField("span", SpanBetween(earlier, later))};
  if (same_warp && earlier_lane != lane && !earlier.async()) return {&kSameWarp, fields};
  if (!chain.known) return {&kNoEdge, fields};
  if (chain.last) {
    // A barrier of one warp is advised only where no other warp can lack the edge too.
    const bool one_warp = grid.block.Count() <= kWarpSize;
    fields = {SpanField("gap", SpanBetween(*chain.last->block, *later.block, one_warp)),
              {"reached", NameEnd(world, *chain.last)}};
  }
  if (chain.latest_wait && chain.latest_wait != chain.last)
    fields.emplace_back("wait", Where(*chain.latest_wait->inst));
  fields.push_back(asynchronous);
  return {chain.last ? &kShortChain : &kNoEdgeOut, fields};
}

void Report(World& world, const Conflict& conflict, const Current& now) {
  const Record &earlier = conflict.earlier, &later = now.record;
  const Rule& diagnosed = Diagnosis(conflict, now).Make();
  const bool in_warp = &diagnosed == &kReadBeforeShuffle || &diagnosed == &kReplicas;
  Span span = SpanBetween(earlier, later);
  if (&diagnosed == &kChain || in_warp) {
    // A barrier of one warp is no fix for either line once they race across warps.
    if (span == Span::kCta) world.Widen(*earlier.inst, span);
    span = world.Widen(*later.inst, span);
  }
  if (!world.Fresh(diagnosed, *later.inst)) return;
  auto [rule, fields] =
      &diagnosed == &kChain || &diagnosed == &kChainAfterLoad
          ? ExplainChain(world, earlier, conflict.earlier_lanes, now, conflict.lane)
          : Explanation{&diagnosed, ExtraFields(diagnosed, earlier, later)};
  if (std::erase_if(fields, [](const Field& field) { return field.name == "span"; }) || in_warp)
    fields.push_back(SpanField("span", span));
  fields.insert(fields.end(), {{"verb", Verb(later)},
                               {"place", Describe(conflict.ref)},
                               {"space", SpaceName(now.space)},
                               {"one_cta", earlier.block == later.block},
                               {"line", Where(*later.inst)},
                               {"other", world.Cite(EventOf(earlier, conflict.earlier_lanes))},
                               {"other_verb", Verb(earlier)},
                               {"other_opcode", earlier.inst->origin->opcode},
                               {"other_line", Where(*earlier.inst)}});
  if (&diagnosed == &kChainAfterLoad) fields.emplace_back("pattern", "load-has-run");
  if (earlier.block->grid != later.block->grid && !HostRace(earlier, later)) {
    fields.emplace_back("kernel", later.block->grid->facts.kernel.name());
    fields.emplace_back("other_kernel", earlier.block->grid->facts.kernel.name());
  }
  if (!rule->idiom && now.space != Space::kGlobal) {
    if (LacksEdge(*rule)) world.causes.OnRace(earlier, later);
    if (!diagnosed.in_lowering) world.causes.OnError(*later.block);
  }
  Event at = EventOf(later, Bit(conflict.lane));
  at.lane = conflict.lane;
  world.Report({rule->kind, rule->idiom, diagnosed.in_lowering}, at, std::move(fields));
}

}  // namespace sim::race
