// What a decoder says about its instruction, for everything that comes after decoding.
#pragma once

#include <cstdint>

namespace sim {

enum class Role : uint8_t {
  kOther,
  kMove,     // Copies, packs or unpacks registers.
  kSelect,   // selp: the result, two choices and a predicate.
  kCompare,  // setp: two results and two sources. See `Traits::outcomes`.
  kBranch,   // bra. `Inst::mode` indexes `Kernel::targets`, as for any other jump.
  kExit,
  kSleep,
  kReadClock,
  kActiveMask,
  kElect,
  kSetRegisters,  // setmaxnreg.
  kCancel,        // clusterlaunchcontrol.try_cancel.
  kGridWait,      // griddepcontrol.wait.
  kGridTrigger,   // griddepcontrol.launch_dependents.
  kCarry,         // Arithmetic that reads or writes the carry flag.
  kLoad,          // ld: the elements, then the address.
  kStore,         // st: the address, then the elements.
  kAtomic,        // atom and red.
  kFence,         // fence and membar.
  kBarrier,       // Of a CTA or a cluster.
  kMBarrier,      // Any mbarrier instruction.
  kTensorAlloc,
  kTensorFree,
  kTensorRelinquish,
  kTensorMma,
  kTensorCopy,
  kTensorRowCopy,  // tcgen05.cp.4x256b.
  kTensorShift,
  kHost,  // Not an instruction: see runtime/host_work.h.
};

// How asynchronous work is found to have completed.
enum class AsyncKind : uint8_t {
  kNone,
  kCopy,       // cp.async. Joins the issuing thread's next cp.async.commit_group.
  kBulkGroup,  // A bulk copy that joins the issuing thread's next cp.async.bulk.commit_group.
  kWgmma,      // Joins the issuing warp's next wgmma.commit_group.
  kMBarrier,   // Anything that signals an mbarrier when it finishes, in no order.
  kTensor,     // tcgen05 mma, cp, shift and commit.
};

// How two values can stand to each other. A comparison is the set of outcomes that make it true.
enum Outcome : uint8_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

// What an atomic does to one integer. From `kIntegerAdd` on, two of one kind commute.
enum class UpdateOp : uint8_t {
  kOther,
  kExchange,
  kCompareAndSwap,
  kIntegerAdd,
  kIncrement,  // Or, without `Traits::counts`, a decrement. Each has a kind for each bound.
  kMin,
  kMax,
  kAnd,
  kOr,
  kXor,
};

struct Traits {
  Role role = Role::kOther;
  AsyncKind async = AsyncKind::kNone;  // Of the work that it starts.
  bool collective = false;             // The lanes of a warp execute it together.
  bool polls = false;                  // It reads what another thread may change at any time.
  bool arrives = false;                // On a barrier or an mbarrier.
  bool waits = false;                  // For a barrier.
  bool shuffles = false;               // shfl. See program/shuffle.h.
  bool awaits_tensor_loads = false;    // tcgen05.wait::ld.
  bool counts = false;                 // An atomic add or inc.
  bool converts_halves = false;        // A cvt with an element in each half of its result.
  uint8_t outcomes = 0;                // Of an integer comparison that combines with nothing.
  uint8_t cta_group = 1;               // Of a tcgen05 instruction.
  UpdateOp update = UpdateOp::kOther;
  uint8_t truth_table = 0;  // Of logic on predicates a and b: bit 2a + b is the result.
};

// Whether a tcgen05 instruction runs after one that was issued before it (ISA 9.7.16.6.2).
// `same_mma` says that two MMAs have one accumulator, shape and kind.
constexpr bool ArePipelined(Role first, Role second, bool same_mma) {
  if (first == Role::kTensorMma)
    return second == Role::kTensorShift || (second == Role::kTensorMma && same_mma);
  if (first == Role::kTensorShift && second == Role::kTensorRowCopy) return true;
  return second == Role::kTensorMma &&
         (first == Role::kTensorCopy || first == Role::kTensorRowCopy ||
          first == Role::kTensorShift);
}

// Whether it blocks until other warps give up registers or tensor memory.
constexpr bool WaitsForResource(const Traits& traits) {
  return traits.role == Role::kSetRegisters || traits.role == Role::kTensorAlloc;
}

}  // namespace sim
