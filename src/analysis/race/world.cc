#include "analysis/race/world.h"

#include <algorithm>

namespace sim::race {
namespace {

// One missing barrier can show at hundreds of places.
constexpr size_t kMostFindingsPerRule = 8;

constexpr Rule kExitedCta{
    "exited-cta", Severity::kError,
    "End the kernel with a cluster barrier, or wait for every remote arrival."};

constexpr Rule kStoreInFlight{
    "exited-cta", Severity::kWarning,
    "Put cp.async.bulk.commit_group and wait_group.read before the exit."};

bool AnyFollows(const CtaState& cta, Stamp stamp) {
  return std::ranges::any_of(cta.warps, [&](auto& warp) { return warp->flow.MayFollow(stamp); });
}

void ForgetOrderedVisitors(CtaState& cta) {
  std::erase_if(cta.visitors, [&](const Mark& visit) { return AnyFollows(cta, visit.stamp); });
}

}  // namespace

std::string_view ScopeName(Scope scope) {
  constexpr std::string_view kNames[] = {"weak", ".cta", ".cluster", ".gpu", ".sys"};
  return kNames[static_cast<int>(scope)];
}

bool Source::Follows(const Mark& mark) const {
  Actor actor = mark.stamp.actor;
  if (actor == warp.actor()) return !op || mark.stamp.time <= op->stamp.time;
  return (op && actor == op->stamp.actor) || flow().MayFollow(mark.stamp);
}

World::World(Machine& machine)
    : machine(machine),
      actors(DeviceActor(machine.config.devices)),
      streams(machine.config.devices) {}

CtaState& World::Of(const Cta& cta) {
  if (!last_cta_ || &last_cta_->cta != &cta) last_cta_ = ctas.at(&cta).get();
  return *last_cta_;
}

WarpState& World::Of(const Warp& warp) {
  WarpState& state = *Of(warp.cta).warps[warp.index];
  state.CatchUp();
  return state;
}

Source World::Of(const Agent& agent, const uint8_t* polled) {
  auto op = agent.op ? ops.find(agent.op) : ops.end();
  if (op != ops.end()) return {agent, *op->second.warp, &op->second};
  WarpState& warp = *Of(agent.warp.cta).warps[agent.warp.index];
  if (!polled || !warp.poll.SupersededBy(agent, polled)) warp.CatchUp();
  return {agent, warp, nullptr};
}

Shadow& World::ShadowOf(const Ref& ref) {
  if (ref.space == Space::kShared) return Of(*ref.cta).shared;
  if (ref.space == Space::kTensor) return Of(*ref.cta).tensor;
  if (last_buffer_.first != ref.allocation)
    last_buffer_ = {ref.allocation, &buffers[ref.allocation]};
  return *last_buffer_.second;
}

void World::Start(Cta& cta) {
  const Counted<Grid>& grid = streams[cta.launch.device].grid;
  auto state = std::make_unique<CtaState>(cta, Counted<Block>({grid, cta.id, cta.cluster.index}));
  // The boundary between launches orders every proxy.
  Knowledge start{grid->start, {}, {}};
  if (streams.size() > 1) start.proxied.fill(grid->start);
  for (size_t i = 0; i < cta.warps.size(); ++i) {
    state->warps.push_back(std::make_unique<WarpState>(*state, actors, start));
  }
  ctas[&cta] = std::move(state);
}

void World::Retire(Cta& cta) {
  CtaState& state = Of(cta);
  for (auto& warp : state.warps) {
    warp->Retire();
    if (streams.size() == 1) continue;
    for (const View& view : warp->views)
      streams[cta.launch.device].known.Join(view.knowledge.known);
  }
  state.shared.Clear(history);
  state.tensor.Clear(history);
  state.block->retired = true;
  last_cta_ = nullptr;
  ctas.erase(&cta);
}

void World::Collect() {
  std::vector<Shadow*> shadows;
  for (auto& [allocation, shadow] : buffers) shadows.push_back(&shadow);
  for (auto& [cta, state] : ctas) shadows.insert(shadows.end(), {&state->shared, &state->tensor});
  history.Collect(shadows, actors);
}

void World::Visit(const Source& source, Stamp stamp, CtaState& owner) {
  if (&owner == &source.warp.cta) return;
  Mark visit = source.Now();
  visit.stamp = stamp;
  if (!owner.visitors.empty() && owner.visitors.back().stamp.actor == stamp.actor) {
    if (owner.visitors.back().stamp.time < stamp.time) owner.visitors.back() = visit;
    return;
  }
  if (owner.visitors.size() >= owner.visitors_allowed) {
    ForgetOrderedVisitors(owner);
    owner.visitors_allowed = 2 * owner.visitors.size() + kWarpSize;
  }
  owner.visitors.push_back(visit);
}

void World::CheckExit(CtaState& cta) {
  for (const auto& [warp, store] : cta.bulk_stores) {
    if (AnyFollows(cta, store.stamp) || !Fresh(kStoreInFlight, *store.inst)) continue;
    Report(kStoreInFlight, *store.inst,
           Str(Name(store), " reads shared memory, and nothing keeps its CTA from exiting first"));
  }
  ForgetOrderedVisitors(cta);
  for (const Mark& visit : cta.visitors) {
    if (!Fresh(kExitedCta, *visit.inst)) continue;
    Report(kExitedCta, *visit.inst,
           Str(Name(visit), " targets the memory of ", Describe(cta.cta),
               ", and nothing keeps that CTA from exiting first"));
  }
}

bool World::Fresh(const Rule& rule, const Inst& inst) {
  if (!asked_.emplace(&inst, &rule).second) return false;
  std::set<std::string>& places = reported_[&rule];
  return places.size() < kMostFindingsPerRule && places.insert(Where(inst)).second;
}

void World::Report(const Rule& rule, const Inst& inst, std::string message) {
  // The core may have reported the same, where the schedule showed it.
  if (rule.severity == Severity::kError && !machine.FirstReport(rule.name, inst)) return;
  machine.findings.push_back(MakeFinding(inst, rule.name, message, rule.fix));
  machine.findings.back().downgraded = rule.severity == Severity::kWarning;
}

std::string World::Name(const Mark& mark) const {
  const Grid& grid = *mark.block->grid;
  return Str(mark.inst->origin->opcode, " by thread ",
             grid.block.At(mark.warp * kWarpSize + mark.lane), " of block ", mark.block->id,
             streams.size() > 1 ? Str(" on GPU ", grid.device) : "");
}

}  // namespace sim::race
