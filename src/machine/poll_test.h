// What a polling loop waits for, as a test that can be put to any value at any later time.
#pragma once

#include <functional>
#include <optional>

#include "machine/warp.h"
#include "program/polling/loops.h"

namespace sim {

// One thread's poll, within an `Await`. `any_warp` only evaluates instructions.
class PollTest {
 public:
  const Inst& inst() const { return *await_->polls[index_].inst; }
  bool value_unused() const { return await_->polls[index_].value_unused; }
  bool blocks() const { return await_->blocks; }
  // Whether an attempt succeeds once each of its polls passes.
  bool exact() const { return await_->exact; }
  // Whether one poll of an attempt can be ordered by another, as it is not when the attempt fails.
  bool AcquiresMidway() const;
  // Whether the attempt may succeed if the poll reads `bytes`. An mbarrier test reads a bool.
  bool Passes(Warp& any_warp, const uint8_t* bytes, uint32_t results = ~0u) const;
  // Also true where the attempt would fail, but its atomic would change the value.
  bool PassesOrWrites(Warp& any_warp, const uint8_t* bytes) const;
  // For `bytes` on which `PassesOrWrites` is false: a range of values around them on which it is
  // false too. Empty unless the attempt fails by a plain comparison of what it reads.
  std::optional<ValueRange> FailingAround(Warp& any_warp, const uint8_t* bytes) const;
  // Such as "3 or more", for a poll that fails on `bytes`. Empty if no passing value is found.
  std::string DescribeAwaited(Warp& any_warp, const uint8_t* bytes, uint32_t result) const;

  // The values of the thread's registers that the test depends on, as the attempt began.
  const std::vector<uint64_t>& entries() const { return entries_; }
  const Operand& EntryRegister(size_t index) const;
  void SetEntry(size_t index, uint64_t value) { entries_[index] = value; }

  // Given the thread's test for its last poll, or null, the one for `inst`, which it runs next.
  static std::shared_ptr<const PollTest> Next(const PollTest* last, const Warp& warp, int lane,
                                              const Inst& inst);
  // The one for the first poll of an attempt. Null if that does not return what it reads.
  static std::shared_ptr<const PollTest> First(const Await& await, const Warp& warp, int lane);
  // Whether that thread is about to run the same poll, with the same test.
  bool IsAlsoFor(const Agent& agent) const;
  bool operator==(const PollTest&) const = default;

 private:
  uint64_t ReadEntry(size_t index, const Warp& warp, int lane) const;
  uint64_t Evaluate(Warp& any_warp, uint32_t term, const uint8_t* bytes) const;
  void CollectFixed(Warp& any_warp, uint32_t term, std::vector<uint64_t>& values) const;

  const Kernel* kernel_ = nullptr;
  const Await* await_ = nullptr;
  size_t index_ = 0;
  std::vector<uint64_t> entries_;
  uint64_t operand_ = 0;  // Of an atomic.
  bool changes_nothing_ = false;
};

// Whether the `atom` leaves any value as it is, as `atomicAdd(p, 0)` does.
bool ChangesNothing(const Warp& warp, int lane, const Inst& inst);

// Small numbers in decimal, and others in hexadecimal.
std::string DescribeValue(uint64_t value);

}  // namespace sim
