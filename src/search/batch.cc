#include "search/batch.h"

#include <algorithm>

#include "machine/warp.h"

namespace sim::search {
namespace {

constexpr size_t kMaxSums = 1 << 13;

}  // namespace

std::optional<Update> Update::Of(const Warp& warp, int lane, const Inst& inst) {
  if (inst.traits.update < UpdateOp::kIntegerAdd) return {};
  const auto address = std::ranges::find_if(inst.ops, &Operand::is_address);
  return Update{inst.traits.update, inst.type,
                warp.Get(address[1], lane) & LowBits(Bits(inst.type)), inst.order.scope,
                inst.traits.counts};
}

uint64_t Update::kind() const {
  const bool orders = op == UpdateOp::kMin || op == UpdateOp::kMax;
  const uint64_t detail =
      op == UpdateOp::kIncrement ? operand << 1 | counts : orders && IsSigned(type);
  return detail << 24 | static_cast<uint8_t>(scope) << 16 | Bytes(type) << 8 |
         static_cast<uint8_t>(op);
}

std::optional<std::vector<uint64_t>> Batch::Values(const Member* absent) const {
  std::map<uint64_t, uint32_t> counts;
  for (const Member& member : members) ++counts[member.operand];
  std::vector<uint64_t> values;
  if (counts.size() == 1) {  // Every order goes through the same values.
    for (const Member& member : members) values.push_back(member.read);
    return values;
  }
  if (update.op != UpdateOp::kIntegerAdd) return {};
  if (absent) --counts[absent->operand];
  values = {members[0].read};
  for (auto [addend, count] : counts) {
    const size_t known = values.size();
    if (known * (count + 1) > kMaxSums) return {};
    for (size_t i = 0; i < known * count; ++i) {
      values.push_back((values[i] + addend) & LowBits(Bits(update.type)));
    }
  }
  if (!absent) values.pop_back();
  return values;
}

std::optional<std::vector<uint64_t>> Batch::ValuesBetween() const {
  std::optional<std::vector<uint64_t>> values = Values(nullptr);
  if (values) values->erase(values->begin());
  return values;
}

std::optional<std::vector<uint64_t>> Batch::ValuesReadBy(const Member& member) const {
  return Values(&member);
}

std::optional<uint64_t> Batch::ReadIfSwapped(const Member& earlier, const Member& later) const {
  if (earlier.operand == later.operand) return later.read;
  if (update.op != UpdateOp::kIntegerAdd) return {};
  return (earlier.read + later.operand) & LowBits(Bits(update.type));
}

}  // namespace sim::search
