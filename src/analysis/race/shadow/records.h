// The accesses that shadow memory refers to.
#pragma once

#include "analysis/race/clocks/release.h"
#include "machine/async.h"

namespace sim::race {

// The executions of one instruction by a warp in one epoch, or one kind of access by an
// asynchronous operation.
struct Record {
  // A cache: its lanes that do not race with the access numbered `judged_for`, as a `LaneOrder`.
  uint64_t judged_for = 0;
  Mask before_all = 0, before_same = 0;

  const Inst* inst = nullptr;
  Counted<Block> block;
  Counted<Release> release;  // Of a strong write.
  Epoch epoch;               // Of its completion.
  Actor issuer = 0;          // Its warp.
  uint32_t detail = 0;       // An MMA's `AsyncOp::pipeline`, or a map read's `Strand::kBulkRead`.
  Order order;
  Strand strand = Strand::kThread;
  AccessKind kind = AccessKind::kRead;
  uint8_t warp = 0, lane = 0;     // `lane` is the first that took part.
  uint8_t size = 0, element = 0;  // In bytes, of a strong access. A bulk reduction has neither.
  bool collective = false;        // It belongs to no one lane.
  bool remote = false;            // In another CTA's shared memory.
  bool unused = false;            // See `ResultUse::unused`.
  SwizzleMode swizzle;            // Of a TMA load.
  // Records of one epoch and one class, other than zero, get the same verdict against any access.
  uint8_t verdict_class = 0;

  bool Is(Role role) const { return inst->traits.role == role; }
  bool strong() const { return order.sem != Sem::kWeak; }
  bool async() const { return strand != Strand::kThread; }
  bool writes() const { return kind != AccessKind::kRead; }
  bool is_copy_write() const { return async() && kind == AccessKind::kWrite && !strong(); }
  bool updates() const { return kind == AccessKind::kAtomic || kind == AccessKind::kReduce; }
};

// The size of the operations that make up a strong access by `inst` (ISA 8.2.4).
inline uint8_t ElementBytes(const Inst& inst) { return Bytes(Info(inst.type).element); }

// Whether the two have the same strength, scope and proxy, so that one set of rules covers both.
inline bool Alike(const Record& a, const Record& b) {
  return a.strand == b.strand && a.order.scope == b.order.scope && a.order.proxy == b.order.proxy &&
         a.order.non_coherent == b.order.non_coherent && a.element == b.element &&
         a.collective == b.collective && a.order.sem == b.order.sem && a.unused == b.unused;
}

// All that a verdict on a record of a `verdict_class` depends on. Records are large and many, so
// these are kept apart, where they stay in the host's cache.
struct VerdictKey {
  uint32_t actor_and_class = 0;
  Time time = 0;

  static constexpr int kClassBits = 5;
  static VerdictKey Of(const Record& record) {
    const Actor actor = record.epoch.actor;
    const uint8_t verdict_class = actor >> (32 - kClassBits) ? 0 : record.verdict_class;
    return {actor << kClassBits | verdict_class, record.epoch.time};
  }
  bool has_class() const { return actor_and_class & LowBits(kClassBits); }
  Actor actor() const { return actor_and_class >> kClassBits; }
  bool operator==(const VerdictKey&) const = default;
};

// Some lanes of a record, by its index in `Records`. Index 0 means no access.
struct Entry {
  uint32_t record = 0;
  Mask lanes = 0;
  bool operator==(const Entry&) const = default;
};

using LiveRecords = std::vector<uint8_t>;  // By index. Bytes are faster to mark than bits.

// Owns the records, and frees them by mark and sweep.
class Records {
 public:
  Records() : records_(1), keys_(1) {}

  Record& operator[](uint32_t record) { return records_[record]; }
  VerdictKey KeyOf(uint32_t record) const { return keys_[record]; }
  // Invalidates references to records.
  uint32_t Add(const Record& record);

  // Whether enough records and actors were made since the last sweep to pay for another.
  bool Due(const Actors& actors) const {
    return added_ + 16 * (actors.size() - actors_swept_) > allowance_;
  }
  size_t size() const { return records_.size(); }
  // Frees the records that are not `live`, and the actors that no live record refers to. `work` is
  // the cost of marking, which sets how long the next sweep waits.
  void Sweep(const LiveRecords& live, size_t work, Actors& actors);

  // Clears in each entry the lanes that a later, `Alike` entry of the same actor also has, unless
  // `keep(entry)`. Whatever races with such a lane races with the later entry too.
  template <class Entries, class Keep>
  void DropRepeats(Entries& entries, Keep keep) {
    ++pass_;
    for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
      const Record& record = records_[entry->record];
      if (record.epoch.actor >= latest_.size()) latest_.resize(record.epoch.actor + 1);
      Latest& latest = latest_[record.epoch.actor];
      if (latest.pass != pass_ || !Alike(records_[latest.record], record) ||
          latest.time < record.epoch.time) {
        latest = {pass_, entry->record, record.epoch.time, entry->lanes};
        continue;
      }
      const Mask later = std::exchange(latest.lanes, latest.lanes | entry->lanes);
      latest.time = record.epoch.time;
      if (!keep(*entry)) entry->lanes &= ~later;
    }
  }

 private:
  struct Latest {
    uint32_t pass = 0, record = 0;
    Time time = 0;
    Mask lanes = 0;
  };
  static constexpr size_t kLeastAllowance = 1 << 14;

  Vector<Record> records_;
  Vector<VerdictKey> keys_;
  Vector<uint32_t> free_;
  size_t added_ = 0, actors_swept_ = 0, allowance_ = kLeastAllowance;
  Vector<Latest> latest_;  // By actor.
  uint32_t pass_ = 0;
};

}  // namespace sim::race
