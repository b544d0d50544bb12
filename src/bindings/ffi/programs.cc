// Parsing PTX, and what Python knows of a kernel's source.
#include <cxxabi.h>
#include <tvm/ffi/container/map.h>

#include <cstdlib>

#include "analysis/extents.h"
#include "bindings/ffi/system.h"
#include "runtime/launch_checks.h"

namespace sim {

Program::Entry& Program::Get(const std::string& name) {
  const std::lock_guard lock(mutex);
  if (!kernels.contains(name)) kernels.emplace(name, Entry{Link(module, name)});
  return kernels.at(name);
}

namespace {

List ParseProgram(ffi::Bytes text) {
  return Attempt([&]() -> void* { return new Program{ptx::Parse(std::string(text))}; });
}

void FreeProgram(void* program) { delete &AsProgram(program); }

std::string Demangle(const std::string& symbol) {
  if (!symbol.starts_with("_Z")) return symbol;
  const std::unique_ptr<char, void (*)(void*)> text(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free);
  return text ? text.get() : symbol;
}

// The symbol of each kernel, with its declaration in C++.
List KernelNames(void* program) {
  List names;
  for (auto& [name, function] : AsProgram(program).module->functions) {
    if (!function.is_kernel || function.body.empty()) continue;
    names.push_back(List{Str(name), Demangle(Str(name))});
  }
  return names;
}

// The name, type and size of each parameter. An array has no type.
List KernelParameters(void* program, std::string name) {
  return Attempt([&] {
    List parameters;
    for (auto [variable, offset] : AsProgram(program).Get(name).kernel->parameters) {
      const bool scalar = !variable->is_array && variable->vector == 1;
      parameters.push_back(
          List{Str(variable->name), Str(scalar ? Info(variable->type).name : ""), variable->size});
    }
    return parameters;
  });
}

// The fields of Python's `KernelNeeds`.
List KernelNeeds(void* program, std::string name) {
  return Attempt([&] {
    const Kernel& kernel = *AsProgram(program).Get(name).kernel;
    const ptx::Attributes& needs = kernel.attributes();
    const Dim3 cluster = needs.required_cluster.value_or(Dim3{0, 0, 0});
    return List{kernel.dynamic_shared_start - kSharedStart, kernel.local_bytes,
                needs.required_block ? needs.required_block->Count() : needs.max_threads,
                needs.max_registers, List{cluster.x, cluster.y, cluster.z}};
  });
}

int Occupancy(void* program, int threads, int registers, int shared) {
  return CtasPerSm(AsProgram(program).gpu, threads, registers, shared);
}

// The address and size of a global or constant variable on a GPU, or none if there is no such one.
List FindVariable(void* machine, void* program, std::string name, int device) {
  return Attempt([&]() -> ffi::Any {
    const auto& module = AsProgram(program).module;
    const auto found = module->variable_index.find(name);
    if (found == module->variable_index.end()) return nullptr;
    const uint64_t address = AsSystem(machine).Variables(module, device)[found->second];
    if (!address) return nullptr;
    return List{address, module->variables[found->second].size};
  });
}

// A buffer has the fields of `SourceBuffers::Buffer`, with either the variable or the parameter.
// A line is its file, its number, and the fields of `Annotations::Reach`.
List Annotate(void* program, std::string name, ffi::Array<List> buffers, ffi::Array<List> lines,
              bool any_may_move, ffi::Array<ffi::String> ignored) {
  auto indices = [](const ffi::Any& list) {
    const Integers numbers = list.cast<Integers>();
    return std::vector<uint32_t>(numbers.begin(), numbers.end());
  };
  SourceBuffers source;
  for (const List& fields : buffers) {
    SourceBuffers::Buffer& buffer = source.buffers.emplace_back();
    buffer.region = ToRegion(fields[0].cast<List>());
    buffer.variable = fields[1].try_cast<std::string>().value_or("");
    buffer.parameter = fields[1].try_cast<int64_t>().value_or(0);
    buffer.table_size = fields[2].cast<uint32_t>();
    buffer.is_view = fields[3].cast<bool>();
    buffer.may_move = fields[4].cast<bool>();
  }
  for (const List& fields : lines) {
    source.lines[{std::string(fields[0].cast<ffi::Bytes>()), fields[1].cast<int>()}] = {
        indices(fields[2]), indices(fields[3]), fields[4].cast<bool>()};
  }
  return Attempt([&] {
    Program::Entry& entry = AsProgram(program).Get(name);
    Annotations annotations = Place(source, *entry.kernel);
    annotations.any_may_move |= any_may_move;
    for (const ffi::String& rule : ignored) annotations.ignored.emplace(rule);
    entry.annotations = std::make_shared<const Annotations>(std::move(annotations));
    return nullptr;
  });
}

int TargetSm(void* program) { return AsProgram(program).module->sm; }

void SetGpuModel(void* program, ffi::Map<ffi::String, int64_t> chip) {
  auto get = [&](const char* field) { return uint32_t(chip.at(field)); };
  AsProgram(program).gpu = {.sm_count = get("sm_count"),
                            .threads_per_sm = get("threads_per_sm"),
                            .ctas_per_sm = get("blocks_per_sm"),
                            .registers_per_sm = get("registers_per_sm"),
                            .shared_per_sm = get("shared_per_sm"),
                            .shared_per_cta = get("shared_per_block"),
                            .reserved_shared = get("reserved_shared")};
}

}  // namespace
}  // namespace sim

TVM_FFI_DLL_EXPORT_TYPED_FUNC(parse_program, sim::ParseProgram)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(free_program, sim::FreeProgram)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(kernel_names, sim::KernelNames)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(kernel_parameters, sim::KernelParameters)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(kernel_needs, sim::KernelNeeds)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(occupancy, sim::Occupancy)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(find_variable, sim::FindVariable)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(annotate, sim::Annotate)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(target_sm, sim::TargetSm)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(set_gpu_model, sim::SetGpuModel)
