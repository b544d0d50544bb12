// What the copy and matrix instructions have in common as they decode and issue.
#pragma once

#include <optional>
#include <vector>

#include "base/numeric.h"
#include "machine/machine.h"
#include "program/decoder.h"

namespace sim {

// Makes each thread that executes the instruction start an `Op` of its own.
template <class Op>
void IssuePerLane(Decoder& d, AsyncKind kind) {
  d.inst.traits.async = kind;
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    for (int lane : Lanes(lanes)) Defer(std::make_unique<Op>(warp, lane, inst));
  };
}

template <AsyncKind kKind>
void DecodeCommitGroup(Decoder& d) {
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    CommitGroup(warp, inst, lanes, kKind);
  };
}

// Takes the operand of a wait_group.
uint32_t TakeGroupsToKeep(Decoder& d);

template <AsyncKind kKind>
void DecodeWaitGroup(Decoder& d) {
  d.Attach(kKind == AsyncKind::kBulkGroup && d.Accept("read"));
  d.inst.mode = TakeGroupsToKeep(d);
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    WaitGroup(warp, inst, lanes, kKind, inst.mode, inst.Attached<bool>());
  };
}

// For the instructions that a whole warp executes together. Returns true once all 32 lanes have
// come, and faults with `rule` if some never can.
bool WholeWarp(Warp& warp, const Inst& inst, Mask lanes, const char* rule = "partial-warp");

constexpr Order kReleaseToCluster{Sem::kRelease, Scope::kCluster};

// The ranks that a multicast mask names. Faults if the cluster lacks one, or if there are none.
Lanes MulticastRanks(const Agent& agent, uint64_t mask);

// `ref`'s mbarrier in the CTA of rank `rank`.
Ref MBarrierIn(const Agent& agent, const Ref& ref, uint32_t rank);

// Takes `.b8x16` and its source format, if present. Returns the bits of a source element.
unsigned TakeSourceFormat(Decoder& d);

// Takes the destination's `.shared::cta` or `.shared::cluster` into `inst.space`.
void TakeSharedSpace(Decoder& d);

// Takes the operands that `Receivers` reads. Returns whether the copy is a multicast.
bool TakeReceivers(Decoder& d);

ReduceOp TakeReduceOp(Decoder& d);

// Faults unless `ref` is in `required`, which is global or shared memory.
void RequireSpace(const Agent& agent, const Ref& ref, Space required);

// `Resolve` in the instruction's space, for an address that must turn out to be in `required`.
Ref ResolveIn(const Agent& agent, Space required, uint64_t address, uint64_t size, uint32_t align);

// Faults unless `size` is a multiple of `unit`.
void RequireMultiple(const Agent& agent, uint64_t size, uint32_t unit);

// How a copy combines with what its destination holds.
struct Reduction {
  ReduceOp op;
  Type type;
  bool flush = false;  // Of f32 subnormals.

  // Whether the ISA has this operation for this type.
  bool IsValid() const;
};

// Writes or reduces `size` bytes into `to`.
void Deposit(const Agent& agent, const Ref& to, const uint8_t* from, uint64_t size,
             const std::optional<Reduction>& reduction, Order order);

// The order of a bulk copy's writes.
Order BulkOrder(bool reduces);

// The CTAs that receive a copy into shared memory, and the mbarriers that count its bytes.
class Receivers {
 public:
  // Operand `barrier` is the mbarrier, and the next is the mask of a multicast. With `pair`, the
  // mbarrier may be in the receiver's peer.
  Receivers(const Agent& agent, Cta& destination, size_t barrier, bool multicast,
            bool pair = false);
  // The operation has a part for each of `ctas`.
  Mask parts() const { return LowBits(ctas.size()); }
  void Signal(const Agent& agent, int part, uint32_t bytes) const;

  std::vector<Cta*> ctas;

 private:
  std::vector<Ref> barriers_;
};

}  // namespace sim
