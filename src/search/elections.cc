#include "search/elections.h"

#include <algorithm>
#include <utility>

namespace sim::search {
namespace {

constexpr int kTriedPerClass = 2;

// The basic blocks of a kernel, and which of them post-dominate each.
class ControlFlow {
 public:
  explicit ControlFlow(const Kernel& kernel) {
    std::map<uint32_t, std::vector<uint32_t>> jumps;
    const uint32_t size = kernel.code.size();
    for (size_t i = 0; i < kernel.branches.size(); ++i)
      jumps[kernel.branches[i]] = kernel.targets[i];
    for (uint32_t pc = 0; pc < size; ++pc) {
      if (kernel.code[pc].traits.role == Role::kExit) jumps[pc] = {size};
    }
    std::set<uint32_t> starts{0, size};
    for (auto& [pc, targets] : jumps) {
      starts.insert(pc + 1);
      starts.insert(targets.begin(), targets.end());
    }
    starts_.assign(starts.begin(), starts.end());
    const size_t end = starts_.size() - 1;
    successors_.resize(end + 1);
    for (size_t block = 0; block < end; ++block) {
      const uint32_t last = starts_[block + 1] - 1;
      const Inst& inst = kernel.code[last];
      const bool leaves = inst.traits.role == Role::kBranch || inst.traits.role == Role::kExit;
      if (inst.guarded || !leaves) successors_[block].push_back(block + 1);
      for (uint32_t target : jumps[last]) successors_[block].push_back(BlockOf(target));
    }
    followers_.assign(end + 1, std::vector<uint64_t>(end / 64 + 1, ~uint64_t{0}));
    std::ranges::fill(followers_[end], 0);
    for (bool changed = true; std::exchange(changed, false);) {
      for (size_t block = end; block-- > 0;) {
        for (size_t next : successors_[block]) {
          for (size_t i = 0; i < followers_[block].size(); ++i) {
            const uint64_t through =
                followers_[next][i] | (next / 64 == i ? uint64_t{1} << next % 64 : 0);
            changed |= (followers_[block][i] & ~through) != 0;
            followers_[block][i] &= through;
          }
        }
      }
    }
  }

  size_t size() const { return starts_.size() - 1; }
  uint32_t Start(size_t block) const { return starts_[block]; }
  const std::vector<size_t>& Successors(size_t block) const { return successors_[block]; }

  // The instructions that run or not as the one at `pc` decides.
  std::vector<uint32_t> ControlledBy(uint32_t pc) const {
    const size_t from = BlockOf(pc);
    std::vector<uint32_t> controlled;
    if (pc + 1 != starts_[from + 1] || successors_[from].size() < 2) return controlled;
    std::vector<bool> seen(starts_.size());
    for (std::vector<size_t> open = successors_[from]; !open.empty();) {
      const size_t block = open.back();
      open.pop_back();
      if (seen[block] || block + 1 == starts_.size() ||
          followers_[from][block / 64] >> block % 64 & 1)
        continue;
      seen[block] = true;
      for (uint32_t at = starts_[block]; at < starts_[block + 1]; ++at) controlled.push_back(at);
      open.insert(open.end(), successors_[block].begin(), successors_[block].end());
    }
    return controlled;
  }

 private:
  size_t BlockOf(uint32_t pc) const {
    return std::ranges::upper_bound(starts_, pc) - starts_.begin() - 1;
  }

  std::vector<uint32_t> starts_;  // And then the size of the code, for the end of the kernel.
  std::vector<std::vector<size_t>> successors_;
  std::vector<std::vector<uint64_t>> followers_;  // A bit for each strict post-dominator.
};

std::vector<uint32_t> Sources(const Inst& inst) {
  std::vector<uint32_t> sources;
  if (inst.guarded && inst.guard.bank == Operand::kRegisters) sources.push_back(inst.guard.reg);
  for (const Operand& op : inst.ops) {
    if (op.bank == Operand::kRegisters && !op.written) sources.push_back(op.reg);
  }
  return sources;
}

// Whether its result can differ between lanes that give it the same operands.
bool ReadsLaneState(const Kernel& kernel, const Inst& inst) {
  const bool may_be_local =
      inst.space == Space::kLocal || (inst.space == Space::kGeneric && kernel.local_bytes);
  return inst.traits.collective || inst.traits.role == Role::kCarry ||
         (inst.traits.role == Role::kLoad && may_be_local);
}

// A forward data-flow analysis: what depends on an election.
struct Dependence {
  std::vector<bool> controlled;  // By instruction.
  std::vector<bool> ever;        // By register, at any point.
  // For each instruction that reads such registers: all that are such as it runs, and the
  // instructions that it controls.
  std::map<uint32_t, std::pair<std::set<uint32_t>, std::vector<uint32_t>>> readers;

  explicit Dependence(const Kernel& kernel)
      : controlled(kernel.code.size()), ever(kernel.registers.size()) {
    const ControlFlow flow(kernel);
    std::vector<bool> read(kernel.registers.size());
    for (const Inst& inst : kernel.code) {
      for (uint32_t reg : Sources(inst)) read[reg] = true;
    }
    std::vector<std::set<uint32_t>> on_entry(flow.size() + 1);
    for (bool changed = true; std::exchange(changed, false);) {
      for (size_t block = 0; block < flow.size(); ++block) {
        std::set<uint32_t> elected = on_entry[block];
        for (uint32_t pc = flow.Start(block); pc < flow.Start(block + 1); ++pc) {
          const Inst& inst = kernel.code[pc];
          const bool reads = std::ranges::any_of(
              Sources(inst), [&](uint32_t reg) { return elected.contains(reg); });
          if (reads && !controlled[pc]) {
            const auto [reader, fresh] = readers.try_emplace(pc);
            reader->second.first = elected;
            if (fresh) reader->second.second = flow.ControlledBy(pc);
            for (uint32_t at : reader->second.second) {
              if (!controlled[at]) changed = controlled[at] = true;
            }
          }
          for (const Operand& op : inst.ops) {
            if (!op.written || !read[op.reg]) continue;
            if (reads || controlled[pc] || inst.traits.role == Role::kElect) {
              ever[op.reg] = true;
              elected.insert(op.reg);
            } else if (!inst.guarded && inst.traits.async == AsyncKind::kNone) {
              elected.erase(op.reg);
            }
          }
        }
        for (size_t next : flow.Successors(block)) {
          for (uint32_t reg : elected) changed |= on_entry[next].insert(reg).second;
        }
      }
    }
  }
};

// The loads whose results may reach `registers` through arithmetic.
std::vector<uint32_t> LoadsBehind(const Kernel& kernel, std::set<uint32_t> registers) {
  auto feeds = [&](const Inst& inst) {
    return std::ranges::any_of(inst.ops,
                               [&](auto& op) { return op.written && registers.contains(op.reg); });
  };
  for (size_t known = 0; std::exchange(known, registers.size()) != registers.size();) {
    for (size_t pc = kernel.code.size(); pc-- > 0;) {
      const Inst& inst = kernel.code[pc];
      if (feeds(inst) && OnlyComputes(kernel, inst))
        std::ranges::copy(Sources(inst), std::inserter(registers, registers.end()));
    }
  }
  std::vector<uint32_t> loads;
  for (uint32_t pc = 0; pc < kernel.code.size(); ++pc) {
    if (kernel.code[pc].traits.role == Role::kLoad && feeds(kernel.code[pc])) loads.push_back(pc);
  }
  return loads;
}

}  // namespace

ElectedCode::ElectedCode(KernelFacts& facts) : inputs_(facts.kernel.code.size()) {
  const Kernel& kernel = facts.kernel;
  const Dependence depends(kernel);
  std::set<uint32_t> leaders_inputs;
  for (uint32_t pc = 0; pc < kernel.code.size(); ++pc) {
    const Inst& inst = kernel.code[pc];
    const auto reader = depends.readers.find(pc);
    const bool reads = reader != depends.readers.end();
    const bool writes =
        std::ranges::any_of(inst.ops, [&](auto& op) { return op.written && depends.ever[op.reg]; });
    reveals_leader_ |= inst.traits.role == Role::kElect
                           ? reads || depends.controlled[pc] || depends.ever[inst.ops[0].reg]
                           : writes && ReadsLaneState(kernel, inst);
    if (depends.controlled[pc] && !reads) continue;  // A loop's test controls itself.
    const bool orders = facts.ReachOf(inst) == Reach::kMachine || inst.traits.role == Role::kFence;
    if (!reads && !writes && (inst.traits.collective || (!inst.synchronizes && !orders))) continue;
    std::set<uint32_t> inputs;
    if (reads || writes || inst.synchronizes)
      std::ranges::copy(Sources(inst), std::inserter(inputs, inputs.end()));
    if (inst.guarded && inst.guard.bank == Operand::kRegisters) inputs.insert(inst.guard.reg);
    if (reads) {
      for (uint32_t at : reader->second.second) {
        for (uint32_t reg : Sources(kernel.code[at])) {
          if (std::ranges::binary_search(facts.LiveBefore(inst), reg)) inputs.insert(reg);
        }
      }
      std::erase_if(inputs, [&](uint32_t reg) { return reader->second.first.contains(reg); });
    }
    inputs_[pc].emplace(inputs.begin(), inputs.end());
    if (reads) leaders_inputs.merge(inputs);
  }
  // A load whose value only the leader uses races only in that lane, so its address matters too.
  for (uint32_t pc : LoadsBehind(kernel, std::move(leaders_inputs))) {
    if (!inputs_[pc] && !depends.controlled[pc]) inputs_[pc] = Sources(kernel.code[pc]);
  }
}

void Elections::OnStep(Profile& profile, const ElectedCode& code, const Warp& warp, Mask active,
                       uint32_t pc) {
  const std::vector<uint32_t>* inputs = code.Inputs(pc);
  for (int lane : Lanes(inputs ? active : 0)) {
    profile.hashes[lane] = HashRegisters(Mix(profile.hashes[lane], pc), warp, lane, *inputs);
  }
}

void Elections::OnRendezvous(Profile& profile, const Parties& parties) {
  for (int lane : Lanes(parties.lanes))
    profile.hashes[lane] = Mix(profile.hashes[lane], parties.lanes);
  if (parties.begin()->inst->traits.role == Role::kElect)
    profile.members.insert(last_members_ = parties.lanes);
}

uint32_t Elections::Choose(uint32_t count) {
  return tree_.ChooseOnDemand(count, elections_[last_members_].node);
}

void Elections::TryAllLanes() {
  for (const auto& [members, election] : elections_)
    tree_.Offer(election.node, LowBits(std::popcount(members)));
}

void Elections::Finish(const Profile& profile, const ElectedCode& code) {
  const bool tries_all = code.reveals_leader() || !tree_.Assumes(kPartialOrder);
  for (Mask members : profile.members) {
    Election& election = elections_[members];
    std::map<uint64_t, int> sizes;
    Mask options = 0;
    int option = 0;
    for (int lane : Lanes(members)) {
      election.classes[lane] = Mix(election.classes[lane], profile.hashes[lane]);
      if (++sizes[election.classes[lane]] <= kTriedPerClass || tries_all) options |= Bit(option);
      ++option;
    }
    tree_.Offer(election.node, options);
  }
}

}  // namespace sim::search
