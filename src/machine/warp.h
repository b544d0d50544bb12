// A warp: its registers, and the paths along which its lanes make independent progress.
#pragma once

#include <memory>
#include <vector>

#include "machine/poll_watch.h"
#include "program/instruction.h"

namespace sim {

class AsyncOp;
class Machine;
class Warp;
struct Cta;
struct Kernel;

// State that a family keeps per warp or per CTA, made on first use by `Extensions::Get<T>()`.
struct Extension {
  virtual ~Extension() = default;
  // Called when the CTA's last thread has exited. May fault.
  virtual void OnCtaExit(Cta&) {}
  // Called on the state of a CTA and of its cluster, once `warp.live` has lost the lanes.
  virtual void OnThreadExit(Warp&, const Inst&) {}
};

class Extensions {
 public:
  template <class T>
  T& Get() {
    static char key;
    for (auto& [k, state] : slots_) {
      if (k == &key) return static_cast<T&>(*state);
    }
    return static_cast<T&>(*slots_.emplace_back(&key, std::make_unique<T>()).second);
  }
  void OnCtaExit(Cta& cta);
  void OnThreadExit(Warp& warp, const Inst& inst);

 private:
  std::vector<std::pair<const void*, std::unique_ptr<Extension>>> slots_;
};

// Why some lanes are not running.
struct Wait {
  // What they wait on. `Wake` with the same key makes them ready. Null for lanes that are ready.
  const void* key = nullptr;
  // Completes "... waits for " in a deadlock report.
  std::string (*describe)(const Warp&, const Wait&) = nullptr;
  uint64_t a = 0, b = 0;  // For `describe`.
};

// Lanes that share a program counter.
struct Path {
  uint32_t pc;
  Mask lanes;
  Wait wait;
  const Inst* at;  // The instruction at which they stopped.
};

// The lanes that came to a rendezvous through one instruction.
struct Party {
  const Inst* inst;
  Mask lanes;
};

struct Parties {
  Party party[kWarpSize];
  int count = 0;
  Mask lanes = 0;
  const Party* begin() const { return party; }
  const Party* end() const { return party + count; }
};

class Warp {
 public:
  Warp(Cta& cta, int index);
  ~Warp();

  Machine& machine;
  Cta& cta;
  const int index;  // In the CTA. Lane l is thread `32 * index + l`.
  Mask live;        // Lanes that exist and have not exited.
  Extensions state;
  PollWatch polls;

  // Rows of operands. Only the low `op.bits` bits of a narrow operand's word are meaningful.
  template <class T>
  T* Row(const Operand& op) const {
    return reinterpret_cast<T*>(banks_[op.bank] + op.offset);
  }
  // The same for `inst.ops[kIndex]`, without reading that.
  template <class T, size_t kIndex>
  T* Row(const Inst& inst) const {
    const uint32_t row = std::get<kIndex>(inst.rows);
    return reinterpret_cast<T*>(banks_[row & 1] + (row & ~1u));
  }
  uint32_t* U32(const Operand& op) const { return Row<uint32_t>(op); }
  uint64_t* U64(const Operand& op) const { return Row<uint64_t>(op); }
  Mask Pred(const Operand& op) const { return op.negated ? ~*Row<Mask>(op) : *Row<Mask>(op); }
  void SetPred(const Operand& op, Mask lanes, Mask value) const {
    *Row<Mask>(op) = (*Row<Mask>(op) & ~lanes) | (value & lanes);
  }
  // One lane of an operand of 8 to 64 bits, zero-extended.
  uint64_t Get(const Operand& op, int lane) const {
    return op.bits > 32 ? U64(op)[lane] : U32(op)[lane] & LowBits(op.bits);
  }
  void Set(const Operand& op, int lane, uint64_t value) const {
    if (op.bits > 32) {
      U64(op)[lane] = value;
    } else {
      U32(op)[lane] = static_cast<uint32_t>(value);
    }
  }
  uint64_t Address(const Operand& op, int lane) const {
    if (op.bits > 32) return U64(op)[lane] + op.displacement;
    return static_cast<uint32_t>(U32(op)[lane] + op.displacement);
  }
  uint8_t* Local(int lane) const { return local_.get() + size_t{local_bytes_} * lane; }
  uint32_t local_bytes() const { return local_bytes_; }

  // Control flow, for handlers. Lanes that a handler does not move go on to the next instruction.
  uint32_t PcOf(const Inst& inst) const { return static_cast<uint32_t>(&inst - code_); }
  void Jump(Mask lanes, uint32_t pc);
  void Exit(const Inst& inst, Mask lanes);
  // Stops `lanes` until `wait.key` is woken. They then run `inst` again, or go on past it.
  void Retry(const Inst& inst, Mask lanes, const Wait& wait);
  void Suspend(const Inst& inst, Mask lanes, const Wait& wait);
  void Wake(const void* key);

  // For `.aligned` instructions: `if (!warp.Converge(inst, lanes)) return;`. It holds `lanes` until
  // every live lane has reached `inst`, then returns true once, with all of them in `lanes`.
  bool Converge(const Inst& inst, Mask& lanes);
  // The general form, for `.sync` instructions: the live lanes of `members` meet at any
  // instructions that pass the same `members` and `key`.
  bool Rendezvous(const Inst& inst, Mask lanes, Mask members, uint64_t key, Parties& parties);

  // Ends the warp's turn, and lets about `nanoseconds` pass before its next.
  void Sleep(uint32_t nanoseconds);

  // For the scheduler.
  uint32_t stall = 0;      // How many of its turns to skip.
  bool suspended = false;  // Set when a turn ends in `Preemption::kSuspend`.
  // Runs at most `budget` instructions.
  void Run(uint32_t budget);
  // Asks the host's cache for what a turn will need.
  void PrefetchState() const;
  bool ready() const { return ready_ != 0; }
  uint64_t steps_since_wait() const { return steps_since_wait_; }
  bool parked() const { return polls.parked(); }
  void Unpark();
  const std::vector<Path>& paths() const { return paths_; }

  // For a `Stepper`. Executes the instruction before which it stopped `lanes`.
  void Step(const Inst& inst, Mask lanes);
  void ResumeStopped();
  // The lanes that wait at a rendezvous of the whole warp.
  Mask gathered() const;
  // Runs an instruction of any kernel that only computes, on `values`, which has one for each
  // operand. It changes those of the results, and none of this warp's registers.
  void Compute(const Kernel& kernel, const Inst& inst, uint64_t* values);

 private:
  void Remove(Mask lanes);
  void Add(const Path& path);
  void Move(const Path& to);
  bool SwitchPath(Mask preferred);
  bool Admit(const Inst& inst, bool first_of_turn);
  void Diverge(const Inst& inst);

  uint8_t* banks_[2];
  const Inst* code_;
  // The running path. It is in `paths_` only between calls of `Run`.
  uint32_t pc_ = 0;
  Mask active_ = 0;
  uint32_t switch_pc_ = 0;  // On reaching this, the running path merges with or yields to another.
  Mask ready_ = 0;          // The lanes in `paths_` that wait for nothing.
  Mask held_ = 0;           // Ready lanes that let the others go first.
  Mask starved_ = 0;        // Lanes that have been ready for `starved_for_` instructions.
  uint64_t starved_for_ = 0;
  uint64_t stop_ = 0;  // The machine's step at which the turn ends.
  uint64_t wake_time_ = 0;
  uint64_t steps_since_wait_ = 0;
  std::vector<Path> paths_;
  std::unique_ptr<uint8_t[]> registers_;
  std::unique_ptr<uint8_t[]> local_;
  uint32_t local_bytes_;
};

// Who performs an access or an event: a thread, or asynchronous work that a thread issued.
struct Agent {
  Warp& warp;
  int lane;
  const Inst& inst;
  const AsyncOp* op = nullptr;
};

}  // namespace sim
