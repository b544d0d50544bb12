#include "analysis/extents.h"

#include <algorithm>
#include <utility>

#include "machine/machine.h"
#include "program/kernel.h"

namespace sim {
namespace {

using Buffer = Annotations::Buffer;

std::optional<Buffer> Place(const SourceBuffers::Buffer& source, const Kernel& kernel) {
  Buffer buffer{source.region,     Buffer::kShared, 0,
                source.table_size, source.is_view,  source.may_move};
  if (source.variable.empty()) {
    if (source.parameter >= kernel.parameters.size()) return {};
    const auto [variable, offset] = kernel.parameters[source.parameter];
    if (variable->size != sizeof(uint64_t)) return {};
    buffer.base = source.table_size ? Buffer::kTable : Buffer::kParameter;
    buffer.parameter = offset;
    return buffer;
  }
  for (const auto [variable, offset] : kernel.shared) {
    if (LocalName(variable->name) != source.variable) continue;
    buffer.region.start += offset;
    return buffer;
  }
  return {};
}

// Whether each register goes nowhere but into a `selp`, which may drop it.
std::vector<bool> OnlySelected(const Kernel& kernel) {
  std::vector<bool> selected(kernel.registers.size()), used(kernel.registers.size());
  for (const Inst& inst : kernel.code) {
    for (const Operand& op : inst.ops) {
      if (op.written || op.bank != Operand::kRegisters) continue;
      (inst.traits.role == Role::kSelect ? selected : used)[op.reg] = true;
    }
  }
  for (size_t reg = 0; reg < used.size(); ++reg) selected[reg] = selected[reg] && !used[reg];
  return selected;
}

// Whether each register depends on a choice between values, other than a loop's own counter. An
// access through such an address may be several, of different lines, that the compiler has merged.
std::vector<bool> Chosen(const Kernel& kernel) {
  const size_t count = kernel.registers.size();
  std::vector<std::vector<uint32_t>> users(count);
  std::vector<uint32_t> values(count);
  for (const Inst& inst : kernel.code) {
    const bool loads = std::ranges::any_of(inst.ops, &Operand::is_address);
    for (const Operand& result : inst.ops) {
      if (!result.written || result.bank != Operand::kRegisters || result.bits == 1) continue;
      values[result.reg] += inst.traits.role == Role::kSelect ? 2 : 1;
      for (const Operand& op : inst.ops) {
        if (loads || op.written || op.bank != Operand::kRegisters) continue;
        users[op.reg].push_back(result.reg);
      }
    }
  }
  std::vector<bool> chosen(count);
  std::vector<uint32_t> reached_from(count, UINT32_MAX);
  for (uint32_t reg = 0; reg < count; ++reg) {
    if (values[reg] < 2 || chosen[reg]) continue;
    std::vector<uint32_t> reached{reg};
    for (size_t i = 0; i < reached.size() && reached_from[reg] != reg; ++i) {
      for (uint32_t user : users[reached[i]]) {
        if (std::exchange(reached_from[user], reg) != reg) reached.push_back(user);
      }
    }
    if (reached_from[reg] == reg) continue;
    for (uint32_t each : reached) chosen[each] = true;
  }
  return chosen;
}

// One place where a buffer lies. A view of a peer's memory has one on each GPU.
struct Instance {
  Region region;
  const Allocation* memory;  // Null for shared memory.

  bool Overlaps(const Ref& ref, uint64_t size) const {
    return memory == ref.allocation && ref.address < region.start + region.size &&
           region.start < ref.address + size;
  }
  uint64_t DistanceTo(uint64_t address) const {
    // An index is more often too large than negative.
    return address < region.start ? 4 * (region.start - address)
                                  : address - region.start - region.size;
  }
};

void AddInstances(GlobalMemory& memory, Region region, uint64_t base, std::vector<Instance>& to) {
  const Allocation* buffer = memory.Find(base);
  if (!buffer) return;
  for (uint64_t replica : buffer->replicas) {
    AddInstances(memory, region, replica + (base - buffer->address), to);
  }
  if (!buffer->data) return;
  region.start += base + buffer->shift;
  if (memory.Find(region.start) != (buffer->whole ? buffer->whole : buffer)) return;
  to.push_back({std::move(region), buffer->whole ? buffer->whole : buffer});
}

std::vector<Instance> Instances(const Buffer& buffer, Launch& launch) {
  if (buffer.base == Buffer::kShared) return {{buffer.region, nullptr}};
  GlobalMemory& memory = launch.machine.memory;
  const auto value = Load<uint64_t>(&launch.params[buffer.parameter]);
  std::vector<uint64_t> bases;
  if (buffer.base == Buffer::kParameter) {
    bases.push_back(value);
  } else if (const Allocation* table = memory.Find(value); table && table->data) {
    const uint64_t first = value - table->address;
    for (uint64_t i = 0; i < buffer.table_size; ++i) {
      if (first > table->size || first + 8 * i + 8 > table->size) break;
      bases.push_back(Load<uint64_t>(table->data + first + 8 * i));
    }
  }
  std::vector<Instance> instances;
  for (uint64_t base : bases) {
    const size_t known = instances.size();
    AddInstances(memory, buffer.region, base, instances);
    if (launch.machine.config.devices == 1 || buffer.region.name.empty()) continue;
    for (size_t i = known; i < instances.size(); ++i) {
      const Allocation& owner = *memory.Find(base);
      const int gpu = owner.replicas.empty() ? owner.device : i - known;
      instances[i].region.name = Str("GPU ", gpu, "'s ", buffer.region.name);
    }
  }
  return instances;
}

class ExtentCheck : public Observer {
 public:
  void OnLaunchBegin(Launch& launch) override {
    if (!launch.annotations || launch.annotations->buffers.empty()) return;
    auto& instances = launches_[&launch].instances;
    for (const Buffer& buffer : launch.annotations->buffers) {
      for (const Instance& instance : instances.emplace_back(Instances(buffer, launch))) {
        if (!instance.memory || !buffer.is_view || buffer.region.name.empty()) continue;
        AddName(launch.machine.memory, instance.region, launch.id);
      }
    }
  }

  void OnLaunchEnd(Launch& launch) override {
    launches_.erase(&launch);
    last_ = {};
  }

  void OnIdle() override {
    launches_.clear();
    last_ = {};
  }

  void OnAccess(const AccessEvent& event) override {
    Check(event.agent, event.ref, event.size, event.kind == AccessKind::kRead);
  }

  void OnMBarrier(const MBarrierEvent& event) override {
    Check(event.agent, event.ref, sizeof(uint64_t), /*reads=*/false);
  }

 private:
  static constexpr uint64_t kAll = ~uint64_t{0};

  // Where an instruction has been.
  struct Visits {
    bool certain = false;     // That it belongs to its line, and was not moved there.
    std::string overrun;      // Its first access outside, to report once that is certain.
    uint64_t buffers = kAll;  // Those of its line that hold all of its accesses so far.
    uint64_t address = 0;     // Of the last of these.
  };

  struct LaunchState {
    std::vector<std::vector<Instance>> instances;  // Of each buffer.
    std::unordered_map<const Inst*, Visits> visits;
  };

  // The instruction that was seen last, whose other lanes come next.
  struct Current {
    const Inst* inst = nullptr;
    const Launch* launch = nullptr;
    const Annotations::Reach* reach = nullptr;
    LaunchState* state = nullptr;
    Visits* visits = nullptr;
  };

  Current Find(const Inst& inst, const Launch& launch) {
    const auto reach = launch.annotations->reach.find(&inst);
    if (reach == launch.annotations->reach.end()) return {&inst, &launch};
    LaunchState& state = launches_.at(&launch);
    return {&inst, &launch, &reach->second, &state, &state.visits[&inst]};
  }

  void Check(const Agent& agent, const Ref& ref, uint64_t size, bool reads) {
    const Launch& launch = agent.warp.cta.launch;
    if (!launch.annotations || agent.op) return;
    if (last_.inst != &agent.inst || last_.launch != &launch) last_ = Find(agent.inst, launch);
    if (!last_.reach || (ref.space != Space::kShared && ref.space != Space::kGlobal)) return;
    const std::vector<uint32_t>& buffers = reads ? last_.reach->reads : last_.reach->writes;
    uint64_t hits = 0;
    for (size_t i = 0; i < buffers.size(); ++i) {
      if (Overlaps(buffers[i], ref, size)) hits |= uint64_t{1} << i % 64;
    }
    Visits& visits = *last_.visits;
    if (!hits) {
      if (visits.overrun.empty()) visits.overrun = DescribeOverrun(buffers, kAll, ref, size);
      visits.certain |= !visits.overrun.empty() && !MayHaveMoved(ref, size);
    } else if (visits.buffers & hits || last_.reach->selects) {
      visits = {true, std::move(visits.overrun), visits.buffers & hits, ref.address};
    } else if (visits.overrun.empty()) {
      // It has crossed from one of its line's buffers into another, and the lower is to blame.
      const bool rose = ref.address > visits.address;
      visits.overrun =
          rose ? DescribeOverrun(buffers, visits.buffers, ref, size)
               : DescribeOverrun(buffers, hits, ref + (visits.address - ref.address), size);
    }
    if (visits.certain && !visits.overrun.empty()) {
      Flag(agent, "out-of-bounds", visits.overrun,
           "check the index, or declare the buffer with its full size");
    }
  }

  bool Overlaps(uint32_t buffer, const Ref& ref, uint64_t size) const {
    auto overlaps = [&](const Instance& instance) { return instance.Overlaps(ref, size); };
    return std::ranges::any_of(last_.state->instances[buffer], overlaps);
  }

  bool MayHaveMoved(const Ref& ref, uint64_t size) const {
    const Annotations& annotations = *last_.launch->annotations;
    for (size_t i = 0; i < annotations.buffers.size(); ++i) {
      if (annotations.buffers[i].may_move && Overlaps(i, ref, size)) return true;
    }
    return annotations.any_may_move;
  }

  // Blames the nearest view among the `suspects` of `buffers`. Empty if none is in that memory.
  std::string DescribeOverrun(const std::vector<uint32_t>& buffers, uint64_t suspects,
                              const Ref& ref, uint64_t size) const {
    const Instance* nearest = nullptr;
    for (size_t i = 0; i < buffers.size(); ++i) {
      if (!(suspects >> i % 64 & 1) || !last_.launch->annotations->buffers[buffers[i]].is_view)
        continue;
      for (const Instance& instance : last_.state->instances[buffers[i]]) {
        if (instance.memory != ref.allocation || instance.Overlaps(ref, size)) continue;
        if (!nearest || instance.DistanceTo(ref.address) < nearest->DistanceTo(ref.address)) {
          nearest = &instance;
        }
      }
    }
    if (!nearest) return "";
    Region region = nearest->region;
    if (region.name.empty()) region.name = "a view";
    const std::string element = region.Element(ref.address), landing = Describe(ref);
    return Str("the ", size, " bytes at ", element, " are outside ", region.name, ", which has ",
               region.Extent(),
               landing.find(" " + element) == landing.npos ? "; they are " + landing : "");
  }

  std::unordered_map<const Launch*, LaunchState> launches_;
  Current last_;
};

}  // namespace

Annotations Place(const SourceBuffers& source, const Kernel& kernel) {
  Annotations annotations;
  std::vector<std::optional<uint32_t>> placed;
  for (const SourceBuffers::Buffer& each : source.buffers) {
    placed.emplace_back();
    if (std::optional<Buffer> buffer = Place(each, kernel)) {
      placed.back() = annotations.buffers.size();
      annotations.buffers.push_back(*std::move(buffer));
    } else if (each.may_move) {
      annotations.any_may_move = true;
    }
  }
  auto renumber = [&](std::vector<uint32_t>& indices) {
    if (!std::ranges::all_of(indices, [&](uint32_t i) { return placed.at(i).has_value(); })) {
      indices.clear();
    }
    for (uint32_t& index : indices) index = *placed[index];
  };
  const std::vector<bool> only_selected = OnlySelected(kernel), chosen = Chosen(kernel);
  for (const Inst& inst : kernel.code) {
    if (std::ranges::none_of(inst.ops, &Operand::is_address)) continue;
    const auto line = source.lines.find({std::string(inst.origin->file), inst.origin->line});
    if (line == source.lines.end()) continue;
    auto dropped = [&](const Operand& op) { return op.written && only_selected[op.reg]; };
    if (inst.traits.role == Role::kLoad && std::ranges::any_of(inst.ops, dropped)) continue;
    auto merged = [&](const Operand& op) {
      return op.is_address && op.bank == Operand::kRegisters && chosen[op.reg];
    };
    if (std::ranges::any_of(inst.ops, merged)) continue;
    Annotations::Reach reach = line->second;
    renumber(reach.reads);
    renumber(reach.writes);
    if (!reach.reads.empty() || !reach.writes.empty()) annotations.reach[&inst] = std::move(reach);
  }
  return annotations;
}

std::unique_ptr<Observer> MakeExtentCheck() { return std::make_unique<ExtentCheck>(); }

}  // namespace sim
