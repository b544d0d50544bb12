#include "analysis/lanes/reductions.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>
#include <utility>

#include "analysis/lanes/thread_constants.h"
#include "base/numeric.h"
#include "machine/machine.h"
#include "program/liveness.h"
#include "program/shuffle.h"

namespace sim {
namespace {

constexpr uint8_t kLaneBits = kWarpSize - 1;
constexpr int kMostCopies = 8;  // In a row, between a value and its shuffle.

// How a register depends on each bit of the lane's index. It is symmetric in a bit if it is made of
// both inputs of a butterfly's step across that bit, or of neither, and of nothing else that
// varies.
struct Dependence {
  uint8_t varies = 0;
  uint8_t own = 0;         // It is made of what the lane gives to that step.
  uint8_t partner = 0;     // It is made of what the lane gets from it.
  bool rounded = false;    // Floating-point arithmetic has combined the two.
  uint8_t uneven = 0;      // Something other than a plain step has taken one of the two.
  Type type = Type::kB32;  // Of the last instruction that computed with it, once it is `rounded`.

  uint8_t symmetric() const { return kLaneBits & ~varies & ~(own ^ partner); }
  // What it gives to an instruction whose operands vary in `bits`. A reduction that has crossed one
  // of them is over, and is no partner to an input of its steps: `x / sum` is not symmetric.
  Dependence Beside(uint8_t bits) const {
    const uint8_t crossed = own & partner & ~varies;
    Dependence result = *this;
    if (crossed & bits) result.own &= ~crossed, result.partner &= ~crossed;
    return result;
  }
  void Join(const Dependence& other) {
    varies |= other.varies;
    own |= other.own;
    partner |= other.partner;
    rounded |= other.rounded;
    uneven |= other.uneven;
    if (type == Type::kB32) type = other.type;
  }
  bool operator==(const Dependence&) const = default;
};

// A move, or the integer conversion that takes a half to a shuffle's register or back.
bool KeepsValue(const Inst& inst) {
  return inst.traits.role == Role::kMove || (inst.ops.size() == 2 && !IsFloat(inst.type) &&
                                             inst.ops[0].bits + inst.ops[1].bits == 16 + 32);
}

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

  std::vector<Reductions::Rounding> Roundings() const {
    std::vector<Reductions::Rounding> all;
    for (const Dependence& each : registers_) {
      const uint8_t bits = each.rounded ? each.symmetric() : 0;
      all.push_back({bits, !(each.uneven & bits), each.type});
    }
    return all;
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
    return {uint8_t(result.varies & ~given),  uint8_t(result.own | given),
            uint8_t(result.partner & ~given), result.rounded,
            uint8_t(result.uneven & ~given),  result.type};
  }

  // Tries two numbers that are ordinary and unequal in every floating-point format.
  bool Commutes(const Inst& inst) {
    constexpr uint64_t a = 0x3C003C003C003C00, b = 0x4000400040004000;
    uint64_t forward[] = {0, a, b}, backward[] = {0, b, a};
    warp_.Compute(kernel_, inst, forward);
    warp_.Compute(kernel_, inst, backward);
    return forward[0] == backward[0];
  }

  // The bits across which it takes the difference of a step's two inputs.
  uint8_t DifferenceBits(const Inst& inst) {
    if (inst.ops.size() != 3 || !IsFloat(inst.type) || inst.traits.role != Role::kOther) return 0;
    const Dependence a = Of(inst.ops[1]), b = Of(inst.ops[2]);
    const uint8_t combined = (a.own ^ a.partner) & (b.own ^ b.partner) & (a.own ^ b.own);
    return combined && !Commutes(inst) ? combined : 0;
  }

  // The operand of which `op` is a copy, perhaps in a register of another width.
  const Operand& Original(const Operand& op) const {
    const Operand* at = &op;
    for (int depth = 0; depth < kMostCopies; ++depth) {
      const Inst* inst = constants_.DefinitionOf(*at);
      if (!inst || !OnlyComputes(kernel_, *inst) || !KeepsValue(*inst)) break;
      at = &*std::ranges::find(inst->ops, false, &Operand::written);
    }
    return *at;
  }

  bool AreEqual(const Operand& a, const Operand& b) {
    const Operand &x = Original(a), &y = Original(b);
    const auto value = constants_.ValueOf(x);
    return value ? value == constants_.ValueOf(y)
                 : IsRegister(x) && IsRegister(y) && x.reg == y.reg;
  }

  // What the lane gives to the butterfly's step whose result is `op`, or null.
  const Operand* GivenFor(const Operand& op) {
    const Inst* inst = constants_.DefinitionOf(Original(op));
    return inst && ButterflyBit(*inst) ? &Original(inst->ops[kShuffled]) : nullptr;
  }

  // Its result with one number for each factor that is no constant, and zero for an addend.
  uint64_t SampleProduct(const Inst& inst) {
    uint64_t values[4] = {};
    for (int factor : {1, 2}) {
      const auto row = constants_.ValueOf(inst.ops[factor]);
      values[factor] = row ? (*row)[0] : 0x4200420042004200;
    }
    warp_.Compute(kernel_, inst, values);
    return values[0];
  }

  // Whether it is `x + shfl(x)`, or `fma(a, b, shfl(a * b))`.
  bool IsPlainStep(const Inst& inst) {
    if (inst.traits.role != Role::kOther || !IsFloat(inst.type)) return false;
    const auto& ops = inst.ops;
    const auto joins = [&](int own, int shuffled) {
      const Operand* given = GivenFor(ops[shuffled]);
      return given && AreEqual(*given, ops[own]);
    };
    if (ops.size() == 3) return (joins(1, 2) || joins(2, 1)) && Commutes(inst);
    const Operand* given = ops.size() == 4 ? GivenFor(ops[3]) : nullptr;
    const Inst* product = given ? constants_.DefinitionOf(*given) : nullptr;
    if (!product || product->ops.size() != 3 || !IsFloat(product->type)) return false;
    const auto has_factors = [&](int a, int b) {
      return AreEqual(product->ops[a], ops[1]) && AreEqual(product->ops[b], ops[2]);
    };
    return (has_factors(1, 2) || has_factors(2, 1)) && OnlyComputes(kernel_, *product) &&
           (product->type != inst.type || SampleProduct(*product) == SampleProduct(inst));
  }

  Dependence ResultOf(const Inst& inst) {
    if (const uint8_t bit = ButterflyBit(inst)) {
      const Dependence source = Of(inst.ops[kShuffled]);
      const uint8_t asymmetric = kLaneBits & ~source.symmetric();
      return {uint8_t(asymmetric & ~bit),
              0,
              uint8_t(asymmetric & bit),
              source.rounded,
              source.uneven,
              source.type};
    }
    const bool loads = inst.traits.role == Role::kLoad && inst.space != Space::kLocal;
    if (!loads && !OnlyComputes(kernel_, inst)) return {kLaneBits};
    Dependence result = inst.guarded ? Of(inst.guard) : Dependence{};
    uint8_t varies = 0, one_sided = 0;
    for (const Operand& op : inst.ops) {
      const Dependence source = op.written ? Dependence{} : Of(op);
      varies |= source.varies;
      one_sided |= source.own ^ source.partner;
    }
    for (const Operand& op : inst.ops) {
      if (!op.written) result.Join(Of(op).Beside(varies));
    }
    if (loads) return {uint8_t(kLaneBits & ~result.symmetric())};
    // A difference of the two inputs is no reduction until it is added to one, as in Welford's
    // mean, or squared, as in his variance.
    result.own &= ~DifferenceBits(inst);
    if (inst.ops.size() >= 3 && IsRegister(inst.ops[2]) && inst.ops[1].reg == inst.ops[2].reg) {
      const Inst* factor = constants_.DefinitionOf(inst.ops[1]);
      if (factor && OnlyComputes(kernel_, *factor)) result.own |= DifferenceBits(*factor);
    }
    result.rounded |=
        result.own & result.partner && inst.traits.role == Role::kOther && IsFloat(inst.type);
    if (one_sided && !KeepsValue(inst) && !IsPlainStep(inst)) result.uneven |= one_sided;
    if (result.rounded && inst.traits.role == Role::kOther && inst.type > Type::kB128)
      result.type = Info(inst.type).element;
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

// Whether the elements at bit `shift` of two registers may be roundings of one number. A mean whose
// terms cancel has no relative precision, so all numbers near zero count as close. An infinite term
// becomes NaN in some lanes only, so NaN is close to an infinity.
bool AreClose(Type element, uint64_t a, uint64_t b, int shift) {
  const unsigned bits = Bits(element);
  const auto number = [&](uint64_t all) -> double {
    const uint64_t one = all >> shift / bits * bits & LowBits(bits);
    if (IsFloat(element)) return DecodeFloat(element, one);
    return IsSigned(element) ? double(SignExtend(one, bits)) : double(one);
  };
  const double x = number(a), y = number(b), distance = std::abs(x - y);
  if (!std::isfinite(distance))
    return !std::isfinite(x) && !std::isfinite(y) && (std::isnan(x) || std::isnan(y));
  const double tolerance = bits > 16 ? 1. / 128 : bits > 8 ? 1. / 16 : 1. / 3;
  return distance <= (IsFloat(element) ? tolerance * tolerance : 1) ||
         (IsFloat(element) && distance <= tolerance * std::max(std::abs(x), std::abs(y)));
}

// Whether two lanes hold `a` and `b` in the same byte of `op`, and differ only by `rounding`.
bool HoldsBoth(Warp& warp, const Operand& op, Reductions::Rounding rounding, uint8_t a, uint8_t b) {
  const auto [lane_bits, is_certain, element] = rounding;
  for (int shift = 0; lane_bits && shift < std::min<int>(op.bits, 64); shift += 8) {
    const auto byte = [&](int lane) { return uint8_t(warp.Get(op, lane) >> shift); };
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int other = 0; byte(lane) == a && other < kWarpSize; ++other) {
        if ((lane ^ other) & ~lane_bits || byte(other) != b) continue;
        if (is_certain || AreClose(element, warp.Get(op, lane), warp.Get(op, other), shift))
          return true;
      }
    }
  }
  return false;
}

}  // namespace

// The bytes are looked for in any lane, since an stmatrix takes those of a row from several.
bool Reductions::IsAnotherRounding(Warp& warp, const Inst& store, std::span<const uint8_t> stored,
                                   const uint8_t* present) {
  if (registers_.empty()) registers_ = Symmetry(warp).Roundings();
  const std::span old(present, stored.size());
  return !std::ranges::equal(stored, old) &&
         std::ranges::equal(stored, old, [&](uint8_t a, uint8_t b) {
           return a == b || std::ranges::any_of(store.ops, [&](const Operand& op) {
                    return IsRegister(op) && !op.is_address &&
                           HoldsBoth(warp, op, registers_[op.reg], a, b);
                  });
         });
}

}  // namespace sim
