// Runs a `Broadcast` as one blocking wait of the thread that polls, and checks at its barrier that
// a failed attempt would have changed nothing. If not, the search starts over and tries every
// attempt.
#include <algorithm>
#include <utility>

#include "search/threads.h"

namespace sim::search {

std::shared_ptr<const PollTest> Threads::StartBroadcast(WarpState& state, int lane,
                                                        const Inst& poll) {
  const Warp& warp = state.warp;
  const Broadcast* broadcast = FindBroadcast(state.grid.facts.kernel, poll);
  // No other CTA may reach the shared word, and the poll must not read it.
  const bool blocks = broadcast && tree_.Assumes(kPollsBlock, warp.PcOf(poll)) &&
                      !state.cta.polls_every_attempt && warp.cta.cluster.ctas.size() == 1 &&
                      !PolledPlace(state.threads[lane]).owner;
  return blocks ? PollTest::First(broadcast->await, warp, lane) : nullptr;
}

// A barrier of `cta` has completed, and no thread has left it yet.
void Threads::FinishBroadcast(Cta& cta, size_t arrivals) {
  CtaState& block = ctas_.at(&cta);
  block.broadcast_load = nullptr;
  const std::shared_ptr<const PollTest> test = std::exchange(block.broadcasting, nullptr);
  if (!test) return;
  const Inst& poll = test->inst();
  const Broadcast& broadcast = *FindBroadcast(*cta.launch.kernel, poll);
  auto withdraw = [&] {
    tree_.Withdraw(kPollsBlock, cta.warps[0]->PcOf(poll));
    block.polls_every_attempt = true;  // Else a loop that never ends would not be seen to repeat.
  };
  if (arrivals != cta.live_warps) return withdraw();

  std::vector<Agent> pollers;
  std::set<uint64_t> addresses;
  for (auto& warp : cta.warps) {
    // With another ticket, a thread could have another test.
    const WarpState& state = StateOf(*warp);
    if (warp->live && (state.waits_at != broadcast.barrier || !state.tickets.empty()))
      return withdraw();
    for (int lane : Lanes(warp->live)) {
      if (PollTest::First(broadcast.await, *warp, lane)->entries() != test->entries())
        return withdraw();
      addresses.insert(warp->Address(broadcast.load->ops[1], lane));
      if (!(warp->Pred(poll.guard) & Bit(lane))) continue;
      pollers.push_back({*warp, lane, *broadcast.store});
      addresses.insert(warp->Address(broadcast.store->ops[0], lane));
    }
  }
  if (pollers.size() != 1 || addresses.size() != 1) return withdraw();

  if (!test->value_unused()) return;
  const uint64_t size = Bytes(poll.type);
  const Ref word = Resolve(pollers[0], Space::kShared, *addresses.begin(), size, size);
  for (uint64_t i = 0; i < size; ++i) block.polled_bytes[word.storage() + i] = &poll;
  block.broadcast_load = broadcast.load;
  has_polled_bytes_ = true;
}

// The search tries only one of the values that pass, so nothing but the loop's test may read it.
void Threads::CheckPolledBytes(const AccessEvent& event) {
  CtaState& block = ctas_.at(event.ref.cta);
  auto& bytes = block.polled_bytes;
  for (int lane : Lanes(bytes.empty() ? 0 : event.lanes())) {
    const uint8_t* start = event.ref.storage() + event.OffsetOf(lane);
    const auto first = bytes.lower_bound(start), last = bytes.lower_bound(start + event.size);
    if (event.kind == AccessKind::kWrite) {
      bytes.erase(first, last);
    } else if (first != last && &event.agent.inst != block.broadcast_load) {
      tree_.Withdraw(kPollsBlock, event.agent.warp.PcOf(*first->second));
    }
  }
}

}  // namespace sim::search
