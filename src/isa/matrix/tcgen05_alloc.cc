// tcgen05.alloc, dealloc and relinquish_alloc_permit.
#include <algorithm>

#include "isa/issue.h"
#include "machine/tmem.h"

namespace sim {
namespace {

const char kColumnsFreed = 0, kPeerCame = 0;  // Their addresses are keys.

bool IsExclusive(const Inst& inst) { return inst.Attached<bool>(); }

uint32_t ColumnCount(const Agent& agent, const Operand& op) {
  const uint32_t columns = UniformValue(agent, op, "the column count");
  const bool exclusive = IsExclusive(agent.inst);
  if (columns < 32 || columns > kTmemColumns ||
      (exclusive ? columns % 32 : !std::has_single_bit(columns))) {
    Fail(agent, "tmem-columns",
         Str("the column count must be ",
             exclusive ? "a multiple of 32 up to 512" : "32, 64, 128, 256 or 512", ", not ",
             columns));
  }
  return columns;
}

// The resident CTAs, of any launch, that run on the SM of `cta`. It is one of them.
std::vector<Cta*> OnSameSm(const Cta& cta) {
  std::vector<Cta*> ctas;
  for (Cluster& cluster : cta.machine.clusters) {
    if (cluster.launch.device != cta.launch.device) continue;
    for (auto& other : cluster.ctas) {
      if (other->sm == cta.sm) ctas.push_back(other.get());
    }
  }
  return ctas;
}

Cta& PeerOf(const Cta& cta) { return *cta.cluster.ctas[cta.rank ^ 1]; }

// `wait.a` is the column count, and `wait.b` the size of the CTA group.
std::string DescribeColumnWait(const Warp& warp, const Wait& wait) {
  std::string holders;
  for (uint32_t i = 0; i < wait.b; ++i) {
    for (Cta* cta : OnSameSm(i ? PeerOf(warp.cta) : warp.cta)) {
      const int columns = 32 * std::popcount(Tmem::Of(*cta).taken());
      if (!columns) continue;
      holders += Str(holders.empty() ? "" : " and ", cta == &warp.cta ? "its CTA" : Describe(*cta),
                     " holds ", columns, " of ", kTmemColumns, " on SM ", cta->sm);
    }
  }
  return Str(wait.a, " free columns of TMEM, while ", holders);
}

std::string DescribePeerWait(const Warp& warp, const Wait&) {
  return Str("the same instruction in its peer, ", Describe(PeerOf(warp.cta)),
             ": a pair's alloc, dealloc and relinquish may block until both have come");
}

// The n-th alloc, dealloc or relinquish of one CTA of a pair goes with the n-th of the other. The
// first to come may or may not wait for the second.
void MeetPeer(Warp& warp, const Inst& inst, uint32_t column = 0) {
  if (inst.traits.cta_group == 1) return;
  Cta& peer = PeerOf(warp.cta);
  if (auto& early = Tmem::Of(peer).unmatched[inst.traits.role]; !early.empty()) {
    const Tmem::Unmatched& match = early.front();
    if (match.column != column) {
      Fail({warp, 0, inst}, "tmem-pair-order",
           Str("it frees the block at column ", column, ", but the same dealloc of its peer, at ",
               Where(*match.inst), ", freed the one at column ", match.column));
    }
    if (match.waiter) match.waiter->Wake(&kPeerCame);
    return early.pop_front();
  }
  const bool blocks = warp.machine.Choose(Choice::kPairBlocks, 2);
  Tmem::Of(warp.cta).unmatched[inst.traits.role].push_back(
      {&inst, blocks ? &warp : nullptr, column});
  if (blocks) warp.Suspend(inst, kAllLanes, {&kPeerCame, DescribePeerWait});
}

// Takes the same columns in every CTA of the group, if their SMs have them.
std::optional<Tmem::Block> TryReserve(const Agent& agent, const CtaGroup& group, uint32_t columns) {
  Tmem::Units taken = 0;
  for (Cta* cta : group) {
    if (cta->exited()) Fail(agent, "cta-pair-exited", Str(Describe(*cta), " has exited"));
    for (Cta* neighbour : OnSameSm(*cta)) taken |= Tmem::Of(*neighbour).taken();
  }
  const bool exclusive = IsExclusive(agent.inst);
  if (exclusive && taken) return std::nullopt;
  for (uint32_t column = 0; column < kTmemColumns; column += columns) {
    if (taken & Tmem::UnitsOf(column, columns)) continue;
    const Tmem::Block block{column, columns, &agent.inst, exclusive};
    for (Cta* cta : group) Tmem::Of(*cta).Reserve(agent, *cta, block);
    return block;
  }
  return std::nullopt;
}

// As in the code that ptxas makes, the even CTA of a pair allocates for both and stores the address
// in both, and the odd one waits for that store.
void Alloc(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes, kPartialTmemWarp)) return;
  const Agent agent{warp, 0, inst};
  const CtaGroup group(agent, inst.mode);
  Tmem& tmem = Tmem::Of(warp.cta);
  const uint32_t columns = ColumnCount(agent, inst.ops[1]);
  if (tmem.relinquished_at) {
    Fail(agent, "tmem-alloc-after-relinquish",
         Str("the CTA gave up its right to allocate at ", Where(*tmem.relinquished_at)));
  }
  const Ref slot = ResolveIn(agent, Space::kShared, warp.Address(inst.ops[0], 0), 4, 4);
  if (&warp.cta != group.ctas[0]) {
    if (tmem.unclaimed.empty()) return warp.Retry(inst, kAllLanes, {&tmem, DescribePeerWait});
    const Tmem::Block block = tmem.unclaimed.front();
    tmem.unclaimed.pop_front();
    if (block.columns != columns || block.exclusive != IsExclusive(inst)) {
      Fail(agent, "tmem-columns",
           Str("asks for ", columns, IsExclusive(inst) ? " exclusive" : "",
               " columns, but its peer asked for ", block.columns,
               block.exclusive ? " exclusive ones" : ""));
    }
    Write(agent, slot, &block.column, 4);
    return MeetPeer(warp, inst);
  }
  const std::optional<Tmem::Block> block = TryReserve(agent, group, columns);
  if (!block) {
    const uint32_t needed = IsExclusive(inst) ? kTmemColumns : columns;
    return warp.Retry(inst, kAllLanes, {&kColumnsFreed, DescribeColumnWait, needed, inst.mode});
  }
  Write(agent, slot, &block->column, 4);
  if (group.size == 2) {
    Cta& peer = *group.ctas[1];
    Write(agent, Space::kSharedCluster, MapShared(slot.address, peer.rank), block->column);
    Tmem::Of(peer).unclaimed.push_back(*block);
    peer.Wake(&Tmem::Of(peer));
  }
  MeetPeer(warp, inst);
}

void Dealloc(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes, kPartialTmemWarp)) return;
  const Agent agent{warp, 0, inst};
  const CtaGroup group(agent, inst.mode);
  const uint32_t column = UniformValue(agent, inst.ops[0], "the TMEM address");
  Tmem::Of(warp.cta).Release(agent, warp.cta, column, ColumnCount(agent, inst.ops[1]),
                             IsExclusive(inst));
  for (Cta* cta : group) {
    if (std::ranges::count(Tmem::Of(*cta).unclaimed, column, &Tmem::Block::column)) {
      Fail(agent, "tmem-free-before-peer",
           Str(Describe(*cta), " has not yet executed its tcgen05.alloc"));
    }
  }
  // A pair's even CTA waits for the columns of both SMs.
  for (Cta* neighbour : OnSameSm(warp.cta)) {
    for (auto& cta : neighbour->cluster.ctas) cta->Wake(&kColumnsFreed);
  }
  MeetPeer(warp, inst, column);
}

void Relinquish(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes, kPartialTmemWarp)) return;
  CtaGroup checked({warp, 0, inst}, inst.mode);
  Tmem::Of(warp.cta).relinquished_at = &inst;
  MeetPeer(warp, inst);
}

void TakeExclusive(Decoder& d) {
  const bool exclusive = d.Accept("exclusive");
  if (exclusive && d.sm() == 107) d.Refuse("the 576 columns of sm_107 are not modelled");
  d.Attach(exclusive);
}

void DecodeCommon(Decoder& d, Handler exec) {
  d.inst.exec = exec;
  d.inst.mode = TakeCtaGroup(d);
  d.Expect("sync");
  d.Expect("aligned");
  d.inst.traits.collective = true;
}

const Family kFamily{
    {"tcgen05.alloc",
     [](Decoder& d) {
       DecodeCommon(d, Alloc);
       d.inst.traits.role = Role::kTensorAlloc;
       TakeExclusive(d);
       if (d.Accept("shared::cta")) d.inst.space = Space::kShared;
       d.Expect("b32");
       d.Address();
       d.Src(Type::kU32);
     }},
    {"tcgen05.dealloc",
     [](Decoder& d) {
       DecodeCommon(d, Dealloc);
       d.inst.traits.role = Role::kTensorFree;
       TakeExclusive(d);
       d.Expect("b32");
       d.Src(Type::kB32);
       d.Src(Type::kU32);
     }},
    {"tcgen05.relinquish_alloc_permit",
     [](Decoder& d) {
       DecodeCommon(d, Relinquish);
       d.inst.traits.role = Role::kTensorRelinquish;
     }},
};

}  // namespace
}  // namespace sim
