#include "machine/warp_access.h"

#include <algorithm>
#include <new>

#include "base/simd.h"
#include "machine/machine.h"

namespace sim {
namespace {

constexpr int64_t kMaxOffset = 1 << 29;  // So that offsets and their differences fit 32 bits.

// The offsets from `ref` at which `size` bytes lie in the same memory.
struct Bounds {
  int32_t low, high;
};

Bounds BoundsAround(const Agent& agent, const Ref& ref, uint64_t address, uint32_t size) {
  const Warp& warp = agent.warp;
  int64_t before = ref.address, extent;
  if (ref.space == Space::kGlobal) {
    const Allocation& buffer = *warp.machine.memory.Find(address);
    before = address - buffer.address;
    extent = buffer.size;
  } else if (ref.space == Space::kShared) {
    if (ref.address < kSharedStart) return {0, 0};
    before -= kSharedStart;
    extent = ref.cta->shared.size() - kSharedStart;
  } else {
    extent = ref.space == Space::kLocal ? warp.local_bytes() : warp.cta.launch.params.size();
  }
  return {int32_t(-std::min(before, kMaxOffset)),
          int32_t(std::min(extent - before - size, kMaxOffset))};
}

// Fills in the offsets. Returns the lanes that are aligned and within `bounds`.
template <class Word>
Mask FindOffsets(const Word* __restrict addresses, int first, Bounds bounds, uint32_t align,
                 int32_t* __restrict offsets) {
  const Word origin = addresses[first] + Word(int64_t{bounds.low});
  const uint32_t extent = bounds.high - bounds.low;
  return LanesWhere([&](int lane) {
    const uint64_t distance = Word(addresses[lane] - origin);
    const uint32_t low = distance, high = distance >> 32, offset = low + bounds.low;
    offsets[lane] = offset;
    return (low <= extent) & !(high | (offset & (align - 1)));
  });
}

// The lanes whose address exceeds that of the lane before by `a`, and those where it does by `b`.
template <class Word>
std::pair<Mask, Mask> FindNeighbours(const Word* addresses, uint32_t a, uint32_t b) {
  using Words = Vectors<32>::Words;
  using Row [[gnu::vector_size(8 * sizeof(Word)), gnu::aligned(4), gnu::may_alias]] = Word;
  Words by_a = {}, by_b = {};
#pragma GCC unroll 4
  for (int first : {1, 8, 16, 24}) {
    const Row wide = *reinterpret_cast<const Row*>(addresses + first) -
                     *reinterpret_cast<const Row*>(addresses + first - 1);
    const Words steps = __builtin_convertvector(wide, Words);
    const Words bits = *reinterpret_cast<const Words*>(&kLaneBits[first]);
    by_a |= bits & Words(steps == a);
    by_b |= bits & Words(steps == b);
  }
  // One reduction serves both masks.
  const auto halves = [](const Words& words) {
    return reinterpret_cast<const Quad*>(&words)[0] | reinterpret_cast<const Quad*>(&words)[1];
  };
  const Quad x = halves(by_a), y = halves(by_b);
  const Quad pairs = Pick<0, 4, 1, 5>(x, y) | Pick<2, 6, 3, 7>(x, y);
  const Quad both = pairs | Pick<2, 3, 0, 1>(pairs, pairs);
  return {both[0], both[1]};
}

Mask Below(Mask lanes) { return (lanes & -lanes) - 1; }

// The lanes before the first whose offset an earlier one has.
Mask DistinctPrefix(const int32_t* offsets, Mask lanes) {
  int32_t twice[2 * kWarpSize], equal[kWarpSize] = {};
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const int32_t offset = offsets[lane], unique = INT32_MIN + lane;
    twice[lane] = twice[kWarpSize + lane] = lanes & kLaneBits[lane] ? offset : unique;
  }
  int32_t any = 0;
#pragma GCC unroll 1
  for (int turn = 1; turn <= kWarpSize / 2; ++turn) {
    for (int lane = 0; lane < kWarpSize; ++lane)
      equal[lane] |= -(twice[lane] == twice[lane + turn]);
  }
  for (int32_t each : equal) any |= each;
  for (int lane : Lanes(any ? lanes : 0)) {
    if (std::count(twice, twice + lane, twice[lane])) return lanes & (Bit(lane) - 1);
  }
  return lanes;
}

void Complete(Warp& warp, const Operand& address, Bounds bounds, uint32_t size, uint32_t align,
              uint32_t lane_pitch, bool distinct, Spread& spread) {
  const int first = FirstLane(spread.lanes);
  int32_t* offsets = spread.offsets;
  const auto survey = [&](const auto* addresses) {
    return std::pair(FindOffsets(addresses, first, bounds, align, offsets),
                     FindNeighbours(addresses, size - lane_pitch, -lane_pitch));
  };
  const auto [fits, neighbours] =
      address.bits > 32 ? survey(warp.U64(address)) : survey(warp.U32(address));
  const auto [adjacent, repeated] = neighbours;
  Mask lanes = spread.lanes & Below(spread.lanes & ~fits);
  for (int lane = first; lane_pitch && lane < kWarpSize; ++lane) {
    offsets[lane] += (lane - first) * lane_pitch;
  }
  if (distinct) lanes &= Below(lanes & lanes << 1 & repeated);
  if (distinct && (lanes & ~(lanes << 1 & adjacent)) != Bit(first)) {
    lanes = DistinctPrefix(offsets, lanes);
  }
  spread.lanes = lanes;
  spread.adjacent = lanes & lanes << 1 & adjacent;
  spread.repeated = lanes & lanes << 1 & repeated;
}

// Calls `move(offset in memory, offset in the rows, size)` for all of the lanes' bytes.
template <class Move>
void ForEachPart(const Spread& spread, uint32_t size, Move move) {
  const int first = FirstLane(spread.lanes);
  if ((spread.lanes ^ spread.adjacent) == Bit(first)) {
    return move(0, first * size, (std::bit_width(spread.lanes) - first) * size);
  }
  const auto each = [&](auto fixed) {
    if (spread.lanes == kAllLanes) {
#pragma GCC unroll 8
      for (int lane = 0; lane < kWarpSize; ++lane) move(spread.offsets[lane], lane * fixed, fixed);
      return;
    }
    for (int lane : Lanes(spread.lanes)) move(spread.offsets[lane], lane * fixed, fixed);
  };
  switch (size) {
      // clang-format off
    case 1:  return each(std::integral_constant<size_t, 1>{});
    case 2:  return each(std::integral_constant<size_t, 2>{});
    case 4:  return each(std::integral_constant<size_t, 4>{});
    case 8:  return each(std::integral_constant<size_t, 8>{});
    case 16: return each(std::integral_constant<size_t, 16>{});
    default: return each(size);
      // clang-format on
  }
}

const Spread* IfSeveral(const Spread& spread) {
  return IsOneLane(spread.lanes) ? nullptr : &spread;
}

}  // namespace

void ResolveLanes(const Agent& first, Mask lanes, Space space, const Operand& address,
                  uint32_t size, uint32_t align, AccessKind kind, WarpRef& found) {
  Warp& warp = first.warp;
  const uint64_t start = warp.Address(address, first.lane);
  new (&found.ref) Ref(Resolve(first, space, start, size, align));  // A copy would stall.
  Spread& spread = found.spread;
  spread.lanes = Bit(first.lane);
  spread.adjacent = spread.repeated = spread.offsets[first.lane] = 0;
  if (lanes == spread.lanes || first.inst.order.sem != Sem::kWeak) return;
  spread.lanes = lanes;
  const uint32_t lane_pitch = found.ref.space == Space::kLocal ? warp.local_bytes() : 0;
  Vectorized<Complete>()(warp, address, BoundsAround(first, found.ref, start, size), size, align,
                         lane_pitch, kind != AccessKind::kRead, spread);
}

void Read(const Agent& first, const WarpRef& from, void* rows, uint32_t size, Order order) {
  const uint8_t* memory = detail::Access(first, from.ref, size, AccessKind::kRead, order, nullptr,
                                         IfSeveral(from.spread));
  ForEachPart(from.spread, size, [=](int32_t offset, size_t row, size_t bytes) {
    std::memcpy(static_cast<uint8_t*>(rows) + row, memory + offset, bytes);
  });
}

void Write(const Agent& first, const WarpRef& to, const void* rows, uint32_t size, Order order) {
  const auto* values = static_cast<const uint8_t*>(rows);
  uint8_t* memory = detail::Access(first, to.ref, size, AccessKind::kWrite, order,
                                   values + first.lane * size, IfSeveral(to.spread));
  ForEachPart(to.spread, size, [=](int32_t offset, size_t row, size_t bytes) {
    std::memcpy(memory + offset, values + row, bytes);
  });
}

void ReadLanes(Warp& warp, const Inst& inst, Mask lanes, const Operand& address, void* rows,
               uint32_t size) {
  for (WarpRef from; lanes; lanes &= ~from.spread.lanes) {
    const Agent first{warp, FirstLane(lanes), inst};
    ResolveLanes(first, lanes, inst.space, address, size, size, AccessKind::kRead, from);
    Read(first, from, rows, size, inst.order);
  }
}

void WriteLanes(Warp& warp, const Inst& inst, Mask lanes, const Operand& address, const void* rows,
                uint32_t size) {
  for (WarpRef to; lanes; lanes &= ~to.spread.lanes) {
    const Agent first{warp, FirstLane(lanes), inst};
    ResolveLanes(first, lanes, inst.space, address, size, size, AccessKind::kWrite, to);
    Write(first, to, rows, size, inst.order);
  }
}

}  // namespace sim
