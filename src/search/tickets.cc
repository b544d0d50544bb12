#include "search/tickets.h"

#include <algorithm>
#include <utility>

#include "program/shuffle.h"

namespace sim::search {
namespace {

constexpr size_t kMaxNodesPerTicket = 1024, kNodesCompared = 32;
// Checking a batch takes the square of its size.
constexpr size_t kMaxTicketsPerLocation = 1 << 12;

// A plain load or store of one word of the CTA's shared memory.
bool MovesWord(const Inst& inst) {
  const Role role = inst.traits.role;
  return (role == Role::kLoad || role == Role::kStore) && inst.space == Space::kShared &&
         inst.order.sem == Sem::kWeak && inst.ops.size() == 2 && Bits(inst.type) <= 64 &&
         (role == Role::kStore || !IsSigned(inst.type) || inst.ops[0].bits == Bits(inst.type));
}

}  // namespace

uint32_t Tickets::Draw(Registers& registers, const Warp& warp, int lane, const Operand& result,
                       Name location, uint64_t value) {
  const uint32_t number = tickets_.size();
  tickets_.push_back({warp.cta.launch.kernel.get(), location, value, {}});
  Hold(registers, result, lane, Add({number, nullptr, 0, {}}));
  return number;
}

Tickets::Expression Tickets::Held(const Registers& registers, const Operand& op, int lane) const {
  const auto found = op.bank == Operand::kRegisters ? registers.find(op.reg) : registers.end();
  if (found == registers.end()) return 0;
  const Expression expression = found->second[lane];
  return expression && !tickets_[nodes_[expression].ticket].distinct ? expression : 0;
}

void Tickets::Hold(Registers& registers, const Operand& op, int lane, Expression expression) {
  if (expression) {
    registers[op.reg][lane] = expression;
  } else if (const auto found = registers.find(op.reg); found != registers.end()) {
    found->second[lane] = 0;
  }
}

// The threads of a CTA mostly compute the same, and then share the node.
Tickets::Expression Tickets::Add(Node node) {
  Ticket& ticket = tickets_[node.ticket];
  for (size_t back = 1; back <= std::min<size_t>(ticket.nodes.size(), kNodesCompared); ++back) {
    const Node& recent = nodes_[ticket.nodes.end()[-back]];
    if (recent.inst == node.inst && recent.index == node.index &&
        recent.arguments == node.arguments)
      return ticket.nodes.end()[-back];
  }
  ticket.distinct |= ticket.nodes.size() == kMaxNodesPerTicket;
  ticket.nodes.push_back(nodes_.size());
  nodes_.push_back(std::move(node));
  return ticket.nodes.back();
}

void Tickets::Use(Expression expression) {
  if (!expression) return;
  Node& node = nodes_[expression];
  node.is_use = true;
  tickets_[node.ticket].distinct |= node.arguments.empty();
}

// An expression depends on one ticket. If an instruction combines two, the older counts as used.
void Tickets::Compute(Registers& registers, const Warp& warp, int lane, const Inst& inst) {
  // The predicate also decides whether a load of the other operands counts as a read.
  if (inst.traits.role == Role::kSelect) Use(Held(registers, inst.ops[3], lane));
  std::optional<uint32_t> ticket;
  for (const Operand& op : inst.ops) {
    if (const Expression held = op.written ? 0 : Held(registers, op, lane)) {
      ticket = std::max(ticket.value_or(0), nodes_[held].ticket);
    }
  }
  std::vector<Argument> arguments;
  for (size_t i = 0; ticket && i < inst.ops.size(); ++i) {
    const Operand& op = inst.ops[i];
    const Expression held = op.written ? 0 : Held(registers, op, lane);
    if (held && nodes_[held].ticket == ticket) {
      arguments.push_back({held, op.negated});
      continue;
    }
    Use(held);
    arguments.push_back({0, op.written     ? 0
                            : op.bits == 1 ? warp.Pred(op) >> lane & 1
                                           : warp.Get(op, lane)});
  }
  for (uint32_t i = 0; i < inst.ops.size(); ++i) {
    if (inst.ops[i].written)
      Hold(registers, inst.ops[i], lane, ticket ? Add({*ticket, &inst, i, arguments}) : 0);
  }
}

void Tickets::UseWords(const Cta& cta, uint64_t address, uint64_t size) {
  const auto words = shared_.find(&cta);
  if (words == shared_.end()) return;
  auto word = words->second.lower_bound(address & -sizeof(uint64_t));
  // A word that is used is the same for all tickets that are alike, so it need not be followed.
  while (word != words->second.end() && word->first < address + size) {
    const bool overlaps = word->first + word->second.size > address;
    if (overlaps) Use(word->second.expression);
    word = overlaps ? words->second.erase(word) : std::next(word);
  }
}

void Tickets::MoveWord(Registers& registers, const Warp& warp, int lane, const Inst& inst) {
  const bool loads = inst.traits.role == Role::kLoad;
  const Operand &pointer = inst.ops[loads], &data = inst.ops[!loads];
  Use(Held(registers, pointer, lane));
  const uint64_t address = warp.Address(pointer, lane) & LowBits(kRankShift),
                 size = Bytes(inst.type);
  std::map<uint64_t, Word>& words = shared_[&warp.cta];
  const auto word = words.find(address);
  const bool whole = word != words.end() && word->second.size == size;
  if (!whole) UseWords(warp.cta, address, size);
  const Expression present = whole ? word->second.expression : 0;
  if (loads) return Hold(registers, data, lane, present);
  const Expression held = Held(registers, data, lane);
  const Expression stored =
      held ? Add({nodes_[held].ticket, nullptr, Bits(inst.type), {{held, 0}}}) : 0;
  if (stored != present) exchanged_.insert(exchanged_.end(), {present, stored});
  stored ? void(words[address] = {size, stored}) : void(words.erase(address));
}

void Tickets::OnEqualStores() {
  for (Expression expression : std::exchange(exchanged_, {})) Use(expression);
}

void Tickets::OnSharedAccess(const Inst& inst, const Cta& cta, uint64_t address, uint64_t size) {
  if (!MovesWord(inst)) UseWords(cta, address, size);
}

void Tickets::OnStep(Registers& registers, const KernelFacts& facts, const Warp& warp, Mask lanes,
                     const Inst& inst) {
  auto is_held = [&](const Operand& op) {
    return op.bank == Operand::kRegisters && registers.contains(op.reg);
  };
  exchanged_.clear();
  const bool touches =
      (inst.guarded && is_held(inst.guard)) || std::ranges::any_of(inst.ops, is_held);
  if (!touches && !(MovesWord(inst) && shared_.contains(&warp.cta))) return;
  const bool delays = facts.OnlyDelays(inst);
  if (inst.guarded) {
    for (int lane : Lanes(delays ? 0 : lanes)) Use(Held(registers, inst.guard, lane));
    lanes &= warp.Pred(inst.guard);
  }
  if (inst.traits.shuffles) return;
  const bool computes = !delays && OnlyComputes(*warp.cta.launch.kernel, inst);
  for (int lane : Lanes(lanes)) {
    if (computes) {
      Compute(registers, warp, lane, inst);
    } else if (MovesWord(inst)) {
      MoveWord(registers, warp, lane, inst);
    } else {
      // Asynchronous work may also read its results, as wgmma does.
      for (const Operand& op : inst.ops) {
        if (!delays && (!op.written || inst.traits.async != AsyncKind::kNone))
          Use(Held(registers, op, lane));
      }
      for (const Operand& op : inst.ops) {
        if (op.written) Hold(registers, op, lane, 0);
      }
    }
  }
}

void Tickets::OnShuffle(Registers& registers, const Warp& warp, const Parties& parties) {
  if (registers.empty()) return;
  Expression given[kWarpSize] = {};
  for (const Party& party : parties) {
    const std::vector<Operand>& ops = party.inst->ops;
    for (int lane : Lanes(party.lanes)) {
      given[lane] = Held(registers, ops[kShuffled], lane);
      for (const Operand& op : std::span(ops).subspan(kShuffleLane)) Use(Held(registers, op, lane));
    }
  }
  for (const Party& party : parties) {
    const std::vector<Operand>& ops = party.inst->ops;
    for (int lane : Lanes(party.lanes)) {
      const int from = ShuffleSource(party.inst->mode, lane, warp.Get(ops[kShuffleLane], lane),
                                     warp.Get(ops[kShuffleControl], lane));
      Hold(registers, ops[0], lane, given[from < 0 ? lane : from]);
      Hold(registers, ops[1], lane, 0);
    }
  }
}

// The attempts that a blocking wait leaves out would have used the ticket too.
void Tickets::OnWait(const Registers& registers, int lane,
                     const std::shared_ptr<const PollTest>& test, Name location) {
  Wait wait{test, {}};
  std::optional<uint32_t> ticket;
  for (size_t i = 0; i < test->entries().size(); ++i) {
    Expression held = Held(registers, test->EntryRegister(i), lane);
    const uint32_t from = nodes_[held].ticket;
    if (held && tickets_[from].location == location && ticket.value_or(from) == from) {
      ticket = from;
    } else {
      Use(std::exchange(held, 0));
    }
    wait.entries.push_back(held);
  }
  if (!ticket) return;
  std::vector<Wait>& waits = tickets_[*ticket].waits;
  if (waits.empty() || *waits.back().test != *test || waits.back().entries != wait.entries) {
    waits.push_back(std::move(wait));
  }
}

std::vector<uint64_t> Tickets::Uses(Warp& any_warp, const Ticket& ticket, uint64_t value) {
  std::vector<uint64_t> uses, operands;
  for (Expression expression : ticket.nodes) {
    Node& node = nodes_[expression];
    operands.clear();
    for (auto [from, constant] : node.arguments)
      operands.push_back(from ? nodes_[from].value ^ constant : constant);
    if (node.inst) any_warp.Compute(*ticket.kernel, *node.inst, operands.data());
    node.value = node.inst          ? operands[node.index]
                 : operands.empty() ? value
                                    : operands[0] & LowBits(node.index);
    if (node.is_use) uses.push_back(node.value);
  }
  for (const Wait& wait : ticket.waits) {
    PollTest test = *wait.test;
    for (size_t i = 0; i < wait.entries.size(); ++i) {
      if (wait.entries[i]) test.SetEntry(i, nodes_[wait.entries[i]].value);
    }
    const auto [known, fresh] =
        accepted_.try_emplace({&test.inst(), ticket.location, test.entries()});
    if (fresh) {
      std::vector<bool> accepts;
      for (uint64_t held : values_.at(ticket.location)) {
        accepts.push_back(test.Passes(any_warp, reinterpret_cast<const uint8_t*>(&held)));
      }
      known->second = value_sets_.try_emplace(std::move(accepts), value_sets_.size()).first->second;
    }
    uses.push_back(known->second);
  }
  return uses;
}

bool Tickets::Alike(Warp& any_warp, const Batch::Member& member,
                    const std::optional<std::vector<uint64_t>>& values) {
  if (member.ticket == Batch::kNoTicket) return true;
  const Ticket& ticket = tickets_[member.ticket];
  if (ticket.distinct || !values) return false;
  const std::vector<uint64_t> actual = Uses(any_warp, ticket, ticket.value);
  return std::ranges::all_of(
      *values, [&](uint64_t value) { return Uses(any_warp, ticket, value) == actual; });
}

// Starting over pays only if it spares a race among three or more.
void Tickets::Learn(Warp& any_warp, const std::deque<Batch>& batches) {
  std::unordered_map<Name, size_t> updates, drawn;
  for (const Batch& batch : batches) updates[batch.location] += batch.members.size();
  for (const Ticket& ticket : tickets_) ++drawn[ticket.location];
  std::set<Name> worthwhile;
  std::set<Tree::Swap>& swaps = tree_.found_swaps = {};
  for (const Batch& batch : batches) {
    const size_t count = drawn[batch.location];
    if (!count || count > kMaxTicketsPerLocation || updates[batch.location] < 3) continue;
    for (uint64_t number = batch.first + 1; number <= batch.last(); ++number)
      swaps.emplace(batch.location, number);
    if (!batch.previous) continue;
    const Batch::Member &earlier = batch.previous->members.back(), &later = batch.members[0];
    const std::optional<uint64_t> swapped = batch.ReadIfSwapped(earlier, later);
    if (!swapped || !Alike(any_warp, earlier, {{*swapped}}) ||
        !Alike(any_warp, later, {{earlier.read}}))
      continue;
    swaps.emplace(batch.location, batch.first);
    if (batch.races_with_previous) worthwhile.insert(batch.location);
  }
  std::erase_if(swaps, [&](const Tree::Swap& swap) { return !worthwhile.contains(swap.first); });
}

void Tickets::LearnOrCheck(Warp& any_warp, const std::deque<Batch>& batches) {
  if (!any()) return;
  accepted_.clear();
  if (tree_.learning()) return Learn(any_warp, batches);
  for (const Batch& batch : batches) {
    if (!batch.unordered || !Follows(batch.location)) continue;
    const std::optional<std::vector<uint64_t>> between = batch.ValuesBetween();
    between ? values_[batch.location].insert(between->begin(), between->end())
            : tree_.Withdraw(kTicketsCommute, batch.location);
  }
  for (const Batch& batch : batches) {
    if (!batch.unordered || !batch.has_results) continue;
    auto alike = [&](const Batch::Member& member) {
      return Alike(any_warp, member, batch.ValuesReadBy(member));
    };
    if (!std::ranges::all_of(batch.members, alike)) tree_.Withdraw(kTicketsCommute, batch.location);
  }
}

}  // namespace sim::search
