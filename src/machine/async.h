// Work that an instruction starts and that finishes later, when the scheduler chooses.
#pragma once

#include <memory>

#include "base/pool.h"
#include "machine/warp.h"

namespace sim {

// The bytes within which a tile's chunks are permuted, and the bytes that stay together.
struct SwizzleMode {
  uint8_t span = 0, atom = 0;
  bool operator==(const SwizzleMode&) const = default;
};

class AsyncOp : public Pooled {
 public:
  // Operands must be read here, at issue: the registers will have changed by completion.
  AsyncOp(Warp& warp, Mask lanes, const Inst& inst)
      : kind(inst.traits.async), warp(warp), lanes(lanes), inst(inst) {}
  virtual ~AsyncOp() = default;

  // Runs once the observers know of the issue.
  virtual void Start() {}
  // Runs once, before `Complete`. An operation that a `.read` wait covers reads its source here.
  virtual void ReadSource() {}
  // Runs once for each of `parts`, with `part` set, in any order and at any distance in time.
  virtual void Complete() = 0;

  Agent agent(int lane) const { return {warp, lane, inst, this}; }
  Agent agent() const { return agent(FirstLane(lanes)); }

  const AsyncKind kind;
  bool after_earlier = false;  // See `Defer`.
  Warp& warp;  // It and every CTA of its cluster outlive the operation, even after they exit.
  const Mask lanes;
  const Inst& inst;
  uint64_t id = 0;        // Unique in the machine, rising in the order of issue.
  uint64_t pipeline = 0;  // Of a tcgen05.mma: equal for those of one accumulator, shape and kind.
  SwizzleMode swizzle;    // Of a TMA load.
  Mask parts = 1;  // Those not yet complete. A multicast has one for each CTA that it reaches.
  int part = 0;
  bool multicasts = false;  // It was issued with several parts.

 private:
  friend class AsyncQueue;
  uint64_t due_ = 0;
  bool source_read_ = false;
  uint32_t group_[kWarpSize] = {};
};

// Whether `earlier`, which was issued first, must complete before `later`.
bool CompletesBefore(const AsyncOp& earlier, const AsyncOp& later);

// The unfinished work of one cluster.
class AsyncQueue {
 public:
  bool empty() const { return pending_.empty(); }
  void Add(std::unique_ptr<AsyncOp> op);
  // Completes what is due once the cluster has run `steps` more instructions.
  void Advance(uint64_t steps);
  // Completes a part of the next operation, however far off it is.
  void CompleteNext();
  // Completes these parts of `op` now, after whatever must complete before it.
  void Complete(const AsyncOp& op, Mask parts);
  // Whether a wait by `lanes` of `warp`, as for `Drain`, covers work that the stepper schedules.
  bool MustBlock(Warp& warp, Mask lanes, AsyncKind kind, uint32_t keep) const;
  // Completes the operations of `kind` that `lanes` issued, except their `keep` latest groups.
  void Drain(Warp& warp, Mask lanes, AsyncKind kind, uint32_t keep, bool read_only);
  // Completes every operation of `kind` that `warp` issued, committed or not.
  void Flush(const Warp& warp, AsyncKind kind);

 private:
  void Finish(std::unique_ptr<AsyncOp> op, Mask parts = ~Mask{0});
  void Requeue(std::unique_ptr<AsyncOp> op);
  static bool Covers(const AsyncOp& op, Warp& warp, Mask lanes, AsyncKind kind, uint32_t keep);

  std::vector<std::unique_ptr<AsyncOp>> pending_;  // The one due first is last.
  uint64_t now_ = 0;
};

// Issues `op`. With `after_earlier`, it completes after all that its warp issued of its kind.
void Defer(std::unique_ptr<AsyncOp> op, bool after_earlier = false);

// commit_group and wait_group, for the kinds that have groups. The wait completes what it covers,
// and blocks only under a `Stepper`. With `read_only` it runs only `ReadSource`.
void CommitGroup(Warp& warp, const Inst& inst, Mask lanes, AsyncKind kind);
void WaitGroup(Warp& warp, const Inst& inst, Mask lanes, AsyncKind kind, uint32_t keep,
               bool read_only = false);

}  // namespace sim
