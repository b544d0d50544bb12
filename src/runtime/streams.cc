#include "runtime/streams.h"

#include <algorithm>

namespace sim {

void Streams::Append(int number, Launch& launch, bool dependent) {
  Stream& stream = streams_[number];
  Join(stream.follows, Latest(host_));
  if (dependent && last_[number] > host_[number]) {
    launch.primary = last_[number];
    launch.predecessors = stream.predecessors;
  }
  for (auto [other, latest] : stream.follows) {
    // Of its primary's chain, it follows only the launches that the host has waited for.
    if (latest == launch.primary) latest = std::max(host_[other], stream.listed[other]);
    // A launch that overlaps its primary does not stand for it, so the whole chain is listed.
    for (uint64_t id = latest; id > stream.listed[other]; id = launches_.at(id).primary) {
      launch.predecessors.push_back(id);
    }
    stream.listed[other] = latest;
  }
  stream.predecessors = launch.predecessors;
  stream.follows[number] = last_[number] = launch.id;
  launches_[launch.id] = {number, launch.primary};
}

Event Streams::Record(int stream) const {
  const auto it = streams_.find(stream);
  return it == streams_.end() ? Event{} : Latest(it->second.follows);
}

Event Streams::RecordAll() const { return Latest(last_); }

Event Streams::Past(int stream) {
  Clock past = streams_[stream].follows;
  Join(past, Latest(host_));
  return Latest(past);
}

bool Streams::Follows(int stream, const Event& event) {
  Clock needed;
  Join(needed, event);
  return std::ranges::all_of(needed, [&](const auto& last) {
    return std::max(host_[last.first], streams_[stream].follows[last.first]) >= last.second;
  });
}

void Streams::Wait(int stream, const Event& event) { Join(streams_[stream].follows, event); }

bool Streams::WaitOnHost(const Event& event) {
  Join(host_, event);
  return std::ranges::all_of(last_, [&](auto& last) { return host_[last.first] >= last.second; });
}

// A launch that is not known is from before the host last waited for everything.
void Streams::Join(Clock& clock, const Event& event) const {
  for (uint64_t id : event) {
    const auto it = launches_.find(id);
    if (it != launches_.end()) clock[it->second.stream] = std::max(clock[it->second.stream], id);
  }
}

Event Streams::Latest(const Clock& clock) {
  Event event;
  for (const auto& [stream, id] : clock) {
    if (id) event.push_back(id);
  }
  return event;
}

}  // namespace sim
