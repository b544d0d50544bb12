#include "schedule/stuck.h"

#include <algorithm>

#include "machine/machine.h"
#include "program/kernel.h"

namespace sim {
namespace {

constexpr size_t kMaxLines = 16;
constexpr size_t kMaxLinesPerInstruction = 4;

// The waiters that have one instruction and one description. It lists the threads of the first of
// their CTAs.
struct Group {
  const Waiter* first;
  std::vector<uint32_t> threads;
  std::set<const Cta*> ctas;
};

std::string Line(Group& group) {
  std::ranges::sort(group.threads);
  const Inst& inst = *group.first->inst;
  const size_t others = group.ctas.size() - 1;
  return Str("\n  ", group.threads.size() == 1 ? "thread " : "threads ", RangeList(group.threads),
             " of ", Describe(group.first->warp->cta),
             others ? Str(" and of ", others, others == 1 ? " other block" : " other blocks") : "",
             ", at ", Where(inst), " (", inst.origin->opcode, "): ", group.first->what);
}

std::string List(const std::vector<Waiter>& waiters) {
  std::vector<Group> groups;
  std::map<std::pair<const Inst*, std::string_view>, size_t> index;
  for (const Waiter& waiter : waiters) {
    auto [it, fresh] = index.try_emplace({waiter.inst, waiter.what}, groups.size());
    if (fresh) groups.push_back({&waiter, {}, {}});
    Group& group = groups[it->second];
    group.ctas.insert(&waiter.warp->cta);
    if (&waiter.warp->cta != &group.first->warp->cta) continue;
    for (int lane : Lanes(waiter.lanes))
      group.threads.push_back(waiter.warp->index * kWarpSize + lane);
  }
  std::string text;
  std::map<const Inst*, size_t> seen;
  size_t shown = 0;
  for (Group& group : groups) {
    if (++seen[group.first->inst] > kMaxLinesPerInstruction || shown == kMaxLines) continue;
    text += Line(group);
    ++shown;
  }
  return shown == groups.size() ? text : Str(text, "\n  and ", groups.size() - shown, " more");
}

void SortByThread(std::vector<Waiter>::iterator first, std::vector<Waiter>::iterator last) {
  std::ranges::stable_sort(first, last, {}, [](const Waiter& waiter) {
    const Cta& cta = waiter.warp->cta;
    return std::tuple(cta.launch.device, cta.cluster.index, cta.rank, waiter.warp->index);
  });
}

// Appends the lanes that `waiters` does not yet cover.
void AddOthers(std::vector<Waiter>& waiters, const std::vector<Warp*>& warps) {
  std::map<const Warp*, Mask> covered;
  for (const Waiter& waiter : waiters) covered[waiter.warp] |= waiter.lanes;
  const size_t known = waiters.size();
  for (const Warp* warp : warps) {
    for (const Path& path : warp->paths()) {
      const Mask lanes = path.lanes & ~covered[warp];
      if (!lanes) continue;
      const Wait& wait = path.wait;
      waiters.push_back({warp, lanes, path.at,
                         wait.describe ? "waiting for " + wait.describe(*warp, wait) : "running"});
    }
  }
  SortByThread(waiters.begin(), waiters.begin() + known);
  SortByThread(waiters.begin() + known, waiters.end());
}

[[noreturn]] void Stop(std::string kind, Fields fields, const std::vector<Waiter>& waiters) {
  if (waiters.empty()) throw Fault{{std::move(kind), std::move(fields)}};
  fields.emplace_back("waiters", List(waiters));
  const Origin& origin = *waiters[0].inst->origin;
  const Warp& warp = *waiters[0].warp;
  Finding finding{std::move(kind), std::move(fields), std::string(origin.file), origin.line};
  finding.kernel = warp.cta.launch.kernel->name();
  finding.site = {warp.cta.launch.device, warp.cta.id, warp.index, warp.machine.steps};
  throw Fault{std::move(finding)};
}

}  // namespace

void FailDeadlocked(const std::vector<Warp*>& warps, std::vector<Waiter> waiters) {
  AddOthers(waiters, warps);
  // Whoever waits for such a warp is stuck because of it.
  std::stable_partition(waiters.begin(), waiters.end(),
                        [](const Waiter& w) { return WaitsForResource(w.inst->traits); });
  const Launch& launch = waiters.at(0).warp->cta.launch;
  Fields fields{{"kernel", launch.kernel->name()}};
  for (const auto& other : launch.machine.launches) {
    if (!other->begun || other->unstarted.empty()) continue;
    uint64_t resident = 0;
    for (const Cluster& cluster : launch.machine.clusters) {
      resident += cluster.launch.device == other->device ? cluster.ctas.size() : 0;
    }
    fields.emplace_back("unstarted", other->unstarted.size() * other->cluster.Count());
    fields.emplace_back("resident", resident);
    if (other.get() != &launch) fields.emplace_back("other_kernel", other->kernel->name());
    Stop("deadlock/no-room", std::move(fields), waiters);
  }
  const bool registers = waiters[0].inst->traits.role == Role::kSetRegisters;
  Stop(registers ? "deadlock/registers" : "deadlock", std::move(fields), waiters);
}

void FailStepLimit(const Machine& machine, const std::vector<Warp*>& warps) {
  std::vector<Waiter> waiters;
  AddOthers(waiters, warps);
  std::stable_partition(waiters.begin(), waiters.end(),
                        [](const Waiter& w) { return w.what == "running"; });
  Stop("step-limit", {{"limit", machine.config.max_steps}}, waiters);
}

}  // namespace sim
