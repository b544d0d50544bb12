#include "isa/matrix/warp_product.h"

#include <algorithm>
#include <cfenv>
#include <cmath>

#include "base/numeric.h"
#include "isa/shared_tile.h"
#include "program/decoder.h"

namespace sim {
namespace {

constexpr int kMaxM = WarpProduct::kMaxM, kMaxDoubles = 16;

void LoadFactor(const Warp& warp, const Operand* regs, const Element& element, int rows, int k,
                float* to) {
  uint8_t bytes[kMaxM * 32];
  const int row_bytes = k * element.bits / 8;
  GatherFactor(warp, regs, rows, row_bytes, bytes);
  if (element.type == Type::kE2M1 && element.bits == 8) {
    for (int i = 0; i < rows * row_bytes; ++i) bytes[i] >>= ContainerShift(4);
  }
  WidenElements(element, bytes, rows * k, to);
}

// Adds the products to `d` in two steps. Term `i` belongs to step `i / run % 2`.
void InTwoSteps(const Arithmetic& f, const Panel& b, const Factor& a, int run, uint32_t* d) {
  const int k = a.k / 2;
  for (int step = 0; step < 2; ++step) {
    float values[kMaxM * Factor::kPitch];
    uint8_t rows[kMaxM * Factor::kPitch];
    for (int j = 0; j < k; ++j) {
      const int i = (j / run * 2 + step) * run + j % run;
      for (int row = 0; row < a.m; ++row) {
        values[row * k + j] = a.values[row * a.k + i];
        rows[row * Factor::kPitch + j] = a.rows_of_b ? a.rows_of_b[row * Factor::kPitch + i] : i;
      }
    }
    b.MultiplyAdd(f, {values, a.m, k, rows}, d);
  }
}

// A NaN keeps its payload: that of `b` first, then `c`, then `a`.
[[gnu::noinline]] double FusedMultiplyAdd(double a, double b, double c) {
  for (double operand : {b, c, a}) {
    if (std::isnan(operand)) return operand + operand;
  }
  return std::fma(a, b, c);
}

}  // namespace

void WarpProduct::TakeOptions(Decoder& d) {
  if (arithmetic.a.bits == 1) {
    arithmetic.exclusive_or = d.ExpectOneOf({"and", "xor"});
    d.Expect("popc");
  } else if (arithmetic.d.type == Type::kS32) {
    arithmetic.saturate = d.Accept("satfinite");
  } else if (arithmetic.d.type == Type::kF64) {
    constexpr int kDirections[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    rounding = kDirections[std::max(d.Choose({"rn", "rz", "rm", "rp"}), 0)];
  }
}

void WarpProduct::LoadFactors(const Warp& warp, const Operand* a_regs, const Operand* b_regs,
                              float* a, float* b) const {
  LoadFactor(warp, a_regs, arithmetic.a, m, stored_k(), a);
  LoadFactor(warp, b_regs, arithmetic.b, kN, k, b);
}

void WarpProduct::MultiplyAdd(const Warp& warp, const Operand* a_regs, const Operand* b_regs,
                              const Sparsity* sparsity, uint32_t* d) const {
  float a[kMaxM * Panel::kMaxK], columns[kN * Panel::kMaxK];
  LoadFactors(warp, a_regs, b_regs, a, columns);
  Panel& b = Panel::Scratch();
  b.Fill(arithmetic.b, columns, k, kN, /*rows_of_n=*/false);
  const Factor factor{a, m, stored_k(), sparsity ? sparsity->RowsOfB(0) : nullptr};
  if (steps == Steps::kOne) return b.MultiplyAdd(arithmetic, factor, d);
  if (steps == Steps::kHalves) return InTwoSteps(arithmetic, b, factor, factor.k / 2, d);
  uint32_t sums[kMaxM * kN] = {};
  InTwoSteps(arithmetic, b, factor, 2, sums);
  for (int i = 0; i < m * kN; ++i) d[i] = Reduce(ReduceOp::kAdd, arithmetic.d.type, d[i], sums[i]);
}

void WarpProduct::MultiplyDoubles(const Warp& warp, const Operand* regs) const {
  const Operand *a_regs = regs + d_registers(), *b_regs = a_regs + a_registers();
  const Operand* c_regs = b_regs + b_registers();
  double a[kMaxM * kMaxDoubles], b[kN * kMaxDoubles];
  GatherFactor(warp, a_regs, m, 8 * k, reinterpret_cast<uint8_t*>(a), sizeof(double));
  GatherFactor(warp, b_regs, kN, 8 * k, reinterpret_cast<uint8_t*>(b), sizeof(double));
  std::fesetround(rounding);
  for (int lane = 0; lane < kWarpSize; ++lane) {
    uint64_t sums[4];
    for (int reg = 0; reg < d_registers(); ++reg) {
      const int row = lane / 4 + reg / 2 * 8, column = lane % 4 * 2 + reg % 2;
      double sum = std::bit_cast<double>(warp.Get(c_regs[reg], lane));
      for (int i = 0; i < k; ++i) sum = FusedMultiplyAdd(a[row * k + i], b[column * k + i], sum);
      sums[reg] = std::bit_cast<uint64_t>(sum);
    }
    for (int reg = 0; reg < d_registers(); ++reg) warp.Set(regs[reg], lane, sums[reg]);
  }
  std::fesetround(FE_TONEAREST);
}

}  // namespace sim
