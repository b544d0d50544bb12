// What the lanes of a warp compute together: shfl, vote, match, redux, elect and activemask.
#include <array>
#include <map>

#include "isa/scalar/float_elements.h"
#include "machine/machine.h"
#include "program/shuffle.h"

namespace sim {
namespace {

using enum Type;

// The lanes that have met. They may have come through different instructions of the same form, each
// with its own operands: a result, a predicate result, any sources, and last the member mask.
struct Meeting {
  Warp& warp;
  const Inst& form;
  const Parties& parties;

  template <class Visit>
  void ForEach(Visit visit) const {
    for (const Party& party : parties) {
      for (int lane : Lanes(party.lanes)) visit(party.inst->ops.data(), lane);
    }
  }
  // Reads every lane's first source. Lanes that are absent hold poison.
  std::array<uint64_t, kWarpSize> Gather() const {
    std::array<uint64_t, kWarpSize> values;
    values.fill(~uint64_t{0});
    ForEach([&](const Operand* ops, int lane) { values[lane] = warp.Get(ops[2], lane); });
    return values;
  }
  void Broadcast(uint32_t value, Mask predicate) const {
    for (const Party& party : parties) {
      for (int lane : Lanes(party.lanes)) warp.Set(party.inst->ops[0], lane, value);
      warp.SetPred(party.inst->ops[1], party.lanes, predicate);
    }
  }
};

// Splits `lanes` by member mask, and runs `Compute` for each group once all its members are here.
template <void (*Compute)(const Meeting&)>
void Meet(Warp& warp, const Inst& inst, Mask lanes) {
  const uint32_t* masks = warp.U32(inst.ops.back());
  uint64_t key = reinterpret_cast<uintptr_t>(Compute) << 16 ^ inst.mode << 8 ^ uint8_t(inst.type);
  while (lanes) {
    const Mask members = masks[FirstLane(lanes)];
    const Mask group = lanes & LanesWhere([&](int lane) { return masks[lane] == members; });
    lanes &= ~group;
    if (Mask outside = group & ~members) {
      Fail({warp, FirstLane(outside), inst}, "member-mask",
           Str("the thread is not in its own member mask, ", Hex{members}));
    }
    Parties parties;
    if (warp.Rendezvous(inst, group, members, key, parties)) Compute({warp, inst, parties});
  }
}

template <ShuffleMode kMode>
void Shuffle(const Meeting& m) {
  alignas(32) uint32_t values[kWarpSize];
  const Party& first = *m.parties.begin();
  if (first.lanes == kAllLanes) {
    CopyRow(values, m.warp.Row<uint32_t, 2>(*first.inst));
  } else {
    std::memset(values, kPoison, sizeof values);
    for (const Party& party : m.parties) Blend(values, m.warp.U32(party.inst->ops[2]), party.lanes);
  }
  for (const Party& party : m.parties) {
    const Operand* ops = party.inst->ops.data();
    const uint32_t *choices = m.warp.U32(ops[3]), *controls = m.warp.U32(ops[4]);
    alignas(32) int32_t sources[kWarpSize];
    alignas(32) uint32_t results[kWarpSize];
#pragma GCC unroll 1
    for (int lane = 0; lane < kWarpSize; ++lane)
      sources[lane] = ShuffleSource(kMode, lane, choices[lane], controls[lane]);
    const Mask in_range = LanesWhere([&](int lane) { return sources[lane] >= 0; });
    for (int lane : Lanes(~in_range)) sources[lane] = lane;
    uint32_t* const row = m.warp.U32(ops[0]);
    uint32_t* const to = party.lanes == kAllLanes ? row : results;
#pragma GCC unroll 8
    for (int lane = 0; lane < kWarpSize; ++lane) to[lane] = values[sources[lane]];
    if (to != row) Blend(row, results, party.lanes);
    m.warp.SetPred(ops[1], party.lanes, in_range);
  }
}

enum VoteMode { kAll, kAny, kUniform, kBallot };

void Vote(const Meeting& m) {
  Mask yes = 0;
  for (const Party& party : m.parties) yes |= m.warp.Pred(party.inst->ops[2]) & party.lanes;
  if (m.form.mode == kBallot) return m.Broadcast(yes, 0);
  bool all = yes == m.parties.lanes;
  bool result = m.form.mode == kAll ? all : m.form.mode == kAny ? yes != 0 : all || yes == 0;
  for (const Party& party : m.parties) {
    m.warp.SetPred(party.inst->ops[0], party.lanes, result ? kAllLanes : 0);
  }
}

void Match(const Meeting& m) {
  auto values = m.Gather();
  auto peers = [&](int lane) {
    Mask equal = 0;
    for (int other : Lanes(m.parties.lanes)) equal |= Mask{values[other] == values[lane]} << other;
    return equal;
  };
  if (m.form.mode == kAny) {
    return m.ForEach([&](const Operand* ops, int lane) { m.warp.Set(ops[0], lane, peers(lane)); });
  }
  Mask all = peers(FirstLane(m.parties.lanes)) == m.parties.lanes ? m.parties.lanes : 0;
  m.Broadcast(all, all);
}

// The low bits of the mode are a `ReduceOp`.
enum ReduxFlag : uint32_t { kAbsolute = 16, kKeepNaN = 32 };

void Redux(const Meeting& m) {
  auto op = static_cast<ReduceOp>(m.form.mode % kAbsolute);
  bool is_float = m.form.type == kF32, any_nan = false;
  std::optional<uint64_t> total;
  if (is_float) total = 0x7FFFFFFF;
  m.ForEach([&](const Operand* ops, int lane) {
    uint64_t value = m.warp.Get(ops[2], lane) & (m.form.mode & kAbsolute ? 0x7FFFFFFF : ~0u);
    any_nan |= is_float && std::isnan(DecodeFloat(kF32, value));
    total = total ? Reduce(op, m.form.type, *total, value) : value;
  });
  m.Broadcast(any_nan && m.form.mode & kKeepNaN ? 0x7FFFFFFF : *total, 0);
}

// The ISA lets any member be elected, but always the same one of the same members.
struct Leaders : Extension {
  std::map<Mask, int> by_members;
};

void Elect(const Meeting& m) {
  Machine& machine = m.warp.machine;
  Mask members = m.parties.lanes;
  auto [entry, fresh] = machine.state.Get<Leaders>().by_members.try_emplace(members);
  int& leader = entry->second;
  if (fresh) {
    uint32_t skipped = machine.Choose(Choice::kElectedLane, std::popcount(members));
    for (; skipped; --skipped) members &= members - 1;
    leader = FirstLane(members);
  }
  m.Broadcast(leader, Bit(leader));
}

// Takes the results, `sources` sources of `type`, and the member mask.
void TakeCollective(Decoder& d, Type result, Type type, int sources, Handler exec) {
  d.Expect("sync");
  d.DstWithPredicate(result);
  for (int i = 0; i < sources; ++i) d.Src(type);
  d.Src(kB32);
  d.inst.type = type;
  d.inst.traits.collective = true;
  d.inst.exec = exec;
}

void DecodeShfl(Decoder& d) {
  d.inst.mode = d.ExpectOneOf({"up", "down", "bfly", "idx"});
  d.inst.traits.shuffles = true;
  const Handler by_mode[] = {Vectorized<Meet<Shuffle<kUp>>>(), Vectorized<Meet<Shuffle<kDown>>>(),
                             Vectorized<Meet<Shuffle<kButterfly>>>(),
                             Vectorized<Meet<Shuffle<kIndex>>>()};
  TakeCollective(d, kB32, d.TakeType({kB32}), 3, by_mode[d.inst.mode]);
}

void DecodeVote(Decoder& d) {
  d.inst.mode = d.ExpectOneOf({"all", "any", "uni", "ballot"});
  TakeCollective(d, d.TakeType({d.inst.mode == kBallot ? kB32 : kPred}), kPred, 1, Meet<Vote>);
}

void DecodeMatch(Decoder& d) {
  d.inst.mode = d.ExpectOneOf({"all", "any"});
  TakeCollective(d, kB32, d.TakeType({kB32, kB64}), 1, Meet<Match>);
}

void DecodeRedux(Decoder& d) {
  Type type = d.TakeType({kB32, kU32, kS32, kF32});
  d.inst.mode = type == kB32   ? uint32_t(ReduceOp::kAnd) + d.ExpectOneOf({"and", "or", "xor"})
                : type == kF32 ? uint32_t(ReduceOp::kMin) + d.ExpectOneOf({"min", "max"})
                               : d.ExpectOneOf({"add", "min", "max"});
  TakeFlag(d, type == kF32, "abs", kAbsolute);
  TakeFlag(d, type == kF32, "NaN", kKeepNaN);
  TakeCollective(d, type, type, 1, Meet<Redux>);
}

void DecodeElect(Decoder& d) {
  d.inst.traits.role = Role::kElect;
  TakeCollective(d, kB32, kB32, 0, Meet<Elect>);
}

void DecodeActivemask(Decoder& d) {
  d.inst.traits.role = Role::kActiveMask;
  d.Dst(d.TakeType({kB32}));
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    for (int lane : Lanes(lanes)) warp.Set(inst.ops[0], lane, lanes);
  };
}

const Family kFamily{
    {"shfl", DecodeShfl},   {"vote", DecodeVote},   {"match", DecodeMatch},
    {"redux", DecodeRedux}, {"elect", DecodeElect}, {"activemask", DecodeActivemask},
};

}  // namespace
}  // namespace sim
