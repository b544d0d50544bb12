// tcgen05.ld and tcgen05.st, between registers and tensor memory.
#include <algorithm>

#include "base/numeric.h"
#include "isa/issue.h"
#include "isa/matrix/mma_math.h"
#include "machine/tmem.h"
#include "program/linker.h"

namespace sim {
namespace {

constexpr uint32_t kMaxRegisters = 128;

enum Shape { k32x32b, k16x32bx2, k16x64b, k16x128b, k16x256b };

// A register of a thread.
struct Slot {
  uint8_t thread, reg;
};

struct Fragment {
  Shape shape;
  uint32_t registers;
  bool packed;         // A register's halves lie in the low halves of two columns.
  uint32_t split = 0;  // The offset of .16x32bx2's second half.
  uint32_t lanes = 0;  // Of TMEM.
  uint32_t words = 0;  // Per lane, in one half.
  uint32_t halves = 1;
  std::vector<Slot> slots = {};  // For each half, lane and word.
  // Of ld.red.
  bool reduce = false, maximum = false, absolute = false, keep_nan = false;
};

Slot SlotOf(Shape shape, uint32_t half, uint32_t lane, uint32_t word) {
  auto slot = [](uint32_t thread, uint32_t reg) { return Slot{uint8_t(thread), uint8_t(reg)}; };
  uint32_t quad = lane % 8 * 4, low = lane / 8;
  switch (shape) {
    case k16x64b:
      return slot(quad + word % 2 * 2 + low, word / 2);
    case k16x128b:
      return slot(quad + word % 4, word / 4 * 2 + low);
    case k16x256b:
      return slot(quad + word % 8 / 2, word / 8 * 4 + low * 2 + word % 2);
    default:
      return slot(half * 16 + lane, word);
  }
}

// The first lane that the warp reaches through `address`.
uint32_t FirstTmemLane(const Agent& agent, TmemAddress address, uint32_t lanes) {
  uint32_t quarter = agent.warp.index % 4 * 32;
  uint32_t first = address.lane < 32 ? quarter + address.lane : address.lane;
  const bool outside = first < quarter || first + lanes > quarter + 32;
  if (outside || first != address.lane) {
    const std::string message =
        Str("TMEM lanes ", address.lane, " to ", address.lane + lanes - 1, " are outside lanes ",
            quarter, " to ", quarter + 31, ", the quarter of warp ", agent.warp.index);
    if (outside) Fail(agent, "tmem-lane", message);
    Flag(agent, idiom::kImpliedTmemQuarter, message);
  }
  if (address.lane % 16) {
    Fail(agent, "misaligned-access", Str("TMEM lane ", address.lane, " is not a multiple of 16"));
  }
  return first;
}

// Moves four words of four lanes of .32x32b, where each thread's registers are one lane's words.
void MoveBlock(AccessKind kind, uint32_t* const* regs, uint32_t thread,
               uint32_t (*cells)[kMaxRegisters], uint32_t word) {
  Quad *of_registers[4], *of_lanes[4];
  for (int i = 0; i < 4; ++i) {
    of_registers[i] = reinterpret_cast<Quad*>(regs[word + i] + thread);
    of_lanes[i] = reinterpret_cast<Quad*>(cells[i] + word);
  }
  Quad* const* from = kind == AccessKind::kRead ? of_lanes : of_registers;
  Quad* const* to = kind == AccessKind::kRead ? of_registers : of_lanes;
  TransposeQuads([&](int i) -> Quad { return *from[i]; }, [&](int i, Quad quad) { *to[i] = quad; });
}

// Calls `move(register, cells)` for each register of each thread. `regs` are the data operands.
template <class Move>
void ForEachWord(Warp& warp, const Inst& inst, const Operand& taddr, const Operand* regs,
                 AccessKind kind, Move move) {
  const auto& f = inst.Attached<Fragment>();
  Agent agent{warp, 0, inst};
  TmemAddress address(UniformValue(agent, taddr, "the TMEM address"));
  uint32_t first = FirstTmemLane(agent, address, f.lanes), step = f.packed ? 2 : 1;
  uint32_t* rows[kMaxRegisters];
  for (uint32_t i = 0; i < f.registers; ++i) rows[i] = warp.U32(regs[i]);
  if (f.shape == k32x32b && !f.packed && f.words >= 4) {
    TmemColumns columns(agent, warp.cta, address.column, f.words);
    for (uint32_t thread = 0; thread < kWarpSize; thread += 4) {
      uint32_t cells[4][kMaxRegisters];
      for (int i = 0; kind == AccessKind::kRead && i < 4; ++i)
        columns.Read(first + thread + i, cells[i]);
      for (uint32_t word = 0; word < f.words; word += 4) MoveBlock(kind, rows, thread, cells, word);
      for (int i = 0; kind == AccessKind::kWrite && i < 4; ++i)
        columns.Write(first + thread + i, cells[i]);
    }
    return;
  }
  const Slot* slot = f.slots.data();
  for (uint32_t half = 0; half < f.halves; ++half) {
    TmemColumns columns(agent, warp.cta, address.column + half * f.split, f.words * step);
    for (uint32_t lane = first; lane < first + f.lanes; ++lane) {
      uint32_t row[kTmemColumns], *cells = row;
      if (kind == AccessKind::kRead) columns.Read(lane, row);
      for (uint32_t n = f.words; n > 0; --n, ++slot, cells += step) {
        move(rows[slot->reg][slot->thread], cells);
      }
      if (kind == AccessKind::kWrite) columns.Write(lane, row);
    }
  }
}

uint32_t ReduceRegisters(const Warp& warp, const Inst& inst, int thread) {
  const auto& f = inst.Attached<Fragment>();
  uint32_t result = 0;
  for (uint32_t i = 0; i < f.registers; ++i) {
    uint32_t value = warp.U32(inst.ops[i])[thread] & (f.absolute ? 0x7FFFFFFFu : ~0u);
    if (f.keep_nan && (value & 0x7FFFFFFFu) > 0x7F800000u) return 0x7FFFFFFF;
    result =
        i ? Reduce(f.maximum ? ReduceOp::kMax : ReduceOp::kMin, inst.type, result, value) : value;
  }
  return result;
}

void LoadTmem(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes, kPartialTmemWarp)) return;
  const auto& f = inst.Attached<Fragment>();
  ForEachWord(warp, inst, inst.ops.back(), inst.ops.data(), AccessKind::kRead,
              [packed = f.packed](uint32_t& reg, const uint32_t* cells) {
                reg = packed ? (cells[0] & 0xFFFF) | cells[1] << 16 : cells[0];
              });
  if (!f.reduce) return;
  for (int thread : Lanes(kAllLanes)) {
    warp.Set(inst.ops[f.registers], thread, ReduceRegisters(warp, inst, thread));
  }
}

void StoreTmem(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes, kPartialTmemWarp)) return;
  ForEachWord(warp, inst, inst.ops[0], &inst.ops[1], AccessKind::kWrite,
              [packed = inst.Attached<Fragment>().packed](uint32_t reg, uint32_t* cells) {
                cells[0] = packed ? reg & 0xFFFF : reg;
                if (packed) cells[1] = reg >> 16;
              });
}

// The use of a load's result waits for it, which some kernels take for a tcgen05.wait::ld. A mov
// is no use, since ptxas merges its result with its source.
struct UnusedResults : Extension {
  std::unordered_map<uint32_t, const Inst*> loads;  // By register.
};

void TrackResults(Warp& warp, const Inst& inst, Mask lanes) {
  inst.wrapped(warp, inst, lanes);
  const auto notify = [&](const Inst& load, FenceKind kind) {
    warp.machine.observers.Notify(&Observer::OnFence, {warp, lanes, load, kind, {}});
  };
  auto& loads = warp.state.Get<UnusedResults>().loads;
  const Inst* source = nullptr;
  for (const Operand& op : inst.ops) {
    const auto load = op.bank == Operand::kRegisters ? loads.find(op.reg) : loads.end();
    if (op.written || load == loads.end()) continue;
    source = load->second;
    if (inst.traits.role == Role::kMove) continue;
    notify(*source, FenceKind::kTensorLoadUsed);
    std::erase_if(loads, [&](const auto& item) { return item.second == source; });
    source = nullptr;
  }
  if (inst.wrapped == LoadTmem) notify(*(source = &inst), FenceKind::kTensorLoadIssued);
  for (const Operand& op : inst.ops) {
    if (op.written && source) loads[op.reg] = source;
    if (op.written && !source) loads.erase(op.reg);
  }
}

// Whether a wait follows `load` before any branch, arrival or barrier.
bool IsAwaited(const Kernel& kernel, const Inst& load) {
  for (const Inst& inst : std::span(&load, kernel.code.data() + kernel.code.size())) {
    if (inst.traits.awaits_tensor_loads && !inst.guarded) return true;
    if (inst.traits.role == Role::kBranch || inst.traits.arrives || inst.traits.waits) break;
  }
  return false;
}

// Wraps the other loads, and whatever names one of their results or a copy of one.
void WatchUnawaitedLoads(Kernel& kernel) {
  std::vector<bool> watched(kernel.registers.size());
  const auto is_watched = [&](const Operand& op) {
    return op.bank == Operand::kRegisters && watched[op.reg];
  };
  for (bool grew = true; std::exchange(grew, false);) {
    for (Inst& inst : kernel.code) {
      const bool loads = inst.exec == LoadTmem && !IsAwaited(kernel, inst);
      if (inst.wrapped || !(loads || std::ranges::any_of(inst.ops, is_watched))) continue;
      inst.wrapped = std::exchange(inst.exec, TrackResults);
      for (const Operand& op : inst.ops) {
        if (op.written && (loads || inst.traits.role == Role::kMove)) grew = watched[op.reg] = true;
      }
    }
  }
}

Fragment TakeFragment(Decoder& d, std::string_view packing) {
  d.Expect("sync");
  d.Expect("aligned");
  d.inst.traits.collective = true;
  auto shape = Shape(d.ExpectOneOf({"32x32b", "16x32bx2", "16x64b", "16x128b", "16x256b"}));
  uint32_t repeat = 1 << d.ExpectOneOf({"x1", "x2", "x4", "x8", "x16", "x32", "x64", "x128"});
  Fragment f{shape, repeat << std::max(shape - k16x64b, 0), d.Accept(packing)};
  if (f.registers > kMaxRegisters)
    d.Refuse(Str("it would move ", f.registers, " registers; 128 is the most"));
  f.lanes = shape == k32x32b ? 32 : 16;
  f.halves = shape == k16x32bx2 ? 2 : 1;
  f.words = f.registers * kWarpSize / (f.lanes * f.halves);
  for (uint32_t row = 0; row < f.halves * f.lanes; ++row) {
    for (uint32_t word = 0; word < f.words; ++word) {
      f.slots.push_back(SlotOf(shape, row / f.lanes, row % f.lanes, word));
    }
  }
  return f;
}

void TakeTmemAddress(Decoder& d, Fragment& f) {
  d.Address();
  if (f.shape != k16x32bx2) return;
  int64_t split = d.Immediate();
  if (split < 0 || split >= kTmemColumns) d.Refuse(Str("the half's offset is ", split, " columns"));
  f.split = split;
}

void DecodeLoad(Decoder& d) {
  Fragment f = TakeFragment(d, "pack::16b");
  f.reduce = d.Accept("red");
  if (f.reduce) {
    if (f.shape > k16x32bx2 || f.registers < 2 || f.packed) {
      d.Refuse(".red needs .32x32b or .16x32bx2, at least .x2, and no packing");
    }
    f.maximum = d.ExpectOneOf({"min", "max"});
    d.inst.type = d.TakeType({Type::kF32, Type::kU32, Type::kS32});
    f.absolute = d.inst.type == Type::kF32 && d.Accept("abs");
    f.keep_nan = d.inst.type == Type::kF32 && d.Accept("NaN");
  } else {
    d.Expect("b32");
  }
  d.DstVector(Type::kB32, f.registers);
  if (f.reduce) d.Dst(Type::kB32);
  TakeTmemAddress(d, f);
  d.Attach(std::move(f));
  d.inst.exec = LoadTmem;
  d.linker().RequirePass(WatchUnawaitedLoads);
}

void DecodeStore(Decoder& d) {
  Fragment f = TakeFragment(d, "unpack::16b");
  d.Expect("b32");
  TakeTmemAddress(d, f);
  d.SrcVector(Type::kB32, f.registers);
  d.Attach(std::move(f));
  d.inst.exec = StoreTmem;
}

const Family kFamily{{"tcgen05.ld", DecodeLoad}, {"tcgen05.st", DecodeStore}};

}  // namespace
}  // namespace sim
