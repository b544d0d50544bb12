// The policy: what production kernels do although the PTX ISA does not allow it.
//
// No idiom is hidden. Each is reported under its rule with the grade given here, and every other
// breach of the ISA has its rule's own severity.
#pragma once

#include "base/base.h"

namespace sim {

struct Idiom {
  enum Grade : uint8_t {
    kWarning,  // A finding. The cure is cheap, or hardware need not keep forgiving it.
    kNote,     // A line of the report's notes. Ordinary CUDA C++ is written this way.
  };
  const char* rule;
  Grade grade;
  const char* shipped_by;
};

// What follows the message.
inline std::string Excuse(const Idiom& idiom) {
  return Str(" (outside the ISA, but in use: ", idiom.shipped_by, ")");
}

namespace idiom {
using enum Idiom::Grade;

// Threads in no order store one value with one kind of instruction.
inline constexpr Idiom kOneValueOneStore{"data-race", kNote,
                                         "flags that every thread sets, and CUTLASS's TMA stores"};
// The same, with stores of different kinds.
inline constexpr Idiom kOneValue{"data-race", kWarning, "kernels that clear a buffer twice"};
// A thread writes and exits, and the others read after a barrier that waited for that exit.
inline constexpr Idiom kExitBeforeBarrier{"data-race", kNote,
                                          "kernels whose spare threads return early"};
// A barrier lies between a fence.sc and the flag, and the other side has no fence.sc.
inline constexpr Idiom kRelayedFence{
    "data-race", kNote, "__threadfence() and __syncthreads() before one thread's atomic"};
// ldmatrix, stmatrix or a tcgen05.alloc takes the place of bar.warp.sync.
inline constexpr Idiom kConvergedWarp{"data-race", kNote, "warp-level matrix code"};
// Shared memory passes to asynchronous work, or from a finished asynchronous read, through an
// arrival that is relaxed or has the default .cta scope between CTAs.
inline constexpr Idiom kUnscopedArrival{"narrow-scope", kNote, "CUTLASS's cluster pipelines"};
// A word is written as one element and read as a vector, or the reverse.
inline constexpr Idiom kPackedElements{"mixed-size", kNote,
                                       "words that pack a flag with their data"};
// Atomics of different sizes update the same bytes.
inline constexpr Idiom kMixedSizeAtomics{"mixed-size", kNote,
                                         "narrow atomics made of a 32-bit compare-and-swap"};
// A bulk reduction is in no order with an ordinary atomic or a strong load.
inline constexpr Idiom kBulkReductionBesideAtomics{"data-race", kNote,
                                                   "split-K epilogues that mix the two"};
// Two stores to a flag, one of them a release, are in no order.
inline constexpr Idiom kUnorderedFlagStores{"lost-signal", kWarning,
                                            "flags that their reader clears"};
// Memory is written after an ld.global.nc of it, in the same launch.
inline constexpr Idiom kWriteAfterNonCoherentLoad{"non-coherent-load", kWarning,
                                                  "in-place kernels with __restrict__ pointers"};

// No fence.proxy.async after reads, cp.async or mbarrier.init, or in global memory.
inline constexpr Idiom kNoProxyFence{"proxy-fence", kWarning, "Triton and CUTLASS"};
// No fence.proxy.alias between a multicast address and the ordinary one.
inline constexpr Idiom kNoAliasFence{"alias-fence", kWarning, "PyTorch and NCCL"};
// A tensor map is rewritten after a wait for a bulk group, which does not cover the last load.
inline constexpr Idiom kMapRewrittenUnderLoad{"data-race", kWarning,
                                              "CUTLASS's and DeepGEMM's grouped GEMMs"};
// A tensor map that changed between launches is not acquired.
inline constexpr Idiom kMapRewrittenBetweenLaunches{"proxy-fence", kWarning,
                                                    "hosts that copy maps to global memory"};

// The lanes of a warp reach an .aligned barrier through different instructions.
inline constexpr Idiom kBarrierInBothBranches{"divergent-barrier", kWarning,
                                              "CUDA C++ since sm_70"};
// No thread waits for some phase of an mbarrier.
inline constexpr Idiom kUnwaitedPhase{"mbarrier-missed-phase", kWarning,
                                      "pipelines that wait for the last stage alone"};
// A kernel that frees a pair's tensor memory leaves a remote arrival that nothing waits for. It is
// still an error in a schedule where the target has exited.
inline constexpr Idiom kPairLeavesArrival{"exited-cta", kWarning, "tirx-kernels' persistent GEMM"};
// A CTA exits with no wait for its bulk store.
inline constexpr Idiom kExitUnderBulkStore{"exited-cta", kWarning,
                                           "epilogues that end in a TMA store"};

// The result of an fp8 wgmma is added at once, and ptxas inserts the wait.
inline constexpr Idiom kUnawaitedPartialSum{"wgmma-wait", kWarning,
                                            "Triton's max_num_imprecise_acc"};
// tcgen05.ld and .st name lanes 0-31 in every warp, and the hardware supplies the warp's quarter.
inline constexpr Idiom kImpliedTmemQuarter{"tmem-lane", kWarning, "TVM's tile primitives"};
// No tcgen05.fence around a barrier or an mbarrier.
inline constexpr Idiom kNoTensorFence{"tcgen05-fence", kWarning, "Triton and tirx-kernels"};
// The use of a tcgen05.ld's result, or a later tcgen05.st of its warp, stands in for a wait.
inline constexpr Idiom kNoTensorWait{"tcgen05-wait", kWarning, "tirx-kernels"};
// tcgen05 work overwrites what the work before it reads, or follows work of its own kind, although
// the two are not one of the pipelined pairs.
inline constexpr Idiom kTensorWorkInOrder{"tcgen05-wait", kWarning,
                                          "block-scaled GEMMs and attention kernels"};
// A CTA of a pair frees after its own loads and stores, in no order with those of its peer.
inline constexpr Idiom kPairFreesApart{"tmem-free-under-access", kWarning, "FlashMLA"};
// A pair allocates before anything shows that both CTAs have started.
inline constexpr Idiom kPairAllocAtStart{"tmem-address-race", kWarning, "TVM's own pair kernels"};

}  // namespace idiom
}  // namespace sim
