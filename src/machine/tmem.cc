#include "machine/tmem.h"

#include <algorithm>

namespace sim {

Tmem::Units Tmem::UnitsOf(uint32_t column, uint32_t columns) {
  return LowBits((column + columns + 31) / 32) & ~LowBits(column / 32);
}

// A cluster's state is destroyed before its CTAs, so no task outlives the cells.
void Tmem::AddToBacklog(const CtaGroup& group, uint32_t column, uint32_t columns,
                        std::unique_ptr<const Backlog::Task> task, uint64_t multiply_adds) {
  for (Cta* cta : group) Of(*cta).in_backlog_ |= UnitsOf(column, columns);
  Cta& first = *group.ctas[0];
  first.cluster.state.Get<Backlog>().Add(first.machine, std::move(task), multiply_adds);
}

void Tmem::AwaitBacklog(Cta& cta, Units units) {
  if (!(units & in_backlog_)) return;
  cta.cluster.state.Get<Backlog>().Finish();
  in_backlog_ = 0;
}

void Tmem::Reserve(const Agent& agent, Cta& cta, const Block& block) {
  AwaitBacklog(cta, UnitsOf(block.column, block.columns));
  if (!cells_) cells_ = std::make_unique_for_overwrite<uint32_t[]>(kTmemLanes * kTmemColumns);
  for (uint32_t lane = 0; lane < kTmemLanes; ++lane) {
    std::memset(&cells_[lane * kTmemColumns + block.column], kPoison, 4 * block.columns);
  }
  held_ |= UnitsOf(block.column, block.columns);
  freed_ &= ~held_;
  blocks.push_back(block);
  ++cta.machine.changes;
  cta.machine.observers.Notify(&Observer::OnTensorAlloc,
                               {agent, cta, false, block.column, block.columns});
}

Tmem::Units Tmem::taken() const {
  return std::ranges::any_of(blocks, &Block::exclusive) ? UnitsOf(0, kTmemColumns) : held_;
}

void Tmem::Release(const Agent& agent, Cta& cta, uint32_t column, uint32_t columns,
                   bool exclusive) {
  auto block = std::ranges::find(blocks, column, &Block::column);
  if (block == blocks.end()) {
    Fail(agent, "tmem-double-free", Str("no live allocation starts at column ", column));
  }
  if (block->columns != columns) {
    Fail(agent, "tmem-free-size",
         Str("frees ", columns, " columns of the ", block->columns, " allocated at ",
             Where(*block->alloc)));
  }
  if (block->exclusive != exclusive) {
    Fail(agent, "tmem-free-size/exclusive",
         Str("the allocation at ", Where(*block->alloc), exclusive ? " is not" : " is",
             " exclusive"));
  }
  blocks.erase(block);
  held_ &= ~UnitsOf(column, columns);
  freed_ |= UnitsOf(column, columns);
  ++cta.machine.changes;
  cta.machine.observers.Notify(&Observer::OnTensorAlloc, {agent, cta, true, column, columns});
}

void Tmem::OnCtaExit(Cta& cta) {
  if (blocks.empty()) return;
  const Block& block = blocks.front();
  throw Fault{MakeFinding(*block.alloc, "tmem-leak",
                          {{"detail", Str(Describe(cta), " exits while it holds ", block.columns,
                                          " columns of TMEM, from column ", block.column)}})};
}

TmemColumns::TmemColumns(const Agent& agent, Cta& cta, uint32_t column, uint32_t columns, When when)
    : agent_(agent), cta_(&cta), column_(column), columns_(columns) {
  Tmem& tmem = Tmem::Of(cta);
  cells_ = tmem.cells_.get();
  auto range = [&] {
    return Str("TMEM columns ", column, " to ", column + columns - 1, " of ", Describe(cta));
  };
  if (column + columns > kTmemColumns) {
    Fail(agent, "out-of-bounds", Str(range(), " reach past the ", kTmemColumns, " that exist"));
  }
  Tmem::Units units = Tmem::UnitsOf(column, columns);
  if (units & ~(tmem.held_ | tmem.freed_)) {
    Fail(agent, "out-of-bounds/tmem", Str(range(), " are not all allocated"));
  }
  if (units & tmem.freed_) {
    Flag(agent, "tmem-free-under-access", Str(range(), " were already freed"));
  }
  if (when == kNow) tmem.AwaitBacklog(cta, units);
}

Ref TmemColumns::At(uint32_t lane) const {
  uint32_t index = lane * kTmemColumns + column_;
  return {reinterpret_cast<uint8_t*>(cells_ + index), Space::kTensor, 4 * index, cta_};
}

CtaGroup::CtaGroup(const Agent& agent, int size) : size(size) {
  Cta& cta = agent.warp.cta;
  int& used = Tmem::Of(cta).cta_group;
  if (used && used != size) {
    Fail(agent, "cta-group-mixed", Str("the kernel has already used cta_group::", used));
  }
  used = size;
  auto& cluster = cta.cluster.ctas;
  if (cluster.size() % size) {
    Fail(agent, "cta-pair-cluster",
         Str("a pair needs a cluster with an even number of CTAs, not ", cluster.size()));
  }
  for (int i = 0; i < size; ++i) ctas[i] = cluster[cta.rank / size * size + i].get();
}

int TakeCtaGroup(Decoder& d) {
  return d.inst.traits.cta_group = 1 + d.ExpectOneOf({"cta_group::1", "cta_group::2"});
}

uint32_t UniformValue(const Agent& agent, const Operand& op, std::string_view what) {
  uint64_t first = agent.warp.Address(op, 0);
  for (int lane = 1; lane < kWarpSize; ++lane) {
    uint64_t other = agent.warp.Address(op, lane);
    if (other == first) continue;
    Fail(agent, "tmem-divergent-operand",
         Str(what, " must be the same in all lanes, but is ", Hex{first}, " in lane 0 and ",
             Hex{other}, " in lane ", lane));
  }
  return first;
}

void ShiftLanesDown(const Agent& agent, Cta& cta, uint32_t column) {
  TmemColumns columns(agent, cta, column, 8);
  for (uint32_t lane = 0; lane < kTmemLanes; ++lane) {
    if (lane % 32 == 31) continue;
    uint32_t cells[8];
    columns.Read(lane + 1, cells);
    columns.Write(lane, cells);
  }
}

}  // namespace sim
