#include "search/execution.h"

#include <algorithm>
#include <utility>

#include "schedule/sampler.h"
#include "search/threads.h"

namespace sim::search {
namespace {

constexpr Step kMaxSteps = 1 << 20;
constexpr uint64_t kMaxQuietInstructions = 1 << 24;  // With no thread at a synchronization.
constexpr uint32_t kTurn = 1 << 14;
constexpr Name kStartName = 1 << 10, kRetireName = 1 << 11, kFirstGpuName = 1;

class Execution : public Driver, public Strategy {
 public:
  Execution(std::shared_ptr<Tree> tree, Machine& machine)
      : tree_(std::move(tree)),
        machine_(machine),
        trace_(*tree_),
        threads_(machine, *tree_, trace_),
        gpus_(machine.config.devices) {}

  bool exhaustive() const override { return true; }

  uint32_t Choose(Choice choice, uint32_t count) override {
    if (!machine_.stepper) return rest_.Choose(choice, count);
    if (choice == Choice::kAsyncDelay) return 0;
    if (choice == Choice::kPairBlocks && tree_->Assumes(kPairsBlock))
      return tree_->blocked_pair = true;
    if (choice == Choice::kStorePosition) return threads_.ChooseStorePosition(count);
    return tree_->Choose(count);
  }

  uint32_t ChooseWrite(const Ref& ref, uint64_t size,
                       std::span<const uint8_t* const> values) override {
    return machine_.stepper ? threads_.ChooseWrite(ref, size, values) : 0;
  }

  void Run(Dispatcher& dispatcher, std::span<const uint64_t> until,
           const std::function<void()>& check_limits) override {
    if (handed_over_) return;
    dispatcher_ = &dispatcher;
    check_limits_ = &check_limits;
    const Stepping stepping(machine_, threads_);
    handed_over_ = true;  // Unless it ends as it should.
    ExpectLaunches();
    SurveyLaunches();
    auto done = [&] {
      return std::ranges::all_of(until, [&](auto id) { return dispatcher.Ended(id); });
    };
    for (bool first = true;; first = false) {
      const Tree::Plan plan = tree_->NextPlan();
      Actor* actor = first || plan.kind != Tree::Plan::kFree ? nullptr : NextOfSameInstruction();
      const bool settles = !actor && (first || plan.settles);
      if (settles && !Settle()) break;
      if (settles && done()) {
        if (!machine_.launches.empty()) {
          tree_->assumptions.insert("the host does not look at what unfinished launches access");
        }
        handed_over_ = false;
        return;
      }
      if (!actor && !(actor = Pick())) break;
      TakeStep(*actor, settles);
      if (trace_.now() > kMaxSteps) {
        tree_->doubts.insert(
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

  // Where all clusters fit at once, they start at once: a late start is only a slow first step.
  // Elsewhere each start and each retirement is a step.
  struct Gpu {
    bool contended = false;
    Step last = 0, last_start = 0;
    std::vector<const Launch*> had_room = {};  // Just before `last`.
  };

  void ExpectLaunches() {
    uint64_t shapes = 0, arguments = 0;
    auto mix = [](uint64_t& hash, uint64_t value) { hash = Random(hash ^ value).Next(); };
    for (const auto& launch : machine_.launches) {
      mix(shapes, launch->grid.Count());
      mix(shapes, launch->block.Count());
      mix(shapes, launch->kernel->code.size());
      mix(arguments, launch->predecessors.size());
      for (uint8_t byte : launch->params) mix(arguments, byte);
    }
    tree_->ExpectLaunches(shapes, shapes ^ arguments);
  }

  void SurveyLaunches() {
    std::vector<std::vector<const Launch*>> together(gpus_.size());
    for (const auto& launch : machine_.launches) {
      const KernelFacts& facts = *threads_.GridOf(*launch).facts;
      std::vector<const Launch*>& others = together[launch->device];
      if (others.size() == 1 && std::ranges::count(launch->predecessors, others[0]->id))
        others.clear();
      others.push_back(launch.get());
      gpus_[launch->device].contended |=
          facts.cancels_clusters || !dispatcher_->FitTogether(others);
      uint64_t ctas = 0;
      bool allocates = false;
      for (const Launch* other : others) {
        ctas += other->grid.Count();
        allocates |= threads_.GridOf(*other).facts->allocates_tmem;
      }
      if (allocates && ctas > launch->gpu.sm_count) {
        tree_->doubts.insert(
            "CTAs that use tensor memory may share an SM, and placements are not searched");
      }
    }
  }

  void Start(Launch& launch, uint32_t index, const View& view) {
    std::erase(launch.unstarted, index);
    threads_.AddCluster(dispatcher_->Start(launch, index), view);
  }

  void Retire(Cluster& cluster, const View& view) {
    threads_.GridOf(cluster.launch).end.Add(trace_, view);
    threads_.RemoveCluster(cluster);
    dispatcher_->Retire(cluster);
    last_warp_ = nullptr;
  }

  void Begin(Launch& launch) {
    Threads::Grid& grid = threads_.GridOf(launch);
    Trace::Union begin;
    for (uint64_t id : launch.predecessors) {
      if (Threads::Grid* before = threads_.FindGrid(id)) begin.Add(trace_, before->end.Get());
    }
    if (Threads::Grid* primary = threads_.FindGrid(launch.primary)) {
      begin.Add(trace_, primary->begin);
      begin.Add(trace_, primary->released.Get());
    }
    grid.end.Add(trace_, grid.begin = begin.Get());
    for (uint32_t index : std::vector(launch.unstarted)) {
      if (!gpus_[launch.device].contended) {
        Start(launch, index, grid.begin);
        continue;
      }
      const Name name = Threads::NameOf(grid, launch, index, 0) | kStartName;
      Actor& actor = threads_.NewActor(name, Actor::kStart, grid.begin);
      actor.launch = &launch;
      actor.cluster_index = index;
      dispatching_.push_back(&actor);
    }
  }

  // Returns whether it did anything.
  bool Dispatch() {
    bool changed = false;
    for (auto it = machine_.clusters.begin(); it != machine_.clusters.end();) {
      Cluster& cluster = *it++;
      auto is_its = [&](const Actor* actor) { return &actor->op->warp.cta.cluster == &cluster; };
      if (!cluster.exited() || std::ranges::any_of(threads_.pending(), is_its) ||
          std::ranges::count(dispatching_, &cluster, &Actor::cluster)) {
        continue;
      }
      while (!cluster.async.empty()) cluster.async.CompleteNext();
      const View view = threads_.Finished(cluster);
      Launch& launch = cluster.launch;
      if (gpus_[launch.device].contended) {
        const Name name = Threads::NameOf(threads_.GridOf(launch), launch, cluster.index, 0);
        dispatching_.push_back(&threads_.NewActor(name | kRetireName, Actor::kRetire, view));
        dispatching_.back()->cluster = &cluster;
      } else {
        Retire(cluster, view);
      }
    }
    for (Launch* launch : std::vector(dispatcher_->running())) {
      if (!Dispatcher::MayEnd(*launch)) continue;
      if (Threads::Grid* primary = threads_.FindGrid(launch->primary)) {
        threads_.GridOf(*launch).end.Add(trace_, primary->end.Get());
      }
      dispatcher_->End(*launch);
      changed = true;
    }
    for (Launch* launch : dispatcher_->BeginReady()) {
      Begin(*launch);
      changed = true;
    }
    return changed;
  }

  // Runs every thread up to its next step. False if some thread seems never to get there.
  bool Settle() {
    const uint64_t limit = machine_.steps + kMaxQuietInstructions;
    for (bool ran = true; ran;) {
      ran = false;
      for (WarpState* state : threads_.warps()) {
        if (!state->warp.ready()) continue;
        state->warp.Run(kTurn);
        (*check_limits_)();
        ran = true;
      }
      if (machine_.steps > limit) {
        tree_->doubts.insert(Str("threads passed the bound of ", kMaxQuietInstructions,
                                 " instructions between two synchronizing steps"));
        return false;
      }
      ran = ran || Dispatch();
    }
    return true;
  }

  bool Enabled(const Actor& actor) {
    if (actor.kind == Actor::kStart) return !actor.done && dispatcher_->MayStart(*actor.launch);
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
        Actor& actor = *state.threads[(turn + first) % kWarpSize].actor;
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
    const std::optional<Name> hint = tree_->Hint();
    for (int lane : Lanes(last_warp_->leaders)) {
      const Thread& thread = last_warp_->threads[lane];
      Actor& actor = *thread.actor;
      if (thread.at != last_inst_ || hint.value_or(actor.name) != actor.name) continue;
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
    if (const std::optional<Name> hint = tree_->Hint()) {
      if (Actor* actor = enabled(threads_.Find(*hint)); actor && !tree_->Asleep(*hint))
        return actor;
    }
    bool any = false;
    Actor* actor = FindEnabled([&](const Actor& actor) {
      any = true;
      return !tree_->Asleep(actor.name);
    });
    if (actor) return actor;
    threads_.UnblockAll();
    tree_->hung = !any;
    return nullptr;
  }

  // `launch` is that of a start.
  void UseGpu(int device, const Launch* launch) {
    Gpu& gpu = gpus_[device];
    trace_.Touches({kFirstGpuName + device, 0, 1, true});
    if (launch && !std::ranges::count(gpu.had_room, launch)) {
      trace_.Needs(gpu.last);
      trace_.Races(gpu.last_start);
    } else {
      trace_.Conflicts(gpu.last);
    }
    gpu.last = trace_.now();
    if (launch) gpu.last_start = gpu.last;
    gpu.had_room.clear();
    for (const auto& other : machine_.launches) {
      if (other->device == device && dispatcher_->MayStart(*other))
        gpu.had_room.push_back(other.get());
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
    trace_.Begin(actor, settled);
    UseGpu((actor.launch ? *actor.launch : actor.cluster->launch).device, actor.launch);
    trace_.End();
    actor.done = true;
    std::erase(dispatching_, &actor);
    actor.launch ? Start(*actor.launch, actor.cluster_index, actor.view)
                 : Retire(*actor.cluster, actor.view);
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
  Threads threads_;
  Sampler rest_{0};
  bool handed_over_ = false;

  Dispatcher* dispatcher_ = nullptr;
  const std::function<void()>* check_limits_ = nullptr;
  std::vector<Gpu> gpus_;
  std::vector<Actor*> dispatching_;  // Starts and retirements.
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
