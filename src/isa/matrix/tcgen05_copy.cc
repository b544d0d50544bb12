// tcgen05.cp, from shared memory to tensor memory, and tcgen05.shift.
#include "isa/issue.h"
#include "isa/shared_tile.h"
#include "machine/tmem.h"

namespace sim {
namespace {

struct CopyShape {
  uint32_t rows, chunks;
  // The row that a lane receives, or -1. Lanes count from that of the address.
  int (*row_of)(uint32_t lane);
  unsigned source_bits = 8;
};

class Copy : public AsyncOp {
 public:
  Copy(Warp& warp, int lane, const Inst& inst)
      : AsyncOp(warp, Bit(lane), inst),
        shape_(inst.Attached<CopyShape>()),
        group_(agent(), inst.mode),
        address_(warp.Address(inst.ops[0], lane)),
        tile_(MatrixDescriptor(agent(), warp.Get(inst.ops[1], lane))
                  .KMajor(agent(), 0, shape_.rows, shape_.chunks)) {
    if (address_.lane >= (shape_.rows == 4 ? 32u : 1u)) {
      Fail(agent(), "out-of-bounds",
           Str("a copy that starts at TMEM lane ", address_.lane, " reaches past the last lane"));
    }
  }

  void Complete() override {
    uint8_t bytes[kTmemLanes * 2 * kChunk];
    uint32_t width = shape_.chunks * kChunk;
    for (Cta* cta : group_) {
      tile_.Read(agent(), *cta, bytes);
      if (shape_.source_bits != 8) Decompress(bytes);
      TmemColumns columns(agent(), *cta, address_.column, width / 4);
      for (uint32_t lane = address_.lane; lane < kTmemLanes; ++lane) {
        int row = shape_.row_of(lane - address_.lane);
        if (row < 0) continue;
        columns.Write(lane, bytes + row * width);
      }
    }
  }

 private:
  void Decompress(uint8_t* bytes) const {
    for (size_t i = 0; i < tile_.bytes(); ++i) {
      if (i % kChunk == 0) SpreadChunk(bytes + i, shape_.source_bits);
      bytes[i] <<= ContainerShift(shape_.source_bits);
    }
  }

  const CopyShape& shape_;
  CtaGroup group_;
  TmemAddress address_;
  SharedTile tile_;
};

CopyShape TakeCopyShape(Decoder& d) {
  auto same = [](uint32_t lane) -> int { return lane; };
  if (d.Accept("128x256b")) return {128, 2, same};
  if (d.Accept("128x128b")) return {128, 1, same};
  if (d.Accept("4x256b")) {
    return {4, 2, [](uint32_t lane) -> int { return lane % 32 ? -1 : int(lane / 32); }};
  }
  if (d.Accept("32x128b")) {
    d.Expect("warpx4");
    return {32, 1, [](uint32_t lane) -> int { return lane % 32; }};
  }
  d.Expect("64x128b");
  if (d.ExpectOneOf({"warpx2::02_13", "warpx2::01_23"}) == 0) {
    return {64, 1, [](uint32_t lane) -> int { return lane % 64; }};
  }
  return {64, 1, [](uint32_t lane) -> int { return lane / 64 * 32 + lane % 32; }};
}

// It acts on all four quarters, whichever of them the address names.
class Shift : public AsyncOp {
 public:
  Shift(Warp& warp, int lane, const Inst& inst)
      : AsyncOp(warp, Bit(lane), inst),
        group_(agent(), inst.mode),
        address_(warp.Address(inst.ops[0], lane)) {
    if (address_.lane % 32 || address_.lane >= kTmemLanes) {
      Fail(agent(), "misaligned-access",
           Str("the TMEM lane must be 0, 32, 64 or 96, not ", address_.lane));
    }
  }

  void Complete() override {
    for (Cta* cta : group_) ShiftLanesDown(agent(), *cta, address_.column);
  }

 private:
  CtaGroup group_;
  TmemAddress address_;
};

const Family kFamily{
    {"tcgen05.cp",
     [](Decoder& d) {
       d.inst.mode = TakeCtaGroup(d);
       CopyShape shape = TakeCopyShape(d);
       shape.source_bits = TakeSourceFormat(d);
       d.Address();
       d.Src(Type::kB64);
       d.Attach(shape);
       d.inst.traits.role = shape.rows == 4 ? Role::kTensorRowCopy : Role::kTensorCopy;
       IssuePerLane<Copy>(d, AsyncKind::kTensor);
     }},
    {"tcgen05.shift",
     [](Decoder& d) {
       d.inst.mode = TakeCtaGroup(d);
       d.Expect("down");
       d.Address();
       d.inst.traits.role = Role::kTensorShift;
       IssuePerLane<Shift>(d, AsyncKind::kTensor);
     }},
};

}  // namespace
}  // namespace sim
