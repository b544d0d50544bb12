// Symbolic values, numbered so that two computations of one value get one number.
#pragma once

#include <map>

#include "program/kernel.h"

namespace sim {

struct Term {
  enum Kind : uint8_t {
    kEntry,     // What `op` holds as an attempt begins.
    kConstant,  // `value`.
    kLoaded,    // Result `index` of the attempt's poll number `value`.
    kResult,    // Operand `index` of `inst`, whose operands are `args`.
    kCompare,   // Whether `args`, of `type`, stand in one of the outcomes in `value`.
    kLogic,     // The truth table `value` of `args`.
  };
  Kind kind;
  uint64_t value = 0;
  std::vector<uint32_t> args = {};
  const Inst* inst = nullptr;
  uint32_t index = 0;
  Operand op = {};
  Type type = Type::kB32;
  uint64_t polls = 0;    // A bit for each poll that it depends on.
  uint32_t results = 0;  // Likewise for each result, of any of them.
};

class Terms {
 public:
  const Term& operator[](uint32_t id) const { return terms_[id]; }

  uint32_t Entry(const Operand& op);
  uint32_t Constant(uint64_t value);
  uint32_t Loaded(uint32_t poll, uint32_t result);
  // A result of `inst`, which does more than compute. It counts as depending on every poll.
  uint32_t Unknown(const Inst& inst);
  uint32_t Not(uint32_t predicate);
  // Operand `index` of `inst`, which only computes. `args` has a term for each operand.
  uint32_t Result(const Inst& inst, uint32_t index, const std::vector<uint32_t>& args);

 private:
  uint32_t Compare(Type type, uint8_t outcomes, uint32_t a, uint32_t b);
  uint32_t Intern(std::vector<uint64_t> key, Term term);

  std::vector<Term> terms_;
  std::map<std::vector<uint64_t>, uint32_t> ids_;
};

}  // namespace sim
