// The SIMD video instructions, such as vsub4, behind CUDA's __vsubss4 and its relatives. Operands
// with selectors or masks are not modelled.
#include <algorithm>

#include "isa/lanewise.h"

namespace sim {
namespace {

using enum Type;

using Combine = int (*)(int a, int b);

struct Video {
  unsigned width;  // Of one field.
  Combine combine;
  bool signed_result = false, signed_a = false, signed_b = false;
  bool saturates = false, accumulates = false;
};

bool TakeSigned(Decoder& d) { return d.TakeType({kU32, kS32}) == kS32; }

void TakeSources(Decoder& d, Video v) {
  v.signed_a = TakeSigned(d);
  v.signed_b = TakeSigned(d);
  v.accumulates = !v.saturates && d.Accept("add");
  TakeOperands(d, kB32, 3);
  d.Attach(v);
  d.inst.exec = EachLane([](const Inst& inst, uint32_t a, uint32_t b, uint32_t c) {
    const auto& v = inst.Attached<Video>();
    uint32_t mask = LowBits(v.width), packed = 0;
    auto field = [&](uint32_t x, bool is_signed) -> int {
      return is_signed ? SignExtend(x, v.width) : x & mask;
    };
    for (unsigned at = 0; at < 32; at += v.width) {
      int value = v.combine(field(a >> at, v.signed_a), field(b >> at, v.signed_b));
      if (v.saturates) value = ClampInteger(value, v.width, v.signed_result);
      packed |= (value & mask) << at;
      c += value;
    }
    return v.accumulates ? c : packed;
  });
}

template <unsigned kFields, Combine kCombine>
void DecodeArithmetic(Decoder& d) {
  TakeSources(d, {.width = 32 / kFields,
                  .combine = kCombine,
                  .signed_result = TakeSigned(d),
                  .saturates = d.Accept("sat")});
}

template <class Compare>
int Test(int a, int b) {
  return Compare{}(a, b);
}

template <unsigned kFields>
void DecodeSet(Decoder& d) {
  constexpr Combine kTests[] = {Test<std::equal_to<>>, Test<std::not_equal_to<>>,
                                Test<std::less<>>,     Test<std::less_equal<>>,
                                Test<std::greater<>>,  Test<std::greater_equal<>>};
  TakeSources(d, {32 / kFields, kTests[d.ExpectOneOf({"eq", "ne", "lt", "le", "gt", "ge"})]});
}

int Add(int a, int b) { return a + b; }
int Sub(int a, int b) { return a - b; }
int Average(int a, int b) { return (a + b + (a + b >= 0)) >> 1; }
int Distance(int a, int b) { return std::abs(a - b); }
int Min(int a, int b) { return std::min(a, b); }
int Max(int a, int b) { return std::max(a, b); }

// clang-format off
const Family kFamily{
    {"vadd2", DecodeArithmetic<2, Add>},          {"vadd4", DecodeArithmetic<4, Add>},
    {"vsub2", DecodeArithmetic<2, Sub>},          {"vsub4", DecodeArithmetic<4, Sub>},
    {"vavrg2", DecodeArithmetic<2, Average>},     {"vavrg4", DecodeArithmetic<4, Average>},
    {"vabsdiff2", DecodeArithmetic<2, Distance>}, {"vabsdiff4", DecodeArithmetic<4, Distance>},
    {"vmin2", DecodeArithmetic<2, Min>},          {"vmin4", DecodeArithmetic<4, Min>},
    {"vmax2", DecodeArithmetic<2, Max>},          {"vmax4", DecodeArithmetic<4, Max>},
    {"vset2", DecodeSet<2>},                      {"vset4", DecodeSet<4>},
};
// clang-format on

}  // namespace
}  // namespace sim
