// cp.async: each thread copies up to 16 bytes from global to shared memory.
#include "isa/issue.h"
#include "machine/warp_access.h"

namespace sim {
namespace {

// Operands: destination, source, then the bytes to read or a predicate that asks for none.
class Copy : public AsyncOp {
 public:
  Copy(Warp& warp, const Inst& inst, Mask lanes) : AsyncOp(warp, lanes, inst) {
    const uint32_t size = inst.mode;
    const Operand& limit = inst.ops[2];
    const uint32_t* limits = warp.U32(limit);
    const auto lanes_that_read = [&](uint32_t bytes) {
      if (limit.bits == 1) return bytes ? ~warp.Pred(limit) : warp.Pred(limit);
      return LanesWhere([&](int lane) { return limits[lane] == bytes; });
    };
    const Mask full = lanes & lanes_that_read(size), empty = lanes & lanes_that_read(0);
    for (Mask rest = lanes; rest;) rest &= ~Add(rest, Space::kShared, inst.ops[0], size);
    for (Mask rest = full; rest;) rest &= ~Add(rest, Space::kGlobal, inst.ops[1], size);
    for (int lane : Lanes(lanes & ~full & ~empty)) {
      const uint32_t bytes = limits[lane];
      if (bytes > size) {
        Fail(agent(lane), "out-of-bounds",
             Str("the source size, ", bytes, ", is more than the ", size, " bytes copied"));
      }
      Add(Bit(lane), Space::kGlobal, inst.ops[1], bytes);
    }
  }

  void Complete() override {
    uint8_t rows[kWarpSize * kChunk] = {};
    // A lane that reads fewer bytes still puts them at the start of its whole row.
    ForEachPart([&](const Part& part) {
      const int lane = FirstLane(part.where.spread.lanes);
      if (part.is_source)
        Read(agent(lane), part.where, rows + lane * (inst.mode - part.size), part.size);
    });
    ForEachPart([&](const Part& part) {
      if (!part.is_source)
        Write(agent(FirstLane(part.where.spread.lanes)), part.where, rows, part.size);
    });
  }

 private:
  struct Part {
    WarpRef where;
    uint32_t size;
    bool is_source;
  };

  // Returns the lanes of the new part.
  Mask Add(Mask rest, Space space, const Operand& address, uint32_t size) {
    Part& part = count_ < first_parts_.size() ? first_parts_[count_++] : more_parts_.emplace_back();
    part.size = size;
    part.is_source = space == Space::kGlobal;
    ResolveLanes(agent(FirstLane(rest)), rest, space, address, size, inst.mode,
                 part.is_source ? AccessKind::kRead : AccessKind::kWrite, part.where);
    return part.where.spread.lanes;
  }

  template <class Visit>
  void ForEachPart(Visit visit) const {
    for (const Part& part : std::span(first_parts_).first(count_)) visit(part);
    for (const Part& part : more_parts_) visit(part);
  }

  // Most copies have one destination and one source.
  std::array<Part, 2> first_parts_;
  size_t count_ = 0;
  std::vector<Part> more_parts_;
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
