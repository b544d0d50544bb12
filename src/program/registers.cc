#include <algorithm>
#include <map>
#include <numeric>

#include "program/kernel.h"
#include "program/liveness.h"

namespace sim {
namespace {

template <class Visit>
void ForEachRegister(Inst& inst, Visit visit) {
  if (inst.guarded && inst.guard.bank == Operand::kRegisters) visit(inst.guard);
  for (Operand& op : inst.ops) {
    if (op.bank == Operand::kRegisters) visit(op);
  }
}

// A register lives from its first mention to its last, and throughout any loop that might carry it.
void FindLifetimes(Kernel& kernel) {
  std::vector<bool> read_first(kernel.registers.size());
  for (uint32_t pc = 0; pc < kernel.code.size(); ++pc) {
    Inst& inst = kernel.code[pc];
    ForEachRegister(inst, [&](const Operand& op) {
      Register& reg = kernel.registers[op.reg];
      reg.first = std::min(reg.first, pc);
      reg.last = pc;
      if (reg.first == pc && (!op.written || inst.guarded)) read_first[op.reg] = true;
    });
  }
  // A thread may also branch around the first write.
  for (uint32_t reg : Liveness(kernel).Before(0)) read_first[reg] = true;
  const std::vector<Position> positions = Positions(kernel);
  for (Register& reg : kernel.registers) {
    if (reg.pinned) reg.first = 0, reg.last = kernel.code.size() - 1;
    if (reg.first > reg.last) reg.first = reg.last;
    const Position &first = positions[reg.first], &last = positions[reg.last];
    if (!read_first[reg.operand.reg] && first.block == last.block) continue;
    // Starting at zero keeps a preset's value, and the poison in a register that nothing wrote.
    reg.first = read_first[reg.operand.reg] ? 0 : first.loop_first;
    reg.last = last.loop_last;
  }
}

}  // namespace

std::vector<Position> Positions(const Kernel& kernel) {
  const uint32_t size = kernel.code.size();
  std::vector<bool> is_target(size);
  std::vector<uint32_t> loop_end(size);
  for (size_t i = 0; i < kernel.branches.size(); ++i) {
    for (uint32_t target : kernel.targets[i]) {
      is_target[target] = true;
      loop_end[target] = std::max(loop_end[target], kernel.branches[i]);
    }
  }
  std::vector<Position> positions(size);
  for (uint32_t first = 0, block = 0; first < size;) {
    uint32_t last = first;
    for (uint32_t pc = first; pc <= last; ++pc) last = std::max(last, loop_end[pc]);
    for (uint32_t pc = first; pc <= last; ++pc)
      positions[pc] = {block += is_target[pc], first, last};
    first = last + 1;
  }
  return positions;
}

void AllocateRegisters(Kernel& kernel) {
  FindLifetimes(kernel);
  std::vector<Register>& registers = kernel.registers;
  std::vector<uint32_t> by_first(registers.size());
  std::iota(by_first.begin(), by_first.end(), 0);
  std::vector<uint32_t> by_last = by_first;
  std::ranges::stable_sort(by_first, {}, [&](uint32_t reg) { return registers[reg].first; });
  std::ranges::stable_sort(by_last, {}, [&](uint32_t reg) { return registers[reg].last; });

  constexpr uint32_t kLine = 64;
  std::map<uint32_t, std::vector<uint32_t>> free_rows;  // By size.
  auto ended = by_last.begin();
  for (uint32_t index : by_first) {
    Register& reg = registers[index];
    for (; registers[*ended].last < reg.first; ++ended) {
      const Operand& old = registers[*ended].operand;
      free_rows[RowBytes(old.bits)].push_back(old.offset);
    }
    const uint32_t size = RowBytes(reg.operand.bits);
    std::vector<uint32_t>& rows = free_rows[size];
    if (rows.empty()) {
      // Predicates come a cache line at a time, so that every other row stays aligned.
      for (uint32_t taken = 0; taken < kLine; taken += size, kernel.register_bytes += size) {
        rows.push_back(kernel.register_bytes);
      }
    }
    reg.operand.offset = rows.back();
    rows.pop_back();
  }

  auto place = [&](Operand& op) { op.offset = registers[op.reg].operand.offset; };
  for (Inst& inst : kernel.code) {
    ForEachRegister(inst, place);
    for (size_t i = 0; i < std::min(inst.ops.size(), inst.rows.size()); ++i)
      inst.rows[i] = inst.ops[i].offset | inst.ops[i].bank;
  }
  for (Preset& preset : kernel.presets) place(preset.operand);
}

}  // namespace sim
