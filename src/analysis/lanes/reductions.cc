#include "analysis/lanes/reductions.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "analysis/lanes/thread_constants.h"
#include "machine/machine.h"
#include "program/liveness.h"
#include "program/shuffle.h"

namespace sim {
namespace {

constexpr uint8_t kLaneBits = kWarpSize - 1;

// How a register depends on each bit of the lane's index. It is symmetric in a bit if it is made of
// both inputs of a butterfly's step across that bit, or of neither, and of nothing else that
// varies.
struct Dependence {
  uint8_t varies = 0;
  uint8_t own = 0;       // It is made of what the lane gives to that step.
  uint8_t partner = 0;   // It is made of what the lane gets from it.
  bool rounded = false;  // Floating-point arithmetic has combined the two.

  uint8_t symmetric() const { return kLaneBits & ~varies & ~(own ^ partner); }
  // What it gives to an instruction whose operands vary in `bits`. A reduction that has crossed one
  // of them is over, and is no partner to an input of its steps: `x / sum` is not symmetric.
  Dependence Beside(uint8_t bits) const {
    const uint8_t crossed = own & partner & ~varies;
    if (!(crossed & bits)) return *this;
    return {varies, uint8_t(own & ~crossed), uint8_t(partner & ~crossed), rounded};
  }
  void Join(const Dependence& other) {
    varies |= other.varies;
    own |= other.own;
    partner |= other.partner;
    rounded |= other.rounded;
  }
  bool operator==(const Dependence&) const = default;
};

class Symmetry {
 public:
  explicit Symmetry(Warp& warp)
      : warp_(warp),
        kernel_(*warp.cta.launch.kernel),
        constants_(warp),
        inputs_(kernel_.registers.size()),
        registers_(kernel_.registers.size()) {
    for (const Preset& preset : kernel_.presets) {
      if (preset.kind != Preset::kSpecial) continue;
      const auto in_lane = [&](int lane) { return preset.special(warp, lane, preset.argument); };
      if (in_lane(0) != in_lane(1)) registers_[preset.operand.reg].varies = kLaneBits;
    }
    for (const Inst& inst : kernel_.code) {
      if (const uint8_t bit = ButterflyBit(inst)) MarkInput(inst.ops[kShuffled], bit, true);
    }
    for (bool changed = true; std::exchange(changed, false);) {
      for (const Inst& inst : kernel_.code) changed |= Visit(inst);
    }
  }

  std::vector<uint8_t> RoundedBits() const {
    std::vector<uint8_t> bits;
    for (const Dependence& each : registers_) bits.push_back(each.rounded ? each.symmetric() : 0);
    return bits;
  }

 private:
  // The bit in which each lane's index differs from that of the lane that it reads, or zero.
  uint8_t ButterflyBit(const Inst& inst) {
    const auto sources = inst.traits.shuffles ? constants_.SourcesOf(inst) : std::nullopt;
    const unsigned bit = sources ? (*sources)[0] : 0;
    if (!std::has_single_bit(bit)) return 0;
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      if (unsigned((*sources)[lane]) != (lane ^ bit)) return 0;
    }
    return bit;
  }

  // The factors of a product count as inputs too, since an fma uses them in its place.
  void MarkInput(const Operand& op, uint8_t bit, bool or_factors) {
    if (!IsRegister(op) || !marked_.insert({op.reg, bit, or_factors}).second) return;
    inputs_[op.reg] |= bit;
    const Inst* inst = constants_.DefinitionOf(op);
    if (!inst || !OnlyComputes(kernel_, *inst)) return;
    const bool copies = inst->traits.role == Role::kMove || inst->ops.size() == 2;
    if (!copies && !(or_factors && inst->ops.size() == 3 && IsFloat(inst->type))) return;
    for (const Operand& source : inst->ops) {
      if (!source.written) MarkInput(source, bit, or_factors && copies);
    }
  }

  Dependence Of(const Operand& op) {
    if (!IsRegister(op)) return {};
    const auto row = constants_.ValueOf(op);
    Dependence result = row ? Dependence{} : registers_[op.reg];
    for (int bit = 1; row && bit < kWarpSize; bit *= 2) {
      for (int lane = 0; lane < kWarpSize; ++lane)
        result.varies |= (*row)[lane] != (*row)[lane ^ bit] ? bit : 0;
    }
    const uint8_t given = inputs_[op.reg] & ~result.symmetric();
    return {uint8_t(result.varies & ~given), uint8_t(result.own | given),
            uint8_t(result.partner & ~given), result.rounded};
  }

  // Tries two numbers that are ordinary and unequal in every floating-point format.
  bool Commutes(const Inst& inst) {
    constexpr uint64_t a = 0x3C003C003C003C00, b = 0x4000400040004000;
    uint64_t forward[] = {0, a, b}, backward[] = {0, b, a};
    warp_.Compute(kernel_, inst, forward);
    warp_.Compute(kernel_, inst, backward);
    return forward[0] == backward[0];
  }

  Dependence ResultOf(const Inst& inst) {
    if (const uint8_t bit = ButterflyBit(inst)) {
      const Dependence source = Of(inst.ops[kShuffled]);
      const uint8_t asymmetric = kLaneBits & ~source.symmetric();
      return {uint8_t(asymmetric & ~bit), 0, uint8_t(asymmetric & bit), source.rounded};
    }
    const bool loads = inst.traits.role == Role::kLoad && inst.space != Space::kLocal;
    if (!loads && !OnlyComputes(kernel_, inst)) return {kLaneBits};
    Dependence result = inst.guarded ? Of(inst.guard) : Dependence{};
    uint8_t varies = 0;
    for (const Operand& op : inst.ops) varies |= op.written ? 0 : Of(op).varies;
    for (const Operand& op : inst.ops) {
      if (!op.written) result.Join(Of(op).Beside(varies));
    }
    if (loads) return {uint8_t(kLaneBits & ~result.symmetric())};
    // A difference of the two inputs is no reduction until it is added to one, as in Welford's
    // mean.
    if (inst.ops.size() == 3 && IsFloat(inst.type)) {
      const Dependence a = Of(inst.ops[1]), b = Of(inst.ops[2]);
      const uint8_t combined = (a.own ^ a.partner) & (b.own ^ b.partner) & (a.own ^ b.own);
      if (combined && inst.traits.role == Role::kOther && !Commutes(inst)) result.own &= ~combined;
    }
    result.rounded |=
        result.own & result.partner && inst.traits.role == Role::kOther && IsFloat(inst.type);
    return result;
  }

  bool Visit(const Inst& inst) {
    if (std::ranges::none_of(inst.ops, &Operand::written)) return false;
    const Dependence result = ResultOf(inst);
    bool changed = false;
    for (const Operand& op : inst.ops) {
      if (!op.written || !IsRegister(op)) continue;
      const Dependence before = registers_[op.reg];
      registers_[op.reg].Join(result);
      changed |= before != registers_[op.reg];
    }
    return changed;
  }

  Warp& warp_;
  const Kernel& kernel_;
  ThreadConstants constants_;
  std::vector<uint8_t> inputs_;  // By register, the bits across which it is shuffled.
  std::set<std::tuple<uint32_t, uint8_t, bool>> marked_;  // The arguments of `MarkInput` so far.
  std::vector<Dependence> registers_;
};

// Whether two lanes that differ only in `lane_bits` hold `a` and `b` in the same byte of `op`.
bool HoldsBoth(Warp& warp, const Operand& op, int lane_bits, uint8_t a, uint8_t b) {
  for (int shift = 0; lane_bits && shift < std::min<int>(op.bits, 64); shift += 8) {
    const auto byte = [&](int lane) { return uint8_t(warp.Get(op, lane) >> shift); };
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int other = 0; byte(lane) == a && other < kWarpSize; ++other) {
        if (!((lane ^ other) & ~lane_bits) && byte(other) == b) return true;
      }
    }
  }
  return false;
}

}  // namespace

// The bytes are looked for in any lane, since an stmatrix takes those of a row from several.
bool Reductions::IsAnotherRounding(Warp& warp, const Inst& store, std::span<const uint8_t> stored,
                                   const uint8_t* present) {
  if (symmetric_.empty()) symmetric_ = Symmetry(warp).RoundedBits();
  const std::span old(present, stored.size());
  return !std::ranges::equal(stored, old) &&
         std::ranges::equal(stored, old, [&](uint8_t a, uint8_t b) {
           return a == b || std::ranges::any_of(store.ops, [&](const Operand& op) {
                    return IsRegister(op) && !op.is_address &&
                           HoldsBoth(warp, op, symmetric_[op.reg], a, b);
                  });
         });
}

}  // namespace sim
