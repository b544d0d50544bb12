// How a family of instructions turns a parsed statement into an `Inst`.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <vector>

#include "program/instruction.h"

namespace sim {

namespace ptx {
struct Statement;
struct Value;
}  // namespace ptx
class Linker;

using Names = std::initializer_list<std::string_view>;
using Types = std::initializer_list<Type>;

// A cursor over one statement. A decode function takes each modifier that it models, in any order,
// and each operand, left to right. Whatever it leaves is refused by name.
class Decoder {
 public:
  Decoder(Linker& linker, const ptx::Statement& statement, size_t name_length, Inst& inst);

  Inst& inst;

  [[noreturn]] void Refuse(const std::string& reason) const;
  // The number in the module's `.target`, such as 100.
  int sm() const;

  // Modifiers, spelled without their dot.
  bool Accept(std::string_view modifier);
  void Expect(std::string_view modifier);
  // The index in `names` of the first modifier that is among them, or -1.
  int Choose(Names names);
  int ExpectOneOf(Names names);
  // Takes the first modifier that names a type, and refuses it unless it is `allowed`.
  Type TakeType(Types allowed);
  std::optional<Type> AcceptType(Types allowed);
  // The N of `.vN`, or 1.
  int TakeVectorSize();
  // Each of these also sets the field of that name in `inst`.
  Space TakeSpace(Space absent = Space::kGeneric);
  Sem TakeSem(std::initializer_list<Sem> allowed, Sem absent);
  Scope TakeScope(Scope absent);

  // Operands. Each call appends to `inst.ops`. A register must have the width of `type`, unless
  // `Fit::kWider` lets it be wider. `_` is accepted for any destination.
  enum class Fit { kExact, kWider };
  void Dst(Type type, Fit fit = Fit::kExact);
  void Src(Type type, Fit fit = Fit::kExact);
  // `{a, b, ...}`, or a lone operand if there is one element. Returns the element count, which must
  // be `count` unless that is zero.
  int DstVector(Type type, int count = 0, Fit fit = Fit::kExact);
  int SrcVector(Type type, int count = 0, Fit fit = Fit::kExact);
  // `d` or `d|p`. Always appends two operands; a missing `p` is a sink.
  void DstWithPredicate(Type type);
  // `[base + displacement]`, appended as one operand for `Warp::Address`.
  void Address();
  // `[base, {x, y, ...}]`: the base, then each s32 coordinate. Returns the number of coordinates.
  int TensorAddress();
  // Takes an operand that must be an integer literal. Appends nothing.
  int64_t Immediate();
  // Appends a constant, to stand in for an optional operand that is absent.
  void Constant(Type type, uint64_t bits);

  enum class Next { kEnd, kImmediate, kPredicate, kRegister, kVector, kAddress, kSink, kSymbol };
  Next Peek() const;
  bool More() const { return Peek() != Next::kEnd; }

  // Stores `info` for the handler to read with `Inst::Attached<T>()`.
  template <class T>
  void Attach(T info) {
    inst.attached = std::make_shared<const T>(std::move(info));
  }

  // For control flow, which names labels, functions and parameters.
  Linker& linker() const { return linker_; }
  const ptx::Value& TakeValue();
  const ptx::Value* PeekValue() const;
  void Bind(const ptx::Value& value, Type type, Fit fit, bool written);

  // Refuses whatever the decode function left.
  void Finish() const;

 private:
  int Vector(Type type, int count, Fit fit, bool written);
  void BindAddress(const ptx::Value& base, bool generic);

  Linker& linker_;
  const ptx::Statement& statement_;
  std::vector<std::string_view> modifiers_;
  size_t next_ = 0;
};

struct Opcode {
  std::string_view name;  // Such as "add" or "tcgen05.ld". The longest dotted prefix wins.
  void (*decode)(Decoder&);
};

// A file of instructions registers them by defining one of these at namespace scope.
struct Family {
  Family(std::initializer_list<Opcode> opcodes);
};

// Decodes `statement` into `inst` through the family that registered its opcode.
void Decode(Linker& linker, const ptx::Statement& statement, Inst& inst);

}  // namespace sim
