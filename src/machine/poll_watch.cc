#include "machine/poll_watch.h"

#include <algorithm>
#include <utility>

#include "machine/machine.h"
#include "machine/poll_test.h"

namespace sim {
namespace {

constexpr size_t kMaxPolls = 4096;

// Null unless the agent's instruction is the only poll of a loop. A loop with effects has none:
// what it does with each value that it reads could race, or be awaited by another thread.
std::shared_ptr<const PollTest> TestOf(const Agent& agent) {
  const Kernel& kernel = *agent.warp.cta.launch.kernel;
  const Broadcast* broadcast = FindBroadcast(kernel, agent.inst);
  const Await* await = broadcast ? &broadcast->await : FindAwait(kernel, agent.inst);
  if (!await || await->polls.size() != 1 || await->has_effects) return nullptr;
  return PollTest::First(*await, agent.warp, agent.lane);
}

}  // namespace

void PollWatch::NoteRead(const Agent& agent, const uint8_t* data, uint64_t size) {
  const bool first = polls_.empty();
  NotePoll(data, size);
  if (first) {
    // Most reads never lead to parking, so the test is made only for one that repeats.
    if (polls_.size() == 1 && polls_ == previous_polls_) polls_test_ = TestOf(agent);
  } else if (polls_test_ && !polls_test_->IsAlsoFor(agent)) {
    polls_test_ = nullptr;
  }
}

void PollWatch::NotePoll(const uint8_t* data, uint64_t size) {
  if (!polls_.empty() && polls_.back().data == data) return;
  for (uint64_t at = 0; at < size && polls_.size() < kMaxPolls; at += 8) {
    PolledWord word{data + at, size - at, {}};
    word.failing.low = word.value();
    polls_.push_back(word);
  }
}

void PollWatch::NoteWrite() {
  polls_.clear();
  polls_test_ = nullptr;
}

bool PollWatch::ShouldPark(Warp& warp) {
  std::shared_ptr<const PollTest> test = std::move(polls_test_);
  const bool repeated = polls_ == previous_polls_ && polls_.size() < kMaxPolls;
  if (repeated) {
    watched_.insert(watched_.end(), polls_.begin(), polls_.end());
    PolledWord& word = watched_[0];
    const bool known =
        test && watched_.size() == 1 && word.Fails() && !test->PassesOrWrites(warp, word.data);
    if (known) word.failing = test->FailingAround(warp, word.data).value_or(word.failing);
    watched_test_ = known ? std::move(test) : nullptr;
  }
  polls_.swap(previous_polls_);
  polls_.clear();
  return repeated;
}

bool PollWatch::MayEnd(Warp& warp) {
  if (std::ranges::all_of(watched_, &PolledWord::Fails)) return false;
  PolledWord& word = watched_[0];
  if (!watched_test_ || watched_test_->PassesOrWrites(warp, word.data)) return true;
  word.failing =
      watched_test_->FailingAround(warp, word.data).value_or(ValueRange{word.value(), 0});
  return false;
}

}  // namespace sim
