// The barriers of a warp, a CTA and a cluster.
#include <algorithm>

#include "machine/machine.h"
#include "program/decoder.h"

namespace sim {
namespace {

constexpr uint32_t kBarrierCount = 16;
constexpr Order kCtaOrder{Sem::kAcqRel, Scope::kCta};

// `Inst::mode`.
enum Form : uint32_t { kSync, kArrive, kPopc, kAnd, kOr, kAligned = 8 };
Form FormOf(const Inst& inst) { return static_cast<Form>(inst.mode & ~kAligned); }

// Keys for `Warp::Rendezvous`.
enum Meeting : uint64_t { kWarpSync = 0xBA220000, kClusterArrive, kClusterWait, kCtaBarrier };

void Notify(Warp& warp, const Party& party, BarrierEvent::Kind kind, BarrierEvent::Step step,
            uint32_t id, uint64_t round, Order order, bool counts_exits = false) {
  warp.machine.observers.Notify(&Observer::OnBarrier, {warp, party.lanes, *party.inst, kind, step,
                                                       id, round, order, counts_exits});
}

// Holds `lanes` until the whole warp has come to a barrier of the kind that `key` names.
bool GatherWarp(Warp& warp, const Inst& inst, Mask lanes, uint64_t key, Parties& parties) {
  if (!warp.Rendezvous(inst, lanes, kAllLanes, key, parties)) return false;
  if (parties.count > 1 && (inst.mode & kAligned)) {
    Flag({warp, FirstLane(lanes), inst}, idiom::kBarrierInBothBranches,
         Str("this barrier is .aligned, but lanes ", LaneList(parties.party[1].lanes),
             " of the warp came to the one at ", Where(*parties.party[1].inst)));
  }
  return true;
}

void DecodeWarpSync(Decoder& d) {
  d.inst.traits.collective = true;
  d.Src(Type::kB32);
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    const uint32_t* masks = warp.U32(inst.ops[0]);
    while (lanes) {
      const Mask members = masks[FirstLane(lanes)];
      Mask group = 0;
      for (int lane : Lanes(lanes)) group |= masks[lane] == members ? Bit(lane) : 0;
      lanes &= ~group;
      if (group & ~members) {
        Fail({warp, FirstLane(group & ~members), inst}, "member-mask",
             Str("the thread is not in its own member mask ", Hex{members}));
      }
      Parties parties;
      if (!warp.Rendezvous(inst, group, members, kWarpSync, parties)) continue;
      Notify(warp, {&inst, parties.lanes}, BarrierEvent::kWarp, BarrierEvent::kComplete, 0, 0,
             kCtaOrder);
    }
  };
}

struct NamedBarrier {
  uint32_t expected = 0;  // Threads. Zero for every warp that has not exited.
  uint32_t arrived = 0;   // Threads, counting each warp as whole.
  uint32_t warps = 0;     // A bit for each that has arrived.
  uint32_t votes = 0, voters = 0;
  uint64_t round = 0;
  std::vector<std::pair<Warp*, Party>> waiting;

  uint32_t Needed(const Cta& cta) const { return expected ? expected : cta.live_warps * kWarpSize; }
};

struct NamedBarriers : Extension {
  NamedBarrier barriers[kBarrierCount];

  void CompleteIfFull(Warp& last, const Party& cause, uint32_t id) {
    NamedBarrier& barrier = barriers[id];
    if (!barrier.arrived || barrier.arrived < barrier.Needed(last.cta)) return;
    Notify(last, cause, BarrierEvent::kCta, BarrierEvent::kComplete, id, barrier.round, kCtaOrder,
           !barrier.expected);
    for (auto& [warp, party] : barrier.waiting) {
      const Form form = FormOf(*party.inst);
      const Operand& result = party.inst->ops[0];
      if (form == kPopc) {
        for (int lane : Lanes(party.lanes)) warp->Set(result, lane, barrier.votes);
      } else if (form != kSync) {
        const bool holds = form == kAnd ? barrier.votes == barrier.voters : barrier.votes > 0;
        warp->SetPred(result, party.lanes, holds ? kAllLanes : 0);
      }
      warp->Wake(&barrier);
      Notify(*warp, party, BarrierEvent::kCta, BarrierEvent::kResume, id, barrier.round, kCtaOrder);
    }
    barrier.waiting.clear();
    barrier.arrived = barrier.warps = barrier.votes = barrier.voters = 0;
    ++barrier.round;
  }

  void OnThreadExit(Warp& warp, const Inst& inst) override {
    if (warp.live) return;
    for (uint32_t id = 0; id < kBarrierCount; ++id) CompleteIfFull(warp, {&inst, 0}, id);
  }
};

std::string DescribeNamedBarrier(const Warp& warp, const Wait& wait) {
  const auto& barrier = *static_cast<const NamedBarrier*>(wait.key);
  return Str("barrier ", wait.a, ", where ", barrier.arrived, " of ", barrier.Needed(warp.cta),
             " threads have arrived (warps ", LaneList(barrier.warps), ")");
}

void CheckArrival(const Agent& agent, const NamedBarrier& barrier, uint32_t id, uint32_t count) {
  if (count % kWarpSize || (count == 0 && FormOf(agent.inst) == kArrive)) {
    Fail(
        agent, "named-barrier-count",
        Str("the thread count of barrier ", id, " must be a positive multiple of 32, got ", count));
  }
  // No count differs even from the count of the whole CTA: a GPU faults if the two meet.
  if (barrier.arrived && count != barrier.expected) {
    const auto words = [](uint32_t n) { return n ? Str(n, " threads") : Str("no thread count"); };
    Fail(agent, "named-barrier-count/shared-id",
         Str("barrier ", id, " is given ", words(count), " here, but ", words(barrier.expected),
             " by warps ", LaneList(barrier.warps), ", which are already there",
             barrier.waiting.empty() ? "" : Str(", at ", Where(*barrier.waiting[0].second.inst))));
  }
}

// The operands are a result if it reduces, the id, the thread count, and a vote if it reduces.
void CtaBarrier(Warp& warp, const Inst& inst, Mask lanes) {
  const Agent agent{warp, FirstLane(lanes), inst};
  const Operand* ops = &inst.ops[FormOf(inst) >= kPopc];
  const uint32_t id = warp.U32(ops[0])[agent.lane], count = warp.U32(ops[1])[agent.lane];
  if (id >= kBarrierCount) {
    Fail(agent, "named-barrier-id", Str("a barrier's id must be in 0..15, got ", id));
  }
  for (int lane : Lanes(ops[0].bank == Operand::kRegisters ? lanes : 0)) {
    if (warp.U32(ops[0])[lane] == id) continue;
    Fail(agent, "divergent-barrier",
         Str("one warp names both barrier ", id, " and barrier ", warp.U32(ops[0])[lane]));
  }
  Parties parties;
  if (!GatherWarp(warp, inst, lanes, kCtaBarrier + id, parties)) return;
  for (const Party& party : parties) {
    const Operand& op = party.inst->ops[1 + (FormOf(*party.inst) >= kPopc)];
    if (party.inst == &inst || warp.U32(op)[FirstLane(party.lanes)] == count) continue;
    Fail(agent, "named-barrier-count/shared-id",
         Str("barrier ", id, " is given another thread count by lanes ", LaneList(party.lanes),
             " of the same warp, at ", Where(*party.inst)));
  }

  NamedBarriers& state = warp.cta.state.Get<NamedBarriers>();
  NamedBarrier& barrier = state.barriers[id];
  CheckArrival(agent, barrier, id, count);
  barrier.expected = count;
  barrier.arrived += kWarpSize;
  barrier.warps |= Bit(warp.index);
  for (const Party& party : parties) {
    const Form form = FormOf(*party.inst);
    Notify(warp, party, BarrierEvent::kCta, BarrierEvent::kArrive, id, barrier.round, kCtaOrder);
    if (form == kArrive) continue;
    if (form != kSync) {
      barrier.votes += std::popcount(party.lanes & warp.Pred(party.inst->ops[3]));
      barrier.voters += std::popcount(party.lanes);
    }
    barrier.waiting.emplace_back(&warp, party);
    warp.Suspend(*party.inst, party.lanes, {&barrier, DescribeNamedBarrier, id});
  }
  state.CompleteIfFull(warp, {&inst, parties.lanes}, id);
}

void DecodeCtaBarrier(Decoder& d, bool aligned) {
  d.Accept("cta");
  uint32_t form = d.ExpectOneOf({"sync", "arrive", "red"});
  if (form >= kPopc) {
    form += d.ExpectOneOf({"popc", "and", "or"});
    d.Dst(d.TakeType({form == kPopc ? Type::kU32 : Type::kPred}));
  }
  d.Src(Type::kU32);
  if (form == kArrive || (d.More() && d.Peek() != Decoder::Next::kPredicate)) {
    d.Src(Type::kU32);
  } else {
    d.Constant(Type::kU32, 0);
  }
  if (form >= kPopc) d.Src(Type::kPred);
  d.inst.mode = form | (aligned ? kAligned : kSync);
  d.inst.traits = {
      .role = Role::kBarrier, .collective = true, .arrives = true, .waits = form != kArrive};
  d.inst.exec = CtaBarrier;
}

struct ClusterBarrier : Extension {
  // `arrived` have done so in this round. `passed` may pass their next wait.
  struct WarpState {
    Mask arrived = 0, passed = 0;
  };
  std::vector<WarpState> warps;
  uint64_t round = 0;
  bool in_use = false;

  WarpState& Of(const Warp& warp) {
    warps.resize(warp.cta.cluster.ctas.size() * warp.cta.warps.size());
    return warps[warp.cta.rank * warp.cta.warps.size() + warp.index];
  }

  // The warps of `cta` that have a live thread which has not arrived.
  Mask Missing(const Cta& cta) {
    Mask missing = 0;
    for (auto& warp : cta.warps) missing |= warp->live & ~Of(*warp).arrived ? Bit(warp->index) : 0;
    return missing;
  }

  void CompleteIfFull(Warp& last, const Party& cause) {
    const auto& ctas = last.cta.cluster.ctas;
    if (!in_use || std::ranges::any_of(ctas, [&](auto& cta) { return Missing(*cta); })) return;
    Notify(last, cause, BarrierEvent::kCluster, BarrierEvent::kComplete, 0, round++,
           {Sem::kAcqRel, Scope::kCluster}, true);
    for (WarpState& warp : warps) warp = {0, warp.arrived};
    in_use = false;
    for (auto& cta : ctas) cta->Wake(this);
  }

  void OnThreadExit(Warp& warp, const Inst& inst) override { CompleteIfFull(warp, {&inst, 0}); }
};

std::string DescribeClusterBarrier(const Warp& warp, const Wait&) {
  std::string text = "the cluster barrier, which lacks";
  Cluster& cluster = warp.cta.cluster;
  for (auto& cta : cluster.ctas) {
    if (const Mask missing = cluster.state.Get<ClusterBarrier>().Missing(*cta)) {
      text += Str(text.ends_with("lacks") ? "" : ";", " warps ", LaneList(missing), " of rank ",
                  cta->rank);
    }
  }
  return text;
}

// The parties that execute a barrier.cluster together: the warp if it is aligned, or else `lanes`.
bool GatherForCluster(Warp& warp, const Inst& inst, Mask lanes, Meeting key, Parties& parties) {
  if (inst.mode & kAligned) return GatherWarp(warp, inst, lanes, key, parties);
  return warp.Rendezvous(inst, lanes, lanes, key, parties);
}

void ClusterArrive(Warp& warp, const Inst& inst, Mask lanes) {
  Parties parties;
  if (!GatherForCluster(warp, inst, lanes, kClusterArrive, parties)) return;
  ClusterBarrier& barrier = warp.cta.cluster.state.Get<ClusterBarrier>();
  ClusterBarrier::WarpState& state = barrier.Of(warp);
  if (const Mask twice = parties.lanes & (state.arrived | state.passed)) {
    Fail({warp, FirstLane(twice), inst}, "cluster-barrier-order",
         "the thread arrives again without having waited");
  }
  state.arrived |= parties.lanes;
  barrier.in_use = true;
  for (const Party& party : parties) {
    Notify(warp, party, BarrierEvent::kCluster, BarrierEvent::kArrive, 0, barrier.round,
           party.inst->order);
  }
  barrier.CompleteIfFull(warp, {&inst, parties.lanes});
}

void ClusterWait(Warp& warp, const Inst& inst, Mask lanes) {
  ClusterBarrier& barrier = warp.cta.cluster.state.Get<ClusterBarrier>();
  ClusterBarrier::WarpState& state = barrier.Of(warp);
  // A thread that has not arrived waits for itself, and the report of the deadlock shows that.
  if (lanes & ~state.passed) return warp.Retry(inst, lanes, {&barrier, DescribeClusterBarrier});
  Parties parties;
  if (!GatherForCluster(warp, inst, lanes, kClusterWait, parties)) return;
  state.passed &= ~parties.lanes;
  for (const Party& party : parties) {
    Notify(warp, party, BarrierEvent::kCluster, BarrierEvent::kResume, 0, barrier.round - 1,
           party.inst->order);
  }
}

void DecodeClusterBarrier(Decoder& d) {
  const bool waits = d.ExpectOneOf({"arrive", "wait"});
  d.inst.traits = {.role = Role::kBarrier, .collective = true, .arrives = !waits, .waits = waits};
  if (!waits) {
    d.TakeSem({Sem::kRelease, Sem::kRelaxed}, Sem::kRelease);
    d.inst.exec = ClusterArrive;
  } else {
    d.TakeSem({Sem::kAcquire}, Sem::kAcquire);
    d.inst.exec = ClusterWait;
  }
  d.inst.order.scope = Scope::kCluster;
  if (d.Accept("aligned")) d.inst.mode = kAligned;
}

const Family kBarriers{
    {"bar", [](Decoder& d) { DecodeCtaBarrier(d, true); }},
    {"barrier", [](Decoder& d) { DecodeCtaBarrier(d, d.Accept("aligned")); }},
    {"bar.warp.sync", DecodeWarpSync},
    {"barrier.cluster", DecodeClusterBarrier},
};

}  // namespace
}  // namespace sim
