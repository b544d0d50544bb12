// Resolves the names in a kernel, lays out its variables and inlines its calls.
#pragma once

#include <map>
#include <tuple>

#include "program/kernel.h"
#include "program/special_registers.h"

namespace sim {

class Linker {
 public:
  explicit Linker(Kernel& kernel) : kernel_(kernel) {}
  void Run();

  const ptx::Module& module() const { return *kernel_.module; }
  bool in_kernel() const { return frame_->caller == nullptr; }

  // These refuse the statement being decoded: as malformed, or as beyond the simulator.
  [[noreturn]] void Invalid(const std::string& reason) const;
  [[noreturn]] void Unsupported(const std::string& reason) const;

  struct Symbol {
    const ptx::Variable* variable = nullptr;  // Null if nothing of the name is declared.
    uint32_t index = 0;                       // In a range of registers.
    int component = -1;                       // Of a vector register.
    explicit operator bool() const { return variable != nullptr; }
    bool is_register() const { return variable && variable->kind == ptx::Variable::kRegister; }
  };
  Symbol Find(std::string_view name) const;
  Space SpaceOf(const ptx::Variable& variable) const;

  Operand RegisterOf(const Symbol& symbol);
  Operand Temporary(unsigned bits);
  Operand Constant(unsigned bits, uint64_t value);
  Operand Special(const SpecialRegister& special, unsigned bits);
  // The address of `variable` plus `offset`, in its own space unless `generic`.
  Operand AddressOf(const ptx::Variable& variable, uint64_t offset, unsigned bits, bool generic);

  void Pin(const Operand& op) { kernel_.registers[op.reg].pinned = true; }

  // Runs `pass` once, when the kernel is otherwise ready.
  using Pass = void (*)(Kernel&);
  void RequirePass(Pass pass);

  // Each of these makes the statement a branch, and returns its index in `Kernel::targets`.
  uint32_t BranchTo(const ptx::Value& label);
  uint32_t BranchThrough(const ptx::Value& table);
  uint32_t BranchToCaller();
  // Places the body of `callee` after the statement, whose branch leads past that body. Each pair
  // in `copies` is a register parameter and the argument that the call must copy into it.
  uint32_t Inline(const ptx::Function& callee, const std::vector<ptx::Value>& results,
                  const std::vector<ptx::Value>& arguments,
                  std::vector<std::pair<Operand, const ptx::Value*>>& copies);

 private:
  // One inlined copy of a function.
  struct Frame {
    const ptx::Function* function;
    const Frame* caller;
    std::map<std::tuple<const ptx::Variable*, uint32_t, int>, Operand> registers = {};
    std::map<const ptx::Variable*, uint32_t> locals = {};
    std::vector<uint32_t> branches = {};  // Whose targets still count statements.
  };

  void Emit(Frame& frame);
  void LayOutShared();
  uint32_t LocalOffset(const ptx::Variable& variable);
  uint32_t LabelIndex(const ptx::Value& label) const;
  uint32_t AddBranch(std::vector<uint32_t> targets);
  Operand AddPreset(unsigned bits, Preset preset);
  void BindByName(Frame& callee, const ptx::Variable& formal, const ptx::Value& actual);
  [[noreturn]] void Refuse(const char* rule, const std::string& reason) const;

  Kernel& kernel_;
  Frame* frame_ = nullptr;
  const ptx::Statement* statement_ = nullptr;
  std::unique_ptr<Frame> callee_;  // Set by `Inline`.
  std::map<std::pair<unsigned, uint64_t>, uint32_t> constants_;
  std::map<std::tuple<unsigned, Preset::Kind, uintptr_t, uint64_t, uint64_t>, Operand> presets_;
  std::vector<const ptx::Variable*> shared_;  // Those that the kernel names.
  std::vector<Pass> passes_;
};

}  // namespace sim
