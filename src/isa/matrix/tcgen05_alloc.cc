// tcgen05.alloc, dealloc and relinquish_alloc_permit.
#include <algorithm>

#include "isa/issue.h"
#include "machine/tmem.h"

namespace sim {
namespace {

uint32_t ColumnCount(const Agent& agent, const Operand& op) {
  uint32_t columns = UniformValue(agent, op, "the column count");
  if (columns < 32 || columns > kTmemColumns || !std::has_single_bit(columns)) {
    Fail(agent, "tmem-columns",
         Str("the column count must be 32, 64, 128, 256 or 512, not ", columns));
  }
  return columns;
}

std::string DescribeWait(const Warp& warp, const Wait& wait) {
  return Str(wait.a, " free columns of TMEM, while its CTA holds ",
             32 * std::popcount(Tmem::Of(warp.cta).held()), " of ", kTmemColumns);
}

// The first of a pair to come takes the same columns in both CTAs, and does not wait for its peer.
bool TryReserve(const Agent& agent, const CtaGroup& group, uint32_t columns) {
  Tmem::Units held = 0;
  for (Cta* cta : group) {
    if (cta->exited()) Fail(agent, "cta-pair-exited", Str(Describe(*cta), " has exited"));
    held |= Tmem::Of(*cta).held();
  }
  for (uint32_t column = 0; column < kTmemColumns; column += columns) {
    if (held & Tmem::UnitsOf(column, columns)) continue;
    Tmem::Block block{column, columns, &agent.inst};
    for (Cta* cta : group) {
      Tmem::Of(*cta).Reserve(agent, *cta, block);
      Tmem::Of(*cta).unclaimed.push_back(block);
      cta->Wake(&Tmem::Of(*cta));
    }
    return true;
  }
  return false;
}

void Alloc(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes, kPartialTmemWarp)) return;
  Agent agent{warp, 0, inst};
  CtaGroup group(agent, inst.mode);
  Tmem& tmem = Tmem::Of(warp.cta);
  uint32_t columns = ColumnCount(agent, inst.ops[1]);
  if (tmem.relinquished_at) {
    Fail(agent, "tmem-alloc-after-relinquish",
         Str("the CTA gave up its right to allocate at ", Where(*tmem.relinquished_at)),
         "relinquish after the last allocation");
  }
  if (tmem.unclaimed.empty() && !TryReserve(agent, group, columns)) {
    return warp.Retry(inst, kAllLanes, {&tmem, DescribeWait, columns});
  }
  Tmem::Block block = tmem.unclaimed.front();
  tmem.unclaimed.pop_front();
  if (block.columns != columns) {
    Fail(agent, "tmem-columns",
         Str("asks for ", columns, " columns, but its peer asked for ", block.columns));
  }
  Ref slot = ResolveIn(agent, Space::kShared, warp.Address(inst.ops[0], 0), 4, 4);
  Write(agent, slot, &block.column, 4);
}

void Dealloc(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes, kPartialTmemWarp)) return;
  Agent agent{warp, 0, inst};
  CtaGroup group(agent, inst.mode);
  uint32_t column = UniformValue(agent, inst.ops[0], "the TMEM address");
  Tmem::Of(warp.cta).Release(agent, warp.cta, column, ColumnCount(agent, inst.ops[1]));
  for (Cta* cta : group) {
    Tmem& tmem = Tmem::Of(*cta);
    if (std::ranges::count(tmem.unclaimed, column, &Tmem::Block::column)) {
      Fail(agent, "tmem-free-before-peer",
           Str(Describe(*cta), " has not yet executed its tcgen05.alloc"),
           "put a cluster barrier between the pair's alloc and its dealloc");
    }
    cta->Wake(&tmem);
  }
}

void Relinquish(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes, kPartialTmemWarp)) return;
  CtaGroup checked({warp, 0, inst}, inst.mode);
  Tmem::Of(warp.cta).relinquished_at = &inst;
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
       if (d.Accept("shared::cta")) d.inst.space = Space::kShared;
       d.Expect("b32");
       d.Address();
       d.Src(Type::kU32);
     }},
    {"tcgen05.dealloc",
     [](Decoder& d) {
       DecodeCommon(d, Dealloc);
       d.inst.traits.role = Role::kTensorFree;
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
