#include "analysis/race/shadow/records.h"

namespace sim::race {

uint32_t Records::Add(const Record& record) {
  ++added_;
  if (free_.empty()) {
    records_.push_back(record);
    keys_.push_back(VerdictKey::Of(record));
    return static_cast<uint32_t>(records_.size() - 1);
  }
  const uint32_t index = free_.back();
  free_.pop_back();
  records_[index] = record;
  keys_[index] = VerdictKey::Of(record);
  if (!free_.empty()) __builtin_prefetch(&records_[free_.back()].swizzle);
  return index;
}

void Records::Sweep(const LiveRecords& live, size_t work, Actors& actors) {
  std::vector<bool> named(actors.size());
  free_.clear();
  for (uint32_t index = static_cast<uint32_t>(records_.size()); index-- > 1;) {
    Record& record = records_[index];
    if (live[index]) {
      named[record.epoch.actor] = named[record.issuer] = true;
      if (record.order.proxy == Proxy::kTensorMap) named[record.detail] = true;
    } else {
      record = {};
      free_.push_back(index);
    }
  }
  actors.Reclaim(named);
  added_ = 0;
  actors_swept_ = actors.size();
  allowance_ = kLeastAllowance + work / 8 + (records_.size() - free_.size());
}

}  // namespace sim::race
