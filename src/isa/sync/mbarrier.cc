// The mbarrier instructions. The object itself is in machine/mbarrier.h.
#include "machine/mbarrier.h"

#include "machine/report.h"
#include "program/decoder.h"

namespace sim {
namespace {

// Bits of `Inst::mode`.
enum : uint32_t { kDrop = 1, kExpectTx = 2, kNoComplete = 4, kHasResult = 8 };

// An arrival's result holds the phase's parity, and above it the pending count.
constexpr int kPendingShift = 32;

Ref Locate(const Agent& agent, const Operand& address) {
  return ResolveMBarrier(agent, agent.inst.space, agent.warp.Address(address, agent.lane));
}

Ref LocateOwn(const Agent& agent, const Operand& address, const char* rule, const char* what) {
  const Ref ref = Locate(agent, address);
  if (ref.cta != &agent.warp.cta) {
    Fail(agent, rule,
         Str("the mbarrier at ", Describe(ref), " belongs to another block, so ", what));
  }
  return ref;
}

Ref LocateOwn(const Agent& agent, const Operand& address) {
  return LocateOwn(agent, address, "mbarrier-remote-wait", "this thread can only arrive on it");
}

void DecodeQualifiers(Decoder& d, bool may_be_remote) {
  const Space space = d.TakeSpace();
  if (space != Space::kGeneric && space != Space::kShared &&
      (space != Space::kSharedCluster || !may_be_remote)) {
    d.Refuse("the state space must be .shared::cta, or .shared::cluster to signal a barrier");
  }
  d.Expect("b64");
  d.inst.traits.role = Role::kMBarrier;
}

void DecodeOrder(Decoder& d, Sem usual) {
  d.TakeSem({usual, Sem::kRelaxed}, usual);
  if (d.TakeScope(Scope::kCta) > Scope::kCluster) d.Refuse("the scope must be .cta or .cluster");
}

template <void (*Operation)(const Agent&)>
void EachLane(Warp& warp, const Inst& inst, Mask lanes) {
  for (int lane : Lanes(lanes)) Operation({warp, lane, inst});
}

uint32_t Word(const Agent& a, int operand) { return a.warp.U32(a.inst.ops[operand])[a.lane]; }

void Init(const Agent& a) { MBarrierInit(a, LocateOwn(a, a.inst.ops[0]), Word(a, 1)); }

void DecodeInit(Decoder& d) {
  DecodeQualifiers(d, false);
  d.Address();
  d.Src(Type::kU32);
  d.inst.exec = EachLane<Init>;
}

void Invalidate(const Agent& a) { MBarrierInvalidate(a, LocateOwn(a, a.inst.ops[0])); }

void DecodeInvalidate(Decoder& d) {
  DecodeQualifiers(d, false);
  d.Address();
  d.inst.exec = EachLane<Invalidate>;
}

void ExpectTx(const Agent& a) { MBarrierExpectTx(a, Locate(a, a.inst.ops[0]), Word(a, 1)); }

void CompleteTx(const Agent& a) {
  MBarrierCompleteTx(a, Locate(a, a.inst.ops[0]), Word(a, 1), a.inst.order);
}

template <void (*Operation)(const Agent&)>
void DecodeTx(Decoder& d) {
  DecodeQualifiers(d, true);
  DecodeOrder(d, Sem::kRelaxed);
  d.Address();
  d.Src(Type::kU32);
  d.inst.exec = EachLane<Operation>;
}

void Arrive(const Agent& a) {
  const uint32_t mode = a.inst.mode;
  const Ref ref = mode & kHasResult ? LocateOwn(a, a.inst.ops[1], "mbarrier-remote-arrive",
                                                "an arrival on it cannot return a state")
                                    : Locate(a, a.inst.ops[1]);
  const uint32_t count = mode & kExpectTx ? 1 : Word(a, 2);
  if (mode & kExpectTx) MBarrierExpectTx(a, ref, Word(a, 2));
  const MBarrier before = MBarrierArrive(a, ref, count, a.inst.order, mode & kDrop);
  if ((mode & kNoComplete) && before.pending == static_cast<int32_t>(count) && before.tx == 0) {
    Fail(a, "mbarrier-count", Str("a .noComplete arrival completed a phase of ", Describe(ref)));
  }
  a.warp.Set(a.inst.ops[0], a.lane, uint64_t(before.pending) << kPendingShift | (before.phase & 1));
}

template <uint32_t kForm>
void DecodeArrive(Decoder& d) {
  const int variant = d.Choose({"expect_tx", "noComplete"});
  const bool has_result = d.Peek() != Decoder::Next::kSink;
  d.inst.mode = kForm | (variant < 0 ? 0 : kExpectTx << variant) | has_result * kHasResult;
  DecodeQualifiers(d, true);
  DecodeOrder(d, Sem::kRelease);
  d.Dst(Type::kB64);
  d.Address();
  if (variant >= 0 || d.More()) {
    d.Src(Type::kU32);
  } else {
    d.Constant(Type::kU32, 1);
  }
  d.inst.traits.arrives = true;
  if (d.inst.mode & kNoComplete) d.inst.traits.update = UpdateOp::kExchange;  // Its order matters.
  d.inst.exec = EachLane<Arrive>;
}

// Neither form blocks. The loop around it does, by dozing.
void Test(Warp& warp, const Inst& inst, Mask lanes) {
  const Operand &address = inst.ops[1], &phase = inst.ops[2];
  while (lanes) {
    const Agent agent{warp, FirstLane(lanes), inst};
    const uint64_t where = warp.Address(address, agent.lane), value = warp.Get(phase, agent.lane);
    Mask alike = 0;
    for (int lane : Lanes(lanes)) {
      alike |= Mask{warp.Address(address, lane) == where && warp.Get(phase, lane) == value} << lane;
    }
    lanes &= ~alike;
    // Hardware reads only the lowest bit, and kernels pass whole counts of phases.
    const bool passed = MBarrierTest(agent, alike, LocateOwn(agent, address), value & 1);
    warp.SetPred(inst.ops[0], alike, passed ? kAllLanes : 0);
  }
}

template <bool kTakesHint>
void DecodeTest(Decoder& d) {
  DecodeQualifiers(d, false);
  DecodeOrder(d, Sem::kAcquire);
  d.Dst(Type::kPred);
  d.Address();
  d.Src(d.Accept("parity") ? Type::kU32 : Type::kB64);
  if (kTakesHint && d.More()) d.Src(Type::kU32);
  d.inst.traits.polls = true;
  d.inst.exec = Test;
}

void PendingCount(const Agent& a) {
  a.warp.Set(a.inst.ops[0], a.lane, a.warp.Get(a.inst.ops[1], a.lane) >> kPendingShift);
}

void DecodePendingCount(Decoder& d) {
  d.Expect("b64");
  d.Dst(Type::kU32);
  d.Src(Type::kB64);
  d.inst.exec = EachLane<PendingCount>;
}

const Family kMBarrier{
    {"mbarrier.init", DecodeInit},
    {"mbarrier.inval", DecodeInvalidate},
    {"mbarrier.expect_tx", DecodeTx<ExpectTx>},
    {"mbarrier.complete_tx", DecodeTx<CompleteTx>},
    {"mbarrier.arrive", DecodeArrive<0>},
    {"mbarrier.arrive_drop", DecodeArrive<kDrop>},
    {"mbarrier.test_wait", DecodeTest<false>},
    {"mbarrier.try_wait", DecodeTest<true>},
    {"mbarrier.pending_count", DecodePendingCount},
};

}  // namespace
}  // namespace sim
