// Work that an instruction starts and that finishes later, when the scheduler chooses.
#pragma once

#include <memory>

#include "machine/warp.h"

namespace sim {

class AsyncOp {
 public:
  // Operands must be read here, at issue: the registers will have changed by completion.
  AsyncOp(Warp& warp, Mask lanes, const Inst& inst)
      : kind(inst.traits.async), warp(warp), lanes(lanes), inst(inst) {}
  virtual ~AsyncOp() = default;

  // Runs once, before `Complete`. An operation that a `.read` wait covers reads its source here.
  virtual void ReadSource() {}
  virtual void Complete() = 0;

  Agent agent(int lane) const { return {warp, lane, inst, this}; }
  Agent agent() const { return agent(FirstLane(lanes)); }

  const AsyncKind kind;
  Warp& warp;  // It and every CTA of its cluster outlive the operation, even after they exit.
  const Mask lanes;
  const Inst& inst;
  uint64_t id = 0;        // Unique in the machine, rising in the order of issue.
  uint64_t pipeline = 0;  // Of a tcgen05.mma: equal for those of one accumulator, shape and kind.

 private:
  friend class AsyncQueue;
  uint64_t due_ = 0;
  bool ordered_ = false;
  bool source_read_ = false;
  uint32_t group_[kWarpSize] = {};
};

// The unfinished work of one cluster.
class AsyncQueue {
 public:
  bool empty() const { return pending_.empty(); }
  void Add(std::unique_ptr<AsyncOp> op, bool after_earlier);
  // Completes what is due once the cluster has run `steps` more instructions.
  void Advance(uint64_t steps);
  // Completes the next operation, however far off it is.
  void CompleteNext();
  // Completes the operations of `kind` that `lanes` issued, except their `keep` latest groups.
  void Drain(Warp& warp, Mask lanes, AsyncKind kind, uint32_t keep, bool read_only);
  // Completes every operation of `kind` that `warp` issued, committed or not.
  void Flush(const Warp& warp, AsyncKind kind);

 private:
  void Finish(std::unique_ptr<AsyncOp> op);

  std::vector<std::unique_ptr<AsyncOp>> pending_;  // The one due first is last.
  uint64_t now_ = 0;
};

// Issues `op`. With `after_earlier`, it completes after all that its warp issued of its kind.
void Defer(std::unique_ptr<AsyncOp> op, bool after_earlier = false);

// commit_group and wait_group, for the kinds that have groups. The wait never blocks: it completes
// what it covers. With `read_only` it runs only `ReadSource`.
void CommitGroup(Warp& warp, const Inst& inst, Mask lanes, AsyncKind kind);
void WaitGroup(Warp& warp, const Inst& inst, Mask lanes, AsyncKind kind, uint32_t keep,
               bool read_only = false);

}  // namespace sim
