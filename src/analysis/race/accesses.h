// Checks each memory access against its location's history, and enters it there.
#pragma once

#include <optional>

#include "analysis/race/signals.h"

namespace sim::race {

// Which bytes of the buffers that began as poison earlier launches wrote, by the buffer's address.
using WrittenBytes = std::map<uint64_t, std::vector<bool>>;

class Accesses {
 public:
  Accesses(World& world, WrittenBytes& written)
      : world_(world), written_(written), acquirer_(world.history) {}

  void OnAccess(const AccessEvent& event);
  // Must precede every other event. The lanes of an instruction come one by one, and share their
  // record and their verdicts until this is called.
  void Close();
  // Notes what was written, before the shadows are dropped.
  void KeepWritten();

 private:
  struct Open {
    Current now;
    const Warp* warp;
    const AsyncOp* op;
    Mask lanes;  // That may use it.
    uint32_t id;
    uint64_t number;
    bool pooled;
    const Cta* visited = nullptr;
    const uint8_t* updated = nullptr;  // The last place, and how many it has been.
    int places = 0;
  };
  // A conflict that stands only if the write changes the bytes, which it has not yet moved.
  struct Doubt {
    Open* open;
    Hazard hazard;
    uint32_t earlier;
    int earlier_lane, lane;
    Ref ref;
    uint32_t size;
    std::array<uint8_t, 32> before;
  };

  Open& OpenFor(const AccessEvent& event);
  Open Begin(const AccessEvent& event);
  void Apply(Open& open, const AccessEvent& event, Cell& cell, uint64_t offset, uint32_t size);
  Mask Unsafe(const Open& open, const Entry& entry, int lane);
  // Returns whether the access may be one of several that store the same value.
  bool Check(Open& open, const AccessEvent& event, List& list, uint64_t offset, uint32_t size);
  void CheckPoison(const AccessEvent& event, uint64_t offset, uint32_t size);
  void AddRead(const Open& open, List& reads, int lane);
  void AddWrite(const Open& open, Cell& cell, int lane, bool twin);
  bool Extend(List& list, const Entry& entry);
  void Resolve();

  World& world_;
  WrittenBytes& written_;
  std::array<std::optional<Open>, 2> open_;  // A read and a write, which copies alternate.
  uint64_t opened_ = 0;
  std::optional<Doubt> doubt_;
  std::set<const Inst*> scattering_;  // Atomics whose lanes go to many places: data, and not flags.
  Acquirer acquirer_;
};

}  // namespace sim::race
