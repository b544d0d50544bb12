#include "runtime/host_work.h"

#include <span>
#include <utility>

#include "machine/backlog.h"
#include "program/decoder.h"
#include "program/kernel.h"

namespace sim {
namespace {

using Axes = std::span<const std::pair<uint64_t, uint64_t>>;

constexpr const char* kAgent =
    ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry host() { host.work; ret; }";
constexpr GpuModel kOneAgent{1, kWarpSize, 1, kWarpSize, 1, 0, 1};

template <class Visit>
void Walk(Axes axes, uint64_t address, Visit& visit) {
  if (axes.empty()) return visit(address);
  const auto [stride, length] = axes.back();
  for (uint64_t i = 0; i < length; ++i)
    Walk(axes.first(axes.size() - 1), address + i * stride, visit);
}

void RunWork(Warp& warp, const Inst& inst, Mask) {
  const HostWork* work = warp.cta.launch.work.get();
  if (!work) Fail({warp, 0, inst}, "invalid-ptx", "this is not an instruction");
  const Agent agent{warp, 0, *work->inst};
  StopWorkers(warp.machine);
  for (const HostAccess& access : work->run()) {
    Allocation* buffer = warp.machine.memory.Find(access.address);
    if (!buffer) continue;
    // The bytes have already moved, so the host has looked for poison itself.
    const bool poisoned = std::exchange(buffer->poisoned, false);
    const AccessKind kind = access.write ? AccessKind::kWrite : AccessKind::kRead;
    access.ForEachRun([&](uint64_t address, uint64_t size) {
      detail::Access(agent, HostRef(*buffer, address), size, kind, {});
    });
    buffer->poisoned = poisoned;
  }
}

const Family kHostWork{{"host.work", [](Decoder& d) { d.inst.exec = RunWork; }}};

}  // namespace

void HostAccess::ForEachRun(const std::function<void(uint64_t, uint64_t)>& visit) const {
  auto outer = axes;
  if (!item || std::ranges::any_of(outer, [](auto axis) { return !axis.second; })) return;
  std::ranges::sort(outer);
  uint64_t size = item;
  auto axis = outer.begin();
  for (; axis != outer.end() && axis->first <= size; ++axis)
    size += axis->first * (axis->second - 1);

  uint64_t begin = 0, end = 0;
  auto extend = [&](uint64_t at) {
    if (at < begin || at > end) {
      if (end) visit(begin, end - begin);
      begin = end = at;
    }
    end = std::max(end, at + size);
  };
  for (uint64_t start : starts) Walk(Axes(axis, outer.end()), address + start, extend);
  if (end) visit(begin, end - begin);
}

const Inst& HostOrigins::Get(HostWork::Kind kind, const std::string& name, const std::string& file,
                             int line) {
  const std::string& kept = *files_.insert(file).first;
  auto [it, fresh] = entries_.try_emplace({kind, name, kept.data(), line});
  auto& [origin, inst] = it->second;
  if (fresh) {
    origin.opcode = name;
    origin.file = kept;
    origin.line = line;
    inst.origin = &origin;
    inst.traits.role = Role::kHost;
    inst.space = Space::kGlobal;
    inst.mode = kind;
  }
  return inst;
}

std::unique_ptr<Launch> MakeNode(Machine& machine, int device, HostWork work) {
  static const std::shared_ptr<const Kernel> agent = Link(ptx::Parse(kAgent), "host");
  LaunchConfig config;
  config.device = device;
  config.grid = config.block = config.cluster = {1, 1, 1};
  config.gpu = kOneAgent;
  auto node = std::make_unique<Launch>(machine, agent, config);
  node->work = std::make_shared<const HostWork>(std::move(work));
  node->capacity = 1;
  node->unstarted = {0};
  return node;
}

Ref HostRef(const Allocation& buffer, uint64_t address) {
  uint8_t* storage = buffer.data ? buffer.data + (address - buffer.address) : nullptr;
  return {storage, Space::kGlobal, address + buffer.shift, nullptr,
          buffer.whole ? buffer.whole : &buffer};
}

}  // namespace sim
