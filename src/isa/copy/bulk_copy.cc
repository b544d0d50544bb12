// Bulk copies and reductions of plain byte ranges, and the asynchronous stores st.async and
// red.async.
#include "isa/issue.h"
#include "isa/shared_tile.h"
#include "isa/transfer.h"

namespace sim {
namespace {

struct BulkForm {
  Space source = Space::kShared;
  bool signals = true;  // An mbarrier, rather than joining a bulk group.
  bool multicast = false;
  bool masked = false;  // .cp_mask, whose operand is the last.
  std::optional<Reduction> reduction;
};

// Operands: destination, source, size, mbarrier, multicast mask.
class BulkCopy : public AsyncOp {
 public:
  BulkCopy(Warp& warp, int lane, const Inst& inst)
      : AsyncOp(warp, Bit(lane), inst),
        form_(inst.Attached<BulkForm>()),
        size_(warp.Get(inst.ops[2], lane)),
        byte_mask_(form_.masked ? warp.Get(inst.ops.back(), lane) : 0) {
    RequireMultiple(agent(), size_, kChunk);
    if (size_ == 0) return;
    from_ = Resolve(agent(), form_.source, warp.Address(inst.ops[1], lane), size_, kChunk);
    to_ = Resolve(agent(), inst.space, warp.Address(inst.ops[0], lane), size_, kChunk);
    if (form_.signals) parts = receivers_.emplace(agent(), *to_.cta, 3, form_.multicast).parts();
  }

  void ReadSource() override {
    if (size_ == 0) return;
    bytes_.resize(size_);
    Read(agent(), from_, bytes_.data(), size_, kAsyncProxy);
  }

  void Complete() override {
    if (size_ == 0) return;
    if (!receivers_) return form_.masked ? WriteMasked() : Write(to_, 0, size_);
    const uint32_t address = MapShared(to_.address, receivers_->ctas[part]->rank);
    Write(Resolve(agent(), Space::kSharedCluster, address, size_, kChunk), 0, size_);
    receivers_->Signal(agent(), part, size_);
  }

 private:
  void Write(const Ref& to, uint32_t at, uint32_t size) const {
    Deposit(agent(), to + at, &bytes_[at], size, form_.reduction,
            BulkOrder(form_.reduction.has_value()));
  }

  void WriteMasked() const {
    for (uint32_t at = 0; at < size_; ++at) {
      if (byte_mask_ >> at % kChunk & 1) Write(to_, at, 1);
    }
  }

  const BulkForm& form_;
  uint32_t size_, byte_mask_;
  Ref from_{}, to_{};
  std::optional<Receivers> receivers_;
  std::vector<uint8_t> bytes_;
};

Reduction TakeReduction(Decoder& d) {
  using enum Type;
  Reduction reduction{TakeReduceOp(d),
                      d.TakeType({kB32, kB64, kU32, kS32, kU64, kS64, kF16, kBF16, kF32, kF64})};
  if (!reduction.IsValid()) d.Refuse("this reduction does not exist for this type");
  if (reduction.type == kF16 || reduction.type == kBF16) d.Accept("noftz");
  return reduction;
}

void DecodeBulk(Decoder& d, BulkForm form) {
  form.signals = d.ExpectOneOf({"bulk_group", "mbarrier::complete_tx::bytes"});
  if (form.signals) {
    TakeSharedSpace(d);
    if (!form.reduction && d.Accept("global")) form.source = Space::kGlobal;
  } else {
    d.Expect("global");
    d.inst.space = Space::kGlobal;
    form.masked = !form.reduction && d.Accept("cp_mask");
  }
  if (form.source == Space::kShared) d.ExpectOneOf({"shared::cta", "shared"});
  d.Address();
  d.Address();
  d.Src(Type::kU32);
  if (form.signals) form.multicast = TakeReceivers(d);
  TakeCacheHint(d);
  if (form.masked) d.Src(Type::kB16);
  d.Attach(form);
  IssuePerLane<BulkCopy>(d, form.signals ? AsyncKind::kMBarrier : AsyncKind::kBulkGroup);
}

void DecodePrefetch(Decoder& d) {
  d.Expect("L2");
  d.Expect("global");
  d.Address();
  d.Src(Type::kU32);
  TakeCacheHint(d);
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    for (int lane : Lanes(lanes)) {
      RequireMultiple({warp, lane, inst}, warp.Get(inst.ops[1], lane), kChunk);
    }
  };
}

struct StoreForm {
  int count = 1;
  bool signals = true;
  std::optional<Reduction> reduction;
};

// Operands: destination, values, mbarrier.
class AsyncStore : public AsyncOp {
 public:
  AsyncStore(Warp& warp, int lane, const Inst& inst)
      : AsyncOp(warp, Bit(lane), inst),
        form_(inst.Attached<StoreForm>()),
        size_(form_.count * Bytes(inst.type)),
        to_(ResolveIn(agent(), form_.signals ? Space::kShared : Space::kGlobal,
                      warp.Address(inst.ops[0], lane), size_, size_)) {
    for (int i = 0; i < form_.count; ++i) {
      uint64_t value = warp.Get(inst.ops[1 + i], lane);
      std::memcpy(bytes_ + i * Bytes(inst.type), &value, Bytes(inst.type));
    }
    if (form_.signals) receivers_.emplace(agent(), *to_.cta, 1 + form_.count, false);
  }

  void Complete() override {
    Deposit(agent(), to_, bytes_, size_, form_.reduction, inst.order);
    if (receivers_) receivers_->Signal(agent(), part, size_);
  }

 private:
  const StoreForm& form_;
  uint32_t size_;
  Ref to_;
  std::optional<Receivers> receivers_;
  uint8_t bytes_[32];
};

// Takes what st.async and red.async have in common, once `inst.type` is known.
void DecodeAsyncStore(Decoder& d, StoreForm form) {
  Sem sem = d.TakeSem({Sem::kWeak, Sem::kRelaxed, Sem::kRelease}, Sem::kWeak);
  d.TakeScope(Scope::kNone);
  d.TakeSpace();
  form.signals = sem != Sem::kRelease;
  d.Accept(form.signals ? "mbarrier::complete_tx::bytes" : "mmio");
  d.Address();
  d.SrcVector(d.inst.type, form.count, Decoder::Fit::kWider);
  if (form.signals) d.Address();
  d.Attach(form);
  IssuePerLane<AsyncStore>(d, AsyncKind::kMBarrier);
}

void DecodeStoreAsync(Decoder& d) {
  using enum Type;
  d.inst.type =
      d.TakeType({kB8, kB16, kB32, kB64, kU8, kU16, kU32, kU64, kS8, kS16, kS32, kS64, kF32, kF64});
  StoreForm form;
  form.count = 1 << (1 + d.Choose({"v2", "v4"}));
  DecodeAsyncStore(d, form);
}

void DecodeReduceAsync(Decoder& d) {
  StoreForm form;
  form.reduction = TakeReduction(d);
  d.inst.type = form.reduction->type;
  if (IsFloat(d.inst.type)) d.Refuse("it takes integers only");
  DecodeAsyncStore(d, form);
}

void ZeroShared(Warp& warp, const Inst& inst, Mask lanes) {
  for (int lane : Lanes(lanes)) {
    Agent agent{warp, lane, inst};
    uint64_t size = warp.Get(inst.ops[1], lane), address = warp.Address(inst.ops[0], lane);
    RequireMultiple(agent, size, 8);
    if (size == 0) continue;
    Ref to = ResolveIn(agent, Space::kShared, address, size, 8);
    Fill(agent, to, 0, size);
  }
}

void DecodeStoreBulk(Decoder& d) {
  d.Accept("weak");
  if (d.Accept("shared::cta")) d.inst.space = Space::kShared;
  d.Address();
  d.Src(Type::kU32, Decoder::Fit::kWider);
  if (d.Immediate() != 0) d.Refuse("the value must be zero");
  d.inst.exec = ZeroShared;
}

const Family kFamily{
    {"cp.async.bulk", [](Decoder& d) { DecodeBulk(d, {}); }},
    {"cp.reduce.async.bulk", [](Decoder& d) { DecodeBulk(d, {.reduction = TakeReduction(d)}); }},
    {"cp.async.bulk.prefetch", DecodePrefetch},
    {"cp.async.bulk.commit_group", DecodeCommitGroup<AsyncKind::kBulkGroup>},
    {"cp.async.bulk.wait_group", DecodeWaitGroup<AsyncKind::kBulkGroup>},
    {"st.async", DecodeStoreAsync},
    {"red.async", DecodeReduceAsync},
    {"st.bulk", DecodeStoreBulk},
};

}  // namespace
}  // namespace sim
