// What the detector keeps from one synchronization of the host to the next.
#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "analysis/race/shadow.h"

namespace sim::race {

enum class Severity { kError, kWarning };

// One kind of fault. Several may share a name, and differ in severity or in their fix.
struct Rule {
  const char* name;
  Severity severity;
  const char* fix;
};

// A past event, for a check of order and for its message.
struct Mark {
  Stamp stamp;
  Counted<Block> block;
  const Inst* inst = nullptr;
  int warp = 0, lane = 0;
  explicit operator bool() const { return inst != nullptr; }
};

// What the arrivals at a barrier hand to those who wait.
struct Gate {
  Knowledge near;
  Knowledge far;  // From other CTAs: only a wait with cluster scope takes it.
  Flow flow;
};

// A CTA's named barrier, or a cluster's barrier.
struct BarrierState {
  Gate open, passed;
  uint32_t threads = 0;                    // That have arrived in this round.
  std::vector<Mark> arrivals, previously;  // Of this round and the last.
  uint32_t unwaited = 0;                   // Warps that arrived and did not wait, a bit each.
};

struct MBarrierState {
  Mark init;
  bool init_fenced = false;
  Gate open, passed;
  Mark latest;                   // The last arrival or complete_tx.
  std::array<Mark, 2> closers;   // What completed the last phase, and the one before.
  std::vector<Mark> waiters;     // The warps that have seen the last phase complete.
  uint64_t awaited = 0;          // One more than the last phase that a wait saw.
  bool used = false;             // Whether anyone has waited.
  std::pair<Mark, Mark> strays;  // A signal and a closer in no order, kept until someone waits.
};

struct TensorBlock {
  uint32_t column;
  Mark alloc;  // Empty while only the peer has allocated it.
  bool freed = false;
};

// A signal that ordered execution and released nothing, to name in a message.
struct WeakLink {
  const Inst* signal = nullptr;
  Scope needed = Scope::kNone;
  bool too_narrow = false;
};

struct CtaState {
  Cta& cta;
  Counted<Block> block;
  std::vector<std::unique_ptr<WarpState>> warps{};
  Shadow shared{}, tensor{};
  std::map<uint32_t, BarrierState> barriers{};
  std::unordered_map<uint64_t, MBarrierState> mbarriers{};
  std::vector<TensorBlock> tensor_blocks{};
  std::vector<Mark> visitors{};  // Accesses by other CTAs, which must precede this one's exit.
  size_t visitors_allowed = 0;
  std::map<int, Mark> bulk_stores{};  // The last of each warp, whose read must precede it too.
  WeakLink weak_link{};
  // What warps had `seen` before a barrier. A fence.sc after it acquires that in any thread.
  ByScope<Knowledge> relayed{};
};

struct Stream {
  Counted<Grid> grid;  // The running launch.
  Time launches = 0;
  Clock known;  // What finished threads had learned of other GPUs.
};

// Whoever sent an event: a thread, or its asynchronous operation.
struct Source {
  const Agent& agent;
  WarpState& warp;
  const OpState* op;

  const Knowledge& knowledge() const {
    return op ? op->knowledge : warp.ViewOf(agent.lane).knowledge;
  }
  const Flow& flow() const { return op ? op->flow : warp.flow; }
  Mark Now() const {
    return {op ? op->stamp : Stamp{warp.actor(), warp.time}, warp.cta.block, &agent.inst,
            agent.warp.index, agent.lane};
  }
  // Whether `mark` comes before this event in execution order, or in its warp's own order.
  bool Follows(const Mark& mark) const;
};

class World {
 public:
  explicit World(Machine& machine);

  Machine& machine;
  Actors actors;
  History history;
  std::vector<Stream> streams;
  std::unordered_map<const Cta*, std::unique_ptr<CtaState>> ctas;
  std::unordered_map<const AsyncOp*, OpState> ops;
  std::unordered_map<const Allocation*, Shadow> buffers;

  CtaState& Of(const Cta& cta);
  WarpState& Of(const Warp& warp);
  // `polled` is the flag, if the agent's event is a strong read.
  Source Of(const Agent& agent, const uint8_t* polled = nullptr);
  Shadow& ShadowOf(const Ref& ref);
  void Start(Cta& cta);
  void Retire(Cta& cta);
  void Collect();

  // Notes that `source` has used memory or an mbarrier of `owner`.
  void Visit(const Source& source, Stamp stamp, CtaState& owner);
  void CheckExit(CtaState& cta);

  // Whether to report `rule` at `inst`. Copies of a line that unrolling made count as one.
  bool Fresh(const Rule& rule, const Inst& inst);
  void Report(const Rule& rule, const Inst& inst, std::string message);
  // "st.global.u32 by thread (3, 0, 0) of block (1, 0, 0)".
  std::string Name(const Mark& mark) const;
  // The same, with "at kernel.py:12".
  std::string Cite(const Mark& mark) const { return Str(Name(mark), " at ", Where(*mark.inst)); }

 private:
  CtaState* last_cta_ = nullptr;
  std::pair<const Allocation*, Shadow*> last_buffer_{};
  std::set<std::pair<const Inst*, const Rule*>> asked_;
  std::map<const Rule*, std::set<std::string>> reported_;
};

std::string_view ScopeName(Scope scope);

}  // namespace sim::race
