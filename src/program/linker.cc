#include "program/linker.h"

#include <algorithm>
#include <charconv>

#include "program/decoder.h"
#include "program/polling/loops.h"

namespace sim {
namespace {

using ptx::Value;
using ptx::Variable;

constexpr size_t kMaxInstructions = 1 << 20;
constexpr size_t kMaxRegisters = 1 << 21;
constexpr int kMaxCallDepth = 64;
constexpr uint32_t kMaxLocalBytes = 512 << 10;
constexpr uint32_t kMaxParameterBytes = 32764;

// Appends `variable` to a space that ends at `end`, and returns its offset.
uint32_t Place(const Variable& variable, uint32_t& end, uint32_t limit, const char* space) {
  const uint64_t offset = AlignUp(end, variable.align);
  if (offset + variable.size > limit) {
    Reject("memory-limit", Str("PTX line ", variable.line, ": with ", variable.name, ", ", space,
                               " takes ", offset + variable.size, " bytes; the limit is ", limit));
  }
  end = offset + variable.size;
  return offset;
}

Linker::Symbol FindInBlock(const ptx::Block& block, std::string_view name) {
  if (auto it = block.variables.find(name); it != block.variables.end()) return {&it->second};
  if (block.ranges.empty()) return {};
  for (size_t digits = name.find_last_not_of("0123456789") + 1; digits < name.size(); ++digits) {
    auto it = block.ranges.find(name.substr(0, digits));
    uint32_t index = UINT32_MAX;
    std::from_chars(name.data() + digits, name.data() + name.size(), index);
    if (it != block.ranges.end() && index < it->second.range) return {&it->second, index};
  }
  return {};
}

}  // namespace

void Linker::Refuse(const char* rule, const std::string& reason) const {
  Inst inst;
  inst.origin = &kernel_.origins.back();
  throw Fault{MakeFinding(inst, rule, {{"detail", Str(inst.origin->opcode, ": ", reason)}})};
}

void Linker::Invalid(const std::string& reason) const { Refuse("invalid-ptx", reason); }
void Linker::Unsupported(const std::string& reason) const { Refuse("unsupported", reason); }

Linker::Symbol Linker::Find(std::string_view name) const {
  if (name.size() > 2 && name[name.size() - 2] == '.' && name.find('.') == name.size() - 2) {
    Symbol vector = Find(name.substr(0, name.size() - 2));
    const size_t letter = std::string_view("xyzwrgba").find(name.back());
    if (!vector.is_register() || letter == name.npos) return {};
    vector.component = letter % 4;
    return vector.variable->vector > std::max<size_t>(letter % 4, 1) ? vector : Symbol{};
  }
  for (const ptx::Block* block = statement_->block; block; block = block->parent) {
    if (Symbol symbol = FindInBlock(*block, name)) return symbol;
  }
  for (const auto* formals : {&frame_->function->parameters, &frame_->function->results}) {
    auto it = std::ranges::find(*formals, name, &Variable::name);
    if (it != formals->end()) return {&*it};
  }
  auto it = module().variable_index.find(name);
  return it == module().variable_index.end() ? Symbol{} : Symbol{&module().variables[it->second]};
}

Space Linker::SpaceOf(const Variable& variable) const {
  if (variable.kind == Variable::kShared) return Space::kShared;
  if (variable.kind >= Variable::kGlobal) return Space::kGlobal;
  auto it = std::ranges::find(kernel_.parameters, &variable, &Placement::variable);
  return it == kernel_.parameters.end() ? Space::kLocal : Space::kParam;
}

Operand Linker::Temporary(unsigned bits) {
  if (kernel_.registers.size() == kMaxRegisters) Unsupported("the kernel has too many registers");
  Operand op;
  op.bank = Operand::kRegisters;
  op.reg = kernel_.registers.size();
  op.bits = bits;
  kernel_.registers.push_back({op});
  return op;
}

Operand Linker::RegisterOf(const Symbol& symbol) {
  const Variable& variable = *symbol.variable;
  if (variable.vector > 1 && symbol.component < 0) Invalid(Str(variable.name, " is a vector"));
  auto [it, fresh] = frame_->registers.try_emplace({&variable, symbol.index, symbol.component});
  if (fresh) it->second = Temporary(Bits(variable.type));
  return it->second;
}

Operand Linker::Constant(unsigned bits, uint64_t value) {
  std::vector<uint8_t>& bank = kernel_.constants;
  const uint32_t size = RowBytes(bits);
  auto [it, fresh] = constants_.try_emplace({size, value}, bank.size());
  if (fresh) {
    bank.resize(bank.size() + AlignUp(size, 16));
    const unsigned width = bits <= 32 ? 4 : 8;
    for (int lane = 0; lane < (bits == 1 ? 1 : kWarpSize); ++lane) {
      std::memcpy(&bank[it->second + lane * width], &value, width);
    }
  }
  Operand op;
  op.offset = it->second;
  op.bits = bits;
  return op;
}

Operand Linker::AddPreset(unsigned bits, Preset preset) {
  auto [it, fresh] =
      presets_.try_emplace({bits, preset.kind, reinterpret_cast<uintptr_t>(preset.special),
                            preset.argument, preset.addend});
  if (fresh) {
    it->second = preset.operand = Temporary(bits);
    kernel_.presets.push_back(preset);
  }
  return it->second;
}

Operand Linker::Special(const SpecialRegister& special, unsigned bits) {
  if (!special.read)
    return AddPreset(bits, {{}, Preset::kSpecial, special.value, special.argument, 0});
  // An instruction of its own reads the clock, just before the statement.
  Inst& read = kernel_.code.emplace_back();
  const Operand time = Temporary(bits);
  read.ops = {time};
  read.ops[0].written = true;
  read.origin = &kernel_.origins.back();
  read.traits.role = Role::kReadClock;
  read.attached = std::make_shared<SpecialRegister>(special);
  read.exec = special.read;
  return time;
}

uint32_t Linker::LocalOffset(const Variable& variable) {
  auto [it, fresh] = frame_->locals.try_emplace(&variable);
  if (fresh) it->second = Place(variable, kernel_.local_bytes, kMaxLocalBytes, "local memory");
  return it->second;
}

Operand Linker::AddressOf(const Variable& variable, uint64_t offset, unsigned bits, bool generic) {
  switch (SpaceOf(variable)) {
    case Space::kShared: {
      // The preset holds an index into `shared_` until `LayOutShared` knows the offsets.
      const size_t index = std::ranges::find(shared_, &variable) - shared_.begin();
      if (index == shared_.size()) shared_.push_back(&variable);
      return AddPreset(
          bits,
          {{}, Preset::kSharedAddress, nullptr, index, offset + (generic ? kSharedWindow : 0)});
    }
    case Space::kGlobal: {
      if (variable.is_extern) Unsupported(Str(variable.name, " is defined in another module"));
      const uint64_t index = &variable - module().variables.data();
      return AddPreset(bits, {{}, Preset::kGlobalAddress, nullptr, index, offset});
    }
    case Space::kParam:
      offset += std::ranges::find(kernel_.parameters, &variable, &Placement::variable)->offset;
      return Constant(bits, offset + (generic ? kParamWindow : 0));
    default:
      if (variable.kind == Variable::kLocal)
        kernel_.local_addresses.push_back(
            {uint32_t(kernel_.code.size()), {&variable, LocalOffset(variable)}});
      return Constant(bits, offset + LocalOffset(variable) + (generic ? kLocalWindow : 0));
  }
}

uint32_t Linker::AddBranch(std::vector<uint32_t> targets) {
  kernel_.branches.push_back(0);
  kernel_.targets.push_back(std::move(targets));
  frame_->branches.push_back(kernel_.targets.size() - 1);
  return frame_->branches.back();
}

uint32_t Linker::LabelIndex(const Value& label) const {
  if (label.kind != Value::kName || label.bits || label.negated) Invalid("expected a label");
  for (const ptx::Block* block = statement_->block; block; block = block->parent) {
    if (auto it = block->labels.find(label.name); it != block->labels.end()) return it->second;
  }
  Invalid(Str("the label ", label.name, " is not defined"));
}

uint32_t Linker::BranchTo(const Value& label) { return AddBranch({LabelIndex(label)}); }

uint32_t Linker::BranchThrough(const Value& table) {
  for (const ptx::Block* block = statement_->block; block; block = block->parent) {
    auto it = block->branch_targets.find(table.name);
    if (it == block->branch_targets.end()) continue;
    std::vector<uint32_t> targets;
    for (const Value& label : it->second) targets.push_back(LabelIndex(label));
    return AddBranch(std::move(targets));
  }
  Invalid("expected the label of a .branchtargets list");
}

uint32_t Linker::BranchToCaller() { return AddBranch({uint32_t(frame_->function->body.size())}); }

void Linker::BindByName(Frame& callee, const Variable& formal, const Value& actual) {
  const Symbol symbol = actual.kind == Value::kName ? Find(actual.name) : Symbol{};
  if (!symbol || symbol.variable->kind != formal.kind || symbol.variable->size != formal.size) {
    Unsupported(Str(formal.name, " must be passed a variable of its own space and size"));
  }
  if (symbol.is_register()) {
    callee.registers[{&formal, 0, -1}] = RegisterOf(symbol);
  } else if (SpaceOf(*symbol.variable) == Space::kLocal) {
    callee.locals[&formal] = LocalOffset(*symbol.variable);
  } else {
    Invalid(Str("the kernel's parameter ", actual.name, " cannot be an argument"));
  }
}

uint32_t Linker::Inline(const ptx::Function& callee, const std::vector<Value>& results,
                        const std::vector<Value>& arguments,
                        std::vector<std::pair<Operand, const Value*>>& copies) {
  int depth = 0;
  for (const Frame* frame = frame_; frame; frame = frame->caller) {
    if (frame->function == &callee) Unsupported(Str("recursion is not modelled: ", callee.name));
    if (++depth > kMaxCallDepth) Unsupported("calls are nested too deeply");
  }
  if (results.size() != callee.results.size() || arguments.size() != callee.parameters.size()) {
    Invalid(Str(callee.name, " takes ", callee.parameters.size(), " arguments and returns ",
                callee.results.size(), " values"));
  }
  callee_ = std::make_unique<Frame>(Frame{&callee, frame_});
  for (size_t i = 0; i < results.size(); ++i) BindByName(*callee_, callee.results[i], results[i]);
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Variable& formal = callee.parameters[i];
    if (formal.kind == Variable::kRegister) {
      const Operand copy = callee_->registers[{&formal, 0, -1}] = Temporary(Bits(formal.type));
      copies.emplace_back(copy, &arguments[i]);
    } else {
      BindByName(*callee_, formal, arguments[i]);
    }
  }
  return AddBranch({uint32_t(statement_ - frame_->function->body.data() + 1)});
}

void Linker::Emit(Frame& frame) {
  // A device function's statements are attributed to the kernel's line that called it.
  const Origin* call = frame.caller ? &kernel_.origins.back() : nullptr;
  std::vector<uint32_t> starts;
  for (const ptx::Statement& statement : frame.function->body) {
    frame_ = &frame;
    statement_ = &statement;
    starts.push_back(kernel_.code.size());
    Origin& origin = kernel_.origins.emplace_back(Origin{statement.opcode, statement.line, "", 0});
    if (call) {
      origin.file = call->file;
      origin.line = call->line;
    } else if (auto it = module().files.find(statement.source.file);
               it != module().files.end() && statement.source.line) {
      origin.file = it->second;
      origin.line = statement.source.line;
    }
    if (kernel_.code.size() >= kMaxInstructions) {
      Unsupported(Str("the kernel has more than ", kMaxInstructions, " instructions"));
    }
    Inst inst;
    inst.origin = &origin;
    inst.form = std::hash<std::string>{}(origin.opcode);
    const size_t branches = kernel_.branches.size();
    Decode(*this, statement, inst);
    if (kernel_.branches.size() > branches) kernel_.branches.back() = kernel_.code.size();
    kernel_.code.push_back(std::move(inst));
    if (std::unique_ptr<Frame> callee = std::move(callee_)) Emit(*callee);
  }
  starts.push_back(kernel_.code.size());
  for (uint32_t branch : frame.branches) {
    for (uint32_t& target : kernel_.targets[branch]) target = starts[target];
  }
}

// Static variables go in the order of their declarations. All dynamic ones start at one address.
void Linker::LayOutShared() {
  std::vector<const Variable*> order = shared_;
  std::ranges::stable_sort(order, {}, [](auto* v) { return std::pair(v->is_extern, v->line); });
  uint32_t end = kSharedStart, dynamic_align = 16;
  for (const Variable* variable : order) {
    if (variable->is_extern) dynamic_align = std::max(dynamic_align, variable->align);
  }
  bool dynamic = false;
  for (const Variable* variable : order) {
    dynamic = variable->is_extern;
    if (dynamic) end = AlignUp(end, dynamic_align);
    const uint32_t offset = dynamic ? end : Place(*variable, end, 1 << kRankShift, "shared memory");
    kernel_.shared.push_back({variable, offset});
  }
  kernel_.dynamic_shared_start = end;
  for (Preset& preset : kernel_.presets) {
    if (preset.kind != Preset::kSharedAddress) continue;
    preset.argument =
        std::ranges::find(kernel_.shared, shared_[preset.argument], &Placement::variable)->offset;
  }
}

void Linker::RequirePass(Pass pass) {
  if (std::ranges::find(passes_, pass) == passes_.end()) passes_.push_back(pass);
}

void Linker::Run() {
  for (const Variable& parameter : kernel_.function->parameters) {
    if (parameter.kind != Variable::kParam) {
      Reject("invalid-ptx", Str("PTX line ", parameter.line, ": a kernel takes only .param"));
    }
    kernel_.parameters.push_back(
        {&parameter, Place(parameter, kernel_.parameter_bytes, kMaxParameterBytes, "parameters")});
  }
  Frame frame{kernel_.function, nullptr};
  Emit(frame);
  kernel_.local_bytes = AlignUp(kernel_.local_bytes, 16);
  LayOutShared();
  AllocateRegisters(kernel_);
  FindPollingLoops(kernel_);
  for (Pass pass : passes_) pass(kernel_);
}

std::shared_ptr<const Kernel> Link(std::shared_ptr<const ptx::Module> module,
                                   std::string_view name) {
  auto it = module->functions.find(name);
  if (it == module->functions.end() || !it->second.is_kernel || it->second.body.empty()) {
    Reject("invalid-launch", Str("the PTX defines no kernel named ", name));
  }
  auto kernel = std::make_shared<Kernel>();
  kernel->function = &it->second;
  kernel->module = std::move(module);
  Linker(*kernel).Run();
  return kernel;
}

}  // namespace sim
