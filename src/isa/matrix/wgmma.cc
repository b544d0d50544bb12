// wgmma.mma_async. Each warp computes its own 16 rows, in place, when the work completes.
#include "isa/matrix/wgmma.h"

#include <algorithm>

#include "isa/issue.h"
#include "isa/matrix/fragments.h"
#include "isa/matrix/mma_math.h"
#include "isa/shared_tile.h"
#include "program/linker.h"

namespace sim {
namespace {

constexpr int kRows = 16;
constexpr int kRowBytes = 32;  // Of A, as stored.

// The operands after A's, counted from the end.
enum Trailing { kKeepD = 1, kMetadata, kDescriptorB, kDescriptorA };

const Operand& At(const Inst& inst, Trailing operand) { return inst.ops.end()[-operand]; }

uint64_t Descriptor(Warp& warp, const Inst& inst, Trailing operand) {
  const uint64_t* row = warp.U64(At(inst, operand));
  const int other = std::find_if(row, row + kWarpSize, [&](auto x) { return x != row[0]; }) - row;
  if (other < kWarpSize) {
    Fail({warp, other, inst}, "mma-descriptor",
         Str("its matrix descriptor is ", Hex{row[other]}, ", but lane 0 has ", Hex{row[0]}),
         "give every thread of the warpgroup the same descriptor");
  }
  return row[0];
}

class Wgmma : public AsyncOp {
 public:
  Wgmma(Warp& warp, const Inst& inst, const WarpgroupStep& step)
      : AsyncOp(warp, kAllLanes, inst), form_(inst.Attached<WgmmaForm>()), keep_d_(step.keep_d) {
    const Arithmetic& types = form_.arithmetic;
    if (form_.a_registers) {
      GatherFactor(warp, form_.A(inst).data(), kRows, kRowBytes, a_bytes_);
    } else {
      a_ = Locate(step.a_descriptor, form_.transpose_a, warp.index % 4 * kRows, kRows, kRowBytes);
    }
    b_ = Locate(step.b_descriptor, form_.transpose_b, 0, form_.n, form_.k * types.b.bits / 8);
    if (form_.sparse) {
      sparsity_ = std::make_unique<Sparsity>(agent(), At(inst, kMetadata), form_.selector, types.a,
                                             form_.k, /*ordered=*/false);
    }
  }

  void Complete() override {
    static thread_local const auto scratch = std::make_unique_for_overwrite<Scratch>();
    Scratch& s = *scratch;
    const Arithmetic& arithmetic = form_.arithmetic;
    const int n = form_.n, stored_k = 8 * kRowBytes / arithmetic.a.bits;
    LoadA(stored_k, s);
    b_.Read(agent(), warp.cta, s.bytes);
    WidenElements(arithmetic.b, s.bytes, form_.k * n, s.values);
    Panel& b = Panel::Scratch();
    b.Fill(arithmetic.b, s.values, form_.k, n, form_.transpose_b);

    if (keep_d_) {
      GatherAccumulators(warp, inst.ops.data(), arithmetic.d, kRows, n, s.d);
    } else {
      std::fill_n(s.d, kRows * n, 0);
    }
    for (int row = 0; row < kRows; ++row) {
      const uint8_t* rows_of_b = sparsity_ ? sparsity_->RowsOfB(row) : nullptr;
      b.MultiplyAdd(arithmetic, s.a + row * stored_k, rows_of_b, stored_k, s.d + row * n);
    }
    ScatterAccumulators(warp, inst.ops.data(), arithmetic.d, kRows, n, s.d);
  }

 private:
  struct alignas(64) Scratch {
    float values[Panel::kMaxK * Panel::kMaxN];  // In the order of shared memory.
    float a[kRows * Panel::kMaxK];
    uint32_t d[kRows * Panel::kMaxN];
    uint8_t bytes[2 * kRowBytes * Panel::kMaxN];
  };

  // The chunks that hold `count` rows of A or columns of B from `first` on, each of `bytes`.
  SharedTile Locate(uint64_t bits, bool transposed, int first, int count, int bytes) const {
    const auto descriptor = MatrixDescriptor::OfWgmma(agent(), bits);
    if (!transposed) return descriptor.KMajor(agent(), first, count, bytes / kChunk);
    constexpr int kPerChunk = kChunk / 2;  // Only 16-bit types can be transposed.
    return descriptor.MNMajor(bytes / 2, count / kPerChunk, first / kPerChunk);
  }

  void LoadA(int k, Scratch& s) {
    if (!form_.a_registers) a_.Read(agent(), warp.cta, a_bytes_);
    WidenElements(form_.arithmetic.a, a_bytes_, kRows * k, form_.transpose_a ? s.values : s.a);
    if (form_.transpose_a) Transpose(s.values, k, kRows, s.a, k);
    if (form_.negate) std::transform(s.a, s.a + kRows * k, s.a, std::negate());
  }

  const WgmmaForm& form_;
  const bool keep_d_;
  SharedTile a_, b_;
  uint8_t a_bytes_[kRows * kRowBytes];
  std::unique_ptr<Sparsity> sparsity_;
};

void Issue(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes)) return;
  WarpgroupStep step{&inst};
  if (!inst.Attached<WgmmaForm>().a_registers) {
    step.a_descriptor = Descriptor(warp, inst, kDescriptorA);
  }
  step.b_descriptor = Descriptor(warp, inst, kDescriptorB);
  const Mask keep_d = warp.Pred(At(inst, kKeepD));
  if (keep_d && keep_d != kAllLanes) {
    Fail({warp, 0, inst}, "mma-descriptor", Str("scale-d holds only in lanes ", LaneList(keep_d)),
         kOneScaleD);
  }
  step.keep_d = keep_d;
  JoinWarpgroup(warp, step);
  ClaimRegisters(warp, inst);
  Defer(std::make_unique<Wgmma>(warp, inst, step), /*after_earlier=*/true);
}

bool AreValidTypes(const Arithmetic& f) {
  using enum Type;
  const Type a = f.a.type, b = f.b.type, d = f.d.type;
  if (f.a.bits != f.b.bits) return false;
  if (!IsFloat(a)) return !IsFloat(b) && d == kS32 && (f.a.bits == 8 || f.a.bits == 1);
  if ((a == kF16 && b == kF16) || (IsFp8(f.a) && IsFp8(f.b))) return d == kF16 || d == kF32;
  return a == b && (a == kBF16 || a == kTF32) && d == kF32;
}

void TakeShapeAndTypes(Decoder& d, WgmmaForm& form) {
  Arithmetic& f = form.arithmetic;
  for (Element* element : {&f.d, &f.a, &f.b}) *element = TakeElement(d);
  if (!AreValidTypes(f) || (form.sparse && f.a.bits == 1)) d.Refuse("it has no such types");
  form.k = 8 * kRowBytes / f.a.bits * (form.sparse ? 2 : 1);
  for (int n = 8; n <= Panel::kMaxN && !form.n; n += f.d.type == Type::kS32 && n >= 32 ? 16 : 8) {
    if (d.Accept(Str("m64n", n, "k", form.k))) form.n = n;
  }
  if (!form.n) d.Refuse("it has no such shape for these types");
  if (f.a.bits == 1) {
    d.Expect("and");
    d.Expect("popc");
  } else if (f.d.type == Type::kS32) {
    f.saturate = d.Accept("satfinite");
  } else if (f.a.bits == 8) {
    f.fraction_bits = 13;
  }
}

// Takes an immediate that is `no` or `yes`.
bool TakeFlag(Decoder& d, const char* name, int no, int yes) {
  const int64_t value = d.Immediate();
  if (value != no && value != yes) {
    d.Refuse(Str(name, " must be ", no, " or ", yes, ", got ", value));
  }
  return value == yes;
}

void DecodeMultiply(Decoder& d) {
  if (d.sm() != 90) d.Refuse(Str("it needs sm_90a, and the target is sm_", d.sm()));
  WgmmaForm form;
  const Arithmetic& f = form.arithmetic;
  form.sparse = d.Accept("sp");
  d.Expect("sync");
  d.Expect("aligned");
  TakeShapeAndTypes(d, form);

  form.d_registers = d.DstVector(Type::kB32, FragmentRegisters(f.d, kRows * form.n));
  if (d.Peek() == Decoder::Next::kVector) {
    form.a_registers = d.SrcVector(Type::kB32, 4);
  } else {
    d.Src(Type::kB64);
  }
  d.Src(Type::kB64);
  if (form.sparse) {
    form.selector = Sparsity::TakeOperands(d, f.a, form.k);
  } else {
    d.Constant(Type::kB32, 0);
  }
  d.Src(Type::kPred);
  if (IsFloat(f.a.type)) {
    form.negate = TakeFlag(d, "the scale of A", 1, -1);
    form.negate ^= TakeFlag(d, "the scale of B", 1, -1);
  }
  if (f.a.bits == 16) {
    form.transpose_a = !form.a_registers && TakeFlag(d, "the transpose of A", 0, 1);
    form.transpose_b = TakeFlag(d, "the transpose of B", 0, 1);
  }

  for (const Operand& reg : std::span(d.inst.ops).first(form.d_registers + form.a_registers)) {
    if (reg.bank == Operand::kRegisters) d.linker().Pin(reg);
  }
  d.linker().RequirePass(WatchWgmmaRegisters);
  d.Attach(form);
  d.inst.traits.async = AsyncKind::kWgmma;
  d.inst.traits.collective = true;
  d.inst.exec = Issue;
}

const Family kFamily{{"wgmma.mma_async", DecodeMultiply}};

}  // namespace
}  // namespace sim
