#include "analysis/race/report/post_mortem.h"

#include <algorithm>
#include <map>

#include "analysis/lanes/reachability.h"
#include "analysis/race/world.h"
#include "machine/places.h"

namespace sim::race {
namespace {

using enum BarrierStep::Kind;
using Cause = std::optional<Finding>;

constexpr size_t kMostBarriersNamed = 3;

bool Never(const Inst&) { return false; }

// A barrier with no count of threads. Gluon's warps change their roles only across one.
bool JoinsWholeCta(const Warp& warp, const Inst& inst) {
  return inst.traits.role == Role::kBarrier && inst.traits.waits && inst.ops.size() == 2 &&
         inst.ops[1].bank != Operand::kRegisters && warp.Get(inst.ops[1], 0) == 0;
}

struct Step : BarrierStep {
  Cta* owner;
  bool has_whole_phase;  // The history has every step of its phase.

  bool By(const WarpRef& who) const { return block == who.block && warp == who.warp; }
  WarpRef who() const { return {block, warp}; }
  std::string place() const { return Describe(Ref{nullptr, Space::kShared, address, owner}); }
};

// The arrivals, expectations and bytes of one phase of one barrier.
struct PhaseSignals : std::vector<const Step*> {
  uint64_t Sum(BarrierStep::Kind kind) const {
    uint64_t sum = 0;
    for (const Step* step : *this) sum += step->kind == kind ? step->value : 0;
    return sum;
  }

  const Step* First(BarrierStep::Kind kind) const {
    const auto step = std::ranges::find(*this, kind, &Step::kind);
    return step == end() ? nullptr : *step;
  }

  // "16384 at k.py:75, 32768 at k.py:76".
  std::string ByLine(BarrierStep::Kind kind) const {
    std::map<std::string, uint64_t> sums;
    for (const Step* step : *this) {
      if (step->kind == kind) sums[Where(*step->inst)] += step->value;
    }
    std::string text;
    for (const auto& [line, sum] : sums) text += Str(text.empty() ? "" : ", ", sum, " at ", line);
    return text;
  }
};

// Unrolling makes several instructions of one line.
bool SameSourceLine(const Inst& a, const Inst& b) {
  return a.form == b.form && a.origin->line == b.origin->line && a.origin->file == b.origin->file;
}

// Whether the lanes of `path` can come to an instruction of `signals`, past none that `blocks`.
bool CanReach(Warp& warp, const Path& path, const PhaseSignals& signals,
              const InstTest& blocks = Never) {
  return Reaches(
      warp, path.lanes, path.pc,
      [&](const Inst& inst) {
        return std::ranges::any_of(signals,
                                   [&](const Step* s) { return SameSourceLine(*s->inst, inst); });
      },
      blocks);
}

Finding At(const Step& step, const char* kind, Fields fields = {}) {
  fields.insert(fields.end(), {{"line", Where(*step.inst)}, {"place", step.place()}});
  if (step.waits()) fields.emplace_back("parity", step.value);
  return MakeFinding(*step.inst, kind, std::move(fields));
}

class PostMortem {
 public:
  PostMortem(World& world, const FirstErrors& errors) : world_(world), errors_(errors) {
    for (const auto& cta : errors.cluster->ctas) {
      const BarrierHistory& history = world.Of(*cta).barrier_history;
      std::map<uint64_t, uint32_t> first_phases;
      for (const BarrierStep& step : history.steps) {
        const uint32_t first = first_phases.try_emplace(step.barrier, step.phase).first->second;
        steps_.push_back({step, cta.get(), !history.truncated || step.ordered_phase > first});
      }
      truncated_ |= history.truncated;
    }
    if (errors.race) failing_warps_.assign(errors.race->begin(), errors.race->end());
    if (errors.phase_error) failing_warps_.push_back(*errors.phase_error);
  }

  // The checks come in the order of their certainty.
  Cause Find() const {
    for (auto check :
         {&PostMortem::RepeatedWait, &PostMortem::WaitOnNewBarrier, &PostMortem::ExtraSignals,
          &PostMortem::MissingWait, &PostMortem::EarlySignal, &PostMortem::UnusedBarriers,
          &PostMortem::LowCount}) {
      if (Cause cause = (this->*check)()) return cause;
    }
    // With one mbarrier, the deadlock's own message says all that there is to say.
    const bool several = Any([&](const Step& s) { return s.address != steps_[0].address; });
    if (!errors_.deadlock || !several || WaitsForResources()) return {};
    for (auto check :
         {&PostMortem::MissingSignals, &PostMortem::UnseenPhase, &PostMortem::NoSignal}) {
      if (Cause cause = (this->*check)()) return cause;
    }
    return {};
  }

 private:
  template <class Predicate>
  const Step* Any(Predicate predicate) const {
    const auto step = std::ranges::find_if(steps_, predicate);
    return step == steps_.end() ? nullptr : &*step;
  }

  bool Signals(const WarpRef& who, uint64_t barrier) const {
    return Any([&](const Step& s) { return s.barrier == barrier && !s.waits() && s.By(who); });
  }

  bool WaitsOn(const WarpRef& who, uint64_t barrier) const {
    return Any([&](const Step& s) { return s.barrier == barrier && s.waits() && s.By(who); });
  }

  // By phase and then by barrier, so that the earliest fault comes first.
  std::map<std::pair<uint32_t, uint64_t>, PhaseSignals> SignalsByPhase(
      uint32_t BarrierStep::* phase) const {
    std::map<std::pair<uint32_t, uint64_t>, PhaseSignals> by_phase;
    for (const Step& step : steps_) {
      if (step.has_whole_phase && !step.waits())
        by_phase[{step.*phase, step.barrier}].push_back(&step);
    }
    return by_phase;
  }

  static Cause WrongBytes(const PhaseSignals& signals, uint32_t phase) {
    const Step* expect = signals.First(kExpect);
    Fields fields{
        {"phase", phase}, {"expected", signals.Sum(kExpect)}, {"bytes", signals.Sum(kBytes)}};
    if (signals.First(kBytes)) fields.emplace_back("sources", signals.ByLine(kBytes));
    return At(expect ? *expect : *signals.First(kArrive), "cause/bytes", std::move(fields));
  }

  static Cause WrongCount(const PhaseSignals& signals, uint32_t phase) {
    return At(*signals.First(kArrive), "cause/count",
              {{"phase", phase},
               {"count", signals[0]->count},
               {"arrivals", signals.Sum(kArrive)},
               {"sources", signals.ByLine(kArrive)}});
  }

  // A thread's signal for a second round in one phase, after which the phase's sums mean nothing.
  const Step* SecondRound(const PhaseSignals& signals) const {
    for (const Step* first : signals) {
      for (const Step* second : signals) {
        if (!SameSourceLine(*first->inst, *second->inst) || first->kind != second->kind ||
            !second->By(first->who()) || first->time >= second->time) {
          continue;
        }
        if (first->kind == kArrive && first->lanes & second->lanes) return second;
        const auto between = [&](const Step& s) {
          return s.kind == kPassed && s.By(first->who()) && first->time < s.time &&
                 s.time <= second->time;
        };
        if (Any(between)) return second;
      }
    }
    return nullptr;
  }

  // More arrivals or bytes belong to a phase than it expects.
  Cause ExtraSignals() const {
    for (const auto& [key, signals] : SignalsByPhase(&BarrierStep::ordered_phase)) {
      const uint64_t arrivals = signals.Sum(kArrive), count = signals[0]->count;
      const bool extra_bytes = arrivals == count && signals.Sum(kBytes) > signals.Sum(kExpect);
      const auto awaits = [barrier = key.second](const Step& s) {
        return s.waits() && s.barrier == barrier;
      };
      if ((arrivals <= count && !extra_bytes) || !Any(awaits) || SecondRound(signals)) continue;
      return extra_bytes ? WrongBytes(signals, key.first) : WrongCount(signals, key.first);
    }
    return {};
  }

  // A wait of that warp has passed twice on one phase.
  Cause RepeatedWaitOf(const WarpRef& who) const {
    std::map<std::tuple<int, const char*, uint64_t, uint32_t>, const Step*> passed;
    for (const Step& step : steps_) {
      if (step.kind != kPassed || !step.By(who)) continue;
      // Unrolling makes copies of a line, and a line may also look before it waits.
      const Origin& origin = *step.inst->origin;
      const Step*& first = passed[{origin.line ? origin.line : origin.ptx_line, origin.file.data(),
                                   step.barrier, step.phase}];
      if (first && first->lanes & step.lanes && first->time < step.time)
        return At(step, "cause/repeated-wait");
      first = &step;
    }
    return {};
  }

  Cause RepeatedWait() const {
    for (const WarpRef& who : failing_warps_) {
      if (Cause cause = RepeatedWaitOf(who)) return cause;
    }
    return {};
  }

  // A consumer has passed a barrier before its first phase: one that counts the bytes of another
  // warp's copies, or one that the writer of a race signals.
  Cause WaitOnNewBarrier() const {
    const Step* before_bytes = Any([&](const Step& s) {
      const auto expects = [&](const Step& other) {
        return other.kind == kExpect && other.barrier == s.barrier;
      };
      return s.kind == kPassed && s.phase == 0 && Any(expects) && !Signals(s.who(), s.barrier);
    });
    if (before_bytes) return At(*before_bytes, "cause/fresh-wait");
    for (size_t i = 0; errors_.race && i < 2; ++i) {
      const WarpRef &reader = failing_warps_[i], &writer = failing_warps_[1 - i];
      const Step* wait = Any([&](const Step& s) {
        if (s.kind != kPassed || s.phase != 0 || !s.By(reader) || s.time > reader.time)
          return false;
        const auto supersedes = [&](const Step& later) {
          return later.kind == kPassed && later.By(reader) && later.barrier == s.barrier &&
                 later.phase > 0 && later.time <= reader.time;
        };
        return Signals(writer, s.barrier) && !Any(supersedes);
      });
      if (reader.reads && wait) return At(*wait, "cause/fresh-wait");
    }
    return {};
  }

  // A warp of a race signals a barrier on which no thread waits.
  Cause MissingWait() const {
    if (!errors_.race) return {};
    const Step* signal = Any([&](const Step& s) {
      const auto awaits = [&](const Step& other) {
        return other.waits() && other.barrier == s.barrier;
      };
      return s.kind == kArrive && (s.By(failing_warps_[0]) || s.By(failing_warps_[1])) &&
             !Any(awaits);
    });
    return signal ? At(*signal, "cause/missing-wait") : Cause{};
  }

  // One warp of a race has let the other go on before its own access was complete, or before it
  // began.
  Cause EarlySignal() const {
    if (!errors_.race) return {};
    for (const bool after_access : {true, false}) {
      for (size_t i = 0; i < 2; ++i) {
        const WarpRef &own = failing_warps_[i], &other = failing_warps_[1 - i];
        const Step* signal = after_access ? FirstSignalAfter(own, other) : SignalBefore(own, other);
        const Step* wait = Any([&](const Step& s) {
          return signal && s.kind == kPassed && s.By(other) && s.barrier == signal->barrier &&
                 s.phase > signal->phase && (!after_access || s.time <= other.time);
        });
        if (!wait) continue;
        return At(*signal, after_access ? "cause/early-signal" : "cause/late-access",
                  {{"wait", Where(*wait->inst)}});
      }
    }
    return {};
  }

  // An arrival that hands something to `other`. One that expects bytes leaves that to its copies.
  bool HandsOver(const Step& step, const WarpRef& other) const {
    const auto brings_bytes = [&](const Step& s) {
      return s.barrier == step.barrier && s.kind == kExpect;
    };
    return step.kind == kArrive && WaitsOn(other, step.barrier) && !Any(brings_bytes);
  }

  // The first arrival since the access of `own` that a wait before the access of `other` has seen.
  const Step* FirstSignalAfter(const WarpRef& own, const WarpRef& other) const {
    const Step* first = nullptr;
    for (const Step& step : steps_) {
      const bool by_group = own.wgmma && step.block == own.block && step.warp / 4 == own.warp / 4;
      if (!(step.By(own) || by_group) || step.time < own.time || step.kind != kArrive) continue;
      const auto sees = [&](const Step& s) {
        return s.kind == kPassed && s.By(other) && s.barrier == step.barrier &&
               s.phase > step.phase && s.time <= other.time;
      };
      if ((!first || step.time < first->time) && Any(sees) && HandsOver(step, other)) first = &step;
    }
    return first;
  }

  // The last arrival before the access of `own`, unless `own` has since waited for `other`.
  const Step* SignalBefore(const WarpRef& own, const WarpRef& other) const {
    const Step* last = nullptr;
    for (const Step& step : steps_) {
      if (!step.By(own) || step.time >= own.time || (last && step.time < last->time)) continue;
      if (HandsOver(step, other)) last = &step;
    }
    const auto acquires = [&](const Step& s) {
      return s.kind == kPassed && s.By(own) && last->time < s.time && s.time <= own.time &&
             Signals(other, s.barrier);
    };
    return last && !Any(acquires) ? last : nullptr;
  }

  // A thread has come round to a phase that is still open, and some barriers have had no wait.
  Cause UnusedBarriers() const {
    if (!errors_.phase_error || truncated_) return {};
    const WarpRef& who = *errors_.phase_error;
    if (Any([&](const Step& s) { return s.waits() && s.By(who); })) return {};
    const Step* signal = Any([&](const Step& s) { return s.kind == kArrive && s.By(who); });
    if (!signal) return {};
    std::string names;
    std::set<std::string> arrays;
    for (const auto& [address, state] : world_.Of(*signal->owner).mbarriers) {
      const std::string name = DescribeShared(*signal->owner, address);
      if (state.used || Signals(who, state.id) || arrays.size() == kMostBarriersNamed) continue;
      if (arrays.insert(name.substr(0, std::min(name.find('['), name.find(" + ")))).second)
        names += Str(names.empty() ? "" : " or ", name);
    }
    return names.empty() ? Cause{} : At(*signal, "cause/runs-ahead", {{"unused", names}});
  }

  // The run stopped before a phase had its surplus: the failing warp's last wait passed without the
  // arrivals of some warps that are on their way to the same instruction.
  Cause LowCount() const {
    const Step* wait = nullptr;
    for (const Step& step : steps_) {
      if (errors_.stopped && errors_.phase_error && step.kind == kPassed &&
          step.By(*errors_.phase_error))
        wait = &step;
    }
    if (!wait || wait->phase == 0) return {};
    const PhaseSignals signals =
        SignalsByPhase(&BarrierStep::phase)[{wait->phase - 1, wait->barrier}];
    const Step* arrival = signals.First(kArrive);
    if (!arrival || signals.First(kExpect)) return {};
    if (const Step* early = SecondRound(signals)) return RepeatedWaitOf(early->who());
    const bool remote = Any([&](const Step& s) {
      return SameSourceLine(*s.inst, *arrival->inst) && s.block != &*world_.Of(*s.owner).block;
    });
    const auto is_late = [&](Warp& warp, const WarpRef& who, const Path& path) {
      return (remote || &warp.cta == wait->owner) && !Signals(who, wait->barrier) &&
             CanReach(warp, path, signals);
    };
    if (!AnyPath(is_late)) return {};
    return At(*arrival, "cause/low-count", {{"phase", arrival->phase}, {"count", arrival->count}});
  }

  template <class Predicate>
  bool AnyPath(Predicate predicate) const {
    for (const auto& cta : errors_.cluster->ctas) {
      for (const auto& warp : cta->warps) {
        const WarpRef who{&*world_.Of(*cta).block, warp->index};
        for (const Path& path : warp->paths()) {
          if (predicate(*warp, who, path)) return true;
        }
      }
    }
    return false;
  }

  // The deadlock's own message leads with such a wait.
  bool WaitsForResources() const {
    return AnyPath(
        [](Warp&, const WarpRef&, const Path& path) { return WaitsForResource(path.at->traits); });
  }

  // Whether `step` is a wait that still fails.
  bool IsStuck(const Step& step) const {
    const auto state = world_.Of(*step.owner).mbarriers.find(step.address);
    return step.kind == kFailed && state != world_.Of(*step.owner).mbarriers.end() &&
           state->second.id == step.barrier && state->second.phase == step.phase;
  }

  // An awaited phase lacks arrivals or bytes, and no thread is left that could bring them.
  Cause MissingSignals() const {
    for (const auto& [key, signals] : SignalsByPhase(&BarrierStep::phase)) {
      const auto awaits = [&, &key = key](const Step& s) {
        return std::pair(s.phase, s.barrier) == key && IsStuck(s);
      };
      const auto could_signal = [&, &signals = signals](Warp& warp, const WarpRef& who,
                                                        const Path& path) {
        // The stuck warps will never come to a barrier of the whole CTA.
        const auto blocks = [&](const Inst& inst) { return JoinsWholeCta(warp, inst); };
        return std::ranges::none_of(signals, [&](const Step* s) { return s->By(who); }) &&
               !blocks(*path.at) && CanReach(warp, path, signals, blocks);
      };
      if (!signals.First(kArrive) || !Any(awaits) || AnyPath(could_signal)) continue;
      return signals.Sum(kArrive) < signals[0]->count ? WrongCount(signals, key.first)
                                                      : WrongBytes(signals, key.first);
    }
    return {};
  }

  // A warp waits for the next phase, and has not seen the last one complete.
  Cause UnseenPhase() const {
    const Step* wait = Any([&](const Step& s) {
      const auto saw = [&](const Step& other) {
        return other.kind == kPassed && other.barrier == s.barrier && other.phase == s.phase;
      };
      return s.phase > 0 && s.has_whole_phase && IsStuck(s) &&
             !Any([&](const Step& other) { return other.By(s.who()) && saw(other); });
    });
    if (!wait) return {};
    // If both sides have begun with parity 1, the consumer is the one at fault.
    const Step* arrival =
        Any([&](const Step& s) { return s.kind == kArrive && s.barrier == wait->barrier; });
    const bool filled = Any([&](const Step& s) { return s.by_work && s.barrier == wait->barrier; });
    const Step* fresh = Any([&](const Step& s) {
      return arrival && s.kind == kPassed && s.phase == 0 && s.By(arrival->who());
    });
    if (fresh && wait->phase == 1 && (!filled || LeadsTo(*wait, AsyncKind::kMBarrier)))
      return At(*fresh, "cause/fresh-wait");
    return At(*wait, "cause/unseen-phase", {{"phase", wait->phase - 1}});
  }

  // Whether the warp of `wait` can go on to the asynchronous work of `kind`, with no other before
  // it.
  bool LeadsTo(const Step& wait, AsyncKind kind, const InstTest& blocks = Never) const {
    Warp& warp = *wait.owner->warps[wait.warp];
    const auto starts = [&](const Inst& inst) { return inst.traits.async == kind; };
    return Reaches(warp, wait.lanes, warp.PcOf(*wait.inst), starts, [&](const Inst& inst) {
      return inst.traits.async != AsyncKind::kNone || JoinsWholeCta(warp, inst) || blocks(inst);
    });
  }

  // Whether `wait` is the first of two before an MMA, and so for the accumulator, while operands
  // have come that nothing has waited for.
  bool AwaitsAccumulator(const Step& wait) const {
    const auto is_unawaited = [&](const Step& s) {
      return s.kind == kBytes &&
             !Any([&](const Step& other) { return other.waits() && other.barrier == s.barrier; });
    };
    const auto waits_again = [&](const Inst& inst) {
      return inst.traits.role == Role::kMBarrier && inst.traits.polls &&
             !SameSourceLine(inst, *wait.inst);
    };
    return Any(is_unawaited) && LeadsTo(wait, AsyncKind::kTensor) &&
           !LeadsTo(wait, AsyncKind::kTensor, waits_again);
  }

  // Nothing has ever signalled an awaited barrier.
  Cause NoSignal() const {
    if (truncated_) return {};
    const bool begun = Any([](const Step& s) { return !s.waits(); });
    std::set<const Inst*> waits;
    std::string others;
    const Step* first = nullptr;
    for (const Step& step : steps_) {
      const auto signals = [&](const Step& s) { return !s.waits() && s.barrier == step.barrier; };
      if (!IsStuck(step) || Any(signals) || !waits.insert(step.inst).second) continue;
      if (begun ? AwaitsAccumulator(step) : LeadsTo(step, AsyncKind::kMBarrier))
        return At(step, "cause/first-wait");
      if (first && step.address != first->address) {
        others += Str(others.empty() ? "" : " or ", DescribeShared(*step.owner, step.address),
                      " (awaited at ", Where(*step.inst), ")");
      }
      if (!first) first = &step;
    }
    if (!first || !begun) return {};
    return At(*first, "cause/no-signal", others.empty() ? Fields{} : Fields{{"others", others}});
  }

  World& world_;
  const FirstErrors& errors_;
  std::vector<Step> steps_;
  std::vector<WarpRef> failing_warps_;  // Those of the race come first.
  bool truncated_ = false;
};

}  // namespace

std::optional<Finding> FindCause(World& world, const FirstErrors& errors) {
  return PostMortem(world, errors).Find();
}

}  // namespace sim::race
