// mov with pack and unpack, and the conversions and tests of generic addresses.
#include "isa/lanewise.h"
#include "machine/machine.h"
#include "program/linker.h"

namespace sim {
namespace {

using enum Type;

// Moves element i of the second half of the operands to element i of the first.
template <class Word>
void MoveRows(Warp& warp, const Inst& inst, Mask lanes) {
  size_t count = inst.ops.size() / 2, length = inst.type == kB128 ? 2 * kWarpSize : kWarpSize;
  Word rows[4][2 * kWarpSize];
  for (size_t i = 0; i < count; ++i) {
    std::memcpy(rows[i], warp.Row<Word>(inst.ops[count + i]), length * sizeof(Word));
  }
  for (size_t i = 0; i < count; ++i) {
    for (size_t at = 0; at < length; at += kWarpSize) {
      Blend(warp.Row<Word>(inst.ops[i]) + at, rows[i] + at, lanes);
    }
  }
}

void Pack(Warp& warp, const Inst& inst, Mask lanes) {
  for (int lane : Lanes(lanes)) {
    UInt128 whole = 0;
    for (size_t i = inst.ops.size() - 1; i > 0; --i) {
      whole = whole << inst.mode | warp.Get(inst.ops[i], lane);
    }
    SetWide(warp, inst.ops[0], lane, whole);
  }
}

void Unpack(Warp& warp, const Inst& inst, Mask lanes) {
  for (int lane : Lanes(lanes)) {
    UInt128 whole = GetWide(warp, inst.ops.back(), lane);
    for (size_t i = 0; i + 1 < inst.ops.size(); ++i, whole >>= inst.mode) {
      warp.Set(inst.ops[i], lane, static_cast<uint64_t>(whole));
    }
  }
}

// Pairs of halves and pairs of floats are split and joined all the time.
template <class Word>
void UnpackPair(Warp& warp, const Inst& inst, Mask lanes) {
  uint32_t low[kWarpSize], high[kWarpSize];
  const Word* whole = warp.Row<Word>(inst.ops[2]);
  for (int lane = 0; lane < kWarpSize; ++lane) {
    low[lane] = static_cast<uint32_t>(whole[lane]);
    high[lane] = static_cast<uint32_t>(whole[lane] >> 4 * sizeof(Word));
  }
  Blend(warp.U32(inst.ops[0]), low, lanes);
  Blend(warp.U32(inst.ops[1]), high, lanes);
}

// The type of each part of the vector that comes next. Its width becomes the mode.
Type PartType(Decoder& d) {
  const ptx::Value& vector = *d.PeekValue();
  size_t count = vector.kind == ptx::Value::kVector ? vector.items.size()
                                                    : d.linker().Find(vector.name).variable->vector;
  d.inst.mode = count == 1 || count == 2 || count == 4 ? Bits(d.inst.type) / count : 0;
  for (Type part : {kB8, kB16, kB32, kB64}) {
    if (Bits(part) == d.inst.mode) return part;
  }
  d.Refuse(Str("a .", Info(d.inst.type).name, " does not divide into ", count, " registers"));
}

void DecodeMov(Decoder& d) {
  Inst& inst = d.inst;
  inst.traits.role = Role::kMove;
  int count = d.TakeVectorSize();
  Type type = inst.type =
      d.TakeType({kPred, kB16, kB32, kB64, kB128, kU16, kU32, kU64, kS16, kS32, kS64, kF32, kF64});
  if (count > 4 || (count > 1 && type == kPred)) d.Refuse("it has no such vector form");
  if (count == 1 && d.Peek() == Decoder::Next::kVector) {
    bool pair = d.DstVector(PartType(d)) == 2;
    d.Src(type);
    inst.exec = pair && type == kB32   ? Vectorized<UnpackPair<uint32_t>>()
                : pair && type == kB64 ? Vectorized<UnpackPair<uint64_t>>()
                                       : Unpack;
    return;
  }
  d.DstVector(type, count);
  if (count == 1 && d.Peek() == Decoder::Next::kVector) {
    bool pair = d.SrcVector(PartType(d)) == 2;
    inst.exec = pair && type == kB32 ? Lanewise([](uint16_t a, uint32_t b) { return a | b << 16; })
                : pair && type == kB64
                    ? Lanewise([](uint32_t a, uint32_t b) { return a | uint64_t{b} << 32; })
                    : Pack;
    return;
  }
  d.SrcVector(type, count);
  if (type == kPred) {
    inst.exec = [](Warp& warp, const Inst& i, Mask lanes) {
      warp.SetPred(i.ops[0], lanes, warp.Pred(i.ops[1]));
    };
  } else if (count > 1 || type == kB128) {
    inst.exec = Bits(type) > 32 ? MoveRows<uint64_t> : MoveRows<uint32_t>;
  } else {
    inst.exec = ForWord(type, []<class T>(T) { return Lanewise([](T a) { return a; }); });
  }
}

// Where `space` begins among generic addresses.
uint64_t Window(Space space) {
  if (space == Space::kShared || space == Space::kSharedCluster) return kSharedWindow;
  return space == Space::kLocal ? kLocalWindow : space == Space::kParam ? kParamWindow : 0;
}

void TakeNamedSpace(Decoder& d) {
  if (d.TakeSpace() == Space::kGeneric) d.Refuse("it needs a state space");
}

void DecodeCvta(Decoder& d) {
  bool to_space = d.Accept("to");
  TakeNamedSpace(d);
  TakeOperands(d, d.TakeType({kU64}), 1);
  uint64_t window = Window(d.inst.space);
  d.Constant(kU64, to_space ? -window : window);
  d.inst.exec = Lanewise([](uint64_t address, uint64_t offset) { return address + offset; });
}

bool InSpace(const Cta& cta, Space space, uint64_t address) {
  auto inside = [&](uint64_t window) { return address - window < kWindowSize; };
  if (space == Space::kGlobal) {
    return !inside(kSharedWindow) && !inside(kLocalWindow);  // Parameters are global too.
  }
  if (!inside(Window(space))) return false;
  return space != Space::kShared || (address - kSharedWindow) >> kRankShift == cta.rank;
}

void DecodeIsspacep(Decoder& d) {
  if (d.Accept("const")) d.Refuse("constant memory has no window of its own in the simulator");
  TakeNamedSpace(d);
  d.Dst(kPred);
  d.Src(kU64);
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    Mask result = 0;
    for (int lane : Lanes(lanes)) {
      if (InSpace(warp.cta, inst.space, warp.Get(inst.ops[1], lane))) result |= Bit(lane);
    }
    warp.SetPred(inst.ops[0], lanes, result);
  };
}

const Family kFamily{{"mov", DecodeMov}, {"cvta", DecodeCvta}, {"isspacep", DecodeIsspacep}};

}  // namespace
}  // namespace sim
