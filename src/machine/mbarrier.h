// The mbarrier object, for every family that signals one.
#pragma once

#include "machine/memory.h"

namespace sim {

struct MBarrier {
  uint32_t expected = 0;
  int32_t pending = 0;
  int32_t tx = 0;
  uint64_t phase = 0;  // How many phases have completed.
  bool operator==(const MBarrier&) const = default;
};

// Checks that `address` is an aligned word of shared memory. The `Ref` may be kept until the
// cluster ends. For the same barrier in another CTA, resolve `MapShared(ref.address, rank)`.
Ref ResolveMBarrier(const Agent& agent, Space space, uint64_t address);

void MBarrierInit(const Agent& agent, const Ref& ref, uint32_t count);
void MBarrierInvalidate(const Agent& agent, const Ref& ref);
// Returns the barrier as it was before. `drop` also lowers the expected count of later phases.
MBarrier MBarrierArrive(const Agent& agent, const Ref& ref, uint32_t count, Order order,
                        bool drop = false);
void MBarrierExpectTx(const Agent& agent, const Ref& ref, uint32_t bytes);
void MBarrierCompleteTx(const Agent& agent, const Ref& ref, uint32_t bytes, Order order);
// Makes the current phase wait for one more arrival.
void MBarrierAddPending(const Agent& agent, const Ref& ref);
// Whether the phase of that parity has completed.
bool MBarrierTest(const Agent& agent, Mask lanes, const Ref& ref, uint32_t parity);
// What a failed test lacks. A barrier that is not initialized is all zeros.
std::string DescribeWait(const Ref& ref, const MBarrier& barrier, uint32_t parity);

}  // namespace sim
