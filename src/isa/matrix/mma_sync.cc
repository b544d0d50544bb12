// mma.sync and mma.sp, the matrix multiply of one warp, with sm_120's kinds and block scales.
#include <cmath>

#include "isa/issue.h"
#include "isa/matrix/mma_math.h"
#include "isa/matrix/warp_product.h"

namespace sim {
namespace {

constexpr int kN = WarpProduct::kN, kMaxM = WarpProduct::kMaxM, kMaxScales = 4;

enum class Kind { kNone = -1, kF8F6F4, kMxF8F6F4, kMxF4, kMxF4NvF4 };

// The operands are the registers of D, A, B and C; the sparsity metadata; and for each of A and B,
// its scales, their byte ID and their thread ID.
struct Form : WarpProduct {
  int selector = 0;
  bool ordered_metadata = false;
  int scales = 0;  // Per row of A and column of B.
  Type scale_type = Type::kUE8M0;
};

// The scales of `rows` rows of A or columns of B. Each group of four lanes has those of its rows.
void LoadScales(Warp& warp, const Inst& inst, const Operand* ops, int rows, double* to) {
  const Form& f = inst.Attached<Form>();
  const int lanes = rows / 8;
  for (int row = 0; row < rows; ++row) {
    const int first = row % 8 * 4;
    const int byte = warp.Get(ops[1], first), thread = warp.Get(ops[2], first);
    if (byte % f.scales || byte >= kMaxScales || thread >= 4 / lanes) {
      Fail({warp, first, inst}, "mma-descriptor",
           Str("the scale selector {", byte, ", ", thread,
               "} needs a byte ID that is a multiple of ", f.scales,
               " below 4, and a thread ID below ", 4 / lanes));
    }
    const uint32_t word = warp.U32(ops[0])[first + thread * lanes + row / 8] >> 8 * byte;
    for (int i = 0; i < f.scales; ++i) *to++ = ByteValues(f.scale_type)[word >> 8 * i & 0xFF];
  }
}

// Adds the scaled products in double precision, and truncates as the other kinds do.
void ScaledMultiplyAdd(Warp& warp, const Inst& inst, const Operand* a_regs, const Operand* b_regs,
                       const Sparsity* sparsity, uint32_t* d) {
  const Form& f = inst.Attached<Form>();
  float a[kMaxM * Panel::kMaxK], b[kN * Panel::kMaxK];
  double a_scales[kMaxM * kMaxScales], b_scales[kN * kMaxScales];
  f.LoadFactors(warp, a_regs, b_regs, a, b);
  LoadScales(warp, inst, &inst.ops.end()[-6], f.m, a_scales);
  LoadScales(warp, inst, &inst.ops.end()[-3], kN, b_scales);
  const int terms = f.stored_k(), block = terms / f.scales;
  for (int row = 0; row < f.m; ++row) {
    for (int column = 0; column < kN; ++column, ++d) {
      double total = std::bit_cast<float>(*d);
      for (int scale = 0; scale < f.scales; ++scale) {
        double sum = 0;
        for (int i = scale * block; i < (scale + 1) * block; ++i) {
          sum += a[row * terms + i] * b[column * f.k + (sparsity ? sparsity->RowsOfB(row)[i] : i)];
        }
        total += sum * a_scales[row * f.scales + scale] * b_scales[column * f.scales + scale];
      }
      *d = RoundSum(Type::kF32, total);
    }
  }
}

void Multiply(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes)) return;
  const Form& f = inst.Attached<Form>();
  const Element& type = f.arithmetic.d;
  const Operand* d_regs = inst.ops.data();
  if (type.type == Type::kF64) return f.MultiplyDoubles(warp, d_regs);
  const Operand *a_regs = d_regs + f.d_registers(), *b_regs = a_regs + f.a_registers();
  const Operand* c_regs = b_regs + f.b_registers();
  std::optional<Sparsity> metadata;
  if (f.sparse) {
    metadata.emplace(Agent{warp, 0, inst}, c_regs[f.d_registers()], f.selector, f.arithmetic.a, f.k,
                     f.ordered_metadata);
  }
  const Sparsity* sparsity = metadata ? &*metadata : nullptr;
  uint32_t d[kMaxM * kN];
  GatherAccumulators(warp, c_regs, type, f.m, kN, d);
  if (f.scales) {
    ScaledMultiplyAdd(warp, inst, a_regs, b_regs, sparsity, d);
  } else {
    f.MultiplyAdd(warp, a_regs, b_regs, sparsity, d);
  }
  ScatterAccumulators(warp, d_regs, type, f.m, kN, d);
}

bool IsModelled(const Form& f, Kind kind) {
  using enum Type;
  const auto& [d, a, b] = std::tie(f.arithmetic.d, f.arithmetic.a, f.arithmetic.b);
  if (a.bits != b.bits || IsFloat(a.type) != IsFloat(b.type) || (a.bits > 8 && a != b))
    return false;
  if (f.sparse && (f.m == 8 || a.bits == 1 || a.bits == 64)) return false;
  const bool byte_floats = IsFloat(a.type) && a.bits <= 8;
  if (kind != Kind::kNone && !byte_floats) return false;
  if (a.type == kF64) return d.type == kF64 && f.k <= (f.m == 8 ? 4 : 16);
  const int row_bits = f.stored_k() * a.bits;
  if (row_bits != 128 && (row_bits != 256 || f.m == 8)) return false;
  if (!IsFloat(a.type)) return a.bits <= 8 && d.type == kS32;
  if (f.m != 16 || a.type == kF32 || (d.type != kF32 && d.type != kF16)) return false;
  if (!byte_floats) return d.type == kF32 || a.type == kF16;
  if (kind != Kind::kNone) return row_bits == 256 && (d.type == kF32 || kind == Kind::kF8F6F4);
  return IsFp8(a) && IsFp8(b) && (!f.sparse || (row_bits == 256 && d.type == kF32));
}

void TakeScaling(Decoder& d, Kind kind, Form& f) {
  d.Expect("block_scale");
  const int given = d.Choose({"scale_vec::1X", "scale_vec::2X", "scale_vec::4X"});
  const int usual = kind == Kind::kMxF8F6F4 ? 1 : 2;
  f.scales = given < 0 ? usual : 1 << given;
  f.scale_type = d.TakeType({Type::kUE8M0, Type::kUE4M3});
  const bool plain = f.scales == usual && f.scale_type == Type::kUE8M0;
  if (kind == Kind::kMxF4NvF4 ? given < 0 || !(plain || f.scales == 4) : !plain) {
    d.Refuse("this kind has no such scales");
  }
  if (kind == Kind::kMxF8F6F4) return;
  for (Element* element : {&f.arithmetic.a, &f.arithmetic.b}) {
    if (element->type != Type::kE2M1) d.Refuse("this kind takes only .e2m1");
    element->bits = 4;
  }
}

void DecodeMultiply(Decoder& d, Form f) {
  Arithmetic& types = f.arithmetic;
  for (std::string_view modifier : {"aligned", "row", "col"}) d.Expect(modifier);
  for (int m : {8, 16}) {
    for (int k = 4; k <= Panel::kMaxK && !f.m; k *= 2) {
      if (d.Accept(Str("m", m, "n8k", k))) f.m = m, f.k = k;
    }
  }
  const Kind kind{d.Choose({"kind::f8f6f4", "kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4"})};
  for (Element* element : {&types.d, &types.a, &types.b}) *element = TakeElement(d);
  const Element c = TakeElement(d);
  if (kind > Kind::kF8F6F4) TakeScaling(d, kind, f);
  if (!f.m || c != types.d || !IsModelled(f, kind)) {
    d.Refuse("this shape is not modelled for these types");
  }
  f.TakeOptions(d);
  if (kind == Kind::kNone && IsFp8(types.a) && d.sm() < 120) {
    // For sm_90 and sm_100, ptxas converts them to f16.
    f.steps = WarpProduct::Steps::kBytePairs;
    types.a.min_exponent = types.b.min_exponent = -14;
  }

  d.DstVector(f.register_type(), f.d_registers());
  for (int count : {f.a_registers(), f.b_registers(), f.d_registers()}) {
    d.SrcVector(f.register_type(), count);
  }
  if (f.sparse) f.selector = Sparsity::TakeOperands(d, types.a, f.k);
  for (int factor = 0; f.scales && factor < 2; ++factor) {
    d.Src(Type::kB32);
    d.SrcVector(Type::kU16, 2);
  }
  d.Attach(f);
  d.inst.exec = Multiply;
}

template <bool kOrdered>
void DecodeSparse(Decoder& d) {
  d.Expect("sync");
  Form form;
  form.sparse = true;
  form.ordered_metadata = kOrdered;
  DecodeMultiply(d, form);
}

const Family kFamily{{"mma.sync", [](Decoder& d) { DecodeMultiply(d, {}); }},
                     {"mma.sp", DecodeSparse<false>},
                     {"mma.sp::ordered_metadata", DecodeSparse<true>}};

}  // namespace
}  // namespace sim
