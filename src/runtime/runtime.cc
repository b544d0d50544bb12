#include "runtime/runtime.h"

#include <algorithm>
#include <cfenv>
#include <utility>

#include "machine/places.h"
#include "program/kernel.h"
#include "runtime/launch_checks.h"

namespace sim {
namespace {

// The host may have changed rounding or flushed subnormals, as torch can.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

Allocation& AllocateZeros(Machine& machine, std::string name, int device, uint64_t size,
                          bool unified = false) {
  machine.CheckMemoryLimit(size, name);
  Allocation& allocation = machine.memory.Allocate(std::move(name), device, size, unified);
  std::memset(allocation.data, 0, size);
  allocation.poisoned = false;
  return allocation;
}

void Initialize(const ptx::Module& module, const ptx::Variable& variable,
                const std::vector<uint64_t>& addresses, uint8_t* data) {
  for (const ptx::Value& value : variable.initializer) {
    std::optional<uint64_t> bits;
    if (value.is_literal()) {
      bits = ptx::LiteralBits(value, variable.type);
    } else if (auto it = module.variable_index.find(value.name);
               it != module.variable_index.end() && addresses[it->second]) {
      bits = addresses[it->second] + value.bits;
    }
    if (!bits) {
      Reject("unsupported", Str("PTX line ", variable.line, ": the initializer of ", variable.name,
                                " may hold only literals and the addresses of global variables"));
    }
    std::memcpy(data, &*bits, std::min(Bytes(variable.type), 8u));
    data += Bytes(variable.type);
  }
}

}  // namespace

const std::vector<uint64_t>& Runtime::Variables(const std::shared_ptr<const ptx::Module>& loaded,
                                                int device) {
  const auto key = std::pair(loaded, device);
  if (auto it = variables_.find(key); it != variables_.end()) return it->second;
  const ptx::Module& module = *loaded;
  std::vector<uint64_t> addresses(module.variables.size());
  for (size_t i = 0; i < addresses.size(); ++i) {
    const ptx::Variable& variable = module.variables[i];
    if (variable.kind == ptx::Variable::kShared || variable.is_extern) continue;
    Allocation& allocation =
        AllocateZeros(machine, Str(variable.name), device, variable.size, variable.is_managed);
    allocation.read_only = variable.kind == ptx::Variable::kConst;
    addresses[i] = allocation.address;
    Initialize(module, variable, addresses, allocation.data);
  }
  return variables_[key] = std::move(addresses);
}

uint64_t Runtime::Enqueue(std::shared_ptr<const Kernel> kernel, const LaunchConfig& config,
                          const std::vector<std::string>& args, int stream, bool dependent) {
  auto launch = MakeLaunch(machine, kernel, config);
  if (args.size() != kernel->parameters.size()) {
    Reject("invalid-launch", Str(kernel->name(), " takes ", kernel->parameters.size(),
                                 " arguments, got ", args.size()));
  }
  launch->params.resize(kernel->parameter_bytes);
  for (size_t i = 0; i < args.size(); ++i) {
    const auto [variable, offset] = kernel->parameters[i];
    if (args[i].size() != variable->size) {
      Reject("invalid-launch", Str("argument ", i, " of ", kernel->name(), " must have ",
                                   variable->size, " bytes, got ", args[i].size()));
    }
    std::copy(args[i].begin(), args[i].end(), launch->params.begin() + offset);
  }
  launch->variables = Variables(kernel->module, config.device);
  if (config.cooperative) {
    launch->grid_workspace = AllocateZeros(machine, "the grid's barrier", config.device, 8).address;
    grid_barriers_.push_back(launch->grid_workspace);
  }
  kernels_[std::move(kernel)] = config.annotations;
  streams.Append(stream, *launch, dependent);
  return machine.launches.emplace_back(std::move(launch))->id;
}

uint64_t Runtime::Submit(HostWork work, int device, int stream) {
  auto node = MakeNode(machine, device, std::move(work));
  streams.Append(stream, *node, /*dependent=*/false);
  return machine.launches.emplace_back(std::move(node))->id;
}

uint64_t Runtime::SubmitLeaf(HostWork work, int device, int stream, const Event& after) {
  auto node = MakeNode(machine, device, std::move(work));
  node->predecessors = streams.Past(stream);
  node->predecessors.insert(node->predecessors.end(), after.begin(), after.end());
  return leaves_.emplace_back(machine.launches.emplace_back(std::move(node))->id);
}

Event Runtime::RecordAll() {
  std::erase_if(leaves_, [&](uint64_t leaf) { return scheduler.Ended(leaf); });
  Event all = streams.RecordAll();
  all.insert(all.end(), leaves_.begin(), leaves_.end());
  return all;
}

void Runtime::Run(const Event& event, const std::function<void()>& poll) {
  const DefaultFloatEnvironment environment;
  machine.ForgetReports();
  scheduler.Run(event, poll);
}

bool Runtime::WaitOnHost(const Event& event) {
  if (!streams.WaitOnHost(event)) return false;
  scheduler.Run(leaves_, [] {});
  BecomeIdle();
  return true;
}

void Runtime::Abort() {
  scheduler.Abort();
  BecomeIdle();
}

void Runtime::BecomeIdle() {
  machine.observers.Notify(&Observer::OnIdle);
  streams = {};
  leaves_.clear();
  for (uint64_t address : std::exchange(grid_barriers_, {})) machine.memory.Free(address);
  for (Allocation* buffer : std::exchange(machine.memory.named_by_launches, {})) {
    buffer->names->by_launch.clear();
  }
}

bool Runtime::Ignores(const Finding& finding) const {
  return std::ranges::any_of(kernels_, [&](const auto& item) {
    const auto& [kernel, annotations] = item;
    const Inst *first = kernel->code.data(), *end = first + kernel->code.size();
    return annotations && annotations->ignored.contains(std::string(RuleOf(finding.kind))) &&
           std::less_equal()(first, finding.inst) && std::less()(finding.inst, end);
  });
}

}  // namespace sim
