// Checks each memory access, and enters it in shadow memory.
#pragma once

#include <optional>

#include "analysis/race/sync/strong_accesses.h"

namespace sim::race {

// Which bytes of the buffers that began as poison earlier launches wrote, by the buffer's address.
using WrittenBytes = std::map<uint64_t, std::vector<bool>>;

class Accesses {
 public:
  Accesses(World& world, WrittenBytes& written, StaleReads& stale)
      : world_(world), written_(written), strong_(world, stale) {}

  // Returns false for a load whose value is dropped.
  bool OnAccess(const AccessEvent& event);
  // Must precede every other event.
  void Close() {
    if (open_[0] || open_[1]) CloseOpen();
  }
  uint8_t* TakeStaleBytes() { return strong_.TakeStaleBytes(); }
  // Notes what was written, before the shadows are dropped.
  void KeepWritten();

 private:
  struct Open : OpenAccess {
    const Warp* warp;
    const AsyncOp* op;
    uint64_t step;
    Mask lanes;    // That may use it.
    Mask dropped;  // Lanes whose loaded value is.
    const Cta* owner;
  };
  // A warp's loops run the same few instructions in one epoch, which can share their records.
  struct Recent {
    const Inst* inst = nullptr;
    Epoch epoch;
    uint64_t sweeps = 0;
    uint32_t record = 0;
  };

  void CloseOpen();
  Open& OpenFor(const AccessEvent& event);
  void Begin(std::optional<Open>& open, const AccessEvent& event, WarpState& warp, OpState* op);
  uint32_t Enter(const Record& record);
  void Access(Open& open, const AccessEvent& event, Page& page, uint32_t begin, uint32_t end,
              uint64_t done);
  // Calls `update(cell, begin, end)` once for each run of equal cells in those bytes.
  template <class Update>
  void UpdateCells(Page& page, uint32_t begin, uint32_t end, Update update);
  // `now` is null if the entry is not of the current access.
  void Append(List& list, Entry entry, const Current* now, int lane);
  void LogRead(Page& page, const Open& open, Mask lanes, uint32_t begin, uint32_t end);
  void CompactReads(Page& page);
  void EnterLoggedReads(Page& page);
  void CheckPoison(const AccessEvent& event, const Ref& ref, uint32_t size);

  World& world_;
  WrittenBytes& written_;
  StrongAccesses strong_;
  std::array<std::optional<Open>, 2> open_;  // A read and a write, which copies alternate.
  uint64_t opened_ = 0;
  std::array<Recent, 1024> recent_;
};

}  // namespace sim::race
