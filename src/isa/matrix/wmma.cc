// wmma.load, wmma.mma and wmma.store. The ISA leaves the fragments' layouts open: these are the
// H100's, where a wmma.mma is one or two mma.sync.
#include <algorithm>

#include "isa/issue.h"
#include "isa/matrix/warp_product.h"

namespace sim {
namespace {

constexpr int kN = WarpProduct::kN;

struct Shape {
  int m, n, k;

  // m8n32 is computed as its transpose, with A and B exchanged.
  bool transposed() const { return n == 32; }
  int product_rows() const { return m * n == 64 ? 8 : 16; }
  int products() const { return m * n / product_rows() / kN; }

  bool Takes(const Element& factor) const {
    using enum Type;
    const Type type = factor.type;
    if (k == 16) return type == kF16 || type == kBF16 || (!IsFloat(type) && factor.bits == 8);
    if (k < 16) return type == (k == 8 ? kTF32 : kF64);
    return k * factor.bits == 128;
  }
  bool Accumulates(Type type) const {
    using enum Type;
    if (k == 16) return type == kF16 || type == kF32 || type == kS32;
    return type == (k == 8 ? kF32 : k == 4 ? kF64 : kS32);
  }
};

Shape TakeShape(Decoder& d) {
  constexpr Shape kShapes[] = {{16, 16, 16}, {8, 32, 16}, {32, 8, 16}, {16, 16, 8},
                               {8, 8, 4},    {8, 8, 32},  {8, 8, 128}};
  d.Expect("sync");
  d.Accept("aligned");
  return kShapes[d.ExpectOneOf(
      {"m16n16k16", "m8n32k16", "m32n8k16", "m16n16k8", "m8n8k4", "m8n8k32", "m8n8k128"})];
}

// An f16 factor always has eight registers, and repeats itself to fill them.
int FactorRegisters(const Element& element, int count) {
  return element.type == Type::kF16 ? 8 : FragmentRegisters(element, count);
}

// A load or a store. It moves units: elements, or bytes where elements are smaller.
struct Transfer {
  int lines, line_units;  // The rows in memory, or the columns.
  int element_bits, unit_bytes;
  int registers;
  std::vector<uint16_t> places;  // Of each unit of each register's row, in the packed lines.
};

// Where unit `index` of a lane's fragment lies, as (row, k) of A or (column, k) of B.
std::pair<int, int> PlaceInFactor(int lane, int index, int rows, int units, int run, int group) {
  const int reg = index / run % (rows * units / run / kWarpSize);
  const int per_product = group * units / run / kWarpSize, eights = group / 8;
  return {reg / per_product * group + reg % eights * 8 + lane / 4,
          (reg % per_product / eights * 4 + lane % 4) * run + index % run};
}

// The same for an accumulator, as (row, column).
std::pair<int, int> PlaceInSum(int lane, int index, const Shape& shape) {
  int row = lane / 4 + index / 2 % 2 * 8, column = lane % 4 * 2 + index % 2;
  (shape.m == 16 ? column : row) += index / 4 * (shape.m == 16 ? kN : 16);
  return shape.transposed() ? std::pair(column, row) : std::pair(row, column);
}

Transfer TakeTransfer(Decoder& d, char matrix) {
  const Shape shape = TakeShape(d);
  const Element element = TakeElement(d);
  const bool factor = matrix == 'a' || matrix == 'b';
  if (factor ? !shape.Takes(element) : !shape.Accumulates(element.type)) {
    d.Refuse("it has no such type for this shape");
  }
  // B is described by its transpose, so that K runs along the rows of both factors.
  const bool by_rows = d.ExpectOneOf({"row", "col"}) == (matrix == 'b');
  if (element.bits < 8 && !by_rows) d.Refuse("elements of under 8 bits must be packed along K");
  if (const Space space = d.TakeSpace();
      space != Space::kGeneric && space != Space::kGlobal && space != Space::kShared) {
    d.Refuse("it reaches only global and shared memory");
  }
  d.inst.traits.collective = true;
  d.inst.type = element.bits == 64 ? Type::kB64 : Type::kB32;

  const int rows = matrix == 'b' ? shape.n : shape.m, columns = factor ? shape.k : shape.n;
  const int unit_bytes = std::max(element.bits / 8, 1), run = Bytes(d.inst.type) / unit_bytes;
  const int units = columns * element.bits / 8 / unit_bytes;
  const int registers = (factor ? FactorRegisters : FragmentRegisters)(element, rows * columns);
  Transfer transfer{
      by_rows ? rows : units, by_rows ? units : rows, element.bits, unit_bytes, registers, {}};
  const int group = (matrix == 'a') != shape.transposed() ? shape.product_rows() : kN;
  for (int i = 0; i < registers * kWarpSize * run; ++i) {
    const int lane = i / run % kWarpSize, index = i / run / kWarpSize * run + i % run;
    const auto [row, unit] = factor ? PlaceInFactor(lane, index, rows, units, run, group)
                                    : PlaceInSum(lane, index, shape);
    transfer.places.push_back(by_rows ? row * units + unit : unit * rows + row);
  }
  return transfer;
}

// Calls `move(agent, place in memory, its packed copy, size)` for each line.
template <class Move>
void ForEachLine(Warp& warp, const Inst& inst, const Operand& address, uint8_t* packed, Move move) {
  const auto& t = inst.Attached<Transfer>();
  const Agent agent{warp, 0, inst};
  const uint64_t base = warp.Address(address, 0), stride = warp.Get(inst.ops.back(), 0);
  for (int lane = 1; lane < kWarpSize; ++lane) {
    if (warp.Address(address, lane) == base && warp.Get(inst.ops.back(), lane) == stride) continue;
    Fail({warp, lane, inst}, "wmma-divergent-operand",
         "its address or its stride differs from lane 0's");
  }
  // CUDA asks for strides of 16 bytes, which is less than the ISA does.
  const uint32_t size = t.line_units * t.unit_bytes, align = std::min(size, kChunk);
  if (stride * t.element_bits % (8 * align)) {
    Fail(agent, "misaligned-access",
         Str("the stride, ", stride, " elements, is not a multiple of ", align, " bytes"));
  }
  for (int line = 0; line < t.lines; ++line) {
    const uint64_t at = base + line * stride * t.element_bits / 8;
    const Ref ref = Resolve(agent, inst.space, at, size, align);
    if (ref.space != Space::kGlobal && ref.space != Space::kShared) {
      Fail(agent, "out-of-bounds", Str(Describe(ref), " is not in global or shared memory"));
    }
    move(Agent{warp, line, inst}, ref, packed + line * size, size);
  }
}

// Calls `move(part of a register, its packed copy, size)` for each unit.
template <class Move>
void ForEachUnit(Warp& warp, const Inst& inst, const Operand* regs, uint8_t* packed, Move move) {
  const auto& t = inst.Attached<Transfer>();
  const uint16_t* place = t.places.data();
  for (const Operand& reg : std::span(regs, t.registers)) {
    for (uint32_t at = 0; at < kWarpSize * Bytes(inst.type); at += t.unit_bytes) {
      move(warp.Row<uint8_t>(reg) + at, packed + *place++ * t.unit_bytes, t.unit_bytes);
    }
  }
}

constexpr size_t kMaxMatrixBytes = 1024;

void LoadFragment(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes)) return;
  uint8_t packed[kMaxMatrixBytes];
  ForEachLine(warp, inst, inst.ops.end()[-2], packed, [](auto... line) { Read(line...); });
  ForEachUnit(warp, inst, &inst.ops[0], packed,
              [](uint8_t* reg, uint8_t* unit, int size) { std::copy_n(unit, size, reg); });
}

void StoreFragment(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes)) return;
  uint8_t packed[kMaxMatrixBytes];
  ForEachUnit(warp, inst, &inst.ops[1], packed,
              [](uint8_t* reg, uint8_t* unit, int size) { std::copy_n(reg, size, unit); });
  ForEachLine(warp, inst, inst.ops[0], packed, [](auto... line) { Write(line...); });
}

void FinishTransfer(Decoder& d, Transfer transfer, Handler exec) {
  if (d.More()) {
    d.Src(Type::kB32);
  } else {
    d.Constant(Type::kB32, transfer.line_units * transfer.unit_bytes * 8 / transfer.element_bits);
  }
  d.Attach(std::move(transfer));
  d.inst.exec = exec;
}

void DecodeLoad(Decoder& d) {
  Transfer transfer = TakeTransfer(d, 'a' + d.ExpectOneOf({"a", "b", "c"}));
  d.DstVector(d.inst.type, transfer.registers);
  d.Address();
  FinishTransfer(d, std::move(transfer), LoadFragment);
}

void DecodeStore(Decoder& d) {
  d.Expect("d");
  Transfer transfer = TakeTransfer(d, 'd');
  d.Address();
  d.SrcVector(d.inst.type, transfer.registers);
  FinishTransfer(d, std::move(transfer), StoreFragment);
}

struct Form : WarpProduct {
  Shape shape;
  Element d, c;                   // If only one of them is f16, the sum is in f32.
  int first_a, first_b, first_c;  // Among the operands.
};

void Convert(Type from, Type to, std::span<uint32_t> cells) {
  if (from == to) return;
  for (uint32_t& cell : cells) cell = EncodeFloat(to, DecodeFloat(from, cell));
}

void Multiply(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes)) return;
  const Form& f = inst.Attached<Form>();
  const Operand* ops = inst.ops.data();
  if (f.d.type == Type::kF64) return f.MultiplyDoubles(warp, ops);
  const Operand *a = ops + f.first_a, *b = ops + f.first_b;
  if (f.shape.transposed()) std::swap(a, b);
  const int cells = f.m * kN;
  uint32_t sums[2][WarpProduct::kMaxM * kN];
  for (int i = 0; i < f.shape.products(); ++i) {
    const std::span sum(sums[i], cells);
    const Operand* c = ops + f.first_c + i * FragmentRegisters(f.c, cells);
    GatherAccumulators(warp, c, f.c, f.m, kN, sums[i]);
    Convert(f.c.type, f.arithmetic.d.type, sum);
    f.MultiplyAdd(warp, a, b, nullptr, sums[i]);
    Convert(f.arithmetic.d.type, f.d.type, sum);
    f.shape.m == 16 ? b += f.b_registers() : a += f.a_registers();
  }
  for (int i = 0; i < f.shape.products(); ++i) {
    ScatterAccumulators(warp, ops + i * FragmentRegisters(f.d, cells), f.d, f.m, kN, sums[i]);
  }
}

void DecodeMultiply(Decoder& d) {
  using enum Type;
  Form f{};
  const Shape shape = f.shape = TakeShape(d);
  for (int factor = 0; factor < 2; ++factor) d.ExpectOneOf({"row", "col"});
  Element a = kHalf, b = kHalf;
  f.d = TakeElement(d);
  f.c = TakeElement(d);
  const bool halves = f.c.type == kF16 || f.c.type == kF32;  // Then the text names no factors.
  if (!halves) a = f.c, b = TakeElement(d), f.c = TakeElement(d);
  const Type sum = a.type == kF64 ? kF64 : IsFloat(a.type) ? kF32 : kS32;
  const bool valid_sum =
      halves ? f.d.type == kF16 || f.d.type == kF32 : f.d.type == sum && f.c == f.d;
  if (a != b || !shape.Takes(a) || !valid_sum) d.Refuse("it has no such types for this shape");
  f.arithmetic = {f.d.bits > f.c.bits ? f.d : f.c, a, b};
  f.m = shape.product_rows();
  f.k = shape.k;
  if (a.type == kTF32) f.steps = WarpProduct::Steps::kHalves;
  f.TakeOptions(d);

  const Type word = f.register_type();
  f.first_a = d.DstVector(word, FragmentRegisters(f.d, shape.m * shape.n));
  f.first_b = f.first_a + d.SrcVector(word, FactorRegisters(a, shape.m * shape.k));
  f.first_c = f.first_b + d.SrcVector(word, FactorRegisters(b, shape.k * shape.n));
  d.SrcVector(word, FragmentRegisters(f.c, shape.m * shape.n));
  d.Attach(f);
  d.inst.exec = Multiply;
}

const Family kFamily{
    {"wmma.load", DecodeLoad}, {"wmma.store", DecodeStore}, {"wmma.mma", DecodeMultiply}};

}  // namespace
}  // namespace sim
