// ldmatrix, stmatrix and movmatrix.
#include <array>

#include "isa/issue.h"
#include "isa/shared_tile.h"
#include "machine/warp_access.h"

namespace sim {
namespace {

// Each register of the warp holds 8 rows of 16 bytes, whose addresses come from 8 lanes.
using Rows = std::array<std::array<uint8_t, kChunk>, kWarpSize>;

enum class Layout { kPlain, kTransposed16, kTransposed16x16, kTransposed16x8 };

struct MatrixForm {
  Layout layout = Layout::kPlain;
  int registers = 1;
  unsigned source_bits = 8;
};

// Calls `move(part of a register, part of a row, size)` for all of register `reg`.
template <class Move>
void ForEachPart(Layout layout, int reg, uint32_t* values, Rows& rows, Move move) {
  auto* bytes = reinterpret_cast<uint8_t*>(values);
  if (layout == Layout::kPlain) {
    for (int row = 0; row < 8; ++row) move(bytes + row * kChunk, &rows[8 * reg + row][0], kChunk);
    return;
  }
  for (int lane = 0; lane < kWarpSize; ++lane, bytes += 4) {
    int group = lane / 4, pair = 8 * reg + lane % 4 * 2;
    if (layout == Layout::kTransposed16) {
      for (int i = 0; i < 2; ++i) move(bytes + 2 * i, &rows[pair + i][2 * group], 2);
    } else if (layout == Layout::kTransposed16x8) {
      for (int i = 0; i < 4; ++i) move(bytes + i, &rows[pair + i % 2][group + i / 2 * 8], 1);
    } else {
      int first = reg / 2 * 16 + lane % 4 * 4;
      for (int i = 0; i < 4; ++i) move(bytes + i, &rows[first + i][group + reg % 2 * 8], 1);
    }
  }
}

constexpr auto kToRegister = [](uint8_t* reg, uint8_t* row, size_t n) { std::memcpy(reg, row, n); };
constexpr auto kToRow = [](uint8_t* reg, uint8_t* row, size_t n) { std::memcpy(row, reg, n); };

// Reads or writes the rows of `registers` registers.
void Transfer(Warp& warp, const Inst& inst, const Operand& address, int registers, AccessKind kind,
              Rows& rows) {
  WarpRef where;
  for (Mask lanes = LowBits(8 * registers); lanes; lanes &= ~where.spread.lanes) {
    const Agent first{warp, FirstLane(lanes), inst};
    ResolveLanes(first, lanes, inst.space, address, kChunk, kChunk, kind, where);
    RequireSpace(first, where.ref, Space::kShared);
    kind == AccessKind::kRead ? Read(first, where, &rows, kChunk)
                              : Write(first, where, &rows, kChunk);
  }
}

void LoadMatrix(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes)) return;
  const auto& form = inst.Attached<MatrixForm>();
  Rows rows;
  Transfer(warp, inst, inst.ops.back(), form.registers, AccessKind::kRead, rows);
  for (int row = 0; form.source_bits != 8 && row < 8 * form.registers; ++row) {
    SpreadChunk(rows[row].data(), form.source_bits);
  }
  for (int reg = 0; reg < form.registers; ++reg) {
    ForEachPart(form.layout, reg, warp.U32(inst.ops[reg]), rows, kToRegister);
  }
}

void StoreMatrix(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes)) return;
  const auto& form = inst.Attached<MatrixForm>();
  Rows rows;
  for (int reg = 0; reg < form.registers; ++reg) {
    ForEachPart(form.layout, reg, warp.U32(inst.ops[1 + reg]), rows, kToRow);
  }
  Transfer(warp, inst, inst.ops[0], form.registers, AccessKind::kWrite, rows);
}

void MoveMatrix(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes)) return;
  Rows rows;
  ForEachPart(Layout::kPlain, 0, warp.U32(inst.ops[1]), rows, kToRow);
  ForEachPart(Layout::kTransposed16, 0, warp.U32(inst.ops[0]), rows, kToRegister);
}

// Takes the modifiers that ldmatrix and stmatrix share, and those of the shape .m8n8.
MatrixForm TakeForm(Decoder& d, bool m8n8) {
  d.Expect("sync");
  d.Expect("aligned");
  if (d.Choose({"shared", "shared::cta"}) >= 0) d.inst.space = Space::kShared;
  d.inst.traits.collective = true;
  MatrixForm form;
  form.registers = 1 << d.ExpectOneOf({"x1", "x2", "x4"});
  if (m8n8) d.Expect("b16");
  if (m8n8 && d.Accept("trans")) form.layout = Layout::kTransposed16;
  return form;
}

void DecodeLoad(Decoder& d) {
  enum { k8x8, k8x16, k16x16 };
  int shape = d.ExpectOneOf({"m8n8", "m8n16", "m16n16"});
  MatrixForm form = TakeForm(d, shape == k8x8);
  if (shape != k8x8) form.source_bits = TakeSourceFormat(d);
  if (shape == k8x16 && form.source_bits == 8) d.Refuse(".m8n16 needs .b8x16 and a source format");
  if (shape == k16x16) {
    d.Expect("trans");
    if (form.source_bits == 8) d.Expect("b8");
    if (form.registers == 4) d.Refuse(".m16n16 takes .x1 or .x2");
    form.layout = Layout::kTransposed16x16;
    form.registers *= 2;
  }
  d.DstVector(Type::kB32, form.registers);
  d.Address();
  d.Attach(form);
  d.inst.exec = LoadMatrix;
}

void DecodeStore(Decoder& d) {
  bool bytes = d.ExpectOneOf({"m8n8", "m16n8"});
  MatrixForm form = TakeForm(d, !bytes);
  if (bytes) {
    d.Expect("trans");
    d.Expect("b8");
    form.layout = Layout::kTransposed16x8;
  }
  d.Address();
  d.SrcVector(Type::kB32, form.registers);
  d.Attach(form);
  d.inst.exec = StoreMatrix;
}

void DecodeMove(Decoder& d) {
  for (const char* modifier : {"sync", "aligned", "m8n8", "trans", "b16"}) d.Expect(modifier);
  d.Dst(Type::kB32);
  d.Src(Type::kB32);
  d.inst.exec = MoveMatrix;
}

const Family kFamily{
    {"ldmatrix", DecodeLoad}, {"stmatrix", DecodeStore}, {"movmatrix", DecodeMove}};

}  // namespace
}  // namespace sim
