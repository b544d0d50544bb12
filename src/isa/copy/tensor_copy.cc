// TMA: cp.async.bulk.tensor and its relatives, and the instructions that edit tensor maps.
#include <algorithm>

#include "isa/copy/tensor_box.h"
#include "isa/issue.h"
#include "isa/transfer.h"

namespace sim {
namespace {

struct TensorForm {
  int sm = 0;
  int coordinates = 0;
  TensorMode mode = TensorMode::kTile;
  int first_offset = 0, offsets = 0;  // The operands that hold an im2col load's offsets.
  bool multicast = false;
  bool pair = false;
  std::optional<ReduceOp> reduce;
};

// The coordinates follow the map's address, which is operand `map`.
BoxOperands OperandsOf(const Agent& agent, int map) {
  const auto& form = agent.inst.Attached<TensorForm>();
  auto get = [&](int op) { return agent.warp.Get(agent.inst.ops[op], agent.lane); };
  BoxOperands operands{
      form.sm, form.mode, agent.warp.Address(agent.inst.ops[map], agent.lane), {}, {}};
  for (int i = 0; i < form.coordinates; ++i) operands.coordinates.push_back(get(map + 1 + i));
  for (int i = 0; i < form.offsets; ++i) operands.offsets.push_back(get(form.first_offset + i));
  return operands;
}

// Operands: destination, map, coordinates, mbarrier, multicast mask, im2col offsets.
class TensorLoad : public AsyncOp {
 public:
  TensorLoad(Warp& warp, int lane, const Inst& inst)
      : AsyncOp(warp, Bit(lane), inst),
        box_(agent(), OperandsOf(agent(), 1)),
        start_(Resolve(agent(), inst.space, warp.Address(inst.ops[0], lane), kChunk, kChunk)),
        tile_(box_.Tile(agent(), start_)),
        receivers_(agent(), *start_.cta, 2 + form().coordinates, form().multicast, form().pair) {
    swizzle = box_.swizzle().mode();
    if (box_.map.padded() && box_.map.swizzle == 3 && box_.map.atomicity == 3) {
      Fail(agent(), "tensor-map", "padded elements cannot be loaded with 64-byte swizzle atoms");
    }
    parts = receivers_.parts();
  }

  void Start() override { box_.DeclareMapRead(agent()); }

  void ReadSource() override { bytes_ = box_.Fetch(agent()); }

  void Complete() override {
    tile_.Write(agent(), *receivers_.ctas[part], bytes_.data());
    receivers_.Signal(agent(), part, box_.bytes());
  }

 private:
  const TensorForm& form() const { return inst.Attached<TensorForm>(); }

  TensorBox box_;
  Ref start_;
  SharedTile tile_;
  Receivers receivers_;
  std::vector<uint8_t> bytes_;
};

// Operands: map, coordinates, source.
class TensorStore : public AsyncOp {
 public:
  TensorStore(Warp& warp, int lane, const Inst& inst)
      : AsyncOp(warp, Bit(lane), inst), box_(agent(), OperandsOf(agent(), 0)) {
    const auto& form = inst.Attached<TensorForm>();
    uint64_t source = warp.Address(inst.ops[1 + form.coordinates], lane);
    tile_ = box_.Tile(agent(), Resolve(agent(), Space::kShared, source, kChunk, kChunk));
    if (int32_t least = std::ranges::min(OperandsOf(agent(), 0).coordinates); least < 0) {
      Fail(agent(), "out-of-bounds", Str("a store cannot start at the coordinate ", least));
    }
    if (std::ranges::min(box_.map.lower) < 0 || std::ranges::max(box_.map.upper) > 0) {
      Fail(agent(), "tensor-map", "a store's bounding box must lie inside the tensor");
    }
    if (box_.map.element == TensorMap::kB4Padded) {
      Fail(agent(), "tensor-map", "padded 4-bit elements can only be loaded");
    }
    RoundRowsUp();
    if (!form.reduce) return;
    bool flush =
        box_.map.element == TensorMap::kF32Flush || box_.map.element == TensorMap::kTF32Flush;
    reduction_ = {*form.reduce, box_.map.type(), flush};
    if (!reduction_->IsValid()) {
      Fail(agent(), "tensor-map",
           Str("this reduction cannot work on a map of ", Info(reduction_->type).name));
    }
  }

  void Start() override { box_.DeclareMapRead(agent()); }

  void ReadSource() override {
    bytes_.resize(tile_.bytes());
    tile_.Read(agent(), warp.cta, bytes_.data());
  }

  void Complete() override {
    box_.Pack(bytes_);
    for (const TensorBox::Run& run : box_.runs) {
      Deposit(agent(), run.global, &bytes_[run.at], run.size, reduction_,
              BulkOrder(reduction_.has_value()));
    }
  }

 private:
  // Hardware clips a store to whole chunks. What would land outside the buffer is dropped here.
  void RoundRowsUp() {
    if (box_.runs.empty() || box_.map.padded() || box_.runs[0].size % kChunk == 0) return;
    uint32_t size = AlignUp(box_.runs[0].size, kChunk);
    Flag(agent(), "tma-ragged-store",
         Str("it also writes the ", size - box_.runs[0].size,
             " bytes after each row of the tensor"));
    for (TensorBox::Run& run : box_.runs) {
      const Allocation& buffer = *run.global.allocation;
      uint64_t room = buffer.address + buffer.size - run.global.address;
      run.size = std::min<uint64_t>(size, room - room % Bytes(box_.map.type()));
    }
  }

  TensorBox box_;
  SharedTile tile_;
  std::optional<Reduction> reduction_;
  std::vector<uint8_t> bytes_;
};

// Takes the dimension, the mode and `[map, {coordinates}]`.
TensorForm TakeTensor(Decoder& d, std::string_view four_rows_mode, std::string_view im2col_mode) {
  TensorForm form;
  form.sm = d.sm();
  const int rank = 1 + d.ExpectOneOf({"1d", "2d", "3d", "4d", "5d"});
  for (const char* mode : {"im2col::w", "im2col::w::128"}) {
    if (d.Accept(mode)) d.Refuse(Str("the mode .", mode, " is not modelled"));
  }
  const int mode = d.Choose({"tile", four_rows_mode, im2col_mode});
  form.mode = static_cast<TensorMode>(std::max(mode, 0));
  const bool four_rows = form.mode == TensorMode::kFourRows;
  if (four_rows && rank != 2) d.Refuse(Str(".", four_rows_mode, " needs 2 dimensions"));
  if (form.mode == TensorMode::kIm2col && rank < 3) {
    d.Refuse(Str(".", im2col_mode, " needs at least 3 dimensions"));
  }
  form.coordinates = d.TensorAddress();
  if (int expected = four_rows ? 5 : rank; form.coordinates != expected) {
    d.Refuse(Str("it takes ", expected, " coordinates, not ", form.coordinates));
  }
  return form;
}

void TakeOffsets(Decoder& d, TensorForm& form) {
  if (form.mode != TensorMode::kIm2col) return;
  form.first_offset = d.inst.ops.size();
  form.offsets = d.SrcVector(Type::kU16, form.coordinates - 2);
}

void DecodeStore(Decoder& d, std::optional<ReduceOp> reduce) {
  d.Expect("global");
  d.ExpectOneOf({"shared::cta", "shared"});
  TensorForm form = TakeTensor(d, "tile::scatter4", "im2col_no_offs");
  form.reduce = reduce;
  d.Address();
  TakeCacheHint(d);
  d.Attach(form);
  IssuePerLane<TensorStore>(d, AsyncKind::kBulkGroup);
}

void DecodeCopy(Decoder& d) {
  if (d.Accept("bulk_group")) return DecodeStore(d, std::nullopt);
  d.Expect("mbarrier::complete_tx::bytes");
  d.Expect("global");
  TakeSharedSpace(d);
  d.Address();
  TensorForm form = TakeTensor(d, "tile::gather4", "im2col");
  form.pair = d.Choose({"cta_group::1", "cta_group::2"}) == 1;
  d.Address();
  TakeOffsets(d, form);
  form.multicast = d.inst.space == Space::kSharedCluster && d.Accept("multicast::cluster");
  if (form.multicast) {
    // `Receivers` finds the mask right after the mbarrier.
    d.Src(Type::kB16);
    std::rotate(d.inst.ops.end() - 1 - form.offsets, d.inst.ops.end() - 1, d.inst.ops.end());
    ++form.first_offset;
  }
  TakeCacheHint(d);
  d.Attach(form);
  IssuePerLane<TensorLoad>(d, AsyncKind::kMBarrier);
}

void DecodePrefetch(Decoder& d) {
  d.Expect("L2");
  d.Expect("global");
  TensorForm form = TakeTensor(d, "tile::gather4", "im2col");
  TakeOffsets(d, form);
  d.Attach(form);
  TakeCacheHint(d);
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    for (int lane : Lanes(lanes)) {
      const Agent agent{warp, lane, inst};
      TensorBox checked(agent, OperandsOf(agent, 0));
    }
  };
}

// What tensormap.replace writes. A field with a `count` has one value for each axis.
struct Field {
  std::string_view name;
  TensorMap::Field which;
  uint64_t count = 1, axis = 0;
};

constexpr Field kFields[] = {
    {"global_address", TensorMap::kAddress},  {"global_stride", TensorMap::kStride, 4},
    {"global_dim", TensorMap::kLastIndex, 5}, {"box_dim", TensorMap::kLastInBox, 5},
    {"element_stride", TensorMap::kSkip, 5},  {"rank", TensorMap::kLastAxis},
    {"elemtype", TensorMap::kElement},        {"interleave_layout", TensorMap::kInterleave},
    {"swizzle_mode", TensorMap::kSwizzle},    {"swizzle_atomicity", TensorMap::kAtomicity},
    {"fill_mode", TensorMap::kFill},
};

void Replace(Warp& warp, const Inst& inst, Mask lanes) {
  const auto& field = inst.Attached<Field>();
  for (int lane : Lanes(lanes)) {
    Agent agent{warp, lane, inst};
    const Ref map = Resolve(agent, inst.space, warp.Address(inst.ops[0], lane), TensorMap::kSize,
                            TensorMap::kAlign);
    const uint64_t value = warp.Get(inst.ops[1], lane);
    Update(agent, map, TensorMap::kSize, AccessKind::kWrite, {}, [&](uint8_t* bytes) {
      if (TensorMap::Replace(bytes, field.which, field.axis, value)) return;
      const bool ragged = field.which == TensorMap::kStride && value % 16;
      Fail(agent, "tensor-map",
           ragged ? Str("the stride, ", value, " bytes, is not a multiple of 16")
                  : Str(value, " is too large for this field"));
    });
  }
}

void DecodeReplace(Decoder& d) {
  d.Expect("tile");
  d.Expect("b1024");
  auto found = std::ranges::find_if(kFields, [&](const Field& f) { return d.Accept(f.name); });
  if (found == std::end(kFields)) d.Refuse("it names no field of a tensor map");
  Field field = *found;
  Type type = d.TakeType({field.which <= TensorMap::kStride ? Type::kB64 : Type::kB32});
  d.TakeSpace();
  d.Address();
  if (field.count > 1) {
    field.axis = d.Immediate();
    if (field.axis >= field.count) d.Refuse(Str("the ordinal must be below ", field.count));
  }
  d.Src(type);
  d.Attach(field);
  d.inst.exec = Replace;
}

void CopyAndFence(Warp& warp, const Inst& inst, Mask lanes) {
  if (!warp.Converge(inst, lanes)) return;
  Agent agent{warp, FirstLane(lanes), inst};
  auto map = [&](int op, Space space) {
    return Resolve(agent, space, warp.Address(inst.ops[op], agent.lane), TensorMap::kSize,
                   TensorMap::kAlign);
  };
  uint8_t bytes[TensorMap::kSize];
  Read(agent, map(1, Space::kShared), bytes, sizeof bytes);
  Write(agent, map(0, Space::kGlobal), bytes, sizeof bytes);
  warp.machine.observers.Notify(&Observer::OnFence,
                                {warp, lanes, inst, FenceKind::kProxy, inst.order});
}

void DecodeCopyAndFence(Decoder& d) {
  for (const char* modifier :
       {"global", "shared::cta", "tensormap::generic", "release", "sync", "aligned"}) {
    d.Expect(modifier);
  }
  d.inst.order = {Sem::kRelease, d.TakeScope(Scope::kGpu), Proxy::kTensorMap};
  d.Address();
  d.Address();
  if (d.Immediate() != TensorMap::kSize) d.Refuse("the size must be 128");
  d.inst.traits.collective = true;
  d.inst.exec = CopyAndFence;
}

const Family kFamily{
    {"cp.async.bulk.tensor", DecodeCopy},
    {"cp.reduce.async.bulk.tensor",
     [](Decoder& d) {
       d.Expect("bulk_group");
       DecodeStore(d, TakeReduceOp(d));
     }},
    {"cp.async.bulk.prefetch.tensor", DecodePrefetch},
    {"tensormap.replace", DecodeReplace},
    {"tensormap.cp_fenceproxy", DecodeCopyAndFence},
};

}  // namespace
}  // namespace sim
