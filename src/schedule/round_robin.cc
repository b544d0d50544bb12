#include <algorithm>
#include <utility>

#include "schedule/time_sharing.h"

namespace sim {
namespace {

constexpr uint32_t kLongestStall = 4096;  // Rounds.
constexpr uint32_t kLongestClusterTurn = 1 << 18;
constexpr uint32_t kYieldOneIn = 16;
constexpr uint32_t kClustersInCache = 32;

// A place for one cluster of a launch.
struct Slot {
  uint32_t stall = 0;
  Cluster* cluster = nullptr;
  std::vector<Warp*> warps = {};
  // While `Cluster::woken` is clear, only a word that its parked warps watch can give an idle slot
  // work. Each round looks at every idle slot, so it keeps a copy of them.
  bool idle = false;
  std::vector<PolledWord> watched = {};
};

struct Grid {
  Launch* launch;
  uint32_t stall = 0;
  std::vector<Slot> slots = {};
};

uint32_t& StallOf(Warp* warp) { return warp->stall; }
uint32_t& StallOf(auto& item) { return item.stall; }

void Fill(Slot& slot, Cluster& cluster) {
  slot.cluster = &cluster;
  for (auto& cta : cluster.ctas) {
    for (auto& warp : cta->warps) slot.warps.push_back(warp.get());
  }
}

void CopyWatched(Slot& slot) {
  slot.watched.clear();
  for (const Warp* warp : slot.warps)
    std::ranges::copy(warp->polls.watched(), std::back_inserter(slot.watched));
}

bool SurelySleeps(const Slot& slot) {
  return slot.idle && !slot.cluster->woken && std::ranges::all_of(slot.watched, &PolledWord::Fails);
}

class RoundRobin : public TimeSharing {
 public:
  using TimeSharing::TimeSharing;

  // Takes over what an earlier run left resident.
  void Adopt() {
    for (Launch* launch : distributor_.running()) {
      Grid& grid = grids_.emplace_back(Grid{launch});
      for (Cluster& cluster : machine_.clusters) {
        if (&cluster.launch == launch) Fill(grid.slots.emplace_back(), cluster);
      }
    }
  }

  Progress Advance() override {
    // A few clusters at a time keep the host's caches warm. More start once these wait for them.
    for (Launch* launch : distributor_.BeginReady()) {
      Grid& grid = grids_.emplace_back(Grid{launch, Stall(Choice::kLaunchStall)});
      OpenSlots(grid, 4 << machine_.Choose(Choice::kWindow, 3));
    }
    const Progress progress =
        Round(grids_, Choice::kLaunchStall, [&](Grid& grid) { return RunGrid(grid); });
    std::erase_if(grids_, [](const Grid& grid) { return !grid.launch; });
    return progress;
  }

  void StartAll() override {
    for (Grid& grid : grids_) OpenSlots(grid, UINT32_MAX);
  }

 private:
  uint32_t Stall(Choice kind) { return machine_.Choose(kind, kLongestStall + 1); }

  // Gives a turn to each item that is not stalled, starting anywhere and going either way.
  template <class Item, class Turn>
  Progress Round(std::vector<Item>& items, Choice stalls, Turn turn) {
    const uint32_t count = items.size();
    const uint32_t first = count > 1 ? machine_.Choose(Choice::kFirstTurn, 2 * count) : 0;
    const uint32_t stride = first < count ? 1 : count - 1;
    Progress progress = kIdle;
    bool skipped = false;
    turns_ += count;
    for (uint32_t done = 0, i = first; done < count; ++done, i += stride) {
      if (i >= count) i -= count;
      uint32_t& stall = StallOf(items[i]);
      if (stall) {
        --stall;
        skipped = true;
        continue;
      }
      const Progress result = turn(items[i]);
      progress = std::max(progress, result);
      if (result == kRan) stall += Stall(stalls);
    }
    if (progress == kRan || !skipped) return progress;
    // Ending half of the stalls, and not just one, keeps the number of idle rounds small.
    for (Item& item : items) {
      if (StallOf(item) && machine_.Choose(Choice::kStallEnds, 2)) StallOf(item) = 0;
    }
    return kStalled;
  }

  Progress RunGrid(Grid& grid) {
    Launch& launch = *grid.launch;
    const Progress progress = Round(grid.slots, Choice::kClusterStall, [&](Slot& slot) {
      return SurelySleeps(slot) ? kIdle : RunSlot(launch, slot);
    });
    // Closing the gaps only once an eighth of the slots are empty keeps the cost of each constant.
    if (launch.unstarted.empty() && grid.slots.size() - launch.resident > grid.slots.size() / 8) {
      std::erase_if(grid.slots, [](const Slot& slot) { return !slot.cluster; });
    }
    if (progress == kIdle && distributor_.MayStart(launch)) {
      OpenSlots(grid, std::max<size_t>(grid.slots.size(), 1));
      return kRan;
    }
    if (!WorkDistributor::MayEnd(launch)) return progress;
    distributor_.End(launch);
    grid.launch = nullptr;
    return kRan;
  }

  [[gnu::noinline]] Progress RunSlot(Launch& launch, Slot& slot) {
    Progress progress = kIdle;
    if (!slot.cluster) {
      if (!distributor_.MayStart(launch)) return kIdle;
      Start(launch, slot);
      progress = kRan;
    }
    Cluster& cluster = *slot.cluster;
    if (slot.idle && !cluster.woken &&
        std::ranges::none_of(slot.warps, [](Warp* warp) { return warp->polls.MayEnd(*warp); })) {
      CopyWatched(slot);
      return kIdle;
    }
    // With so many clusters, this one has left the host's caches since its last turn.
    if (launch.resident > kClustersInCache) {
      for (const Warp* warp : slot.warps) Prefetch(warp, sizeof *warp);
      for (const Warp* warp : slot.warps) {
        if (warp->ready() || slot.idle) warp->PrefetchState();
      }
    }
    const uint64_t end =
        machine_.steps + 1 + machine_.Choose(Choice::kClusterTurn, kLongestClusterTurn);
    for (bool suspended = false; machine_.steps < end && !suspended;) {
      check_limits_();
      Progress round = Round(slot.warps, Choice::kWarpStall, [&](Warp* warp) {
        const Progress result = RunWarp(*warp);
        if (!std::exchange(warp->suspended, false)) return result;
        warp->stall += Stall(Choice::kStartStall);
        suspended = true;
        return result;
      });
      slot.idle = round == kIdle && cluster.async.empty();
      if (slot.idle) break;
      if (round != kRan && round != kPolled &&
          !machine_.Choose(Choice::kClusterYields, kYieldOneIn)) {
        return std::max(progress, kStalled);
      }
      if (round != kRan && !cluster.async.empty()) {
        cluster.async.CompleteNext();
        round = kRan;
      }
      progress = std::max(progress, round);
    }
    cluster.woken = false;
    if (slot.idle) CopyWatched(slot);
    if (!WorkDistributor::MayRetire(cluster)) return progress;
    distributor_.Retire(cluster);
    slot = {slot.stall};
    return kRan;
  }

  void OpenSlots(Grid& grid, size_t count) {
    if (grid.launch->unstarted.empty()) return;
    grid.slots.resize(std::min<size_t>(grid.slots.size() + count, grid.launch->capacity));
  }

  // The CTAs of a cluster need not start together.
  void Start(Launch& launch, Slot& slot) {
    Fill(slot, distributor_.Start(launch, launch.TakeUnstarted()));
    for (auto& cta : slot.cluster->ctas) {
      const uint32_t delay = Stall(Choice::kStartStall);
      for (auto& warp : cta->warps) warp->stall = delay + Stall(Choice::kWarpStall);
    }
  }

  std::vector<Grid> grids_;
};

}  // namespace

std::unique_ptr<TimeSharing> MakeRoundRobin(Machine& machine, WorkDistributor& distributor,
                                            std::function<void()> check_limits) {
  auto sharing = std::make_unique<RoundRobin>(machine, distributor, std::move(check_limits));
  sharing->Adopt();
  return sharing;
}

}  // namespace sim
