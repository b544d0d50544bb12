#include "isa/issue.h"

namespace sim {

uint32_t TakeGroupsToKeep(Decoder& d) {
  int64_t keep = d.Immediate();
  if (keep < 0 || keep > INT32_MAX) d.Refuse(Str("it cannot leave ", keep, " groups pending"));
  return keep;
}

bool WholeWarp(Warp& warp, const Inst& inst, Mask lanes, const char* rule) {
  if (!warp.Converge(inst, lanes)) return false;
  if (lanes != kAllLanes) {
    Fail({warp, FirstLane(lanes), inst}, rule,
         Str("only lanes ", LaneList(lanes), " execute it, and it needs the whole warp"));
  }
  return true;
}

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

unsigned TakeSourceFormat(Decoder& d) {
  if (!d.Accept("b8x16")) return 8;
  return d.ExpectOneOf({"b4x16_p64", "b6x16_p32"}) ? 6 : 4;
}

void TakeSharedSpace(Decoder& d) {
  bool remote = d.ExpectOneOf({"shared::cluster", "shared::cta", "shared"}) == 0;
  d.inst.space = remote ? Space::kSharedCluster : Space::kShared;
}

bool TakeReceivers(Decoder& d) {
  d.Address();
  bool multicast = d.inst.space == Space::kSharedCluster && d.Accept("multicast::cluster");
  if (multicast) d.Src(Type::kB16);
  return multicast;
}

ReduceOp TakeReduceOp(Decoder& d) {
  return ReduceOp(d.ExpectOneOf({"add", "min", "max", "inc", "dec", "and", "or", "xor"}));
}

void RequireSpace(const Agent& agent, const Ref& ref, Space required) {
  if (ref.space != required) {
    const char* name = required == Space::kShared ? "shared" : "global";
    Fail(agent, "out-of-bounds", Str(Describe(ref), " is not in ", name, " memory"));
  }
}

Ref ResolveIn(const Agent& agent, Space required, uint64_t address, uint64_t size, uint32_t align) {
  Ref ref = Resolve(agent, agent.inst.space, address, size, align);
  RequireSpace(agent, ref, required);
  return ref;
}

void RequireMultiple(const Agent& agent, uint64_t size, uint32_t unit) {
  if (size % unit == 0) return;
  Fail(agent, "misaligned-access", Str("the size, ", size, " bytes, is not a multiple of ", unit));
}

bool Reduction::IsValid() const {
  bool integer = !IsFloat(type) && Bits(type) >= 32;
  switch (op) {
    case ReduceOp::kAdd:
      return integer || IsFloat(type);
    case ReduceOp::kMin:
    case ReduceOp::kMax:
      return integer || type == Type::kF16 || type == Type::kBF16;
    case ReduceOp::kInc:
    case ReduceOp::kDec:
      return type == Type::kU32;
    default:
      return integer;
  }
}

void Deposit(const Agent& agent, const Ref& to, const uint8_t* from, uint64_t size,
             const std::optional<Reduction>& reduction, Order order) {
  if (!reduction) return Write(agent, to, from, size, order);
  unsigned step = Bytes(reduction->type);
  // An H100 adds f64 here as it does for `red`, but keeps f32 subnormals whatever the ISA says.
  bool as_red = reduction->flush || reduction->type == Type::kF64;
  Update(agent, to, size, AccessKind::kReduce, order, [&](uint8_t* bytes) {
    for (uint64_t at = 0; at < size; at += step) {
      uint64_t old = 0, operand = 0;
      std::memcpy(&old, bytes + at, step);
      std::memcpy(&operand, from + at, step);
      uint64_t result = Reduce(reduction->op, reduction->type, old, operand, as_red);
      std::memcpy(bytes + at, &result, step);
    }
  });
}

Order BulkOrder(bool reduces) {
  return reduces ? Order{Sem::kRelaxed, Scope::kGpu, Proxy::kAsync} : Order{.proxy = Proxy::kAsync};
}

Receivers::Receivers(const Agent& agent, Cta& destination, size_t barrier_op, bool multicast,
                     bool pair) {
  const Warp& warp = agent.warp;
  const Operand* ops = &agent.inst.ops[barrier_op];
  Space space = agent.inst.space == Space::kGeneric ? Space::kGeneric : Space::kSharedCluster;
  Ref barrier = ResolveMBarrier(agent, space, warp.Address(ops[0], agent.lane));
  uint64_t mask = multicast ? warp.Get(ops[1], agent.lane) : Bit(destination.rank);
  uint32_t free_bit = pair ? 1 : 0;
  if (!multicast && (destination.rank | free_bit) != (barrier.cta->rank | free_bit)) {
    Fail(agent, "mbarrier-space/receiver",
         Str("the data goes to ", Describe(destination), ", but the mbarrier is in ",
             Describe(*barrier.cta)));
  }
  for (uint32_t rank : MulticastRanks(agent, mask)) {
    ctas.push_back(destination.cluster.ctas[rank].get());
    barriers_.push_back(
        MBarrierIn(agent, barrier, (rank & ~free_bit) | (barrier.cta->rank & free_bit)));
  }
}

void Receivers::Signal(const Agent& agent, int part, uint32_t bytes) const {
  MBarrierCompleteTx(agent, barriers_[part], bytes, kReleaseToCluster);
}

}  // namespace sim
