// Machines, launches and runs, exported to Python through tvm-ffi's C ABI.
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "analysis/extents.h"
#include "analysis/variables.h"
#include "bindings/ffi/system.h"

namespace sim {

// Text that a kernel supplied need not be UTF-8, so it travels as bytes.
List ToList(const Finding& finding) {
  List fields, idiom;
  for (const auto& [name, value] : finding.fields) {
    const std::string* text = std::get_if<std::string>(&value);
    fields.push_back(std::string(name));
    fields.push_back(text ? ffi::Any(ffi::Bytes(*text)) : ffi::Any(std::get<int64_t>(value)));
  }
  if (const Idiom* used = finding.idiom)
    idiom = {used->grade == Idiom::kNote, int(used->proof), used->shipped_by};
  return {finding.kind, fields, ffi::Bytes(finding.file), finding.line, finding.kernel, idiom};
}

namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kProgressInterval = std::chrono::seconds(3);
constexpr size_t kProgressLines = 4;

Event ToEvent(const Integers& ids) { return {ids.begin(), ids.end()}; }

// The finding, then its site and whether its kernel ignores it.
List ToResult(const System& system, const Finding& finding) {
  List fields = ToList(finding), site;
  if (const auto& s = finding.site)
    site = {s->gpu, s->block.x, s->block.y, s->block.z, s->warp, s->step};
  fields.push_back(site);
  fields.push_back(system.Ignores(finding));
  return fields;
}

void* NewMachine(int64_t seed, int devices, int64_t sm_count, int64_t resident_ctas,
                 int64_t max_steps, int64_t max_memory) {
  return new System({uint64_t(seed), devices, uint32_t(sm_count), uint32_t(resident_ctas),
                     uint64_t(max_steps), uint64_t(max_memory)});
}

void Reseed(void* machine, int64_t seed) { AsSystem(machine).sampler = Sampler(seed); }

// An index that is out of range is the cause of any race that follows, and so is checked first.
void DetectRaces(void* machine) {
  System& system = AsSystem(machine);
  system.extents = MakeExtentCheck();
  system.variables = MakeVariableCheck();
  system.detector = race::MakeDetector(system.machine);
  system.machine.observers.Add(*system.extents);
  system.machine.observers.Add(*system.variables);
  system.machine.observers.Add(*system.detector);
  system.machine.observers.Add(system.timeline);
}

void FreeMachine(void* machine) {
  AsSystem(machine).Abort();
  delete &AsSystem(machine);
}

// `shape` holds the grid, the block and, if there is one, the cluster.
List Enqueue(void* machine, void* program, std::string name, int device, Integers shape,
             int64_t dynamic_shared, bool cooperative, int stream, bool dependent,
             ffi::Array<ffi::Bytes> args) {
  auto dim = [&](int i) {
    return Dim3{uint32_t(shape[i]), uint32_t(shape[i + 1]), uint32_t(shape[i + 2])};
  };
  const bool clustered = shape.size() > 6;
  LaunchConfig config{
      device,    dim(0),     dim(3), clustered ? dim(6) : Dim3{}, uint32_t(dynamic_shared),
      clustered, cooperative};
  std::vector<std::string> bytes;
  for (const ffi::Bytes& arg : args) bytes.emplace_back(arg);
  return Attempt([&] {
    const Program::Entry& entry = AsProgram(program).Get(name);
    config.annotations = entry.annotations;
    config.gpu = AsProgram(program).gpu;
    return AsSystem(machine).Enqueue(entry.kernel, config, bytes, stream, dependent);
  });
}

// Python turns a `Shape` into a tuple at once, and reads an array item by item.
ffi::Shape Record(void* machine, ffi::Optional<int64_t> stream) {
  System& system = AsSystem(machine);
  const Event ids = stream ? system.streams.Record(*stream) : system.RecordAll();
  return {ids.begin(), ids.end()};
}

void WaitInStream(void* machine, int stream, Integers event) {
  AsSystem(machine).streams.Wait(stream, ToEvent(event));
}

bool Follows(void* machine, int stream, Integers event) {
  return AsSystem(machine).streams.Follows(stream, ToEvent(event));
}

bool WaitOnHost(void* machine, Integers event) {
  return AsSystem(machine).WaitOnHost(ToEvent(event));
}

// With no event, whether every launch has ended.
bool HaveEnded(void* machine, ffi::Optional<Integers> ids) {
  System& system = AsSystem(machine);
  if (!ids) return system.machine.launches.empty();
  return std::ranges::all_of(ToEvent(ids.value()),
                             [&](uint64_t id) { return system.scheduler.Ended(id); });
}

int64_t BusyGpus(void* machine) {
  std::set<int> busy;
  for (const auto& launch : AsMachine(machine).launches) busy.insert(launch->device);
  return busy.size();
}

// "gemm has run for 6 s and 120000 steps; its warps are at k.py:12 (40), k.py:30 (8)".
std::string DescribeProgress(const std::vector<Warp*>& warps, int64_t seconds, uint64_t steps) {
  std::map<std::string, int> counts;
  for (const Warp* warp : warps) {
    for (const Path& path : warp->paths()) ++counts[Where(*path.at)];
  }
  std::vector<std::pair<std::string, int>> places(counts.begin(), counts.end());
  std::ranges::stable_sort(places, std::greater(), [](const auto& place) { return place.second; });
  std::string text = Str(warps[0]->cta.launch.kernel->name(), " is running after ", seconds,
                         " s and ", steps, " steps, with warps at ");
  for (size_t i = 0; i < std::min(places.size(), kProgressLines); ++i) {
    text += Str(i ? ", " : "", places[i].first, " (", places[i].second, ")");
  }
  return places.size() > kProgressLines ? text + " and elsewhere" : text;
}

// The fault that stopped it, if one did. Only Python's main thread is `interruptible`: looking for
// signals takes the GIL, which ends any other thread if Python is exiting.
ffi::Optional<List> Run(void* machine, Integers event, ffi::Optional<ffi::Function> progress,
                        bool interruptible, bool skips_time) {
  System& system = AsSystem(machine);
  system.scheduler.skips_time = skips_time;
  const uint64_t first_step = system.machine.steps;
  const Clock::time_point start = Clock::now();
  Clock::time_point shown = start;
  auto poll = [&] {
    if (interruptible && TVMFFIEnvCheckSignals() != 0) throw ffi::EnvErrorAlreadySet();
    if (!progress || Clock::now() - shown < kProgressInterval) return;
    const std::vector<Warp*> warps = system.scheduler.LiveWarps();
    if (warps.empty()) return;
    shown = Clock::now();
    const int64_t seconds = (shown - start) / std::chrono::seconds(1);
    (*progress)(ffi::Bytes(DescribeProgress(warps, seconds, system.machine.steps - first_step)));
  };
  try {
    system.Run(ToEvent(event), poll);
    return std::nullopt;
  } catch (const Fault& fault) {
    if (system.detector) system.detector->OnFault(fault.finding, /*may_resume=*/!skips_time);
    return ToResult(system, fault.finding);
  } catch (const std::bad_alloc&) {
    return ToResult(system, {"memory-limit/host"});
  }
}

void Abort(void* machine) {
  System& system = AsSystem(machine);
  system.timeline.Stop(system.scheduler.LiveWarps());
  system.Abort();
}

// The findings with the notes, and the printed text, since the last call, and the steps since the
// start.
List TakeResults(void* handle) {
  Machine& machine = AsMachine(handle);
  List findings;
  for (const Finding& finding : std::exchange(machine.findings, {})) {
    findings.push_back(ToResult(AsSystem(handle), finding));
  }
  return {findings, ffi::Bytes(std::exchange(machine.output, {})), machine.steps};
}

List TakeStaleReads(void* machine) {
  List reads;
  for (const Finding& read : AsSystem(machine).detector->TakeStaleReads())
    reads.push_back(ToList(read));
  return reads;
}

// The packed spans since the last call, the names that they index, and how many were dropped.
List TakeTimeline(void* machine) {
  auto [spans, names, dropped] = AsSystem(machine).timeline.Take();
  List texts;
  for (const std::string& name : names) texts.push_back(ffi::Bytes(name));
  return {ffi::Bytes(spans), texts, dropped};
}

}  // namespace
}  // namespace sim

TVM_FFI_DLL_EXPORT_TYPED_FUNC(new_machine, sim::NewMachine)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(reseed, sim::Reseed)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(detect_races, sim::DetectRaces)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(free_machine, sim::FreeMachine)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(enqueue, sim::Enqueue)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(record, sim::Record)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(wait, sim::WaitInStream)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(follows, sim::Follows)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(wait_on_host, sim::WaitOnHost)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(have_ended, sim::HaveEnded)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(busy_gpus, sim::BusyGpus)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, sim::Run)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(abort, sim::Abort)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(take_results, sim::TakeResults)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(take_stale_reads, sim::TakeStaleReads)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(take_timeline, sim::TakeTimeline)
