#include "machine/poll_test.h"

#include <algorithm>

#include "machine/backlog.h"
#include "machine/machine.h"

namespace sim {
namespace {

constexpr size_t kMaxOperands = 16, kLargestLoad = 32;

uint64_t Element(const Inst& inst, const uint8_t* bytes, uint32_t index) {
  uint64_t value = 0;
  std::memcpy(&value, bytes + index * Bytes(inst.type), Bytes(inst.type));
  return value;
}

// The others combine several locations, or have results that are not what memory held.
bool ReturnsWhatItReads(const Inst& inst) {
  const Role role = inst.traits.role;
  return role == Role::kLoad || role == Role::kMBarrier || inst.traits.update != UpdateOp::kOther;
}

// Whether `a` stands to `b`, both of the integer `type`, in one of `outcomes`.
bool Compares(Type type, uint8_t outcomes, uint64_t a, uint64_t b) {
  const unsigned bits = Bits(type);
  const uint64_t bias = IsSigned(type) ? uint64_t{1} << (bits - 1) : 0;
  a = (a & LowBits(bits)) ^ bias;
  b = (b & LowBits(bits)) ^ bias;
  return outcomes & (a < b ? kLess : a == b ? kEqual : kGreater);
}

// "3", "3 or more" or "any other value": the values above `seen`, cyclically, that pass.
std::string DescribePassing(uint64_t seen, unsigned bits, std::vector<uint64_t> candidates,
                            const std::function<bool(uint64_t)>& passes) {
  const uint64_t all = LowBits(bits);
  auto passes_at = [&](uint64_t distance) { return passes((seen + distance) & all); };
  if (passes_at(0)) return "";
  if (passes_at(1) && passes_at(all) && passes_at(2)) return "any other value";
  for (size_t i = 0, given = candidates.size(); i < given; ++i) {
    const uint64_t value = candidates[i];
    candidates.insert(candidates.end(), {-value, value << bits / 2, value + 1, value - 1});
  }
  for (unsigned bit = 0; bit < bits; ++bit) candidates.push_back(seen + (uint64_t{1} << bit));
  uint64_t low = 0, high = 0;  // Distances from `seen` that fail and that pass.
  for (uint64_t candidate : candidates) {
    const uint64_t distance = (candidate - seen) & all;
    if ((!high || distance < high) && passes_at(distance)) high = distance;
  }
  if (!high) return "";
  while (high - low > 1) {
    const uint64_t middle = low + (high - low) / 2;
    (passes_at(middle) ? high : low) = middle;
  }
  const uint64_t first = (seen + high) & all, half = uint64_t{1} << bits / 2;
  if (!passes_at(high + 1)) return DescribeValue(first);
  if (first % half == 0 && passes_at(high + half - 1) && !passes_at(high + half)) {
    return Str(DescribeValue(first / half), " in its upper ", bits / 2, " bits");
  }
  return Str(DescribeValue(first), " or more");
}

}  // namespace

std::shared_ptr<const PollTest> PollTest::Next(const PollTest* last, const Warp& warp, int lane,
                                               const Inst& inst) {
  if (last && last->index_ + 1 < last->await_->polls.size() &&
      last->await_->polls[last->index_ + 1].inst == &inst) {
    auto test = std::make_shared<PollTest>(*last);
    ++test->index_;
    return test;
  }
  const Await* await = FindAwait(*warp.cta.launch.kernel, inst);
  return await ? First(*await, warp, lane) : nullptr;
}

std::shared_ptr<const PollTest> PollTest::First(const Await& await, const Warp& warp, int lane) {
  const Inst& inst = *await.polls[0].inst;
  if (!ReturnsWhatItReads(inst)) return nullptr;
  auto test = std::make_shared<PollTest>();
  test->kernel_ = &*warp.cta.launch.kernel;
  test->await_ = &await;
  for (size_t i = 0; i < await.entries.size(); ++i)
    test->entries_.push_back(test->ReadEntry(i, warp, lane));
  if (inst.traits.role == Role::kAtomic) {
    test->operand_ = warp.Get(inst.ops[2], lane);
    test->changes_nothing_ = ChangesNothing(warp, lane, inst);
  }
  return test;
}

bool PollTest::IsAlsoFor(const Agent& agent) const {
  if (&agent.inst != &inst() || agent.inst.traits.role == Role::kAtomic) return false;
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (entries_[i] != ReadEntry(i, agent.warp, agent.lane)) return false;
  }
  return true;
}

uint64_t PollTest::ReadEntry(size_t index, const Warp& warp, int lane) const {
  const Operand& op = EntryRegister(index);
  AwaitRegister(warp, op);
  return op.bits == 1 ? warp.Pred(op) >> lane & 1 : warp.Get(op, lane);
}

const Operand& PollTest::EntryRegister(size_t index) const {
  return kernel_->registers[kernel_->polling->terms[await_->entries[index]].op.reg].operand;
}

bool PollTest::AcquiresMidway() const {
  return std::any_of(await_->polls.begin(), await_->polls.end() - 1,
                     [](const Await::Poll& poll) { return poll.inst->order.sem == Sem::kAcquire; });
}

uint64_t PollTest::Evaluate(Warp& any_warp, uint32_t id, const uint8_t* bytes) const {
  const Term& term = kernel_->polling->terms[id];
  uint64_t args[kMaxOperands];
  for (size_t i = 0; i < term.args.size(); ++i) {
    const bool repeats = i && term.args[i] == term.args[i - 1];
    args[i] = repeats ? args[i - 1] : Evaluate(any_warp, term.args[i], bytes);
  }
  switch (term.kind) {
    case Term::kEntry:
      return entries_[std::ranges::find(await_->entries, id) - await_->entries.begin()];
    case Term::kConstant:
      return term.value;
    case Term::kLoaded: {
      const Inst& poll = inst();
      if (poll.traits.role == Role::kMBarrier) return *bytes;
      const uint64_t value = Element(poll, bytes, term.index);
      return (IsSigned(poll.type) ? SignExtend(value, Bits(poll.type)) : value) &
             LowBits(poll.ops[term.index].bits);
    }
    case Term::kResult:
      any_warp.Compute(*kernel_, *term.inst, args);
      return args[term.index];
    case Term::kCompare:
      return Compares(term.type, term.value, args[0], args[1]);
    case Term::kLogic:
      break;
  }
  return term.value >> (2 * args[0] + args[1]) & 1;
}

bool PollTest::Passes(Warp& any_warp, const uint8_t* bytes, uint32_t results) const {
  return std::ranges::all_of(await_->polls[index_].conditions, [&](Await::Condition condition) {
    return kernel_->polling->terms[condition.term].results & ~results ||
           bool(Evaluate(any_warp, condition.term, bytes)) == condition.holds;
  });
}

bool PollTest::PassesOrWrites(Warp& any_warp, const uint8_t* bytes) const {
  if (Passes(any_warp, bytes)) return true;
  const Inst& poll = inst();
  if (poll.traits.role != Role::kAtomic || changes_nothing_) return false;
  const uint64_t value = Element(poll, bytes, 0);
  switch (poll.traits.update) {
    case UpdateOp::kCompareAndSwap:
      return value == operand_;
    case UpdateOp::kExchange:
      return value != operand_;
    case UpdateOp::kMin:
      return Compares(poll.type, kLess, operand_, value);
    case UpdateOp::kMax:
      return Compares(poll.type, kGreater, operand_, value);
    case UpdateOp::kAnd:
      return value & ~operand_;
    case UpdateOp::kOr:
      return operand_ & ~value;
    case UpdateOp::kIncrement:
      return value || operand_;
    default:
      return operand_;
  }
}

std::optional<ValueRange> PollTest::FailingAround(Warp& any_warp, const uint8_t* bytes) const {
  const Inst& poll = inst();
  const Terms& terms = kernel_->polling->terms;
  const bool swaps = poll.traits.role == Role::kAtomic && !changes_nothing_;
  if (swaps && poll.traits.update != UpdateOp::kCompareAndSwap) return {};
  if (std::ranges::count_if(poll.ops, &Operand::written) != 1) return {};
  for (const Await::Condition& condition : await_->polls[index_].conditions) {
    const Term& test = terms[condition.term];
    if (test.kind != Term::kCompare || Bits(test.type) != Bits(poll.type)) continue;
    const int loaded = terms[test.args[1]].kind == Term::kLoaded;
    if (terms[test.args[loaded]].kind != Term::kLoaded || terms[test.args[!loaded]].polls) continue;
    if (bool(Evaluate(any_warp, condition.term, bytes)) == condition.holds) continue;
    // The outcome changes only at the other operand, and where the type's values wrap round.
    const unsigned bits = Bits(poll.type);
    const uint64_t all = LowBits(bits), value = Element(poll, bytes, 0);
    const uint64_t fixed = Evaluate(any_warp, test.args[!loaded], nullptr) & all;
    const uint64_t least = IsSigned(test.type) ? uint64_t{1} << (bits - 1) : 0;
    uint64_t low = value < least ? 0 : least, high = value < least ? least - 1 : all;
    for (const uint64_t bound : {fixed, swaps ? operand_ & all : fixed}) {
      if (bound == value) return {};
      if (bound < value) low = std::max(low, bound + 1);
      if (bound > value) high = std::min(high, bound - 1);
    }
    return ValueRange{low, high - low};
  }
  return {};
}

void PollTest::CollectFixed(Warp& any_warp, uint32_t id, std::vector<uint64_t>& values) const {
  const Term& term = kernel_->polling->terms[id];
  if (!term.polls) return values.push_back(Evaluate(any_warp, id, nullptr));
  for (uint32_t arg : term.args) CollectFixed(any_warp, arg, values);
}

std::string PollTest::DescribeAwaited(Warp& any_warp, const uint8_t* bytes, uint32_t result) const {
  std::vector<uint64_t> fixed;
  for (const Await::Condition& condition : await_->polls[index_].conditions) {
    CollectFixed(any_warp, condition.term, fixed);
  }
  const unsigned size = Bytes(inst().type);
  return DescribePassing(Element(inst(), bytes, result), 8 * size, fixed, [&](uint64_t value) {
    uint8_t tried[kLargestLoad] = {};
    std::memcpy(tried + result * size, &value, size);
    return Passes(any_warp, tried, 1 << result);
  });
}

bool ChangesNothing(const Warp& warp, int lane, const Inst& inst) {
  if (inst.traits.update == UpdateOp::kOther || Bits(inst.type) > 64) return false;
  const uint64_t all = LowBits(Bits(inst.type)), operand = warp.Get(inst.ops[2], lane) & all;
  switch (inst.traits.update) {
    case UpdateOp::kCompareAndSwap:
      return operand == (warp.Get(inst.ops[3], lane) & all);
    case UpdateOp::kAnd:
      return operand == all;
    case UpdateOp::kIntegerAdd:
    case UpdateOp::kOr:
    case UpdateOp::kXor:
      return operand == 0;
    default:
      return false;
  }
}

std::string DescribeValue(uint64_t value) { return value >> 20 ? Str(Hex{value}) : Str(value); }

}  // namespace sim
