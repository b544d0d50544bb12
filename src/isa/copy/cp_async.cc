// cp.async: each thread copies up to 16 bytes from global to shared memory.
#include "isa/issue.h"

namespace sim {
namespace {

// Operands: destination, source, then the bytes to read or a predicate that asks for none.
class Copy : public AsyncOp {
 public:
  Copy(Warp& warp, const Inst& inst, Mask lanes) : AsyncOp(warp, lanes, inst) {
    uint32_t size = inst.mode;
    const Operand& limit = inst.ops[2];
    for (int lane : Lanes(lanes)) {
      Part& part = parts_[lane];
      part.size = limit.bits > 1 ? warp.Get(limit, lane) : warp.Pred(limit) & Bit(lane) ? 0 : size;
      if (part.size > size) {
        Fail(agent(lane), "out-of-bounds",
             Str("the source size, ", part.size, ", is more than the ", size, " bytes copied"));
      }
      part.to = Resolve(agent(lane), Space::kShared, warp.Address(inst.ops[0], lane), size, size);
      if (part.size == 0) continue;
      uint64_t source = warp.Address(inst.ops[1], lane);
      part.from = Resolve(agent(lane), Space::kGlobal, source, part.size, size);
    }
  }

  void Complete() override {
    for (int lane : Lanes(lanes)) {
      const Part& part = parts_[lane];
      uint8_t bytes[kChunk] = {};
      if (part.size) Read(agent(lane), part.from, bytes, part.size);
      Write(agent(lane), part.to, bytes, inst.mode);
    }
  }

 private:
  struct Part {
    Ref from, to;
    uint32_t size;
  } parts_[kWarpSize];
};

void DecodeCopy(Decoder& d) {
  bool only_sixteen = d.ExpectOneOf({"ca", "cg"});
  d.ExpectOneOf({"shared", "shared::cta"});
  d.Expect("global");
  d.Choose({"L2::64B", "L2::128B", "L2::256B"});
  d.Address();
  d.Address();
  int64_t size = d.Immediate();
  if (size != 16 && (only_sixteen || (size != 4 && size != 8))) {
    d.Refuse(Str("it cannot copy ", size, " bytes"));
  }
  d.inst.mode = size;
  // The source size and the cache policy are both optional, so only their number tells them apart.
  bool hinted = d.Accept("L2::cache_hint");
  const ptx::Value* limit = d.More() ? d.PeekValue() : nullptr;
  Type type = d.Peek() == Decoder::Next::kPredicate ? Type::kPred : Type::kU32;
  if (limit) d.TakeValue();
  if (limit && (!hinted || d.More())) {
    d.Bind(*limit, type, Decoder::Fit::kExact, false);
  } else {
    d.Constant(Type::kU32, size);
  }
  if (hinted && d.More()) d.Src(Type::kB64);
  d.inst.traits.async = AsyncKind::kCopy;
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    Defer(std::make_unique<Copy>(warp, inst, lanes));
  };
}

// Arrives once the warp's earlier copies have completed.
class Arrive : public AsyncOp {
 public:
  Arrive(Warp& warp, const Inst& inst, Mask lanes) : AsyncOp(warp, lanes, inst) {
    for (int lane : Lanes(lanes)) {
      barriers_[lane] = ResolveMBarrier(agent(lane), inst.space, warp.Address(inst.ops[0], lane));
      if (inst.mode) MBarrierAddPending({warp, lane, inst}, barriers_[lane]);
    }
  }

  void Complete() override {
    for (int lane : Lanes(lanes)) {
      MBarrierArrive(agent(lane), barriers_[lane], 1, {Sem::kRelease, Scope::kCta});
    }
  }

 private:
  Ref barriers_[kWarpSize];
};

void DecodeArrive(Decoder& d) {
  d.inst.mode = !d.Accept("noinc");
  if (d.inst.mode) d.inst.traits.update = UpdateOp::kIntegerAdd;  // Of the pending count.
  d.TakeSpace();
  d.Expect("b64");
  d.Address();
  d.inst.traits.async = AsyncKind::kCopy;
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    Defer(std::make_unique<Arrive>(warp, inst, lanes), /*after_earlier=*/true);
  };
}

void WaitAll(Warp& warp, const Inst& inst, Mask lanes) {
  CommitGroup(warp, inst, lanes, AsyncKind::kCopy);
  WaitGroup(warp, inst, lanes, AsyncKind::kCopy, 0);
}

const Family kFamily{
    {"cp.async", DecodeCopy},
    {"cp.async.mbarrier.arrive", DecodeArrive},
    {"cp.async.commit_group", DecodeCommitGroup<AsyncKind::kCopy>},
    {"cp.async.wait_group", DecodeWaitGroup<AsyncKind::kCopy>},
    {"cp.async.wait_all", [](Decoder& d) { d.inst.exec = WaitAll; }},
};

}  // namespace
}  // namespace sim
