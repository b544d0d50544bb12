#include "search/execution.h"

#include <algorithm>
#include <utility>

#include "schedule/sampler.h"
#include "search/threads.h"

namespace sim::search {
namespace {

constexpr Step kMaxSteps = 1 << 21;
constexpr uint64_t kMaxQuietInstructions = 1 << 24;  // With no step, and no warp exiting.
constexpr uint32_t kTurn = 1 << 14;
constexpr Name kStartName = 1 << 10, kRetireName = 1 << 11, kFirstGpuName = 1;

class Execution : public Driver, public Strategy, private Observer {
 public:
  Execution(std::shared_ptr<Tree> tree, Machine& machine)
      : tree_(std::move(tree)),
        machine_(machine),
        trace_(*tree_),
        grids_(*tree_, trace_),
        threads_(machine, *tree_, trace_, grids_),
        gpus_(machine.config.devices) {
    machine.observers.Add(*this);
  }
  ~Execution() override { machine_.observers.Remove(*this); }

  bool weak_memory() const override { return true; }
  bool exhaustive() const override { return true; }

  uint32_t Choose(Choice choice, uint32_t count) override {
    if (!machine_.stepper) return rest_.Choose(choice, count);
    if (choice == Choice::kAsyncDelay) return 0;
    if (choice == Choice::kPairBlocks && tree_->Assumes(kPairsBlock))
      return tree_->blocked_pair = true;
    if (choice == Choice::kStorePosition) return threads_.ChooseStorePosition(count);
    if (choice == Choice::kElectedLane) return threads_.ChooseLeader(count);
    return tree_->Choose(count);
  }

  uint32_t ChooseWrite(const Ref& ref, uint64_t size, const History& history) override {
    return machine_.stepper ? threads_.ChooseWrite(ref, size, history) : 0;
  }

  void Run(WorkDistributor& distributor, std::span<const uint64_t> until,
           const std::function<void()>& check_limits) override {
    if (handed_over_) return;
    distributor_ = &distributor;
    check_limits_ = &check_limits;
    const Stepping stepping(machine_, threads_);
    handed_over_ = true;  // Unless it ends as it should.
    ExpectLaunches();
    grids_.AddNewLaunches(machine_, distributor);
    grids_.CheckInteractions();
    auto done = [&] {
      return std::ranges::all_of(until, [&](auto id) { return distributor.Ended(id); });
    };
    for (bool first = true;; first = false) {
      const Tree::Plan plan = tree_->NextPlan();
      Actor* actor = first || plan.kind != Tree::Plan::kFree ? nullptr : NextOfSameInstruction();
      const bool settles = !actor && (first || plan.settles);
      if (settles && !Settle()) break;
      if (settles && done()) {
        handed_over_ = false;
        return;
      }
      if (!actor && !(actor = Pick())) break;
      TakeStep(*actor, settles);
      grids_.CheckInteractions();
      if (trace_.now() > kMaxSteps) {
        tree_->gaps.insert(
            Str("an execution passed the bound of ", kMaxSteps, " synchronizing steps"));
        break;
      }
    }
    HandOver();
  }

 private:
  struct Stepping {
    Stepping(Machine& machine, Threads& threads) : machine(machine), threads(threads) {
      machine.stepper = &threads;
      machine.observers.Add(threads);
    }
    ~Stepping() {
      machine.stepper = nullptr;
      machine.observers.Remove(threads);
    }
    Machine& machine;
    Threads& threads;
  };

  // The starts and retirements on one GPU that are steps.
  struct Gpu {
    Step last = 0, last_start = 0;
    // The launches that could not start just before `last`. One that is queued later is not listed.
    std::vector<uint64_t> lacked_room = {};
  };

  void OnIdle() override { grids_.OnIdle(); }

  void ExpectLaunches() {
    uint64_t shapes = 0, arguments = 0;
    auto mix = [](uint64_t& hash, uint64_t value) { hash = Mix(hash, value); };
    for (const auto& launch : machine_.launches) {
      mix(shapes, launch->grid.Count());
      mix(shapes, launch->block.Count());
      mix(shapes, launch->kernel->code.size());
      mix(arguments, launch->predecessors.size());
      for (uint8_t byte : launch->params) mix(arguments, byte);
    }
    tree_->ExpectLaunches(shapes, shapes ^ arguments);
  }

  void Retire(Cluster& cluster, const View& view) {
    grids_.Of(cluster.launch).end.Add(trace_, view);
    threads_.RemoveCluster(cluster);
    distributor_->Retire(cluster);
    last_warp_ = nullptr;
  }

  void Begin(Launch& launch) {
    Grid& grid = grids_.Of(launch);
    Trace::Union begin;
    begin.Add(trace_, grids_.before_all());
    for (uint64_t id : launch.predecessors) {
      if (Grid* before = grids_.Find(id)) begin.Add(trace_, before->end.Get());
    }
    if (Grid* primary = grids_.Find(launch.primary)) {
      begin.Add(trace_, primary->begin);
      begin.Add(trace_, primary->released.Get());
      trace_.AddHiddenEdge(primary->triggers.Get());
    }
    grid.end.Add(trace_, grid.begin = begin.Get());
    grid.begun = true;
    if (!grid.starts_are_steps) return void(std::ranges::reverse(launch.unstarted));
    for (uint32_t index : launch.unstarted) {
      const Name name = grid.NameOf(launch, index);
      Actor& actor = threads_.NewActor(name | kStartName, name, Actor::kStart, grid.begin);
      actor.launch = &launch;
      actor.cluster_index = index;
      dispatching_.push_back(&actor);
    }
  }

  // Retires, ends, begins and starts all that can be without a step. Returns whether any did.
  bool Dispatch() {
    bool changed = false;
    for (Cluster* ran : std::exchange(exited_, {})) {
      Cluster& cluster = *ran;
      auto is_its = [&](const Actor* actor) { return &actor->op->warp.cta.cluster == &cluster; };
      if (std::ranges::any_of(threads_.pending(), is_its)) continue;
      while (!cluster.async.empty()) cluster.async.CompleteNext();
      const View view = threads_.Finished(cluster);
      if (const Grid& grid = grids_.Of(cluster.launch); grid.starts_are_steps) {
        const Name name = grid.NameOf(cluster.launch, cluster.index);
        dispatching_.push_back(&threads_.NewActor(name | kRetireName, name, Actor::kRetire, view));
        dispatching_.back()->retired = &cluster;
      } else {
        Retire(cluster, view);
      }
    }
    for (Launch* launch : std::vector(distributor_->running())) {
      if (!WorkDistributor::MayEnd(*launch)) continue;
      if (Grid* primary = grids_.Find(launch->primary))
        grids_.Of(*launch).end.Add(trace_, primary->end.Get());
      distributor_->End(*launch);
      changed = true;
    }
    for (Launch* launch : distributor_->BeginReady()) {
      Begin(*launch);
      changed = true;
    }
    for (Launch* launch : distributor_->running()) {
      const Grid& grid = grids_.Of(*launch);
      for (; !grid.starts_are_steps && distributor_->MayStart(*launch); changed = true) {
        const uint32_t index = launch->unstarted.back();
        launch->unstarted.pop_back();
        threads_.AddCluster(distributor_->Start(*launch, index), grid.begin);
      }
    }
    return changed;
  }

  // Runs every thread up to its next step. False if some thread seems never to get there.
  bool Settle() {
    uint64_t since = machine_.steps;
    for (bool ran = true; ran;) {
      ran = false;
      for (Cluster& cluster : machine_.clusters) {
        if (!std::exchange(cluster.woken, false)) continue;
        for (auto& cta : cluster.ctas) {
          for (auto& warp : cta->warps) {
            if (!warp->ready()) continue;
            warp->Run(kTurn);
            (*check_limits_)();
            if (!warp->live) since = machine_.steps;
            ran = cluster.woken = true;
          }
        }
        if (cluster.exited() && !std::ranges::count(exited_, &cluster) &&
            !std::ranges::count(dispatching_, &cluster, &Actor::retired))
          exited_.push_back(&cluster);
      }
      if (machine_.steps - since > kMaxQuietInstructions) {
        tree_->gaps.insert(Str("threads passed the bound of ", kMaxQuietInstructions,
                               " instructions between two synchronizing steps"));
        return false;
      }
      ran = ran || Dispatch();
    }
    return true;
  }

  bool Enabled(const Actor& actor) {
    if (actor.kind == Actor::kStart) return !actor.done && distributor_->MayStart(*actor.launch);
    return actor.kind == Actor::kRetire ? !actor.done : threads_.Enabled(actor);
  }

  // The first enabled process that `wanted` takes. Warps take turns, so that no spin starves
  // another.
  Actor* FindEnabled(const std::function<bool(const Actor&)>& wanted) {
    for (const std::vector<Actor*>* actors : {&threads_.pending(), &std::as_const(dispatching_)}) {
      for (Actor* actor : *actors) {
        if (Enabled(*actor) && wanted(*actor)) return actor;
      }
    }
    const std::vector<WarpState*>& warps = threads_.warps();
    for (size_t i = 0; i < warps.size(); ++i) {
      WarpState& state = *warps[(next_warp_ + i) % warps.size()];
      const int first = state.next_lane;
      for (int turn : Lanes(std::rotr(state.leaders, first))) {
        Actor& actor = state.threads[(turn + first) % kWarpSize].actor;
        if (!Enabled(actor) || !wanted(actor)) continue;
        next_warp_ = (next_warp_ + i + 1) % warps.size();
        return &actor;
      }
    }
    return nullptr;
  }

  std::vector<Name> AllEnabled() {
    std::vector<Name> names;
    FindEnabled([&](const Actor& actor) {
      names.push_back(actor.name);
      return false;
    });
    return names;
  }

  // The other lanes at the instruction that has just run go next, so that they stay converged.
  Actor* NextOfSameInstruction() {
    if (!last_warp_ || !tree_->Assumes(kPartialOrder)) return nullptr;
    const std::optional<Name> planned = tree_->NextPlanned();
    for (int lane : Lanes(last_warp_->leaders)) {
      Thread& thread = last_warp_->threads[lane];
      Actor& actor = thread.actor;
      if (thread.at != last_inst_ || planned.value_or(actor.name) != actor.name) continue;
      if (!tree_->Asleep(actor.name) && Enabled(actor)) return &actor;
    }
    return nullptr;
  }

  Actor* Pick() {
    auto enabled = [&](Actor* actor) { return actor && Enabled(*actor) ? actor : nullptr; };
    const Tree::Plan plan = tree_->NextPlan();
    if (plan.kind == Tree::Plan::kStop) return nullptr;
    if (plan.kind == Tree::Plan::kRepeat) {
      if (Actor* actor =
              enabled(plan.process ? threads_.Find(*plan.process) : threads_.Find(plan.name)))
        return actor;
      tree_->Diverged();
    }
    if (plan.kind == Tree::Plan::kBranch) {
      const std::optional<Name> name =
          tree_->Branch([&](Name name) { return enabled(threads_.Find(name)) != nullptr; },
                        [&] { return AllEnabled(); });
      return name ? threads_.Find(*name) : nullptr;
    }
    if (!tree_->Assumes(kPartialOrder)) tree_->Enumerate(AllEnabled());
    if (const std::optional<Name> planned = tree_->NextPlanned()) {
      if (Actor* actor = enabled(threads_.Find(*planned)); actor && !tree_->Asleep(*planned))
        return actor;
    }
    bool any = false;
    Actor* actor = FindEnabled([&](const Actor& actor) {
      any = true;
      return !tree_->Asleep(actor.name);
    });
    if (actor) return actor;
    tree_->hung = !any;
    threads_.UnblockAll();
    return nullptr;
  }

  // `launch` is that of a start.
  void UseGpu(int device, const Launch* launch) {
    Gpu& gpu = gpus_[device];
    trace_.AddToFootprint({kFirstGpuName + device, 0, 1, true});
    if (launch && std::ranges::count(gpu.lacked_room, launch->id)) {
      trace_.Needs(gpu.last);
      trace_.Races(gpu.last_start);
    } else {
      trace_.Conflicts(gpu.last);
    }
    gpu.last = trace_.now();
    if (launch) gpu.last_start = gpu.last;
    gpu.lacked_room.clear();
    for (const auto& other : machine_.launches) {
      if (other->device == device && !distributor_->MayStart(*other))
        gpu.lacked_room.push_back(other->id);
    }
    // This step may cancel, or take the room of, a start that would then never show its race.
    for (const Actor* actor : dispatching_) {
      if (actor->kind == Actor::kStart && actor->launch->device == device && Enabled(*actor)) {
        trace_.TryInstead(actor->name);
      }
    }
  }

  void TakeStep(Actor& actor, bool settled) {
    last_warp_ = actor.warp;
    if (actor.warp) {
      last_inst_ = actor.warp->threads[actor.lane].at;
      actor.warp->next_lane = (actor.lane + 1) % kWarpSize;
    }
    if (actor.kind == Actor::kThread || actor.kind == Actor::kAsync) {
      const Launch* cancelling = actor.op && actor.op->inst.traits.role == Role::kCancel
                                     ? &actor.op->warp.cta.launch
                                     : nullptr;
      (actor.op ? actor.op->warp : actor.warp->warp).cta.cluster.woken = true;
      threads_.TakeStep(actor, settled, [&] {
        if (cancelling) UseGpu(cancelling->device, nullptr);
      });
      if (!cancelling) return;
      std::erase_if(dispatching_, [&](Actor* other) {
        return other->done = other->launch == cancelling &&
                             !std::ranges::count(cancelling->unstarted, other->cluster_index);
      });
      return;
    }
    trace_.Begin(actor, nullptr, settled);
    UseGpu((actor.launch ? *actor.launch : actor.retired->launch).device, actor.launch);
    trace_.End();
    actor.done = true;
    std::erase(dispatching_, &actor);
    if (actor.retired) return Retire(*actor.retired, actor.view);
    std::erase(actor.launch->unstarted, actor.cluster_index);
    threads_.AddCluster(distributor_->Start(*actor.launch, actor.cluster_index), actor.view);
  }

  void HandOver() {
    for (WarpState* state : threads_.warps()) {
      state->warp.ResumeStopped();
      state->warp.stall = 0;
    }
  }

  const std::shared_ptr<Tree> tree_;
  Machine& machine_;
  Trace trace_;
  Grids grids_;
  Threads threads_;
  Sampler rest_{0};
  bool handed_over_ = false;

  WorkDistributor* distributor_ = nullptr;
  const std::function<void()>* check_limits_ = nullptr;
  std::vector<Gpu> gpus_;
  std::vector<Actor*> dispatching_;  // Starts and retirements.
  std::vector<Cluster*> exited_;     // Since the last `Dispatch`.
  size_t next_warp_ = 0;
  WarpState* last_warp_ = nullptr;
  const Inst* last_inst_ = nullptr;
};

}  // namespace

void Attach(std::shared_ptr<Tree> tree, Machine& machine, Scheduler& scheduler) {
  auto execution = std::make_unique<Execution>(std::move(tree), machine);
  machine.strategy = execution.get();
  scheduler.driver = std::move(execution);
}

}  // namespace sim::search
