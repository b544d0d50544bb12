// What the instructions that start asynchronous work have in common.
#pragma once

#include <optional>
#include <vector>

#include "core/decoder.h"
#include "core/machine.h"
#include "core/numeric.h"

namespace sim {

// The handler of an instruction for which each thread starts an `Op` of its own.
template <class Op>
void IssuePerLane(Warp& warp, const Inst& inst, Mask lanes) {
  for (int lane : Lanes(lanes)) Defer(std::make_unique<Op>(warp, lane, inst));
}

constexpr Order kReleaseToCluster{Sem::kRelease, Scope::kCluster};

// The ranks that a multicast mask names. Faults if the cluster lacks one, or if there are none.
Lanes MulticastRanks(const Agent& agent, uint64_t mask);

// `ref`'s mbarrier in the CTA of rank `rank`.
Ref MBarrierIn(const Agent& agent, const Ref& ref, uint32_t rank);

// Takes `.L2::cache_hint`'s operand, which changes nothing here, if the modifier is present.
void TakeCachePolicy(Decoder& d);

// Takes `.b8x16` and its source format, if present. Returns the bits of a source element.
unsigned TakeSourceFormat(Decoder& d);

ReduceOp TakeReduceOp(Decoder& d);

// Faults unless `size` is a multiple of `unit`.
void RequireMultiple(const Agent& agent, uint64_t size, uint32_t unit);

// How a copy combines with what its destination holds.
struct Reduction {
  ReduceOp op;
  Type type;
  bool flush = false;  // Of f32 subnormals.
};

// Declares the access, then writes or reduces `size` bytes into `to`.
void Deposit(const Agent& agent, const Ref& to, const uint8_t* from, uint64_t size,
             const std::optional<Reduction>& reduction, Order order);

// The order of a bulk copy's writes.
Order BulkOrder(bool reduces);

// The CTAs that receive a copy into shared memory, and the mbarriers that count its bytes.
class Receivers {
 public:
  // `mask` is that of a multicast. With `pair`, the mbarrier may be in the receiver's peer.
  Receivers(const Agent& agent, Cta& destination, const Ref& barrier, std::optional<uint64_t> mask,
            bool pair = false);
  void Signal(const Agent& agent, uint32_t bytes) const;

  std::vector<Cta*> ctas;

 private:
  std::vector<Ref> barriers_;
};

}  // namespace sim
