#include "machine/mbarrier.h"

#include <unordered_map>

#include "machine/machine.h"

namespace sim {
namespace {

constexpr int64_t kMaxCount = (1 << 20) - 1;
constexpr Order kRelaxed{Sem::kRelaxed, Scope::kCta};

// The CTA's live barriers, by offset. The word in shared memory holds only a stamp of the phase,
// which lets a dozing waiter watch it, and shows whether an ordinary store has hit it.
struct Barriers : Extension {
  std::unordered_map<uint32_t, MBarrier> live;
};

uint64_t Stamp(const MBarrier& barrier) { return 0x7FFB'A221'0000'0000 | uint32_t(barrier.phase); }

void Notify(const Agent& agent, Mask lanes, const Ref& ref, MBarrierEvent::Kind kind,
            uint32_t value, const MBarrier& barrier, Order order) {
  Machine& machine = agent.warp.machine;
  if (kind != MBarrierEvent::kWaitPassed && kind != MBarrierEvent::kWaitFailed) ++machine.changes;
  machine.observers.Notify(&Observer::OnMBarrier, {agent, lanes, ref, kind, value, barrier, order});
}

// Null, with a finding, if there is no live barrier at `ref`.
MBarrier* Find(const Agent& agent, const Ref& ref) {
  CheckOwnerIsAlive(agent, ref);
  auto& live = ref.cta->state.Get<Barriers>().live;
  auto it = live.find(ref.address);
  if (it == live.end()) {
    Flag(agent, "mbarrier-uninitialized",
         Str("the mbarrier at ", Describe(ref), " is not initialized"));
    return nullptr;
  }
  if (Load<uint64_t>(ref.storage()) != Stamp(it->second)) {
    Fail(agent, "mbarrier-overwritten",
         Str("an ordinary write has destroyed the mbarrier at ", Describe(ref)));
  }
  return &it->second;
}

void CheckRange(const Agent& agent, const Ref& ref, const char* what, int64_t value, int64_t low) {
  if (value >= low && value <= kMaxCount) return;
  Fail(agent, "mbarrier-count",
       Str(what, " of the mbarrier at ", Describe(ref), " must be in ", low, "..", kMaxCount,
           ", got ", value));
}

void Update(const Agent& agent, const Ref& ref, MBarrier& barrier, MBarrierEvent::Kind kind,
            uint32_t value, Order order) {
  Notify(agent, Bit(agent.lane), ref, kind, value, barrier, order);
  if (barrier.pending != 0 || barrier.tx != 0) return;
  ++barrier.phase;
  barrier.pending = barrier.expected;
  Store(ref.storage(), Stamp(barrier));
  Notify(agent, Bit(agent.lane), ref, MBarrierEvent::kPhaseComplete, 0, barrier, order);
}

void AddTx(const Agent& agent, const Ref& ref, MBarrierEvent::Kind kind, uint32_t bytes,
           Order order) {
  MBarrier* barrier = Find(agent, ref);
  if (!barrier) return;
  const int64_t tx = barrier->tx + (kind == MBarrierEvent::kExpectTx ? 1 : -1) * int64_t{bytes};
  CheckRange(agent, ref, "the transaction count", tx, -kMaxCount);
  barrier->tx = tx;
  Update(agent, ref, *barrier, kind, bytes, order);
}

}  // namespace

Ref ResolveMBarrier(const Agent& agent, Space space, uint64_t address) {
  if (space == Space::kGeneric && (address & -kWindowSize) != kSharedWindow) {
    Fail(agent, "mbarrier-space",
         Str("an mbarrier must be in shared memory, got the generic address ", Hex{address}));
  }
  return Resolve(agent, space, address, 8, 8);
}

void MBarrierInit(const Agent& agent, const Ref& ref, uint32_t count) {
  CheckRange(agent, ref, "the expected count", count, 1);
  auto [it, fresh] = ref.cta->state.Get<Barriers>().live.try_emplace(ref.address);
  MBarrier& barrier = it->second;
  // Repeating an init that nothing has used yet, as every lane of a warp might, changes nothing.
  const MBarrier initial{count, static_cast<int32_t>(count), 0, 0};
  if (!fresh && barrier != initial) {
    Flag(agent, "mbarrier-reinit", Str("the mbarrier at ", Describe(ref), " is already live"));
  }
  barrier = initial;
  Store(ref.storage(), Stamp(barrier));
  Notify(agent, Bit(agent.lane), ref, MBarrierEvent::kInit, count, barrier, {});
}

void MBarrierInvalidate(const Agent& agent, const Ref& ref) {
  MBarrier* barrier = Find(agent, ref);
  if (!barrier) return;
  Notify(agent, Bit(agent.lane), ref, MBarrierEvent::kInvalidate, 0, *barrier, {});
  ref.cta->state.Get<Barriers>().live.erase(ref.address);
  std::memset(ref.storage(), kPoison, 8);
}

MBarrier MBarrierArrive(const Agent& agent, const Ref& ref, uint32_t count, Order order,
                        bool drop) {
  MBarrier* barrier = Find(agent, ref);
  if (!barrier) return {};
  CheckRange(agent, ref, "an arrival's count", count, 1);
  if (count > static_cast<uint32_t>(barrier->pending)) {
    Fail(agent, "mbarrier-surplus-arrival",
         Str(count, " more arrived on the mbarrier at ", Describe(ref), ", whose phase ",
             barrier->phase, " lacks only ", barrier->pending, " of ", barrier->expected));
  }
  const MBarrier before = *barrier;
  barrier->pending -= count;
  if (drop) barrier->expected -= std::min(count, barrier->expected);
  Update(agent, ref, *barrier, MBarrierEvent::kArrive, count, order);
  return before;
}

void MBarrierExpectTx(const Agent& agent, const Ref& ref, uint32_t bytes) {
  AddTx(agent, ref, MBarrierEvent::kExpectTx, bytes, kRelaxed);
}

void MBarrierCompleteTx(const Agent& agent, const Ref& ref, uint32_t bytes, Order order) {
  AddTx(agent, ref, MBarrierEvent::kCompleteTx, bytes, order);
}

void MBarrierAddPending(const Agent& agent, const Ref& ref) {
  if (MBarrier* barrier = Find(agent, ref)) {
    CheckRange(agent, ref, "the pending count", ++barrier->pending, 0);
  }
}

bool MBarrierTest(const Agent& agent, Mask lanes, const Ref& ref, uint32_t parity) {
  const MBarrier* barrier = Find(agent, ref);
  const bool passed = barrier && (barrier->phase & 1) != parity;
  Notify(agent, lanes, ref, passed ? MBarrierEvent::kWaitPassed : MBarrierEvent::kWaitFailed,
         parity, barrier ? *barrier : MBarrier{}, agent.inst.order);
  if (!passed) agent.warp.polls.NotePoll(ref.storage(), 8);
  return passed;
}

std::string DescribeWait(const Ref& ref, const MBarrier& barrier, uint32_t parity) {
  const std::string what = Str("parity ", parity, " of the mbarrier at ", Describe(ref));
  if (barrier == MBarrier{}) return what + ", which is not initialized";
  std::string text = Str(what, ", whose phase ", barrier.phase, " lacks ", barrier.pending, " of ",
                         barrier.expected, " arrivals");
  if (barrier.tx > 0) text += Str(" and ", barrier.tx, " expected bytes");
  if (barrier.tx < 0) text += Str(" and has had ", -barrier.tx, " more bytes than expected");
  return text;
}

}  // namespace sim
