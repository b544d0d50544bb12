// mma.sync, the matrix multiply of one warp, with the rounding of the H100's tensor cores.
#include <algorithm>
#include <cmath>

#include "isa/issue.h"
#include "isa/matrix/mma_math.h"

namespace sim {
namespace {

constexpr int kColumns = 8, kMaxRows = 16, kMaxK = 256;

struct Element {
  std::string_view name;
  int bits;
  Type type;
  int min_exponent = 0;  // Of a normal number, as the tensor core sees it.
};

// The tensor core takes 8-bit floats as f16.
constexpr Element kElements[] = {
    {"f16", 16, Type::kF16, -14},
    {"bf16", 16, Type::kBF16, -126},
    {"tf32", 32, Type::kTF32, -126},
    {"f32", 32, Type::kF32, -126},
    {"f64", 64, Type::kF64},
    {"e4m3", 8, Type::kE4M3, -14},
    {"e5m2", 8, Type::kE5M2, -14},
    {"s32", 32, Type::kS32},
    {"s8", 8, Type::kS8},
    {"u8", 8, Type::kU8},
    {"s4", 4, Type::kS8},
    {"u4", 4, Type::kU8},
    {"b1", 1, Type::kU8},
};

struct Form {
  int m, k;
  Element d, a, b, c;
  bool saturate = false, exclusive_or = false;
};

int Registers(const Element& element, int count) {
  return count * element.bits / kWarpSize / std::max(element.bits, 32);
}

// A number and the exponent by which the tensor core aligns it.
struct Term {
  double value;
  int exponent;
};

Term MakeTerm(double value, int min_exponent) {
  int exponent = static_cast<int>(std::bit_cast<uint64_t>(value) >> 52 & 0x7FF) - 1023;
  return {value, value == 0 ? -1000 : std::max(exponent, min_exponent)};
}

// The `index`-th element that a thread holds in the registers from `regs` on.
uint64_t BitsOf(const Warp& warp, const Operand* regs, int bits, int lane, int index) {
  int per_register = std::max(32 / bits, 1);
  return warp.Get(regs[index / per_register], lane) >> index % per_register * bits & LowBits(bits);
}

double ValueOf(const Element& element, uint64_t bits) {
  switch (element.type) {
    case Type::kF16:
      return F16ToFloat(bits);
    case Type::kBF16:
      return BF16ToFloat(bits);
    case Type::kTF32:
      return std::bit_cast<float>(static_cast<uint32_t>(bits) & 0xFFFFE000u);
    case Type::kF32:
      return std::bit_cast<float>(static_cast<uint32_t>(bits));
    case Type::kF64:
      return std::bit_cast<double>(bits);
    case Type::kS8:
    case Type::kS32:
      return SignExtend(bits, element.bits);
    default:
      return ByteValues(element.type)[bits];
  }
}

// Fills `rows` rows of K terms. A's registers alternate between its two groups of 8 rows.
void Gather(const Warp& warp, const Operand* regs, const Element& element, int rows, int k,
            Term* terms) {
  int run = std::max(32 / element.bits, 1), groups = rows / 8;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int i = 0; i < rows * k / kWarpSize; ++i) {
      int reg = i / run, row = lane / 4 + reg % groups * 8;
      int column = (reg / groups * 4 + lane % 4) * run + i % run;
      double value = ValueOf(element, BitsOf(warp, regs, element.bits, lane, i));
      terms[row * k + column] = MakeTerm(value, element.min_exponent);
    }
  }
}

// The tensor core aligns the exact products and `c` to the largest exponent, cuts each to 25 bits
// after the point, and adds them. It truncates an f32 result and rounds an f16 one.
uint64_t FusedDot(const Term* a, const Term* b, int k, Term c, Type type) {
  int exponent = std::max(c.exponent, -133);
  for (int i = 0; i < k; ++i) exponent = std::max(exponent, a[i].exponent + b[i].exponent);
  double plain = c.value;
  for (int i = 0; i < k; ++i) plain += a[i].value * b[i].value;
  if (!std::isfinite(plain)) return EncodeFloat(type, plain);
  double scale = std::ldexp(1.0, 25 - exponent);
  auto total = static_cast<int64_t>(c.value * scale);
  for (int i = 0; i < k; ++i) total += static_cast<int64_t>(a[i].value * b[i].value * scale);
  double sum = total / scale;
  bool truncates = type == Type::kF32 && std::fabs(sum) < 0x1p128;
  return EncodeFloat(type, sum, truncates ? Rounding::kZero : Rounding::kNearestEven);
}

// Two f16 multiplies, of each register's lower and upper pair, and then an ordinary add of `c`.
uint64_t ByteFloatDot(const Form& f, const Term* a, const Term* b, double c) {
  double sum = 0;
  for (int pair : {0, 2}) {
    Term x[16], y[16];
    for (int i = 0; i < f.k / 2; ++i) {
      x[i] = a[i / 2 * 4 + pair + i % 2];
      y[i] = b[i / 2 * 4 + pair + i % 2];
    }
    sum = ValueOf(f.d, FusedDot(x, y, f.k / 2, MakeTerm(sum, f.d.min_exponent), f.d.type));
  }
  return EncodeFloat(f.d.type, AddToOdd(sum, c));
}

// A NaN keeps its payload: that of `b` first, then `c`, then `a`.
double MultiplyAdd(double a, double b, double c) {
  for (double operand : {b, c, a}) {
    if (std::isnan(operand)) return operand + operand;
  }
  return std::fma(a, b, c);
}

uint64_t Dot(const Form& f, const Term* a, const Term* b, double c) {
  if (f.d.type == Type::kF64) {
    for (int i = 0; i < f.k; ++i) c = MultiplyAdd(a[i].value, b[i].value, c);
    return std::bit_cast<uint64_t>(c);
  }
  if (f.d.type == Type::kS32) {
    for (int i = 0; i < f.k; ++i) {
      c += f.exclusive_or ? a[i].value != b[i].value : a[i].value * b[i].value;
    }
    auto total = static_cast<int64_t>(c);
    return static_cast<uint32_t>(f.saturate ? std::clamp<int64_t>(total, INT32_MIN, INT32_MAX)
                                            : total);
  }
  if (f.a.bits == 8) return ByteFloatDot(f, a, b, c);
  return FusedDot(a, b, f.k, MakeTerm(c, f.c.min_exponent), f.d.type);
}

void Multiply(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes)) return;
  const auto& f = inst.Attached<Form>();
  const Operand* d_regs = inst.ops.data();
  const Operand* a_regs = d_regs + Registers(f.d, f.m * kColumns);
  const Operand* b_regs = a_regs + Registers(f.a, f.m * f.k);
  const Operand* c_regs = b_regs + Registers(f.b, f.k * kColumns);
  Term a[kMaxRows * kMaxK], b[kColumns * kMaxK];
  Gather(warp, a_regs, f.a, f.m, f.k, a);
  Gather(warp, b_regs, f.b, kColumns, f.k, b);
  for (int lane = 0; lane < kWarpSize; ++lane) {
    uint64_t results[4] = {};
    int per_register = f.d.bits == 16 ? 2 : 1;
    for (int i = 0; i < f.m / 4; ++i) {
      int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
      double c = ValueOf(f.c, BitsOf(warp, c_regs, f.c.bits, lane, i));
      results[i / per_register] |= Dot(f, a + row * f.k, b + column * f.k, c)
                                   << i % per_register * 16;
    }
    for (int i = 0; d_regs + i < a_regs; ++i) warp.Set(d_regs[i], lane, results[i]);
  }
}

Element TakeElement(Decoder& d) {
  return kElements[d.ExpectOneOf(
      {"f16", "bf16", "tf32", "f32", "f64", "e4m3", "e5m2", "s32", "s8", "u8", "s4", "u4", "b1"})];
}

bool IsModelled(const Form& f) {
  using enum Type;
  Type input = f.a.type, output = f.d.type;
  if (f.c.type != output || f.a.bits != f.b.bits || IsFloat(input) != IsFloat(f.b.type))
    return false;
  if (f.a.bits > 8 && input != f.b.type) return false;
  if (input == kF64) return output == kF64 && f.k <= (f.m == 8 ? 4 : 16);
  int row_bits = f.k * f.a.bits;
  if (row_bits != 128 && (row_bits != 256 || f.m == 8)) return false;
  if (!IsFloat(input)) return f.a.bits <= 8 && output == kS32;
  bool narrow = input == kF16 || f.a.bits == 8;
  return f.m == 16 && input != kF32 && (output == kF32 || (output == kF16 && narrow));
}

void DecodeMultiply(Decoder& d) {
  d.Expect("aligned");
  Form f{};
  for (int m : {8, 16}) {
    for (int k = 4; k <= kMaxK && !f.m; k *= 2) {
      if (d.Accept(Str("m", m, "n8k", k))) f.m = m, f.k = k;
    }
  }
  for (const char* form : {"block_scale", "kind::f8f6f4"}) {
    if (d.Accept(form)) d.Refuse(Str(".", form, " is not modelled"));
  }
  for (Element* element : {&f.d, &f.a, &f.b, &f.c}) *element = TakeElement(d);
  if (!f.m || !IsModelled(f)) d.Refuse("this shape is not modelled for these types");
  d.Expect("row");
  d.Expect("col");
  if (f.a.bits == 1) {
    f.exclusive_or = d.ExpectOneOf({"and", "xor"});
    d.Expect("popc");
  }
  f.saturate = f.d.type == Type::kS32 && d.Accept("satfinite");
  if (f.d.type == Type::kF64) d.Accept("rn");
  Type container = f.d.bits == 64 ? Type::kB64 : Type::kB32;
  d.DstVector(container, Registers(f.d, f.m * kColumns));
  d.SrcVector(container, Registers(f.a, f.m * f.k));
  d.SrcVector(container, Registers(f.b, f.k * kColumns));
  d.SrcVector(container, Registers(f.c, f.m * kColumns));
  d.Attach(f);
  d.inst.exec = Multiply;
}

const Family kFamily{{"mma.sync", DecodeMultiply}};

}  // namespace
}  // namespace sim
