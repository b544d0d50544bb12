// wgmma.fence, commit_group and wait_group, and the rule that a warpgroup executes them together.
#include <algorithm>
#include <deque>

#include "isa/issue.h"
#include "isa/matrix/wgmma.h"

namespace sim {
namespace {

constexpr int kWarps = 4;
constexpr Mask kAllWarps = LowBits(kWarps);

// "warps 5-7", for a mask of the warps in `warp`'s warpgroup.
std::string WarpList(const Warp& warp, Mask members) {
  return Str(std::has_single_bit(members) ? "warp " : "warps ",
             LaneList(members << warp.index / kWarps * kWarps));
}

Warp& Member(const Warp& warp, int member) {
  return *warp.cta.warps[warp.index / kWarps * kWarps + member];
}

struct Warpgroup {
  struct Open {
    WarpgroupStep step;
    Mask taken_by;
  };
  std::deque<Open> open;  // The steps that some of its warps have taken, and some have not.

  // The first open step that `member` has not taken.
  auto Next(int member) {
    return std::ranges::partition_point(open, [&](Open& o) { return o.taken_by & Bit(member); });
  }
};

[[noreturn]] void FailWithout(Warp& warp, const Inst& inst, int missing) {
  Fail({warp, 0, inst}, "partial-warp/warpgroup",
       Str(WarpList(warp, Bit(missing)), " exits without it, and it needs the whole warpgroup"));
}

struct Warpgroups : Extension {
  Warpgroup groups[kWarpSize / kWarps];

  void OnThreadExit(Warp& warp, const Inst&) override {
    if (warp.live) return;
    const WgmmaProgress& progress = warp.state.Get<WgmmaProgress>();
    if (progress.last_group > progress.awaited) {
      Flag({warp, 0, *progress.last_wgmma}, "wgmma-wait",
           "the warp exits, and no wgmma.wait_group has covered it");
    }
    Warpgroup& group = groups[warp.index / kWarps];
    const auto next = group.Next(warp.index % kWarps);
    if (next == group.open.end()) return;
    FailWithout(Member(warp, FirstLane(next->taken_by)), *next->step.inst, warp.index % kWarps);
  }
};

Warpgroup& GroupOf(const Warp& warp) {
  return warp.cta.state.Get<Warpgroups>().groups[warp.index / kWarps];
}

// A compiler may duplicate code, so two copies of one instruction count as the same.
bool AreAlike(const Inst& a, const Inst& b) {
  if (a.exec != b.exec) return false;
  if (a.traits.async != AsyncKind::kWgmma) return a.mode == b.mode;
  return a.Attached<WgmmaForm>() == b.Attached<WgmmaForm>();
}

void Fence(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes)) return;
  JoinWarpgroup(warp, {&inst});
  WgmmaProgress& progress = warp.state.Get<WgmmaProgress>();
  ++progress.fences;
  progress.waited_since_fence = false;
}

void Commit(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes)) return;
  JoinWarpgroup(warp, {&inst});
  ++warp.state.Get<WgmmaProgress>().commits;
  CommitGroup(warp, inst, kAllLanes, AsyncKind::kWgmma);
  for (int member = 0; member < kWarps; ++member) Member(warp, member).Wake(&GroupOf(warp));
}

uint32_t Commits(const Warp& warp, int member) {
  return Member(warp, member).state.Get<WgmmaProgress>().commits;
}

// The warps that have committed fewer than `groups`.
Mask Behind(const Warp& warp, uint32_t groups) {
  Mask behind = 0;
  for (int member = 0; member < kWarps; ++member) {
    if (Commits(warp, member) < groups) behind |= Bit(member);
  }
  return behind;
}

std::string DescribeWait(const Warp& warp, const Wait& wait) {
  return Str(WarpList(warp, Behind(warp, wait.a)),
             " to commit the same wgmma group, which needs the whole warpgroup");
}

// A wgmma belongs to the warpgroup, so one warp's wait covers the rows of all four.
void Await(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes)) return;
  WgmmaProgress& progress = warp.state.Get<WgmmaProgress>();
  const uint32_t groups = progress.commits - std::min(progress.commits, inst.mode);
  if (groups && Behind(warp, groups)) {
    return warp.Retry(inst, kAllLanes, {&GroupOf(warp), DescribeWait, groups});
  }
  JoinWarpgroup(warp, {&inst});
  progress.awaited = std::max(progress.awaited, groups);
  progress.waited_since_fence = true;
  for (int member = 0; member < kWarps; ++member) {
    Warp& issuer = Member(warp, member);
    const uint32_t keep = Commits(warp, member) - groups;
    warp.cta.cluster.async.Drain(issuer, kAllLanes, AsyncKind::kWgmma, keep, false);
    warp.machine.observers.Notify(&Observer::OnGroup, {warp, kAllLanes, inst, GroupEvent::kWait,
                                                       AsyncKind::kWgmma, keep, issuer});
  }
}

template <Handler kHandler>
void DecodeSync(Decoder& d) {
  if (d.sm() != 90) d.Refuse(Str("it needs sm_90a, and the target is sm_", d.sm()));
  d.Expect("sync");
  d.Expect("aligned");
  d.inst.traits.collective = true;
  d.inst.exec = kHandler;
}

void DecodeWait(Decoder& d) {
  DecodeSync<Await>(d);
  d.inst.mode = TakeGroupsToKeep(d);
}

const Family kFamily{{"wgmma.fence", DecodeSync<Fence>},
                     {"wgmma.commit_group", DecodeSync<Commit>},
                     {"wgmma.wait_group", DecodeWait}};

}  // namespace

void JoinWarpgroup(Warp& warp, const WarpgroupStep& step) {
  const Agent agent{warp, 0, *step.inst};
  const int self = warp.index % kWarps;
  if (const size_t size = warp.cta.warps.size() - (warp.index - self); size < kWarps) {
    Fail(agent, "partial-warp/block",
         Str("the block has only ", WarpList(warp, LowBits(size)),
             " of this warpgroup, and it needs all four"));
  }
  Warpgroup& group = GroupOf(warp);
  const auto next = group.Next(self);
  if (next == group.open.end()) {
    for (int member = 0; member < kWarps; ++member) {
      if (!Member(warp, member).live) FailWithout(warp, *step.inst, member);
    }
    group.open.push_back({step, Bit(self)});
    return;
  }
  const WarpgroupStep& first = next->step;
  if (!AreAlike(*first.inst, *step.inst)) {
    Fail(agent, "partial-warp/warpgroup",
         Str("in its place, ", WarpList(warp, next->taken_by), " of the same warpgroup ran ",
             first.inst->origin->opcode, " at ", Where(*first.inst)));
  }
  for (auto field : {&WarpgroupStep::a_descriptor, &WarpgroupStep::b_descriptor}) {
    if (step.*field == first.*field) continue;
    Fail(agent, "mma-descriptor/divergent",
         Str("its matrix descriptor is ", Hex{step.*field}, ", but ",
             WarpList(warp, next->taken_by), " of the same warpgroup gave ", Hex{first.*field}));
  }
  if (step.keep_d != first.keep_d) {
    Fail(agent, "mma-descriptor/scale-d",
         Str("its scale-d differs from that of ", WarpList(warp, next->taken_by)));
  }
  next->taken_by |= Bit(self);
  if (group.open.front().taken_by == kAllWarps) group.open.pop_front();
}

}  // namespace sim
