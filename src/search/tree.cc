#include "search/tree.h"

#include <algorithm>
#include <utility>

#include "base/finding.h"

namespace sim::search {
namespace {

// A recording is the reductions, then a number for each node, seven bits to a byte.
enum Tag : uint64_t { kChoice, kStep, kSettledStep, kTags };

void Put(std::vector<uint8_t>& bytes, uint64_t number) {
  for (; number >= 0x80; number >>= 7) bytes.push_back(number | 0x80);
  bytes.push_back(number);
}

uint64_t Take(std::span<const uint8_t>& bytes) {
  uint64_t number = 0;
  for (unsigned shift = 0; !bytes.empty() && shift < 64; shift += 7) {
    const uint8_t byte = bytes.front();
    bytes = bytes.subspan(1);
    number |= uint64_t(byte & 0x7F) << shift;
    if (byte < 0x80) break;
  }
  return number;
}

using Pairs = std::set<std::pair<uint64_t, uint64_t>>;

void Put(std::vector<uint8_t>& bytes, const Pairs& pairs) {
  Put(bytes, pairs.size());
  for (auto [first, second] : pairs) {
    Put(bytes, first);
    Put(bytes, second);
  }
}

Pairs TakePairs(std::span<const uint8_t>& bytes) {
  Pairs pairs;
  for (uint64_t left = Take(bytes); left && !bytes.empty(); --left) {
    const uint64_t first = Take(bytes);
    pairs.emplace(first, Take(bytes));
  }
  return pairs;
}

bool Conflict(const AccessedRange& asleep, const AccessedRange& taken) {
  if (taken.commutes_with_next && asleep.update_kind == taken.update_kind &&
      asleep.first == taken.first)
    return false;
  return asleep.object == taken.object && asleep.first < taken.end && taken.first < asleep.end &&
         (asleep.writes || taken.writes);
}

}  // namespace

Tree::Tree(std::span<const uint8_t> recording) : withdrawn_(Take(recording)), scripted_(true) {
  exceptions_ = TakePairs(recording);
  swaps_ = TakePairs(recording);
  for (uint32_t process = 0; !recording.empty();) {
    const uint64_t number = Take(recording);
    const uint32_t value = number / kTags;
    if (number % kTags == kChoice) {
      nodes_.push_back({.options = UINT32_MAX, .taken = value});
    } else {
      process += value % 2 ? ~(value / 2) : value / 2;
      nodes_.push_back({.taken = process, .settled = number % kTags == kSettledStep});
    }
  }
}

std::vector<uint8_t> Tree::Recording() const {
  std::vector<uint8_t> bytes;
  Put(bytes, withdrawn_ | kLeastAcquired);
  Put(bytes, exceptions_);
  Put(bytes, swaps_);
  uint32_t last = 0;
  for (size_t i = 0; i < std::min<size_t>(depth_, nodes_.size()); ++i) {
    const Node& node = nodes_[i];
    if (node.options) {
      Put(bytes, uint64_t{node.taken} * kTags + kChoice);
      continue;
    }
    const int32_t change = node.taken - std::exchange(last, node.taken);
    const uint64_t value = change < 0 ? 2 * uint64_t(~change) + 1 : 2 * uint64_t(change);
    Put(bytes, value * kTags + (node.settled ? kSettledStep : kStep));
  }
  return bytes;
}

void Tree::Diverged() {
  if (scripted_) {
    Reject("invalid-launch/seed",
           "this seed records an execution of other launches or other inputs");
  }
  diverged_ = true;
  nodes_.resize(depth_);
  branch_.reset();
}

void Tree::Withdraw(Reduction reduction, Name name) {
  if (!IsWithdrawn(reduction, name)) new_exceptions_.emplace(reduction, name);
}

bool Tree::Node::exhausted() const {
  if (offered) return offered == answered;
  return options ? taken + 1 >= options : untried.empty();
}

bool Tree::UpdateReductions() {
  if (blocked_pair && found_race) Withdraw(kPairsBlock);
  const bool withdraws = to_withdraw_ & ~withdrawn_ || !new_exceptions_.empty();
  withdrawn_ |= to_withdraw_;
  exceptions_.merge(new_exceptions_);
  if (!std::exchange(learning_, false)) return withdraws;
  swaps_ = std::exchange(found_swaps, {});
  learning_ = withdraws && swaps_.empty();
  return withdraws || !swaps_.empty();
}

uint64_t* Tree::BranchesAt(const Inst* inst) {
  return &branches_[inst ? Str(inst->origin->opcode, " at ", Where(*inst))
                         : "the order in which blocks that do not all fit start"];
}

std::pair<std::string, uint64_t> Tree::MostBranches() const {
  std::pair<std::string, uint64_t> most;
  for (const auto& source : branches_) {
    if (source.second > most.second) most = source;
  }
  return most;
}

bool Tree::Backtrack() {
  if (repeating()) Diverged();
  const bool wait_ended = std::exchange(hung, false);
  const bool starts_over = UpdateReductions();
  if (starts_over) gaps.clear();
  if (diverged_) gaps.insert("the scenario does not repeat itself under the same choices");
  if (starts_over) {
    nodes_.clear();
  } else {
    if (wait_ended) gaps.insert("a wait that the search took for a hang has ended");
    while (!nodes_.empty() && nodes_.back().exhausted()) nodes_.pop_back();
    if (nodes_.empty()) return false;
    Node& node = nodes_.back();
    if (node.branches) ++*node.branches;
    if (node.offered) {
      node.taken = FirstLane(node.offered & ~node.answered);
      node.answered |= Bit(node.taken);
    } else if (node.options) {
      ++node.taken;
    } else {
      node.tried.push_back(std::exchange(node.step, {}));
      branch_ = std::move(node);
      nodes_.pop_back();
    }
  }
  depth_ = 0;
  lacks_edges = false;
  running = nullptr;
  asleep_.clear();
  planned_.clear();
  return true;
}

void Tree::ExpectLaunches(uint8_t shapes, uint64_t everything) {
  if (depth_ < nodes_.size()) {
    const Node& node = nodes_[depth_];
    if (!node.options || node.taken != shapes || (!scripted_ && node.step.name != everything))
      Diverged();
  }
  if (depth_ == nodes_.size())
    nodes_.push_back({.options = 1, .taken = shapes, .step = {everything, {}}});
  ++depth_;
}

uint32_t Tree::Choose(uint32_t count) {
  if (count == 1) return 0;
  if (depth_ < nodes_.size()) {
    const Node& node = nodes_[depth_];
    if (scripted_ ? !node.options || node.taken >= count : node.options != count) Diverged();
  }
  if (depth_ == nodes_.size())
    nodes_.push_back({.options = count, .branches = BranchesAt(running)});
  return nodes_[depth_++].taken;
}

uint32_t Tree::ChooseOnDemand(uint32_t count, uint32_t& node) {
  node = count > 1 ? depth_ : UINT32_MAX;
  const uint32_t answer = Choose(count);
  if (count > 1 && !nodes_[node].offered) nodes_[node].offered = nodes_[node].answered = 1;
  return answer;
}

void Tree::Offer(uint32_t node, Mask options) {
  if (node < nodes_.size() && nodes_[node].offered) nodes_[node].offered |= options;
}

Tree::Plan Tree::NextPlan() const {
  if (depth_ == nodes_.size())
    return {scripted_ ? Plan::kStop : branch_ ? Plan::kBranch : Plan::kFree};
  const Node& node = nodes_[depth_];
  return {Plan::kRepeat, node.options || node.settled, node.step.name,
          scripted_ ? std::optional(node.taken) : std::nullopt};
}

// A planned process may not be enabled, where the happens-before relation lacks an edge that
// blocking implies. Then every enabled process is tried, as in Flanagan and Godefroid's algorithm.
std::optional<Name> Tree::Branch(const std::function<bool(Name)>& is_enabled,
                                 const std::function<std::vector<Name>()>& enabled) {
  const uint32_t index = nodes_.size();
  Node& node = nodes_.emplace_back(*std::exchange(branch_, {}));
  while (!node.untried.empty()) {
    const std::vector<Name> steps = std::move(node.untried.back());
    node.untried.pop_back();
    if (is_enabled(steps[0])) {
      planned_.assign(steps.begin(), steps.end());
      return node.step.name = steps[0];
    }
    for (Name name : enabled()) {
      if (!Covers(index, name)) node.untried.push_back({name});
    }
  }
  nodes_.pop_back();
  return {};
}

std::optional<Name> Tree::NextPlanned() const {
  return planned_.empty() ? std::nullopt : std::optional(planned_.front());
}

bool Tree::Asleep(Name name) const { return std::ranges::count(asleep_, name, &Sleeper::name); }

uint32_t Tree::BeginStep(Name name, uint32_t process, bool settled) {
  if (depth_ < nodes_.size()) {
    const Node& node = nodes_[depth_];
    if (node.options || (scripted_ ? node.taken != process : node.step.name != name)) Diverged();
  }
  if (depth_ == nodes_.size()) {
    Node& node = nodes_.emplace_back(Node{.step = {name, {}}});
    for (const Sleeper& sleeper : asleep_) node.asleep.push_back(sleeper.name);
    for (Name other : std::exchange(enumerated_, {})) {
      if (other != name) node.untried.push_back({other});
    }
  }
  NextPlanned() == name ? planned_.pop_front() : planned_.clear();
  Node& node = nodes_[depth_];
  node.taken = process;
  node.settled = settled;
  if (Assumes(kPartialOrder)) asleep_.insert(asleep_.end(), node.tried.begin(), node.tried.end());
  return depth_++;
}

// A step's footprint is the union over the choices within it.
void Tree::EndStep(uint32_t node, const std::vector<AccessedRange>& footprint) {
  for (const AccessedRange& range : footprint) Wake(range);
  if (repeating()) return;
  std::vector<AccessedRange>& known = nodes_[node].step.footprint;
  known.insert(known.end(), footprint.begin(), footprint.end());
}

void Tree::Wake(const AccessedRange& range) {
  std::erase_if(asleep_, [&](const Sleeper& sleeper) {
    return std::ranges::any_of(sleeper.footprint, [&](auto& own) { return Conflict(own, range); });
  });
}

bool Tree::Covers(uint32_t index, Name name) const {
  const Node& node = nodes_[index];
  return node.step.name == name || std::ranges::count(node.asleep, name) ||
         std::ranges::count(node.tried, name, &Sleeper::name) ||
         std::ranges::any_of(node.untried, [&](auto& steps) { return steps[0] == name; });
}

void Tree::Add(uint32_t node, std::vector<Name> steps, const Inst* inst) {
  found_race = true;
  if (!nodes_[node].branches) nodes_[node].branches = BranchesAt(inst);
  nodes_[node].untried.push_back(std::move(steps));
}

}  // namespace sim::search
