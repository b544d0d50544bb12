#include "search/register_pool.h"

#include <algorithm>

namespace sim::search {

void RegisterPools::Take(Name cta, int32_t count, const Inst& inst) {
  Transfer& transfer = transfers_[cta].emplace_back(Transfer{trace_.now(), count, &inst, {}});
  if (count > 0) return requests_.push_back(transfer.step);
  std::ranges::copy_if(requests_, std::back_inserter(transfer.requests_before),
                       [&](Step request) { return trace_.Precedes(request); });
}

const Inst* RegisterPools::Finish(Name cta) {
  const auto entry = transfers_.extract(cta);
  if (!entry) return nullptr;
  for (const Transfer& request : entry.mapped()) {
    auto precedes = [&](Step step) {
      return step != request.step && trace_.Knows(trace_.ViewOf(request.step), step);
    };
    int32_t lacking = request.count;
    for (const Transfer& other : entry.mapped()) {
      const bool counts = other.count > 0 ? !trace_.Knows(trace_.ViewOf(other.step), request.step)
                                          : std::ranges::all_of(other.requests_before, precedes);
      if (counts) lacking += other.count;
    }
    if (request.count > 0 && lacking > 0) return request.inst;
  }
  return nullptr;
}

}  // namespace sim::search
