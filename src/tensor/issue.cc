#include "tensor/issue.h"

namespace sim {

Lanes MulticastRanks(const Agent& agent, uint64_t mask) {
  size_t size = agent.warp.cta.cluster.ctas.size();
  if (mask == 0 || mask >> size) {
    Fail(agent, "multicast-mask",
         Str("the mask ", Hex{mask}, " must name some of the cluster's ", size,
             " CTAs, and no others"));
  }
  return Lanes(mask);
}

Ref MBarrierIn(const Agent& agent, const Ref& ref, uint32_t rank) {
  return ResolveMBarrier(agent, Space::kSharedCluster, MapShared(ref.address, rank));
}

void TakeCachePolicy(Decoder& d) {
  if (d.Accept("L2::cache_hint")) d.Src(Type::kB64);
}

unsigned TakeSourceFormat(Decoder& d) {
  if (!d.Accept("b8x16")) return 8;
  return d.ExpectOneOf({"b4x16_p64", "b6x16_p32"}) ? 6 : 4;
}

ReduceOp TakeReduceOp(Decoder& d) {
  return ReduceOp(d.ExpectOneOf({"add", "min", "max", "inc", "dec", "and", "or", "xor"}));
}

void RequireMultiple(const Agent& agent, uint64_t size, uint32_t unit) {
  if (size % unit == 0) return;
  Fail(agent, "misaligned-access", Str("the size, ", size, " bytes, is not a multiple of ", unit));
}

void Deposit(const Agent& agent, const Ref& to, const uint8_t* from, uint64_t size,
             const std::optional<Reduction>& reduction, Order order) {
  Touch(agent, to, size, reduction ? AccessKind::kReduce : AccessKind::kWrite, order);
  if (!reduction) {
    std::memcpy(to.data, from, size);
    return;
  }
  unsigned step = Bytes(reduction->type);
  for (uint64_t at = 0; at < size; at += step) {
    uint64_t old = 0, operand = 0;
    std::memcpy(&old, to.data + at, step);
    std::memcpy(&operand, from + at, step);
    uint64_t result = Reduce(reduction->op, reduction->type, old, operand, reduction->flush);
    std::memcpy(to.data + at, &result, step);
  }
}

Order BulkOrder(bool reduces) {
  return reduces ? Order{Sem::kRelaxed, Scope::kGpu, Proxy::kAsync} : Order{.proxy = Proxy::kAsync};
}

Receivers::Receivers(const Agent& agent, Cta& destination, const Ref& barrier,
                     std::optional<uint64_t> mask, bool pair) {
  uint32_t free_bit = pair ? 1 : 0;
  if (!mask && (destination.rank | free_bit) != (barrier.cta->rank | free_bit)) {
    Fail(agent, "mbarrier-space",
         Str("the data goes to ", Describe(destination), ", but the mbarrier is in ",
             Describe(*barrier.cta)),
         "Signal an mbarrier of the CTA that receives the data, or its peer's with cta_group::2.");
  }
  for (uint32_t rank : MulticastRanks(agent, mask.value_or(Bit(destination.rank)))) {
    ctas.push_back(destination.cluster.ctas[rank].get());
    barriers_.push_back(
        MBarrierIn(agent, barrier, (rank & ~free_bit) | (barrier.cta->rank & free_bit)));
  }
}

void Receivers::Signal(const Agent& agent, uint32_t bytes) const {
  for (const Ref& barrier : barriers_) MBarrierCompleteTx(agent, barrier, bytes, kReleaseToCluster);
}

}  // namespace sim
