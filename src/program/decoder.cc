#include "program/decoder.h"

#include <algorithm>
#include <stdexcept>

#include "program/linker.h"

namespace sim {
namespace {

using ptx::Value;

std::map<std::string_view, void (*)(Decoder&)>& Registry() {
  static std::map<std::string_view, void (*)(Decoder&)> registry;
  return registry;
}

constexpr std::pair<std::string_view, Space> kSpaces[] = {
    {"global", Space::kGlobal},     {"const", Space::kGlobal},
    {"shared", Space::kShared},     {"shared::cta", Space::kShared},
    {"local", Space::kLocal},       {"shared::cluster", Space::kSharedCluster},
    {"param", Space::kParam},       {"param::entry", Space::kParam},
    {"param::func", Space::kLocal},
};

bool NamesSpace(std::string_view opcode) {
  return std::ranges::any_of(
      kSpaces, [&](auto& space) { return opcode.find(Str(".", space.first)) != opcode.npos; });
}

}  // namespace

Family::Family(std::initializer_list<Opcode> opcodes) {
  for (const Opcode& opcode : opcodes) {
    if (!Registry().emplace(opcode.name, opcode.decode).second) {
      throw std::logic_error(Str("two families register ", opcode.name));
    }
  }
}

void Decode(Linker& linker, const ptx::Statement& statement, Inst& inst) {
  std::string_view name = statement.opcode;
  while (!Registry().contains(name)) {
    if (name.find('.') == name.npos) linker.Unsupported("this instruction is not modelled");
    name = name.substr(0, name.rfind('.'));
  }
  Decoder decoder(linker, statement, name.size(), inst);
  if (statement.guard) {
    decoder.Bind(*statement.guard, Type::kPred, Decoder::Fit::kExact, false);
    inst.guard = inst.ops.back();
    inst.guarded = true;
    inst.ops.clear();
  }
  Registry()[name](decoder);
  decoder.Finish();
}

Decoder::Decoder(Linker& linker, const ptx::Statement& statement, size_t name_length, Inst& inst)
    : inst(inst), linker_(linker), statement_(statement) {
  std::string_view rest = std::string_view(statement.opcode).substr(name_length);
  while (!rest.empty()) {
    const size_t end = std::min(rest.find('.', 1), rest.size());
    modifiers_.push_back(rest.substr(1, end - 1));
    rest.remove_prefix(end);
  }
}

void Decoder::Refuse(const std::string& reason) const { linker_.Unsupported(reason); }

int Decoder::sm() const { return linker_.module().sm; }

void Decoder::Finish() const {
  if (!modifiers_.empty()) Refuse(Str("the modifier .", modifiers_[0], " is not modelled here"));
  if (More()) Refuse(Str("operand ", next_ + 1, " is not modelled, or is one too many"));
  if (!inst.exec) Refuse("this form is not modelled");
}

bool Decoder::Accept(std::string_view modifier) { return Choose({modifier}) == 0; }

void Decoder::Expect(std::string_view modifier) { ExpectOneOf({modifier}); }

int Decoder::Choose(Names names) {
  auto it = std::ranges::find_first_of(modifiers_, names);
  if (it == modifiers_.end()) return -1;
  const int index = std::ranges::find(names, *it) - names.begin();
  modifiers_.erase(it);
  return index;
}

int Decoder::ExpectOneOf(Names names) {
  const int index = Choose(names);
  if (index >= 0) return index;
  std::string list;
  for (std::string_view name : names) list += Str(list.empty() ? "." : " or .", name);
  Refuse(Str("only the form with ", list, " is modelled"));
}

std::optional<Type> Decoder::AcceptType(Types allowed) {
  for (std::string_view modifier : modifiers_) {
    const std::optional<Type> type = ParseType(modifier);
    if (!type) continue;
    if (std::ranges::find(allowed, *type) == allowed.end()) break;
    Accept(modifier);
    return type;
  }
  return std::nullopt;
}

Type Decoder::TakeType(Types allowed) {
  if (std::optional<Type> type = AcceptType(allowed)) return *type;
  std::string list;
  for (Type type : allowed) list += Str(list.empty() ? "." : ", .", Info(type).name);
  auto it = std::ranges::find_if(modifiers_, [](auto name) { return ParseType(name).has_value(); });
  if (it == modifiers_.end()) Refuse(Str("expected one of the types ", list));
  Refuse(Str("the type .", *it, " is not modelled here; expected one of ", list));
}

int Decoder::TakeVectorSize() { return 1 << (Choose({"v2", "v4", "v8"}) + 1); }

Space Decoder::TakeSpace(Space absent) {
  inst.space = absent;
  for (std::string_view modifier : modifiers_) {
    auto it = std::ranges::find(kSpaces, modifier, [](auto& space) { return space.first; });
    if (it == std::end(kSpaces)) continue;
    Accept(modifier);
    inst.space = it->second;
    break;
  }
  if (inst.space != Space::kParam) return inst.space;
  for (const Value& operand : statement_.operands) {
    if (operand.kind != Value::kAddress || operand.items.empty()) continue;
    const Linker::Symbol base = linker_.Find(operand.items[0].name);
    if (base && base.variable->kind == ptx::Variable::kParam) {
      inst.space = linker_.SpaceOf(*base.variable);
    }
  }
  return inst.space;
}

Sem Decoder::TakeSem(std::initializer_list<Sem> allowed, Sem absent) {
  constexpr std::string_view kNames[] = {"weak", "relaxed", "acquire", "release", "acq_rel", "sc"};
  for (Sem sem : allowed) {
    if (Accept(kNames[static_cast<int>(sem)])) return inst.order.sem = sem;
  }
  return inst.order.sem = absent;
}

Scope Decoder::TakeScope(Scope absent) {
  const int index = Choose({"cta", "cluster", "gpu", "sys"});
  return inst.order.scope = index < 0 ? absent : static_cast<Scope>(index + 1);
}

const Value* Decoder::PeekValue() const {
  return next_ < statement_.operands.size() ? &statement_.operands[next_] : nullptr;
}

const Value& Decoder::TakeValue() {
  if (!PeekValue()) linker_.Invalid(Str("operand ", next_ + 1, " is missing"));
  return statement_.operands[next_++];
}

Decoder::Next Decoder::Peek() const {
  const Value* value = PeekValue();
  if (!value) return Next::kEnd;
  if (value->kind == Value::kPair) value = &value->items[0];
  if (value->is_literal()) return Next::kImmediate;
  if (value->kind == Value::kVector) return Next::kVector;
  if (value->kind == Value::kAddress) return Next::kAddress;
  if (value->kind == Value::kSink) return Next::kSink;
  const Linker::Symbol symbol = linker_.Find(value->name);
  if (!symbol.is_register()) return symbol ? Next::kSymbol : Next::kRegister;
  if (symbol.variable->vector > 1 && symbol.component < 0) return Next::kVector;
  return symbol.variable->type == Type::kPred ? Next::kPredicate : Next::kRegister;
}

void Decoder::Bind(const Value& value, Type type, Fit fit, bool written) {
  const unsigned bits = Bits(type);
  auto invalid = [&](std::string_view problem) {
    linker_.Invalid(Str(value.name.empty() ? Str("operand ", next_) : value.name, " ", problem));
  };
  auto check_width = [&](unsigned actual) {
    if (actual == bits || (fit == Fit::kWider && actual > bits && bits > 1)) return;
    invalid(Str("has ", actual, " bits, which does not fit the type .", Info(type).name));
  };
  const Linker::Symbol symbol = linker_.Find(value.name);
  Operand op;
  if (symbol.is_register() && value.kind == Value::kName) {
    if (value.bits) invalid("cannot take an offset here");
    op = linker_.RegisterOf(symbol);
    check_width(op.bits);
  } else if (value.kind == Value::kSink && written) {
    op = linker_.Temporary(bits);
  } else if (value.kind == Value::kName && !symbol) {
    const std::optional<SpecialRegister> special = FindSpecialRegister(value.name);
    if (!special) invalid("is not declared, or is a special register that is not modelled");
    if (written || value.bits) invalid("can only be read");
    // Old code reads some special registers at less than their width.
    if (bits == 1 || bits > special->bits) check_width(special->bits);
    op = linker_.Special(*special, bits);
  } else if (written) {
    invalid("must be a register");
  } else if (value.is_literal()) {
    const std::optional<uint64_t> literal = ptx::LiteralBits(value, type);
    if (!literal) invalid(Str("is not a literal of the type .", Info(type).name));
    op = linker_.Constant(bits, *literal);
  } else if (value.kind == Value::kName && (bits == 32 || bits == 64)) {
    op = linker_.AddressOf(*symbol.variable, value.bits, bits, false);
  } else {
    invalid(Str("must be a scalar of the type .", Info(type).name));
  }
  if (value.negated && (written || bits != 1)) invalid("cannot be negated");
  op.negated = value.negated;
  op.written = written;
  inst.ops.push_back(op);
}

void Decoder::Dst(Type type, Fit fit) { Bind(TakeValue(), type, fit, true); }

void Decoder::Src(Type type, Fit fit) { Bind(TakeValue(), type, fit, false); }

int Decoder::Vector(Type type, int count, Fit fit, bool written) {
  const bool is_vector = Peek() == Next::kVector;
  const Value& value = TakeValue();
  const size_t before = inst.ops.size();
  if (!is_vector) {
    Bind(value, type, fit, written);
  } else if (value.kind == Value::kName) {
    for (uint32_t i = 0; i < linker_.Find(value.name).variable->vector; ++i) {
      const std::string name = Str(value.name, ".", std::string_view("xyzw").substr(i, 1));
      Bind({Value::kName, value.negated, name, value.bits, {}}, type, fit, written);
    }
  } else {
    for (const Value& item : value.items) Bind(item, type, fit, written);
  }
  const int actual = inst.ops.size() - before;
  if (actual == 0) linker_.Invalid(Str("operand ", next_, " is empty"));
  if (count && actual != count) {
    linker_.Invalid(Str("operand ", next_, " must have ", count, " elements, got ", actual));
  }
  return actual;
}

int Decoder::DstVector(Type type, int count, Fit fit) { return Vector(type, count, fit, true); }

int Decoder::SrcVector(Type type, int count, Fit fit) { return Vector(type, count, fit, false); }

void Decoder::DstWithPredicate(Type type) {
  const Value& value = TakeValue();
  const bool pair = value.kind == Value::kPair;
  Bind(pair ? value.items[0] : value, type, Fit::kExact, true);
  Bind(pair ? value.items[1] : Value{Value::kSink, false, "", 0, {}}, Type::kPred, Fit::kExact,
       true);
}

void Decoder::BindAddress(const Value& base, bool generic) {
  const Linker::Symbol symbol = linker_.Find(base.name);
  Operand op;
  if (base.kind == Value::kInteger) {
    op = linker_.Constant(64, 0);
  } else if (base.kind != Value::kName || base.negated) {
    linker_.Invalid(Str("operand ", next_, " is not an address"));
  } else if (!symbol) {
    linker_.Invalid(Str(base.name, " is not declared"));
  } else if (symbol.is_register()) {
    op = linker_.RegisterOf(symbol);
    if (op.bits != 32 && op.bits != 64) linker_.Invalid(Str(base.name, " cannot hold an address"));
  } else {
    op = linker_.AddressOf(*symbol.variable, 0, 64, generic || !NamesSpace(statement_.opcode));
  }
  op.displacement = base.bits;
  op.is_address = true;
  inst.ops.push_back(op);
}

void Decoder::Address() {
  const Value& value = TakeValue();
  if (value.kind != Value::kAddress || value.items.size() != 1) {
    linker_.Invalid(Str("operand ", next_, " must be an address in brackets"));
  }
  BindAddress(value.items[0], false);
}

int Decoder::TensorAddress() {
  const Value& value = TakeValue();
  if (value.kind != Value::kAddress || value.items.size() != 2) {
    linker_.Invalid(Str("operand ", next_, " must be [tensor map, {coordinates}]"));
  }
  BindAddress(value.items[0], true);
  const Value& second = value.items[1];
  const auto coordinates =
      second.kind == Value::kVector ? std::span(second.items) : std::span(&second, 1);
  for (const Value& coordinate : coordinates) Bind(coordinate, Type::kS32, Fit::kExact, false);
  return coordinates.size();
}

int64_t Decoder::Immediate() {
  const Value& value = TakeValue();
  if (value.kind != Value::kInteger) linker_.Invalid(Str("operand ", next_, " must be a literal"));
  return value.bits;
}

void Decoder::Constant(Type type, uint64_t bits) {
  if (type == Type::kPred && bits) bits = kAllLanes;
  inst.ops.push_back(linker_.Constant(Bits(type), bits));
}

}  // namespace sim
