// A node of a stream whose bytes the host moves: a copy, a fill, or one of torch's ops.
#pragma once

#include <algorithm>
#include <functional>
#include <map>

#include "machine/machine.h"

namespace sim {

// A strided read or write of global memory. All sizes are in bytes.
struct HostAccess {
  uint64_t address, item;
  std::vector<std::pair<uint64_t, uint64_t>> axes;  // The stride and the length of each.
  std::vector<uint64_t> starts;  // The pattern repeats at each of these offsets, as in a gather.
  bool write;

  // Calls `visit(address, size)` for each contiguous run. Where the axes allow, runs are merged.
  void ForEachRun(const std::function<void(uint64_t, uint64_t)>& visit) const;
};

struct HostWork {
  // The `Inst::mode` of `inst`, by which a race is explained.
  enum Kind : uint32_t {
    kInStream,
    kOnCpu,  // The CPU's own access to pinned memory.
    kReuse,  // The first use of a new tensor, as a write to the freed one whose memory it may get.
  };

  const Inst* inst;  // Stands for the work in observers and findings. It is in no kernel.
  // Called when the node runs. It moves the bytes, unless the host already has, and lists them.
  std::function<std::vector<HostAccess>()> run;
};

// Keeps each `HostWork::inst`, since findings and observers point to them.
class HostOrigins {
 public:
  const Inst& Get(HostWork::Kind kind, const std::string& name, const std::string& file, int line);

 private:
  struct Entry {
    Origin origin;
    Inst inst;
  };

  std::set<std::string> files_;  // Findings tell files apart by the addresses of their names.
  std::map<std::tuple<HostWork::Kind, std::string, const char*, int>, Entry> entries_;
};

// The node as the scheduler takes it: one agent, which needs no room on the GPU.
std::unique_ptr<Launch> MakeNode(Machine& machine, int device, HostWork work);

// A location in `buffer` by its device address. It has no storage once the buffer is freed.
Ref HostRef(const Allocation& buffer, uint64_t address);

}  // namespace sim
