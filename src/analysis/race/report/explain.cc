#include "analysis/race/report/explain.h"

namespace sim::race {
namespace {

constexpr Rule kNoEdge{"data-race",
                       "Put a barrier between them, or a release that the other side acquires."};
constexpr Rule kNoLaunchOrder{"data-race",
                              "Order the launches by a stream or an event, or hand the data over "
                              "with a release and an acquire."};
constexpr Rule kNoGridWait{
    "data-race",
    "Put griddepcontrol.wait before the first access to memory that the launch before uses."};
constexpr Rule kSameWarp{"data-race", "Put T.cuda.warp_sync() between them."};
constexpr Rule kNoRelease{
    "data-race", "Signal with release semantics, or put a release fence before the signal."};
constexpr Rule kNoAcquire{"data-race",
                          "Wait with acquire semantics, or put an acquire fence after the wait."};
constexpr Rule kUnfinished{
    "data-race",
    "Wait for the asynchronous work, on its mbarrier or its group, and then synchronize."};
constexpr Rule kNarrowScope{"narrow-scope",
                            "Give the signal and the wait a scope that includes both threads."};
constexpr Rule kMixedSize{"mixed-size", "Access a flag with one size everywhere."};

constexpr Rule kExit{idiom::kExitBeforeBarrier};
constexpr Rule kRelayedFence{idiom::kRelayedFence};
constexpr Rule kUnscopedArrival{idiom::kUnscopedArrival};
constexpr Rule kSameStore{idiom::kOneValueOneStore};
constexpr Rule kPackedElements{idiom::kPackedElements};
constexpr Rule kMixedSizeAtomics{idiom::kMixedSizeAtomics};
constexpr Rule kBulkReduction{idiom::kBulkReductionBesideAtomics};
constexpr Rule kConvergedWarp{idiom::kConvergedWarp};
constexpr Rule kSameValue{idiom::kOneValue, "Let one thread write, or order the two writes."};

constexpr const char* kProxyFix =
    "Put fence.proxy.async after the ordinary accesses, before the barrier that hands them over.";
constexpr Rule kProxyFence{"proxy-fence", kProxyFix};
constexpr Rule kProxyFenceOmitted{idiom::kNoProxyFence, kProxyFix};
constexpr Rule kAliasFence{idiom::kNoAliasFence,
                           "Put fence.proxy.alias between them: T.ptx.fence.proxy_alias()."};
constexpr Rule kMapFence{"proxy-fence",
                         "Put fence.proxy.tensormap::generic.release after the writes to the map, "
                         "and its .acquire form before the copy."};
constexpr Rule kMapInUse{
    idiom::kMapRewrittenUnderLoad,
    "Wait on the load's mbarrier before rewriting its map, or alternate between two maps."};
constexpr const char* kNonCoherentFix =
    "Use a coherent load: drop .nc, or the __restrict__ that lets the compiler choose it.";
constexpr Rule kStaleLoad{"non-coherent-load", kNonCoherentFix};
constexpr Rule kWriteAfterLoad{idiom::kWriteAfterNonCoherentLoad, kNonCoherentFix};

constexpr Rule kFenceBefore{idiom::kNoTensorFence,
                            "Put tcgen05.fence::before_thread_sync before the barrier or arrival."};
constexpr Rule kFenceAfter{idiom::kNoTensorFence,
                           "Put tcgen05.fence::after_thread_sync after the barrier or wait."};
constexpr const char* kWaitFix =
    "Complete the earlier access first: tcgen05.wait::ld, wait::st, or a commit that is waited "
    "for.";
constexpr Rule kTensorWait{"tcgen05-wait", kWaitFix};
constexpr Rule kTensorWaitOmitted{idiom::kNoTensorWait, kWaitFix};
constexpr Rule kTensorInOrder{idiom::kTensorWorkInOrder, kWaitFix};
constexpr Rule kFreeUnderAccess{
    "tmem-free-under-access",
    "Let every warp of the CTA or pair wait for its accesses and pass a barrier before dealloc."};
constexpr Rule kFreeUnderPeer{idiom::kPairFreesApart,
                              "Pass a cluster barrier before the pair's dealloc."};
constexpr Rule kAddressRace{"tmem-address-race",
                            "Put a barrier between tcgen05.alloc and other warps' use of its word: "
                            "a cluster barrier, for a pair."};

// Stands for whichever rule `ExplainChain` picks, so that each instruction is traced once.
constexpr Rule kChain{"data-race", ""};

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

Explanation ExplainDefect(const Chain& chain) {
  const std::string at = Where(*chain.broken->inst);
  const std::string_view needed = ScopeName(chain.needed);
  switch (chain.defect) {
    case Chain::kEarlyFence:
      return {&kNoRelease, Str("the signal at ", at, " has no release of scope ", needed,
                               " for it: its fence comes too early")};
    case Chain::kNoAcquire:
      return {&kNoAcquire, Str("the wait at ", at, " sees the release, but no acquire of scope ",
                               needed, " follows it in that thread")};
    case Chain::kNarrowAcquire:
      return {&kNarrowScope, Str("the wait at ", at, " acquires with scope ",
                                 ScopeName(chain.broken->acquires), ", and needs ", needed)};
    default:
      return {chain.defect == Chain::kNarrowRelease ? &kNarrowScope : &kNoRelease,
              Str("the signal at ", at, " has no release of scope ", needed)};
  }
}

// The rule for a conflict, and the reason where that needs no search.
class Diagnosis {
 public:
  Diagnosis(const Conflict& conflict, const Current& now)
      : conflict_(conflict), earlier_(conflict.earlier), later_(now.record), now_(now) {}

  std::pair<const Rule*, const char*> Make() const {
    switch (conflict_.hazard) {
      case Hazard::kExit:
        return {&kExit, "only a thread's exit, in place of its arrival at a barrier, orders them"};
      case Hazard::kRelayedFence:
        return {&kRelayedFence,
                "only a fence.sc in another thread than the one that signals or waits orders them"};
      case Hazard::kUnscopedArrival:
        return {
            &kUnscopedArrival,
            "only an arrival or a wait that is relaxed, or has too narrow a scope, orders them"};
      case Hazard::kSameValue:
        return {earlier_.inst->exec == later_.inst->exec ? &kSameStore : &kSameValue,
                "nothing orders them, but both write the same value"};
      case Hazard::kPackedElements:
        return {&kPackedElements, "they cover the same bytes with elements of different sizes"};
      case Hazard::kMixedSizeAtomics:
        return {&kMixedSizeAtomics,
                "they are atomic with each other, but differ in size and so do not synchronize"};
      case Hazard::kBulkReduction:
        return {&kBulkReduction, "both are atomic, but they are in different proxies"};
      case Hazard::kConvergedWarp:
        return {&kConvergedWarp,
                "only the convergence of a warp, with no bar.warp.sync, orders them"};
      case Hazard::kMapReadWaited:
        return {&kMapInUse,
                "a wait for a bulk group lies between them, but a load is in no such group"};
      case Hazard::kProxyFence:
        return {&ProxyRule(), "no fence.proxy.async lies between the two proxies"};
      case Hazard::kAliasFence:
        return {&kAliasFence,
                "no fence.proxy.alias lies between the multicast address and the ordinary one"};
      case Hazard::kTensorMapFence:
        return {&kMapFence, "no fence.proxy.tensormap releases the write"};
      case Hazard::kTensorFenceBefore:
        return {&kFenceBefore, "no tcgen05.fence::before_thread_sync follows the earlier one"};
      case Hazard::kTensorFenceAfter:
        return {&kFenceAfter, "no tcgen05.fence::after_thread_sync follows the wait between them"};
      case Hazard::kNonCoherent:
        return {later_.writes() ? &kWriteAfterLoad : &kStaleLoad,
                "a non-coherent load needs memory that nothing writes during its launch"};
      case Hazard::kNotPipelined:
        return {!earlier_.writes() || earlier_.inst->traits.role == later_.inst->traits.role
                    ? &kTensorInOrder
                    : &kTensorWait,
                "they are not a pair that runs in the order of issue, and no wait for a "
                "tcgen05.commit lies between them"};
      default:
        return Race();
    }
  }

 private:
  // Hardware gives wrong results when the async proxy misses an ordinary store to shared memory.
  const Rule& ProxyRule() const {
    const bool stored = earlier_.writes() && !earlier_.async() &&
                        !earlier_.Is(Role::kTensorAlloc) && !earlier_.Is(Role::kMBarrier);
    return stored && now_.space == Space::kShared ? kProxyFence : kProxyFenceOmitted;
  }

  std::pair<const Rule*, const char*> Race() const {
    const bool same_warp = earlier_.issuer == later_.issuer;
    const bool issued =
        same_warp || now_.execution().executed.Has({earlier_.issuer, earlier_.epoch.time});
    if (issued && earlier_.strand == Strand::kTensorLoad &&
        earlier_.block->grid->facts.UsesResultFirst(*earlier_.inst)) {
      return {&kTensorWaitOmitted,
              "no tcgen05.wait::ld completes the earlier one, and the use of its result orders no "
              "memory access"};
    }
    if (earlier_.Is(Role::kTensorFree) || later_.Is(Role::kTensorFree)) {
      const Record& access = earlier_.Is(Role::kTensorFree) ? later_ : earlier_;
      const bool by_peer = earlier_.block != later_.block && access.strand != Strand::kTensor;
      return {by_peer ? &kFreeUnderPeer : &kFreeUnderAccess,
              "the access is not known to be complete before the free"};
    }
    if (earlier_.Is(Role::kTensorAlloc) || later_.Is(Role::kTensorAlloc))
      return {&kAddressRace, "no barrier lies between them"};
    if (now_.space == Space::kTensor) return TensorRace(same_warp, issued);
    if (earlier_.element && later_.element)
      return {ScopesMeet(earlier_, later_) ? &kMixedSize : &kNarrowScope, nullptr};
    return {&kChain, nullptr};
  }

  std::pair<const Rule*, const char*> TensorRace(bool same_warp, bool issued) const {
    if (!issued) return {&kNoEdge, "no barrier or mbarrier orders them"};
    const bool omitted =
        same_warp && later_.strand == Strand::kTensorStore && earlier_.strand != Strand::kTensor;
    return {omitted ? &kTensorWaitOmitted : &kTensorWait,
            earlier_.strand == Strand::kTensorLoad
                ? "no tcgen05.wait::ld completes the earlier one first"
            : earlier_.strand == Strand::kTensorStore
                ? "no tcgen05.wait::st completes the earlier one first"
                : "no wait for a tcgen05.commit completes the earlier one first"};
  }

  const Conflict& conflict_;
  const Record &earlier_, &later_;
  const Current& now_;
};

std::string_view Verb(const Record& record) {
  if (record.Is(Role::kTensorFree)) return "frees";
  return record.updates() ? "updates" : record.writes() ? "writes" : "reads";
}

std::string NameLaunches(const Record& earlier, const Record& later) {
  const Grid &first = *earlier.block->grid, &second = *later.block->grid;
  if (&first == &second) return "";
  return Str("they are of different launches (", second.facts.kernel.name(), " and ",
             first.facts.kernel.name(), "), and ");
}

}  // namespace

Explanation ExplainChain(World& world, const Record& earlier, Mask lanes, const Current& now,
                         int lane) {
  const Record& later = now.record;
  const int earlier_lane = EventOf(earlier, lanes).lane;
  const Chain chain = world.edges.Trace(earlier, earlier_lane, later, lane);
  if (chain.arrives) {
    Explanation explanation = ExplainDefect(chain);
    if (chain.last)
      explanation.why = Str("edges lead from the earlier one to ", NameEnd(world, *chain.last),
                            "; then ", explanation.why);
    return explanation;
  }
  const Grid& grid = *later.block->grid;
  if (earlier.block->grid != later.block->grid && !chain.last) {
    if (!grid.dependent && !earlier.block->grid->dependent)
      return {&kNoLaunchOrder, "no stream, event or flag orders them"};
    return {&kNoGridWait, "the dependent one may start early: no griddepcontrol.wait orders them"};
  }
  const bool same_warp = earlier.issuer == later.issuer;
  const bool complete = now.execution().executed.Has(earlier.epoch);
  if (earlier.async() && !complete)
    return {&kUnfinished, "the earlier one is asynchronous, and not known to be complete"};
  if (now.op && same_warp && !earlier.async() && earlier.epoch.time > later.epoch.time) {
    return {&kUnfinished,
            "this one is asynchronous and was issued first, and nothing waits for it in between"};
  }
  if (same_warp && earlier_lane != lane && !earlier.async())
    return {&kSameWarp, "they are different lanes of a warp, and no bar.warp.sync orders them"};
  if (!chain.known) return {&kNoEdge, "no barrier, and no release and acquire, orders them"};
  const char* thread = now.op ? "the thread that issued this one" : "this thread";
  if (chain.last) {
    const bool in_warp = chain.last->block == later.block && chain.last->warp == later.warp;
    return {in_warp && !now.op ? &kSameWarp : &kNoEdge,
            Str("edges lead from the earlier one as far as ", NameEnd(world, *chain.last),
                ", and none from there to ", thread)};
  }
  std::string why =
      "no edge leaves the earlier one: its thread has since passed no barrier and released nothing";
  if (chain.latest_wait)
    why += Str(", and so the wait at ", Where(*chain.latest_wait->inst), " in ", thread,
               " does not cover it");
  return {&kNoEdge, why};
}

void Report(World& world, const Conflict& conflict, const Current& now) {
  const Record &earlier = conflict.earlier, &later = now.record;
  auto [rule, reason] = Diagnosis(conflict, now).Make();
  if (!world.Fresh(*rule, *later.inst)) return;
  if (rule->is_note()) {
    // Threads and addresses are left out, so that every schedule gives the same note.
    world.machine.notes.insert(Str(Where(*later.inst), ": ", later.inst->origin->opcode,
                                   " conflicts with ", earlier.inst->origin->opcode, " at ",
                                   Where(*earlier.inst), ": ", reason, Excuse(*rule->idiom), " [",
                                   rule->name, "]"));
    return;
  }
  std::string why = reason ? reason : "";
  if (rule == &kChain) {
    Explanation explanation =
        ExplainChain(world, earlier, conflict.earlier_lanes, now, conflict.lane);
    rule = explanation.rule;
    why = std::move(explanation.why);
  } else if (rule == &kMixedSize) {
    why = Str("accesses of ", later.element, " and ", earlier.element, " bytes do not synchronize");
  } else if (rule == &kNarrowScope) {
    why = Str("their scopes are ", ScopeName(later.order.scope), " and ",
              ScopeName(earlier.order.scope), ", and both must be at least ",
              ScopeName(Distance(*earlier.block, *later.block)));
  }
  Event at = EventOf(later, Bit(conflict.lane));
  at.lane = conflict.lane;
  world.Report(*rule, at,
               Str(world.Name(at), " ", Verb(later), " ", Describe(conflict.ref), ", which ",
                   world.Cite(EventOf(earlier, conflict.earlier_lanes)), " ", Verb(earlier), ": ",
                   NameLaunches(earlier, later), why));
}

}  // namespace sim::race
