// Names the edge that two conflicting accesses lack, and how to add it.
#include "analysis/race/idioms.h"
#include "analysis/race/ordering.h"

namespace sim::race {
namespace {

constexpr Severity kError = Severity::kError, kWarning = Severity::kWarning;

constexpr Rule kNoEdge{"data-race", kError,
                       "Put a barrier between them, or a release that the other side acquires."};
constexpr Rule kSameWarp{"data-race", kError, "Put T.cuda.warp_sync() between them."};
constexpr Rule kNoRelease{
    "data-race", kError,
    "Signal with release semantics, or put a release fence before the signal."};
constexpr Rule kNoAcquire{"data-race", kError,
                          "Wait with acquire semantics, or put an acquire fence after the wait."};
constexpr Rule kUnfinished{
    "data-race", kError,
    "Wait for the asynchronous work, on its mbarrier or its group, and then synchronize."};
constexpr Rule kSameValue{"data-race", kWarning, "Let one thread write, or order the two writes."};
constexpr Rule kNarrowScope{"narrow-scope", kError,
                            "Give the signal and the wait a scope that includes both threads."};
constexpr Rule kMixedSize{"mixed-size", kError, "Access a flag with one size everywhere."};
constexpr const char* kProxyFix =
    "Put fence.proxy.async after the ordinary accesses, before the barrier that hands them over.";
constexpr Rule kProxyFence{"proxy-fence", kError, kProxyFix};
constexpr Rule kProxyFenceAdvised{"proxy-fence", kWarning, kProxyFix};
constexpr Rule kAliasFence{"alias-fence", kWarning, "Put fence.proxy.alias between them."};
constexpr Rule kFenceBefore{"tcgen05-fence", kWarning,
                            "Put tcgen05.fence::before_thread_sync before the barrier or arrival."};
constexpr Rule kFenceAfter{"tcgen05-fence", kWarning,
                           "Put tcgen05.fence::after_thread_sync after the barrier or wait."};
constexpr const char* kWaitFix =
    "Complete the earlier access first: tcgen05.wait::ld, wait::st, or a commit that is waited "
    "for.";
constexpr Rule kTensorWait{"tcgen05-wait", kError, kWaitFix};
constexpr Rule kTensorWaitAdvised{"tcgen05-wait", kWarning, kWaitFix};
constexpr Rule kFreeUnderAccess{
    "tmem-free-under-access", kError,
    "Let every warp of the CTA or pair wait for its accesses and pass a barrier before dealloc."};
constexpr Rule kAddressRace{
    "tmem-address-race", kError,
    "Put a barrier between tcgen05.alloc and other warps' use of its word."};
constexpr const char* kNonCoherentFix =
    "Use a coherent load: drop .nc, or the __restrict__ that lets the compiler choose it.";
constexpr Rule kStaleLoad{"non-coherent-load", kError, kNonCoherentFix};
constexpr Rule kWriteAfterLoad{"non-coherent-load", kWarning, kNonCoherentFix};
constexpr const char* kLostSignalFix =
    "Order the reset before the peer can signal, or count upwards and never reset.";
constexpr Rule kLostCount{"lost-signal", kError, kLostSignalFix};
constexpr Rule kLostStore{"lost-signal", kWarning, kLostSignalFix};
constexpr Rule kOvertaken{"overtaken-wait", kWarning,
                          "Wait for at least the value, or let the writer wait for the waiter."};

struct Diagnosis {
  const Rule& rule;
  // Empty until `explain` is set, because most diagnoses repeat one already reported.
  std::string why;
};

class Explainer {
 public:
  Explainer(const Conflict& conflict, const Current& now, bool explain)
      : conflict_(conflict),
        earlier_(conflict.earlier),
        later_(now.record),
        now_(now),
        explain_(explain) {}

  Diagnosis Diagnose() const {
    switch (conflict_.hazard) {
      case Hazard::kUnordered:
        return Race();
      case Hazard::kProxyFence:
        return Because(ProxyRule(), "no fence.proxy.async lies between the two proxies");
      case Hazard::kAliasFence:
        return Because(
            kAliasFence,
            "no fence.proxy.alias lies between the multicast address and the ordinary one");
      case Hazard::kTensorFenceBefore:
        return Because(kFenceBefore,
                       "no tcgen05.fence::before_thread_sync follows the earlier one");
      case Hazard::kTensorFenceAfter:
        return Because(kFenceAfter,
                       "no tcgen05.fence::after_thread_sync follows the wait between them");
      case Hazard::kNonCoherent:
        return Because(later_.writes() ? kWriteAfterLoad : kStaleLoad,
                       "a non-coherent load needs memory that nothing writes during its launch");
      case Hazard::kLostSignal:
        return Because(earlier_.updates() || later_.updates() ? kLostCount : kLostStore,
                       "nothing orders them, so the store can erase the signal");
      case Hazard::kOvertaken:
        break;
    }
    return Because(kOvertaken, "that loop waits for one value, which can be gone before it looks");
  }

 private:
  template <class... Parts>
  Diagnosis Because(const Rule& rule, const Parts&... parts) const {
    return {rule, explain_ ? Str(parts...) : ""};
  }

  // Hardware gives wrong results when the async proxy misses an ordinary store to shared memory.
  // Production kernels omit the fence in the other cases.
  const Rule& ProxyRule() const {
    bool stored = earlier_.writes() && !earlier_.async() && !earlier_.Is(Role::kTensorAlloc);
    return stored && now_.space == Space::kShared ? kProxyFence : kProxyFenceAdvised;
  }

  Diagnosis Race() const {
    if (conflict_.same_value)
      return Because(kSameValue, "nothing orders them, but both write the same value");
    bool same_warp = earlier_.issuer == later_.issuer;
    bool issued = same_warp || now_.flow->executed.Has({earlier_.issuer, earlier_.stamp.time});
    if (issued && ResultUsedFirst()) {
      return Because(kTensorWaitAdvised,
                     "no tcgen05.wait::ld completes the earlier one, and the use of its result "
                     "orders no memory access");
    }
    if (earlier_.Is(Role::kTensorFree) || later_.Is(Role::kTensorFree)) {
      return Because(kFreeUnderAccess, "the access is not known to be complete before the free");
    }
    if (earlier_.Is(Role::kTensorAlloc) || later_.Is(Role::kTensorAlloc)) {
      return Because(kAddressRace, "no barrier lies between them");
    }
    Scope distance = Distance(*earlier_.block, *later_.block);
    if (earlier_.strong() && later_.strong()) {
      if (!ScopesMeet(earlier_, later_)) {
        return Because(kNarrowScope, "their scopes are ", ScopeName(later_.order.scope), " and ",
                       ScopeName(earlier_.order.scope), ", and both must be at least ",
                       ScopeName(distance));
      }
      return Because(kMixedSize, "accesses of ", later_.element, " and ", earlier_.element,
                     " bytes do not synchronize");
    }
    bool executed = now_.flow->executed.Has(earlier_.stamp);
    if (now_.space == Space::kTensor) return TensorRace(same_warp, issued);
    if (earlier_.async() && !executed) {
      return Because(kUnfinished, "the earlier one is asynchronous, and not known to be complete");
    }
    if (same_warp)
      return Because(kSameWarp, "they are different lanes of a warp, and nothing orders them");
    if (executed) return WeakChain(distance);
    return Because(kNoEdge, "no barrier, and no release and acquire, orders them");
  }

  // Production kernels count on the use of a load's registers to complete it.
  bool ResultUsedFirst() const {
    if (earlier_.strand != Strand::kTensorLoad) return false;
    Grid& grid = *earlier_.block->grid;
    auto [answer, fresh] = grid.uses_result_first.try_emplace(earlier_.inst);
    if (fresh) answer->second = UsesResultFirst(grid.kernel, *earlier_.inst);
    return answer->second;
  }

  Diagnosis TensorRace(bool same_warp, bool issued) const {
    if (!issued) return Because(kNoEdge, "no barrier or mbarrier orders them");
    // They also count on a store's following its own warp's loads and stores.
    bool advised =
        same_warp && later_.strand == Strand::kTensorStore && earlier_.strand != Strand::kTensor;
    return Because(advised ? kTensorWaitAdvised : kTensorWait, "no ",
                   earlier_.strand == Strand::kTensorLoad    ? "tcgen05.wait::ld"
                   : earlier_.strand == Strand::kTensorStore ? "tcgen05.wait::st"
                                                             : "wait for a tcgen05.commit",
                   " completes the earlier one first");
  }

  // Signals lead from one access to the other, but do not synchronize.
  Diagnosis WeakChain(Scope distance) const {
    const CtaState& cta = now_.warp->cta;
    for (const auto& warp : cta.warps) {
      for (Scope needed : kScopes) {
        if (!(warp->seen[needed].known.Lanes(earlier_.stamp) & Bit(conflict_.earlier_lane)))
          continue;
        const Inst& wait = *warp->seen_by;
        if (Acquires(wait.order.sem)) {
          return Because(kNarrowScope, "the wait at ", Where(wait), " acquires with scope ",
                         ScopeName(wait.order.scope), ", and needs ", ScopeName(needed));
        }
        return Because(kNoAcquire, "the wait at ", Where(wait),
                       " sees the release, but no acquire of scope ", ScopeName(needed),
                       " follows it");
      }
    }
    if (const WeakLink& link = cta.weak_link; link.signal) {
      return Because(link.too_narrow ? kNarrowScope : kNoRelease, "the signal at ",
                     Where(*link.signal), " has no release of scope ", ScopeName(link.needed));
    }
    return Because(kNoEdge, "signals lead from one to the other, but no release of scope ",
                   ScopeName(distance), " covers the earlier one, or no acquire the later");
  }

  const Conflict& conflict_;
  const Record &earlier_, &later_;
  const Current& now_;
  bool explain_;
};

Mark MarkOf(const Record& record, int lane) {
  return {record.stamp, record.block, record.inst, record.warp, lane};
}

std::string_view Verb(const Record& record) {
  if (record.Is(Role::kTensorFree)) return "frees";
  return record.updates() ? "updates" : record.writes() ? "writes" : "reads";
}

}  // namespace

void Report(World& world, const Conflict& conflict, const Current& now) {
  const Record& later = now.record;
  if (!world.Fresh(Explainer(conflict, now, false).Diagnose().rule, *later.inst)) return;
  auto [rule, why] = Explainer(conflict, now, true).Diagnose();
  world.Report(
      rule, *later.inst,
      Str(world.Name(MarkOf(later, conflict.lane)), " ", Verb(later), " ", Describe(conflict.ref),
          ", which ", world.Cite(MarkOf(conflict.earlier, conflict.earlier_lane)), " ",
          Verb(conflict.earlier), ": ", why));
}

}  // namespace sim::race
