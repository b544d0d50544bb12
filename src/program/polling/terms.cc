#include "program/polling/terms.h"

namespace sim {
namespace {

constexpr uint8_t kAnyOutcome = kLess | kEqual | kGreater;
constexpr uint8_t kNotFirst = 0b0011;

}  // namespace

uint32_t Terms::Intern(std::vector<uint64_t> key, Term term) {
  key.push_back(term.kind);
  const auto [it, fresh] = ids_.try_emplace(std::move(key), terms_.size());
  if (!fresh) return it->second;
  for (uint32_t arg : term.args) {
    term.polls |= terms_[arg].polls;
    term.results |= terms_[arg].results;
  }
  terms_.push_back(std::move(term));
  return it->second;
}

uint32_t Terms::Entry(const Operand& op) {
  Term term{.kind = Term::kEntry, .op = op};
  term.op.negated = false;
  return Intern({op.reg, op.bits}, term);
}

uint32_t Terms::Constant(uint64_t value) { return Intern({value}, {Term::kConstant, value}); }

uint32_t Terms::Loaded(uint32_t poll, uint32_t result) {
  return Intern({poll, result}, {.kind = Term::kLoaded,
                                 .value = poll,
                                 .index = result,
                                 .polls = uint64_t{1} << poll,
                                 .results = 1u << result});
}

uint32_t Terms::Unknown(const Inst& inst) {
  return Intern({reinterpret_cast<uintptr_t>(&inst)},
                {.kind = Term::kLoaded, .polls = ~uint64_t{0}});
}

uint32_t Terms::Not(uint32_t predicate) {
  return Intern({kNotFirst, predicate, predicate},
                {Term::kLogic, kNotFirst, {predicate, predicate}});
}

// Compilers write one test as `a < b`, `!(a >= b)` or `a <= b - 1`. All get the same number.
uint32_t Terms::Compare(Type type, uint8_t outcomes, uint32_t a, uint32_t b) {
  if (outcomes & kGreater) return Not(Compare(type, kAnyOutcome & ~outcomes, a, b));
  const Term term{.kind = Term::kCompare, .value = outcomes, .args = {a, b}, .type = type};
  if (outcomes == kEqual) return Intern({Bits(type), kEqual, std::min(a, b), std::max(a, b)}, term);
  const uint64_t all = LowBits(Bits(type)), largest = IsSigned(type) ? all >> 1 : all;
  if (outcomes == (kLess | kEqual)) {
    if (terms_[b].kind != Term::kConstant || terms_[b].value == largest) {
      return Not(Compare(type, kLess, b, a));
    }
    return Compare(type, kLess, a, Constant((terms_[b].value + 1) & all));
  }
  return Intern({uint64_t(type), outcomes, a, b}, term);
}

uint32_t Terms::Result(const Inst& inst, uint32_t index, const std::vector<uint32_t>& args) {
  const Traits& traits = inst.traits;
  if (traits.role == Role::kMove && args.size() == 2 && inst.ops[0].bits == inst.ops[1].bits) {
    return args[1];
  }
  if (traits.outcomes) {
    const uint32_t holds = Compare(inst.type, traits.outcomes & kAnyOutcome, args[2], args[3]);
    return index ? Not(holds) : holds;
  }
  if (traits.truth_table) {
    return Intern({traits.truth_table, args[1], args[2]},
                  {Term::kLogic, traits.truth_table, {args[1], args[2]}});
  }
  std::vector<uint64_t> key{inst.form, inst.mode, index};
  for (size_t i = 0; i < args.size(); ++i) {
    key.insert(key.end(), {args[i], inst.ops[i].bits, uint64_t(inst.ops[i].displacement)});
  }
  return Intern(std::move(key),
                {.kind = Term::kResult, .args = args, .inst = &inst, .index = index});
}

}  // namespace sim
