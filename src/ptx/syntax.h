// A PTX module as it was written. Names are views of `Module::text`.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/base.h"
#include "base/types.h"

namespace sim::ptx {

struct Value {
  enum Kind : uint8_t {
    kInteger,
    kFloat32,
    kFloat64,
    kName,     // `name`, `!name` or `name + bits`.
    kGeneric,  // `generic(name) + bits`, in an initializer.
    kSink,     // `_`
    kVector,   // `{a, b}`
    kAddress,  // `[a]` or `[a, b]`
    kList,     // `(a, b)`, in a call.
    kPair,     // `a|b`
  };
  Kind kind = kInteger;
  bool negated = false;
  std::string_view name;
  uint64_t bits = 0;
  std::vector<Value> items;

  bool is_literal() const { return kind <= kFloat64; }
};

// The bits of a literal as an operand of `type`, if it can be one.
std::optional<uint64_t> LiteralBits(const Value& literal, Type type);

struct Variable {
  enum Kind : uint8_t { kRegister, kParam, kLocal, kShared, kGlobal, kConst };
  Kind kind = kRegister;
  std::string_view name;
  Type type = Type::kB32;
  uint32_t vector = 1;
  uint32_t range = 0;  // The N of `name<N>`.
  uint32_t align = 1;
  uint64_t size = 0;  // In bytes.
  bool is_array = false;
  bool is_extern = false;
  bool is_managed = false;
  std::vector<Value> initializer;  // One scalar each.
  int line = 0;
};

// The text between a pair of braces, which has its own names.
struct Block {
  const Block* parent = nullptr;
  std::unordered_map<std::string_view, Variable> variables;  // But for ranges.
  std::unordered_map<std::string_view, Variable> ranges;     // By the name before `<`.
  std::unordered_map<std::string_view, uint32_t> labels;     // The index of the next statement.
  std::unordered_map<std::string_view, std::vector<Value>> branch_targets;
};

struct SourceLine {
  uint64_t file = 0;
  int line = 0;
};

struct Statement {
  std::string opcode;
  std::optional<Value> guard;
  std::vector<Value> operands;
  const Block* block = nullptr;
  int line = 0;
  SourceLine source;
};

// The directives between a kernel's parameters and its body. Zero stands for one that is absent.
struct Attributes {
  std::optional<Dim3> required_block, required_cluster;
  uint64_t max_threads = 0;
  uint32_t max_registers = 0, min_ctas_per_sm = 0, max_cluster_size = 0;
  bool explicit_cluster = false;
};

struct Function {
  std::string_view name;
  bool is_kernel = false;
  std::vector<Variable> results, parameters;
  Attributes attributes;
  std::vector<std::unique_ptr<Block>> blocks;  // Empty if it is only declared.
  std::vector<Statement> body;                 // Ends with a `ret`.
};

struct Module {
  std::string text;
  int sm = 0;
  std::vector<Variable> variables;
  std::map<std::string_view, uint32_t> variable_index;
  std::map<std::string_view, Function> functions;
  std::map<uint64_t, std::string> files;
};

// Throws a `Fault` that names the line of the first error.
std::shared_ptr<const Module> Parse(std::string text);

}  // namespace sim::ptx
