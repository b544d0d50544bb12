// The policy: what production kernels do although the PTX ISA does not allow it.
//
// No idiom is hidden. Each is reported under its rule with the grade given here, and every other
// breach of the ISA has its rule's own severity.
#pragma once

#include <cstdint>

namespace sim {

struct Idiom {
  enum Grade : uint8_t {
    kWarning,  // A finding. The cure is cheap, or hardware need not keep forgiving it.
    kNote,     // A line of the report's notes. Ordinary CUDA C++ is written this way.
  };
  // Whether `verify` may still say "proved" of a kernel that uses the idiom.
  enum Proof : uint8_t {
    kProofStands,
    kUnsearched,        // The idiom allows outcomes that the search does not try.
    kFailedOnHardware,  // The idiom has given wrong results on a GPU.
  };
  const char* rule;
  Grade grade;
  Proof proof;
  const char* shipped_by;
};

namespace idiom {
using enum Idiom::Grade;
using enum Idiom::Proof;

// Threads in no order store one value with one kind of instruction.
inline constexpr Idiom kOneValueOneStore{"data-race", kNote, kProofStands,
                                         "flags that every thread sets, and CUTLASS's TMA stores"};
// Threads in no order store one value with different kinds of instruction.
inline constexpr Idiom kOneValue{"data-race", kWarning, kUnsearched,
                                 "kernels that clear a buffer twice"};
// Threads store the result of one reduction, which each lane has rounded in its own way.
inline constexpr Idiom kOneReduction{"data-race", kNote, kUnsearched, "Triton's sums of products"};
// A load races, and no store depends on its value. It is volatile, or it decides only loads and
// shuffles whose results are dropped. Another value could still make such a load fault.
inline constexpr Idiom kUnusedValue{"data-race", kNote, kUnsearched,
                                    "Triton's threads that hold replicas of an element"};
// A thread writes and exits, and the others read after a barrier that waited for that exit.
inline constexpr Idiom kExitBeforeBarrier{"data-race", kNote, kProofStands,
                                          "kernels whose spare threads return early"};
// A barrier lies between a fence.sc and the flag, and the other side has no fence.sc.
inline constexpr Idiom kRelayedFence{
    "data-race", kNote, kProofStands,
    "__threadfence() and __syncthreads() before one thread's atomic"};
// ldmatrix, stmatrix or a tcgen05.alloc takes the place of bar.warp.sync.
inline constexpr Idiom kConvergedWarp{"data-race", kNote, kProofStands, "warp-level matrix code"};
// Shared memory passes to asynchronous work, or from a finished asynchronous read, through an
// arrival that is relaxed or has the default .cta scope between CTAs.
inline constexpr Idiom kUnscopedArrival{"narrow-scope", kNote, kProofStands,
                                        "CUTLASS's cluster pipelines"};
// A word is written as one element and read as a vector, or the reverse.
inline constexpr Idiom kPackedElements{"mixed-size", kNote, kProofStands,
                                       "words that pack a flag with their data"};
// Atomics of different sizes update the same bytes.
inline constexpr Idiom kMixedSizeAtomics{"mixed-size", kNote, kProofStands,
                                         "narrow atomics made of a 32-bit compare-and-swap"};
// A bulk reduction is in no order with a poll, or with an atomic whose result is not used.
inline constexpr Idiom kBulkReductionBesideAtomics{"data-race", kNote, kProofStands,
                                                   "split-K epilogues that mix the two"};
// Two stores to a flag, one of them a release, are in no order.
inline constexpr Idiom kUnorderedFlagStores{"lost-signal", kWarning, kProofStands,
                                            "flags that their reader clears"};
// A relaxed store and a relaxed red are in no order, and no thread waits for that location.
inline constexpr Idiom kResetBesideCount{"lost-signal", kWarning, kProofStands,
                                         "counters whose exact value does not matter"};
// Memory is written after an ld.global.nc of it, in the same launch.
inline constexpr Idiom kWriteAfterNonCoherentLoad{"non-coherent-load", kWarning, kUnsearched,
                                                  "in-place kernels with __restrict__ pointers"};

// Asynchronous work overwrites shared memory after ordinary loads of it, with no
// fence.proxy.async. DeepEP's kernels gave wrong results that way (deepseek-ai/DeepEP#621).
inline constexpr Idiom kRefillAfterLoads{"proxy-fence", kWarning, kFailedOnHardware,
                                         "Triton and CUTLASS"};
// No fence.proxy.async follows a cp.async, or an ordinary access to global memory.
inline constexpr Idiom kNoProxyFence{"proxy-fence", kWarning, kUnsearched, "Triton and CUTLASS"};
// No fence.proxy.async follows an mbarrier instruction or a tcgen05.alloc.
inline constexpr Idiom kNoProxyFenceAfterSetup{"proxy-fence", kWarning, kProofStands,
                                               "Triton and CUTLASS"};
// No fence.proxy.alias lies between a multicast address and the ordinary one.
inline constexpr Idiom kNoAliasFence{"alias-fence", kWarning, kProofStands, "PyTorch and NCCL"};
// A tensor map is rewritten after a wait for a bulk group, which does not cover the last load.
inline constexpr Idiom kMapRewrittenUnderLoad{"data-race", kWarning, kUnsearched,
                                              "CUTLASS's and DeepGEMM's grouped GEMMs"};
// A tensor map that changed between launches is not acquired.
inline constexpr Idiom kMapRewrittenBetweenLaunches{"proxy-fence", kWarning, kUnsearched,
                                                    "hosts that copy maps to global memory"};

// The lanes of a warp reach an .aligned barrier through different instructions.
inline constexpr Idiom kBarrierInBothBranches{"divergent-barrier", kWarning, kProofStands,
                                              "CUDA C++ since sm_70"};
// The warps of a warpgroup give setmaxnreg different counts.
inline constexpr Idiom kRegistersByWarp{"setmaxnreg", kWarning, kProofStands,
                                        "attention kernels whose spare warps take fewer"};
// No thread waits for some phase of an mbarrier.
inline constexpr Idiom kUnwaitedPhase{"mbarrier-missed-phase", kWarning, kProofStands,
                                      "pipelines that wait for the last stage alone"};
// A CTA arrives on its peer's mbarrier and then frees the pair's tensor memory, and nothing waits
// for the arrival. It is still an error in a schedule where the peer has exited.
inline constexpr Idiom kPairLeavesArrival{"exited-cta", kWarning, kUnsearched,
                                          "tirx-kernels' persistent GEMM"};
// A CTA exits with no wait for its bulk store.
inline constexpr Idiom kExitUnderBulkStore{"exited-cta", kWarning, kUnsearched,
                                           "epilogues that end in a TMA store"};

// The result of an fp8 wgmma is added at once, and ptxas inserts the wait.
inline constexpr Idiom kUnawaitedPartialSum{"wgmma-wait", kWarning, kUnsearched,
                                            "Triton's max_num_imprecise_acc"};
// tcgen05.ld and .st name lanes 0-31 in every warp, and the hardware supplies the warp's quarter.
inline constexpr Idiom kImpliedTmemQuarter{"tmem-lane", kWarning, kProofStands,
                                           "TVM's tile primitives"};
// tcgen05.commit has no state space, and is given a shared address in place of a generic one.
inline constexpr Idiom kSharedAddressAsGeneric{"address-space", kNote, kProofStands, "Triton 3.6"};
// No tcgen05.fence lies around a barrier or an mbarrier.
inline constexpr Idiom kNoTensorFence{"tcgen05-fence", kWarning, kProofStands,
                                      "Triton and tirx-kernels"};
// The use of a tcgen05.ld's result, or a later tcgen05.st of its warp, stands in for a wait.
inline constexpr Idiom kNoTensorWait{"tcgen05-wait", kWarning, kUnsearched, "tirx-kernels"};
// tcgen05 work overwrites what the work before it reads, or follows work of its own kind, although
// the two are not one of the pipelined pairs.
inline constexpr Idiom kTensorWorkInOrder{"tcgen05-wait", kWarning, kUnsearched,
                                          "block-scaled GEMMs and attention kernels"};
// A CTA of a pair frees after its own loads and stores, in no order with those of its peer.
inline constexpr Idiom kPairFreesApart{"tmem-free-under-access", kWarning, kUnsearched, "FlashMLA"};
// A pair allocates before anything shows that both CTAs have started.
inline constexpr Idiom kPairAllocAtStart{"tmem-address-race", kWarning, kProofStands,
                                         "TVM's own pair kernels"};

}  // namespace idiom
}  // namespace sim
