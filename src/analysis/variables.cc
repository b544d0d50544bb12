#include "analysis/variables.h"

#include <algorithm>
#include <utility>

#include "analysis/lanes/dead_loads.h"
#include "analysis/lanes/thread_constants.h"
#include "machine/machine.h"
#include "machine/places.h"
#include "program/liveness.h"

namespace sim {
namespace {

struct Variable {
  std::string name;
  Space space;
  uint64_t start, end;

  bool Holds(uint64_t address, uint64_t size) const {
    return start <= address && address + size <= end;
  }
};

// The variable from whose address each register is computed.
class Provenance {
 public:
  explicit Provenance(const Warp& warp)
      : kernel_(*warp.cta.launch.kernel),
        origins_(kernel_.registers.size(), kNone),
        is_read_(kernel_.registers.size()) {
    for (const Inst& inst : kernel_.code) {
      for (const Operand& op : inst.ops) {
        if (!op.written && IsRegister(op)) is_read_[op.reg] = true;
      }
    }
    AddShared();
    AddLocal(warp);
    for (const bool strict : {false, true}) {
      for (bool changed = true; std::exchange(changed, false);) {
        for (const Inst& inst : kernel_.code) changed |= Visit(inst, strict);
      }
    }
  }

  const Variable* Of(const Operand& op) const {
    return OriginOf(op) >= 0 ? &variables_[OriginOf(op)] : nullptr;
  }

  // How many bytes of a load must lie in its variable. A compiler may widen a load past the end, so
  // they reach only into the last element that the code uses.
  uint64_t BytesNeeded(const Inst& load) const {
    uint64_t last = 0;
    for (size_t i = 1; load.traits.role == Role::kLoad && load.ops[i].written; ++i) {
      if (IsRegister(load.ops[i]) && is_read_[load.ops[i].reg]) last = i;
    }
    return last * Bytes(load.type) + 1;
  }

 private:
  static constexpr int kNone = -1, kSeveral = -2;

  int OriginOf(const Operand& op) const { return IsRegister(op) ? origins_[op.reg] : kNone; }

  int Add(Variable variable) {
    variables_.push_back(std::move(variable));
    return variables_.size() - 1;
  }

  void AddShared() {
    for (const auto [variable, offset] : kernel_.shared) {
      const uint64_t end = variable->is_extern ? UINT64_MAX : offset + variable->size;
      const int index =
          Add({Str("shared ", LocalName(variable->name)), Space::kShared, offset, end});
      for (const Preset& preset : kernel_.presets) {
        if (preset.kind == Preset::kSharedAddress && preset.argument == offset)
          origins_[preset.operand.reg] = index;
      }
    }
  }

  // NVCC puts all of a function's arrays in one variable, and finds each by an add.u64 of a literal
  // to that variable's address.
  void AddLocal(const Warp& warp) {
    for (const auto& [pc, local] : kernel_.local_addresses) {
      const Inst& inst = kernel_.code[pc];
      if (!OnlyComputes(kernel_, inst)) continue;
      const uint64_t end = local.offset + local.variable->size;
      seeds_[&inst] = Add({Str("local ", local.variable->name), Space::kLocal, local.offset, end});
      if (!local.variable->name.starts_with("__local_depot")) continue;
      std::multimap<uint64_t, const Inst*> arrays;
      for (const Inst& add : kernel_.code) {
        if (add.type != Type::kU64 || add.space != Space::kGeneric || add.ops.size() != 3 ||
            !IsRegister(add.ops[1]) || add.ops[1].reg != inst.ops[0].reg ||
            IsRegister(add.ops[2])) {
          continue;
        }
        arrays.emplace(local.offset + warp.Get(add.ops[2], 0), &add);
      }
      for (const auto& [start, add] : arrays) {
        const auto next = arrays.upper_bound(start);
        seeds_[add] = Add({Str("the local array at address ", Hex{start}), Space::kLocal, start,
                           next == arrays.end() ? end : next->first});
      }
    }
  }

  // `strict` says that every origin has spread, so a value that has none is no such address.
  int ResultOf(const Inst& inst, bool strict) const {
    if (const auto seed = seeds_.find(&inst); seed != seeds_.end()) return seed->second;
    if (!OnlyComputes(kernel_, inst)) return kNone;
    if (inst.traits.role == Role::kSelect)
      return Merge(OriginOf(inst.ops[1]), OriginOf(inst.ops[2]), strict);
    int result = kNone;
    for (const Operand& op : inst.ops) {
      if (op.written || OriginOf(op) == kNone) continue;
      result = result == kNone ? OriginOf(op) : kSeveral;
    }
    return result;
  }

  static int Merge(int a, int b, bool strict) {
    if (a == b) return a;
    return strict || (a != kNone && b != kNone) ? kSeveral : a == kNone ? b : a;
  }

  bool Visit(const Inst& inst, bool strict) {
    const int result = ResultOf(inst, strict);
    bool changed = false;
    for (const Operand& op : inst.ops) {
      if (!op.written || !IsRegister(op) || op.bits == 1) continue;
      const int merged = Merge(origins_[op.reg], result, strict);
      changed |= std::exchange(origins_[op.reg], merged) != merged;
    }
    return changed;
  }

  const Kernel& kernel_;
  std::vector<Variable> variables_;
  std::unordered_map<const Inst*, int> seeds_;
  std::vector<int> origins_;  // By register, as is the next.
  std::vector<bool> is_read_;
};

class VariableCheck : public Observer {
 public:
  void OnAccess(const AccessEvent& event) override {
    const auto& [warp, first, inst, op] = event.agent;
    const bool reads = event.kind == AccessKind::kRead;
    // A copy has the address of its destination first, and then that of its source.
    const bool copies = op || inst.order.proxy == Proxy::kTensorMap;
    const Variable* variable = Find(event.agent, event.ref, /*position=*/copies && reads);
    if (!variable) return;
    const uint64_t size = reads && !copies ? last_->provenance.BytesNeeded(inst) : event.size;
    if (event.spread && event.ref.space == Space::kShared) {
      const auto [low, high] = event.spread->Hull(size);
      if (variable->Holds(event.ref.address + low, high - low)) return;
    }
    for (int lane : Lanes(event.lanes())) {
      Ref ref = event.ref + event.OffsetOf(lane);
      if (ref.space == Space::kLocal) ref.address -= (lane - first) * warp.local_bytes();
      if (variable->Holds(ref.address, size)) continue;
      if (last_->dead_loads.LanesOf(warp, inst) & Bit(lane)) continue;
      return Report({warp, lane, inst, op}, ref, event.size, *variable);
    }
  }

  void OnMBarrier(const MBarrierEvent& event) override {
    if (event.agent.op || event.agent.inst.traits.role != Role::kMBarrier) return;
    const Variable* variable = Find(event.agent, event.ref, /*position=*/0);
    if (variable && !variable->Holds(event.ref.address, sizeof(uint64_t)))
      Report(event.agent, event.ref, sizeof(uint64_t), *variable);
  }

 private:
  struct KernelState {
    Provenance provenance;
    DeadLoads dead_loads = {};
  };

  // The variable of the address at `position` among the instruction's addresses.
  const Variable* Find(const Agent& agent, const Ref& ref, int position) {
    const Launch& launch = agent.warp.cta.launch;
    // analysis/extents.h checks the shared buffers of a kernel whose source declares them.
    const bool shared = ref.space == Space::kShared && launch.kernel->shared.size() > 1 &&
                        (!launch.annotations || launch.annotations->buffers.empty());
    return shared || ref.space == Space::kLocal ? FindByOperands(agent, ref, position) : nullptr;
  }

  [[gnu::noinline]] const Variable* FindByOperands(const Agent& agent, const Ref& ref,
                                                   int position) {
    const Kernel* kernel = agent.warp.cta.launch.kernel.get();
    if (std::exchange(last_kernel_, kernel) != kernel) {
      if (!kernels_.contains(kernel)) kernels_.emplace(kernel, KernelState{Provenance(agent.warp)});
      last_ = &kernels_.at(kernel);
    }
    for (const Operand& op : agent.inst.ops) {
      if (!op.is_address || position--) continue;
      const Variable* variable = last_->provenance.Of(op);
      return variable && variable->space == ref.space ? variable : nullptr;
    }
    return nullptr;
  }

  static void Report(const Agent& agent, const Ref& ref, uint64_t size, const Variable& variable) {
    const bool bounded = variable.end != UINT64_MAX;
    Flag(agent, "out-of-bounds/extent",
         Str("the ", size, " bytes at offset ", int64_t(ref.address - variable.start),
             " are outside ", variable.name,
             bounded ? Str(", which has ", variable.end - variable.start, " bytes") : "",
             "; they reach ", Describe(ref + (ref.address < variable.start ? 0 : size - 1))));
  }

  std::unordered_map<const Kernel*, KernelState> kernels_;  // The runtime keeps kernels alive.
  const Kernel* last_kernel_ = nullptr;
  KernelState* last_ = nullptr;
};

}  // namespace

std::unique_ptr<Observer> MakeVariableCheck() { return std::make_unique<VariableCheck>(); }

}  // namespace sim
