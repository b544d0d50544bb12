// The order among launches that streams, events and the host's waits make.
#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "machine/machine.h"

namespace sim {

// The ids of some launches. It has happened once they have all ended.
using Event = std::vector<uint64_t>;

// Streams are known by any numbers. Each is a vector clock over the streams.
class Streams {
 public:
  // Makes `launch` the last of `stream`, and fills in its `predecessors` and its `primary`.
  void Append(int stream, Launch& launch, bool dependent);
  Event Record(int stream) const;
  Event RecordAll() const;
  // What a launch would follow if it came next in `stream`.
  Event Past(int stream);
  // Whether that includes `event`.
  bool Follows(int stream, const Event& event);
  // The stream's later launches follow `event`.
  void Wait(int stream, const Event& event);
  // All later launches follow `event`. Returns whether the host has now waited for everything.
  bool WaitOnHost(const Event& event);

 private:
  using Clock = std::map<int, uint64_t>;  // The latest launch of each stream.

  struct Stream {
    Clock follows;       // With its own last launch.
    Clock listed;        // What its launches have had among their predecessors.
    Event predecessors;  // Of its last launch.
  };

  struct Entry {
    int stream;
    uint64_t primary;
  };

  void Join(Clock& clock, const Event& event) const;
  static Event Latest(const Clock& clock);

  std::map<int, Stream> streams_;
  std::unordered_map<uint64_t, Entry> launches_;
  Clock host_, last_;
};

}  // namespace sim
