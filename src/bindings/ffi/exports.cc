// The core's functions for Python, exported through tvm-ffi's C ABI.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <mutex>
#include <utility>

#include "analysis/race/detector.h"
#include "analysis/timeline/timeline.h"
#include "machine/machine.h"
#include "program/kernel.h"
#include "runtime/launch_checks.h"
#include "runtime/runtime.h"

namespace sim {
namespace {

namespace ffi = tvm::ffi;
using List = ffi::Array<ffi::Any>;

// A parsed module, and the kernels of it that have been linked.
struct Program {
  std::shared_ptr<const ptx::Module> module;
  std::map<std::string, std::shared_ptr<const Kernel>> kernels = {};
  std::mutex mutex = {};  // Machines on several threads share a program, and run without the GIL.

  std::shared_ptr<const Kernel> Get(const std::string& name) {
    const std::lock_guard lock(mutex);
    if (!kernels.contains(name)) kernels.emplace(name, Link(module, name));
    return kernels.at(name);
  }
};

// A machine with its observers.
struct System : Runtime {
  using Runtime::Runtime;
  std::unique_ptr<Observer> detector;
  Timeline timeline;
};

System& AsSystem(void* handle) { return *static_cast<System*>(handle); }
Machine& AsMachine(void* handle) { return AsSystem(handle).machine; }
Program& AsProgram(void* handle) { return *static_cast<Program*>(handle); }

// Text that a kernel supplied need not be UTF-8, so it travels as bytes.
List ToList(const Finding& f) {
  return {f.rule, f.downgraded, ffi::Bytes(f.message), ffi::Bytes(f.file), f.line, f.fix};
}

// The pair of `body`'s result and none, or of none and the fault that it threw.
template <class Body>
List Attempt(Body body) {
  try {
    return {body(), nullptr};
  } catch (const Fault& fault) {
    return {nullptr, ToList(fault.finding)};
  } catch (const std::bad_alloc&) {
    return {nullptr, ToList({"memory-limit", "the host is out of memory"})};
  }
}

List ParseProgram(ffi::Bytes text) {
  return Attempt([&]() -> void* { return new Program{ptx::Parse(std::string(text))}; });
}

void FreeProgram(void* program) { delete &AsProgram(program); }

List KernelNames(void* program) {
  List names;
  for (auto& [name, function] : AsProgram(program).module->functions) {
    if (function.is_kernel && !function.body.empty()) names.push_back(std::string(name));
  }
  return names;
}

// The type and size of each parameter. An array has no type.
List KernelParameters(void* program, std::string name) {
  return Attempt([&] {
    List parameters;
    const std::shared_ptr<const Kernel> kernel = AsProgram(program).Get(name);
    for (auto [variable, offset] : kernel->parameters) {
      const bool scalar = !variable->is_array && variable->vector == 1;
      parameters.push_back(List{Str(scalar ? Info(variable->type).name : ""), variable->size});
    }
    return parameters;
  });
}

List DescribeModel(int sm) {
  const GpuModel gpu = ModelOf(sm);
  return {gpu.sm_count, gpu.shared_per_sm - kSharedStart};
}

void* NewMachine(int64_t seed, int devices, int64_t sm_count, int64_t resident_ctas,
                 int64_t max_steps, int64_t max_memory) {
  return new System({uint64_t(seed), devices, uint32_t(sm_count), uint32_t(resident_ctas),
                     uint64_t(max_steps), uint64_t(max_memory)});
}

void Reseed(void* machine, int64_t seed) {
  AsMachine(machine).config.seed = seed;
  AsSystem(machine).sampler = Sampler(seed);
}

void DetectRaces(void* machine) {
  System& system = AsSystem(machine);
  system.detector = race::MakeDetector(system.machine);
  system.machine.observers.Add(*system.detector);
  system.machine.observers.Add(system.timeline);
}

// The packed spans since the last call, the names that they index, and how many were dropped.
List TakeTimeline(void* machine) {
  auto [spans, names, dropped] = AsSystem(machine).timeline.Take();
  List texts;
  for (const std::string& name : names) texts.push_back(ffi::Bytes(name));
  return {ffi::Bytes(spans), texts, dropped};
}

void FreeMachine(void* machine) { delete &AsSystem(machine); }

// The host's allocator aligns to 16 bytes, so the low bits tell of a view that is less aligned.
List MapBuffer(void* machine, std::string name, int device, int64_t host, int64_t size,
               bool read_only, bool poisoned) {
  static uint8_t empty;
  Allocation buffer;
  buffer.name = std::move(name);
  buffer.device = device;
  buffer.data = size ? reinterpret_cast<uint8_t*>(host) : &empty;
  buffer.size = size;
  buffer.read_only = read_only;
  buffer.poisoned = poisoned;
  return Attempt(
      [&] { return AsMachine(machine).memory.Add(std::move(buffer), host % 16).address; });
}

List MapMulticast(void* machine, std::string name, int64_t size, ffi::Array<int64_t> replicas) {
  Allocation buffer;
  buffer.name = std::move(name);
  buffer.size = size;
  for (int64_t address : replicas) buffer.replicas.push_back(address);
  return Attempt([&] { return AsMachine(machine).memory.Add(std::move(buffer)).address; });
}

List Allocate(void* machine, std::string name, int device, int64_t size) {
  return Attempt([&] {
    AsMachine(machine).CheckMemoryLimit(size, name);
    return AsMachine(machine).memory.Allocate(name, device, size).address;
  });
}

void Free(void* machine, int64_t address) { AsMachine(machine).memory.Free(address); }

// Where the host finds `size` bytes of global memory that it is about to read or write.
List HostAddress(void* machine, int64_t address, int64_t size, bool write) {
  return Attempt([&] {
    Allocation* buffer = AsMachine(machine).memory.Find(address);
    const uint64_t offset = buffer ? address - buffer->address : 0;
    if (!buffer || !buffer->data || offset > buffer->size ||
        uint64_t(size) > buffer->size - offset) {
      Reject("out-of-bounds", Str("the host copies ", size, " bytes at ", Hex{uint64_t(address)},
                                  ", outside any buffer"));
    }
    buffer->poisoned &= !write;
    return reinterpret_cast<int64_t>(buffer->data + offset);
  });
}

// `shape` holds the grid, the block and, if there is one, the cluster.
List Enqueue(void* machine, void* program, std::string name, int device, ffi::Array<int64_t> shape,
             int64_t dynamic_shared, bool cooperative, ffi::Array<ffi::Bytes> args) {
  auto dim = [&](int i) {
    return Dim3{uint32_t(shape[i]), uint32_t(shape[i + 1]), uint32_t(shape[i + 2])};
  };
  const bool clustered = shape.size() > 6;
  const LaunchConfig config{
      device,    dim(0),     dim(3), clustered ? dim(6) : Dim3{}, uint32_t(dynamic_shared),
      clustered, cooperative};
  std::vector<std::string> bytes;
  for (const ffi::Bytes& arg : args) bytes.emplace_back(arg);
  return Attempt([&] {
    AsSystem(machine).Enqueue(AsProgram(program).Get(name), config, bytes);
    return nullptr;
  });
}

List Synchronize(void* machine) {
  return Attempt([&] {
    AsSystem(machine).Synchronize([] {
      if (TVMFFIEnvCheckSignals() != 0) throw ffi::EnvErrorAlreadySet();
    });
    return nullptr;
  });
}

// The findings and printed text since the last call, and the steps since the machine was made.
List TakeResults(void* handle) {
  Machine& machine = AsMachine(handle);
  List findings;
  for (const Finding& finding : std::exchange(machine.findings, {}))
    findings.push_back(ToList(finding));
  return {findings, ffi::Bytes(std::exchange(machine.output, {})), machine.steps};
}

}  // namespace
}  // namespace sim

TVM_FFI_DLL_EXPORT_TYPED_FUNC(parse_program, sim::ParseProgram)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(free_program, sim::FreeProgram)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(kernel_names, sim::KernelNames)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(kernel_parameters, sim::KernelParameters)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(describe_model, sim::DescribeModel)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(new_machine, sim::NewMachine)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(reseed, sim::Reseed)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(detect_races, sim::DetectRaces)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(take_timeline, sim::TakeTimeline)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(free_machine, sim::FreeMachine)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(map_buffer, sim::MapBuffer)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(map_multicast, sim::MapMulticast)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(allocate, sim::Allocate)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(free, sim::Free)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(host_address, sim::HostAddress)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(enqueue, sim::Enqueue)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(synchronize, sim::Synchronize)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(take_results, sim::TakeResults)
