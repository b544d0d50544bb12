#include "analysis/extents.h"

#include <algorithm>
#include <utility>

#include "analysis/lanes/dead_loads.h"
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
  bool Contains(const Ref& ref, uint64_t size) const {
    return memory == ref.allocation && region.start <= ref.address &&
           ref.address + size <= region.start + region.size;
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
    if (auto state = launches_.extract(&launch)) {
      for (const auto& [inst, visits] : state.mapped().visits) {
        if (!visits.overrun || visits.reported) continue;
        launch.machine.AddNote(
            {"note/extent-not-enforced",
             {{"line", Where(*inst)},
              {"buffer", visits.overrun->buffer},
              {"reason",
               visits.unsure ? visits.unsure : "NVRTC may have moved an access out of a loop"}}});
      }
    }
    last_ = {};
  }

  void OnIdle() override {
    launches_.clear();
    last_ = {};
  }

  void OnAccess(const AccessEvent& event) override {
    if (!Select(event.agent, event.ref)) return;
    const bool reads = event.kind == AccessKind::kRead;
    Mask lanes =
        event.lanes() & ~last_.kernel->dead_loads.LanesOf(event.agent.warp, event.agent.inst);
    // Lanes in the same buffers get the same answers, so the first and the last stand for all.
    if (event.spread && InSameBuffers(event, reads))
      lanes = (lanes & -lanes) | std::bit_floor(lanes);
    for (int lane : Lanes(lanes)) {
      event.OfLane(lane,
                   [&](const AccessEvent& one) { Check(one.agent, one.ref, one.size, reads); });
    }
  }

  void OnMBarrier(const MBarrierEvent& event) override {
    if (event.agent.op || !Select(event.agent, event.ref)) return;
    Check(event.agent, event.ref, sizeof(uint64_t), /*reads=*/false);
  }

 private:
  static constexpr uint64_t kAll = ~uint64_t{0};

  struct Overrun {
    std::string buffer, message;
  };

  // Where an instruction has been.
  struct Visits {
    bool certain = false;             // That it belongs to its line, and was not moved there.
    bool reported = false;            // As an error. Otherwise an overrun gets a note.
    bool was_inside = false;          // With all the bytes of some access.
    std::optional<Overrun> straddle;  // Its first access that ran off a buffer's end.
    std::optional<Overrun> overrun;   // Its first access outside.
    const char* unsure = nullptr;     // Why that may be no fault of its line.
    uint64_t buffers = kAll;          // Those of its line that hold all of its accesses so far.
    uint64_t address = 0;             // Of the last of these.
  };

  struct LaunchState {
    std::vector<std::vector<Instance>> instances;  // Of each buffer.
    std::unordered_map<const Inst*, Visits> visits;
  };

  struct KernelState {
    DeadLoads dead_loads;
    std::vector<bool> chosen;  // By register. Empty until an access overruns.
  };

  // The instruction that was seen last.
  struct Current {
    const Inst* inst = nullptr;
    const Launch* launch = nullptr;
    const Annotations::Reach* reach = nullptr;
    LaunchState* state = nullptr;
    Visits* visits = nullptr;
    KernelState* kernel = nullptr;
  };

  Current Find(const Inst& inst, const Launch& launch) {
    const auto reach = launch.annotations->reach.find(&inst);
    if (reach == launch.annotations->reach.end()) return {&inst, &launch};
    LaunchState& state = launches_.at(&launch);
    return {&inst,
            &launch,
            &reach->second,
            &state,
            &state.visits[&inst],
            &kernels_[launch.kernel.get()]};
  }

  // Makes the instruction of `agent` the current one. Returns whether its line names any buffer.
  bool Select(const Agent& agent, const Ref& ref) {
    const Launch& launch = agent.warp.cta.launch;
    if (!launch.annotations || (ref.space != Space::kShared && ref.space != Space::kGlobal))
      return false;
    if (last_.inst != &agent.inst || last_.launch != &launch) last_ = Find(agent.inst, launch);
    return last_.reach;
  }

  // Whether some buffer of the line holds every lane's bytes, and none holds only a part of them.
  bool InSameBuffers(const AccessEvent& event, bool reads) const {
    const auto [low, high] = event.spread->Hull(event.size);
    const Ref start = event.ref + low;
    bool held = false;
    for (uint32_t buffer : reads ? last_.reach->reads : last_.reach->writes) {
      for (const Instance& instance : last_.state->instances[buffer]) {
        if (!instance.Overlaps(start, high - low)) continue;
        if (!instance.Contains(start, high - low)) return false;
        held = true;
      }
    }
    return held;
  }

  void Check(const Agent& agent, const Ref& ref, uint64_t size, bool reads) {
    Launch& launch = agent.warp.cta.launch;
    Visits& visits = *last_.visits;
    if (visits.reported || visits.unsure) return;
    const std::vector<uint32_t>& buffers = reads ? last_.reach->reads : last_.reach->writes;
    uint64_t hits = Hits(buffers, ref, size);
    if (!hits && Nearest(buffers, kAll, ref, size)) {
      RereadTables(buffers, launch);
      hits = Hits(buffers, ref, size);
    }
    if (!hits) {
      if (!visits.overrun) visits.overrun = DescribeOverrun(buffers, kAll, ref, size);
      visits.certain |= visits.overrun && !MayHaveMoved(ref, size);
    } else if (visits.buffers & hits || last_.reach->selects || agent.op) {
      visits.certain = true;
      visits.buffers &= hits;
      visits.address = ref.address;
      CheckEnd(agent, buffers, ref, size, reads);
    } else if (!visits.overrun) {
      // It has crossed from one of its line's buffers into another, and the lower is to blame.
      const bool rose = ref.address > visits.address;
      visits.overrun =
          rose ? DescribeOverrun(buffers, visits.buffers, ref, size)
               : DescribeOverrun(buffers, hits, ref + (visits.address - ref.address), size);
    }
    if (!visits.overrun) return;
    if (!visits.unsure) visits.unsure = ReasonToDoubt(agent);
    if (visits.unsure || !visits.certain) return;
    visits.reported = true;
    Flag(agent, "out-of-bounds/extent", visits.overrun->message);
  }

  // A vector that NVRTC has made of two buffers' neighbouring elements has a fixed address. So one
  // that runs off a buffer's end is an overrun if its instruction also accesses the inside.
  void CheckEnd(const Agent& agent, const std::vector<uint32_t>& buffers, const Ref& ref,
                uint64_t size, bool reads) {
    Visits& visits = *last_.visits;
    if (visits.overrun) return;
    auto holds_all = [&](const std::vector<Instance>& instances) {
      return std::ranges::any_of(instances, [&](auto& each) { return each.Contains(ref, size); });
    };
    const auto& instances = last_.state->instances;
    if (std::ranges::any_of(buffers, [&](uint32_t index) { return holds_all(instances[index]); })) {
      visits.was_inside = true;
    } else if (!visits.straddle && !Hits(buffers, ref + (size - 1), 1)) {
      for (size_t i = 0; i < instances.size(); ++i) {
        if (last_.launch->annotations->buffers[i].is_view && holds_all(instances[i])) return;
      }
      uint64_t inside = 0;
      for (uint32_t index : buffers) {
        for (const Instance& instance : instances[index]) {
          if (!instance.Overlaps(ref, size)) continue;
          inside = std::max(inside, instance.region.start + instance.region.size - ref.address);
        }
      }
      visits.straddle = DescribeOverrun(buffers, kAll, ref + inside, size - inside);
    }
    if (!visits.straddle || !(visits.was_inside || agent.op)) return;
    visits.overrun = visits.straddle;
    if (reads && !agent.op) visits.unsure = "NVRTC may have widened a load";
  }

  // Why an access outside the buffers of its line may be no fault, or null.
  const char* ReasonToDoubt(const Agent& agent) {
    if (agent.op) return "an asynchronous copy may span several buffers";
    std::vector<bool>& chosen = last_.kernel->chosen;
    if (chosen.empty()) chosen = Chosen(*agent.warp.cta.launch.kernel);
    for (const Operand& op : agent.inst.ops) {
      if (op.bank == Operand::kRegisters && op.is_address && chosen[op.reg])
        return "NVRTC may have merged the accesses of two branches";
    }
    return nullptr;
  }

  // The kernel, or one that overlaps it, may have written a table of addresses since it began.
  void RereadTables(const std::vector<uint32_t>& buffers, Launch& launch) {
    for (uint32_t index : buffers) {
      const Buffer& buffer = launch.annotations->buffers[index];
      if (buffer.base != Buffer::kTable) continue;
      std::vector<Instance>& known = last_.state->instances[index];
      std::set<uint64_t> starts;
      for (const Instance& instance : known) starts.insert(instance.region.start);
      for (Instance& instance : Instances(buffer, launch)) {
        if (starts.insert(instance.region.start).second) known.push_back(std::move(instance));
      }
    }
  }

  uint64_t Hits(const std::vector<uint32_t>& buffers, const Ref& ref, uint64_t size) const {
    uint64_t hits = 0;
    for (size_t i = 0; i < buffers.size(); ++i) {
      if (Overlaps(buffers[i], ref, size)) hits |= uint64_t{1} << i % 64;
    }
    return hits;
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

  // The nearest view among the `suspects` of `buffers`. Null if none is in that memory.
  const Instance* Nearest(const std::vector<uint32_t>& buffers, uint64_t suspects, const Ref& ref,
                          uint64_t size) const {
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
    return nearest;
  }

  std::optional<Overrun> DescribeOverrun(const std::vector<uint32_t>& buffers, uint64_t suspects,
                                         const Ref& ref, uint64_t size) const {
    const Instance* nearest = Nearest(buffers, suspects, ref, size);
    if (!nearest) return {};
    Region region = nearest->region;
    if (region.name.empty()) region.name = "a view";
    const std::string element = region.Element(ref.address), landing = Describe(ref);
    return Overrun{region.name,
                   Str("the ", size, " bytes at ", element, " are outside ", region.name,
                       ", which has ", region.Extent(),
                       landing.find(" " + element) == landing.npos ? "; they are " + landing : "")};
  }

  std::unordered_map<const Kernel*, KernelState> kernels_;  // The runtime keeps kernels alive.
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
  for (const Inst& inst : kernel.code) {
    if (std::ranges::none_of(inst.ops, &Operand::is_address)) continue;
    const auto line = source.lines.find({std::string(inst.origin->file), inst.origin->line});
    if (line == source.lines.end()) continue;
    Annotations::Reach reach = line->second;
    renumber(reach.reads);
    renumber(reach.writes);
    if (!reach.reads.empty() || !reach.writes.empty()) annotations.reach[&inst] = std::move(reach);
  }
  return annotations;
}

std::unique_ptr<Observer> MakeExtentCheck() { return std::make_unique<ExtentCheck>(); }

}  // namespace sim
