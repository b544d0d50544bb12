// Strong loads, stores and atomics: what each observes, acquires and releases.
#pragma once

#include "analysis/race/shadow/conflicts.h"
#include "analysis/race/sync/weak_memory.h"

namespace sim::race {

class StrongAccesses {
 public:
  StrongAccesses(World& world, StaleReads& stale) : world_(world), stale_(stale) {}

  // One lane's access, at `begin` in `page`. Returns whether anything had written those bytes.
  bool Access(OpenAccess& open, const AccessEvent& event, Page& page, uint32_t begin);
  // Enters one lane of an atomic that is known to have no conflict. `storage` names its bytes.
  void EnterUpdate(const OpenAccess& open, int lane, const uint8_t* storage, Page& page,
                   uint32_t begin);
  // Updates the locations in those bytes after a weak or an asynchronous write to them.
  void Overwrite(Page& page, uint32_t begin, uint32_t end, const Record& write, bool changes);
  // Performs the acquires of an instruction. Call it after the instruction's last lane.
  void Finish();
  uint8_t* TakeStaleBytes() { return std::exchange(stale_bytes_, nullptr); }

 private:
  // How many writes back from the newest the access goes, the same for each element of a vector.
  uint32_t ChooseDepth(const OpenAccess& open, const AccessEvent& event,
                       std::span<Location*> elements, bool repeated);
  // Observes the write `depth` back, and returns its sequence unless no later event can use it.
  const ReleaseSequence* Observe(const OpenAccess& open, int lane, Location& location,
                                 uint32_t depth);
  // The same, and has an acquire end the warp's open patterns. Returns what it acquires.
  const ReleaseSequence* Acquire(const OpenAccess& open, int lane, Location& location,
                                 uint32_t depth);
  void AddRead(const OpenAccess& open, const AccessEvent& event, Location& location,
               uint32_t depth);
  void AddWrite(const OpenAccess& open, const AccessEvent& event, Location& location,
                uint32_t depth, uint32_t at);
  // Makes the write the newest. Returns false if it has joined the version of an earlier lane.
  bool AppendWrite(const OpenAccess& open, int lane, Location& location);
  void SummarizeAndCompact(const OpenAccess& open, int lane, Location& location);
  void Log(const OpenAccess& open, int lane, EdgeEnd::Kind kind, const Location& location,
           Version first, Version last);

  World& world_;
  StaleReads& stale_;

  // Of the instruction in progress.
  WarpState* warp_ = nullptr;
  Vector<Observation> observations_;
  const uint8_t* place_ = nullptr;  // The last that a lane used, and how many there have been.
  uint32_t places_ = 0;
  uint32_t depth_ = 0;  // The last lane's choice, and the lanes that see the same writes.
  Mask alike_ = 0;
  std::array<uint8_t, 32> bytes_;  // What a stale load returns, or a late store leaves.
  uint8_t* stale_bytes_ = nullptr;
};

}  // namespace sim::race
