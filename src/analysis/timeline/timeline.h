// A record of the latest waits, arrivals and asynchronous work, for `Report.save_trace`.
#pragma once

#include <deque>
#include <map>
#include <unordered_map>

#include "machine/observer.h"

namespace sim {

class Timeline : public Observer {
 public:
  enum Kind : uint8_t { kWait, kSignal, kAsync };

  // sim/trace.py unpacks this layout. Times count warp instructions.
  struct Span {
    uint64_t start, end;
    uint64_t found;  // Of an atom or a red: the first 8 bytes that its first lane found there.
    uint32_t block[3];
    uint32_t inst, object;  // Indices into `Result::names`.
    uint32_t phase;
    Mask lanes;
    uint8_t gpu, warp;
    Kind kind;
    bool open;  // It has not ended.
  };
  static_assert(sizeof(Span) == 56);

  struct Result {
    std::string spans;
    std::vector<std::string> names;  // An instruction's is its opcode, a space, and its place.
    uint64_t dropped = 0;
  };
  // What has happened since the last call.
  Result Take();
  // A fault has stopped these warps. Marks the polls that they are still making as unfinished.
  void Stop(const std::vector<Warp*>& warps);

  void OnIdle() override { ops_.clear(); }
  void OnAccess(const AccessEvent& event) override;
  void OnBarrier(const BarrierEvent& event) override;
  void OnMBarrier(const MBarrierEvent& event) override;
  void OnAsyncIssue(const AsyncOp& op) override;
  void OnAsyncComplete(const AsyncOp& op) override;

 private:
  // Spans are numbered from 1. Null for one that has been dropped or taken.
  Span* Find(uint64_t number);
  // The warp's last span, if `inst` made it.
  Span* Last(Warp& warp, const Inst& inst);
  Span& Add(Warp& warp, Mask lanes, const Inst& inst, Kind kind);
  // `Add`, for a span of the warp itself, which becomes its last.
  Span& Note(Warp& warp, Mask lanes, const Inst& inst, Kind kind);
  uint32_t NameOf(const Ref& ref);

  std::deque<Span> spans_;
  uint64_t gone_ = 0, dropped_ = 0;  // Dropped or taken, and dropped since the last `Take`.
  std::vector<std::string> names_{""};
  std::unordered_map<const Inst*, uint32_t> insts_;
  std::map<std::pair<const void*, uint64_t>, uint32_t> objects_;
  std::unordered_map<const AsyncOp*, uint64_t> ops_;
};

}  // namespace sim
