// Branches, calls, exits, traps and sleeps.
#include "isa/scalar/system_calls.h"
#include "machine/machine.h"
#include "program/decoder.h"
#include "program/linker.h"

namespace sim {
namespace {

using ptx::Value;

const std::vector<uint32_t>& Targets(const Warp& warp, const Inst& inst) {
  return warp.cta.launch.kernel->targets[inst.mode];
}

void Branch(Warp& warp, const Inst& inst, Mask lanes) { warp.Jump(lanes, Targets(warp, inst)[0]); }

void DecodeBranch(Decoder& d) {
  d.Accept("uni");
  d.inst.mode = d.linker().BranchTo(d.TakeValue());
  d.inst.traits.role = Role::kBranch;
  d.inst.exec = Branch;
}

void DecodeIndexedBranch(Decoder& d) {
  d.Accept("uni");
  d.Src(Type::kU32);
  d.inst.mode = d.linker().BranchThrough(d.TakeValue());
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    const std::vector<uint32_t>& targets = Targets(warp, inst);
    for (int lane : Lanes(lanes)) {
      const uint32_t index = warp.U32(inst.ops[0])[lane];
      if (index >= targets.size()) {
        Fail({warp, lane, inst}, "out-of-bounds",
             Str("the index ", index, " is past the table of ", targets.size(), " labels"));
      }
      warp.Jump(Bit(lane), targets[index]);
    }
  };
}

void DecodeExit(Decoder& d) {
  d.inst.traits.role = Role::kExit;
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) { warp.Exit(inst, lanes); };
}

void DecodeReturn(Decoder& d) {
  d.Accept("uni");
  if (d.linker().in_kernel()) return DecodeExit(d);
  d.inst.mode = d.linker().BranchToCaller();
  d.inst.exec = Branch;
}

// The callee's body follows. The operands are a condition, then pairs of parameter and argument.
void Call(Warp& warp, const Inst& inst, Mask lanes) {
  const Mask calling = lanes & warp.Pred(inst.ops[0]);
  for (size_t i = 1; i < inst.ops.size(); i += 2) {
    const Operand &to = inst.ops[i], &from = inst.ops[i + 1];
    for (int lane : Lanes(calling)) warp.Set(to, lane, warp.Get(from, lane));
  }
  if (calling != lanes) Branch(warp, inst, lanes & ~calling);
}

std::vector<Value> TakeList(Decoder& d) {
  const Value* next = d.PeekValue();
  return next && next->kind == Value::kList ? d.TakeValue().items : std::vector<Value>();
}

void DecodeCall(Decoder& d) {
  d.Accept("uni");
  Linker& linker = d.linker();
  const std::vector<Value> results = TakeList(d);
  const std::string_view name = d.TakeValue().name;
  const std::vector<Value> arguments = TakeList(d);
  auto it = linker.module().functions.find(name);
  if (it == linker.module().functions.end()) {
    if (linker.Find(name)) d.Refuse("indirect calls are not modelled");
    linker.Invalid(Str("the function ", name, " is not declared"));
  }
  if (it->second.is_kernel) linker.Invalid(Str(name, " is a kernel"));
  if (it->second.body.empty()) return DecodeSystemCall(d, name, results, arguments);

  d.Constant(Type::kPred, true);
  if (d.inst.guarded) d.inst.ops[0] = d.inst.guard;
  d.inst.guarded = false;
  std::vector<std::pair<Operand, const Value*>> copies;
  d.inst.mode = linker.Inline(it->second, results, arguments, copies);
  for (auto [parameter, argument] : copies) {
    if (parameter.bits < 16 || parameter.bits > 64) d.Refuse("a .reg parameter has 16 to 64 bits");
    parameter.written = true;
    d.inst.ops.push_back(parameter);
    d.Bind(*argument, *ParseType(Str("b", parameter.bits)), Decoder::Fit::kExact, false);
  }
  d.inst.exec = Call;
}

void DecodeTrap(Decoder& d) {
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    Fail({warp, FirstLane(lanes), inst}, "trap", "the kernel stopped itself");
  };
}

void DecodeSleep(Decoder& d) {
  d.inst.traits.role = Role::kSleep;
  d.Expect("u32");
  d.Src(Type::kU32);
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    constexpr uint32_t kLongestSleep = 1'000'000;
    warp.Sleep(std::min(warp.U32(inst.ops[0])[FirstLane(lanes)], kLongestSleep));
  };
}

void Nothing(Warp&, const Inst&, Mask) {}

void ReleaseDependents(Warp& warp, const Inst& inst, Mask lanes) {
  warp.machine.observers.Notify(&Observer::OnFence,
                                {warp, lanes, inst, FenceKind::kLaunchDependents, {}});
  warp.cta.ReleaseDependents();
}

std::string DescribePrimary(const Warp&, const Wait&) { return "the launch before it to end"; }

void WaitForPrimary(Warp& warp, const Inst& inst, Mask lanes) {
  const Launch& launch = warp.cta.launch;
  if (!launch.primary) return;
  if (launch.primary_running) {
    return warp.Retry(inst, lanes, {&launch.primary_running, DescribePrimary});
  }
  warp.machine.observers.Notify(&Observer::OnFence,
                                {warp, lanes, inst, FenceKind::kGridDependency, {}});
}

void DecodeGridDependency(Decoder& d) {
  const bool waits = d.ExpectOneOf({"launch_dependents", "wait"});
  d.inst.traits.role = waits ? Role::kGridWait : Role::kGridTrigger;
  d.inst.exec = waits ? WaitForPrimary : ReleaseDependents;
}

// It signals a profiler, and no profiler is attached.
void DecodeProfilerEvent(Decoder& d) {
  d.Accept("mask");
  d.Immediate();
  d.inst.exec = Nothing;
}

const Family kControl{
    {"bra", DecodeBranch},
    {"brx.idx", DecodeIndexedBranch},
    {"call", DecodeCall},
    {"ret", DecodeReturn},
    {"exit", DecodeExit},
    {"trap", DecodeTrap},
    {"brkpt", DecodeTrap},
    {"nanosleep", DecodeSleep},
    {"griddepcontrol", DecodeGridDependency},
    {"pmevent", DecodeProfilerEvent},
};

}  // namespace
}  // namespace sim
