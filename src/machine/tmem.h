// Tensor memory: its cells, who holds which columns, and the CTAs that a tcgen05 instruction names.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "machine/backlog.h"
#include "machine/machine.h"
#include "program/decoder.h"

namespace sim {

constexpr uint32_t kTmemLanes = 128;
constexpr uint32_t kTmemColumns = 512;
constexpr const char* kPartialTmemWarp = "tmem-partial-warp";

struct TmemAddress {
  uint32_t lane = 0, column = 0;
  TmemAddress() = default;
  explicit TmemAddress(uint64_t bits) : lane(bits >> 16 & 0xFFFF), column(bits & 0xFFFF) {}
};

struct CtaGroup;

// The columns of its SM's tensor memory that one CTA holds.
class Tmem : public Extension {
 public:
  // Columns are held in units of 32. A `Units` has one bit for each.
  using Units = uint32_t;
  static Units UnitsOf(uint32_t column, uint32_t columns);
  static Tmem& Of(Cta& cta) { return cta.state.Get<Tmem>(); }

  struct Block {
    uint32_t column, columns;
    const Inst* alloc;
    bool exclusive;  // Nothing else on the SM may be allocated beside it.
  };

  // Takes free columns and fills them with poison.
  void Reserve(const Agent& agent, Cta& cta, const Block& block);
  // Their contents stay until they are reserved again.
  void Release(const Agent& agent, Cta& cta, uint32_t column, uint32_t columns, bool exclusive);
  // Has `task` update these columns in each CTA of `group`, before they are next used.
  static void AddToBacklog(const CtaGroup& group, uint32_t column, uint32_t columns,
                           std::unique_ptr<const Backlog::Task> task, uint64_t multiply_adds);
  // What it keeps others from allocating.
  Units taken() const;
  void OnCtaExit(Cta& cta) override;

  std::vector<Block> blocks;
  // Blocks that the even CTA of a pair reserved here, and that no alloc here has returned yet.
  std::deque<Block> unclaimed;
  struct Unmatched {
    const Inst* inst;
    Warp* waiter;     // Null if its warp has gone on.
    uint32_t column;  // Of a dealloc.
  };
  std::map<Role, std::deque<Unmatched>> unmatched;  // Those that the peer has yet to match.
  const Inst* relinquished_at = nullptr;
  int cta_group = 0;  // Zero until the first instruction that names one.

 private:
  friend class TmemColumns;
  void AwaitBacklog(Cta& cta, Units units);

  Units held_ = 0, freed_ = 0;
  Units in_backlog_ = 0;  // Those that the cluster's backlog may still change.
  std::unique_ptr<uint32_t[]> cells_;
};

// A checked range of columns, through which an instruction reaches single lanes.
class TmemColumns {
 public:
  // `kLater` does not wait for the backlog, and serves only `UpdateLater`.
  enum When { kNow, kLater };

  TmemColumns(const Agent& agent, Cta& cta, uint32_t column, uint32_t columns, When when = kNow);
  void Read(uint32_t lane, void* to) const { sim::Read(agent_, At(lane), to, 4 * columns_); }
  void Write(uint32_t lane, const void* from) const {
    sim::Write(agent_, At(lane), from, 4 * columns_);
  }
  // Tells the observers of an update of `lane`, and returns the cells for a task of the backlog to
  // change. With `kWrite`, it must not use their old values.
  uint32_t* UpdateLater(uint32_t lane, AccessKind kind) const {
    return reinterpret_cast<uint32_t*>(detail::Access(agent_, At(lane), 4 * columns_, kind, {}));
  }

 private:
  Ref At(uint32_t lane) const;
  Agent agent_;
  Cta* cta_;
  uint32_t* cells_;
  uint32_t column_, columns_;
};

// The CTAs on which an instruction acts, the even one first.
struct CtaGroup {
  // Faults if the kernel mixes sizes, or if a pair has no second CTA.
  CtaGroup(const Agent& agent, int size);
  Cta* const* begin() const { return ctas; }
  Cta* const* end() const { return ctas + size; }

  Cta* ctas[2];
  int size;
};

// Takes `.cta_group::N` and returns N.
int TakeCtaGroup(Decoder& d);

// The value of an operand that must be the same in all lanes. `what` names it in the fault.
uint32_t UniformValue(const Agent& agent, const Operand& op, std::string_view what);

// In each quarter of the lanes, moves 32 bytes of every lane but the first to the lane before it.
void ShiftLanesDown(const Agent& agent, Cta& cta, uint32_t column);

}  // namespace sim
