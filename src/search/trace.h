// The steps of one execution, their happens-before order, and the reversal of their races.
//
// This order is the search's own. It relates any two steps that conflict, whatever the memory model
// makes of them, and a race here is two such steps that could have come the other way round.
#pragma once

#include <memory>
#include <unordered_map>

#include "search/clock.h"
#include "search/tree.h"

namespace sim::search {

// What happens before some point: the steps in `clock`, and `step`. The two are kept apart so that
// the threads of a warp can share one clock.
struct View {
  std::shared_ptr<const Clock> clock;
  Step step = 0;
};

// What takes steps: a thread, an asynchronous operation, or the start or the end of a cluster.
struct Process {
  Name name = 0;
  View view;
  Name cluster = 0;              // The name of its cluster's first CTA.
  uint32_t index = UINT32_MAX;   // In the order in which processes first have a step to take.
  uint32_t column = UINT32_MAX;  // In clocks, from its first step on.
};

class Trace {
 public:
  explicit Trace(Tree& tree) : tree_(tree), steps_(1) {}

  bool Knows(const View& view, Step step) const;
  void Join(View& into, const View& from);
  void Join(View& into, Step step);
  const View& ViewOf(Step step) const { return steps_[step].view; }
  const Inst* InstOf(Step step) const { return steps_[step].inst; }
  Name ClusterOf(Step step) const { return steps_[step].cluster; }
  bool KnowsAnyOf(const View& view, Name cluster) const;
  // The clusters whose steps have depended on a concurrent one's, or the reverse. For the caller to
  // clear.
  std::set<Name> interacting;

  // The union of many views, built in place.
  class Union {
   public:
    void Add(const Trace& trace, const View& view);
    View Get();

   private:
    Clock clock_;
    std::shared_ptr<const Clock> last_added_, shared_;
  };
  View UnionOf(std::span<const Step> steps) const;
  // A thread with `view` has unblocked others. Another thread could have done so in its place, so
  // this is no happens-before edge, and only `MayPrecede` counts it.
  void AddHiddenEdge(const View& view) { hidden_.Add(*this, view); }

  // The calls below, down to `TryInstead`, describe the step between these two.
  void Begin(Process& process, const Inst* inst, bool settled);
  Step End();
  bool stepping() const { return process_; }
  Step now() const { return steps_.size(); }
  const Process& process() const { return *process_; }
  // Whether `step` precedes the process even without the current step.
  bool Precedes(Step step) const { return step == now() || Knows(process_->view, step); }
  // The same, or it may do so in every execution although no edge shows that.
  bool MayPrecede(Step step) { return step == now() || MayPrecede(step, *process_); }
  bool MayPrecede(Step step, const Process& process) {
    return Knows(process.view, step) || Knows(hidden_.Get(), step);
  }
  void AddToFootprint(const AccessedRange& range) { footprint_.push_back(range); }
  // The step could not have been taken before `step`, or before the steps of `view`.
  void Needs(Step step);
  void Needs(const View& view) { needed_views_.push_back(view); }
  // The step conflicts with `step`, and was enabled before it.
  void Conflicts(Step step);
  // The same, and to be reversed even if other steps lie between the two.
  void Races(Step step);
  // The step completes a phase that `step` counted toward. That adds no edge.
  void Completes(Step step) { context_.push_back(step); }
  // Tries `name` in place of the current step.
  void TryInstead(Name name);

  // Numbers the point that `process` has reached, as if it were a step, so that `Knows` can tell
  // what follows it. No execution is planned around such a mark.
  Step Mark(Process& process, const Inst& inst);

  // Plans an execution in which `earlier` comes after all of `past`, and then after `name` if
  // given.
  void Reverse(Step earlier, const View& past, std::optional<Name> name);

 private:
  struct Record {
    Name name, cluster;  // A mark has no name.
    const Inst* inst;
    uint32_t column, node;
    Step latest_before;
    View view;
  };

  // A cluster's columns fill chunks of its own.
  struct Columns {
    std::vector<uint32_t> chunks;
    uint32_t used = 0;
  };

  void Fold(Clock& clock, Step step) const;
  uint32_t NewColumn(Name cluster);
  Step Append(Process& process, Name name, const Inst* inst);
  void ReverseRaces(const Process& process);

  Tree& tree_;
  std::vector<Record> steps_;
  Union hidden_;
  std::unordered_map<Name, Columns> columns_;
  uint32_t chunks_ = 0;
  struct {
    std::shared_ptr<const Clock> into, result;
    View from;
  } last_join_;

  Process* process_ = nullptr;
  const Inst* inst_ = nullptr;
  uint32_t node_ = 0;
  std::vector<AccessedRange> footprint_;
  std::vector<Step> needed_, conflicts_, races_, context_;
  std::vector<View> needed_views_;
};

}  // namespace sim::search
