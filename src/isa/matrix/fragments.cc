#include "isa/matrix/fragments.h"

#include <algorithm>

#include "base/simd.h"
#include "machine/report.h"
#include "program/decoder.h"

namespace sim {
namespace {

Quad* QuadsOf(const OperandRows& warp, const Operand& reg) {
  return reinterpret_cast<Quad*>(warp.Of(reg));
}

// Each 4-bit code of the metadata picks two of four places. A tf32 element fills two places, and a
// place holds two 4-bit elements.
int StoredPerCode(const Element& a) { return a.bits == 32 ? 1 : a.bits == 4 ? 4 : 2; }

// Four lanes have room for 32 codes, which serve two rows.
int Selectors(const Element& a, int k) { return 32 * StoredPerCode(a) / k; }

}  // namespace

int FragmentRegisters(const Element& element, int count) {
  return count * element.bits / kWarpSize / std::max(element.bits, 32);
}

void GatherFactor(const Warp& warp, const Operand* regs, int rows, int bytes, uint8_t* to,
                  int word) {
  const int run = 4 * word;
  for (int column = 0; column < bytes; column += run) {
    for (int first = 0; first < rows; first += 8) {
      const uint8_t* from = warp.Row<uint8_t>(*regs++);
      for (int row = 0; row < 8; ++row) {
        std::memcpy(to + (first + row) * bytes + column, from + row * run, run);
      }
    }
  }
}

// A lane holds two adjacent columns of every eight: in two registers, or in the halves of one.
void GatherAccumulators(OperandRows warp, const Operand* regs, const Element& element, int rows,
                        int n, uint32_t* to) {
  const bool halves = element.bits == 16;
  for (int column = 0; column < n; column += 8) {
    for (int first = 0; first < rows; first += 8, regs += halves ? 1 : 2) {
      const Quad *evens = QuadsOf(warp, regs[0]), *odds = QuadsOf(warp, regs[!halves]);
      for (int row = 0; row < 8; ++row) {
        const Quad even = halves ? evens[row] & 0xFFFF : evens[row];
        const Quad odd = halves ? odds[row] >> 16 : odds[row];
        Quad* cells = reinterpret_cast<Quad*>(to + (first + row) * n + column);
        cells[0] = Pick<0, 4, 1, 5>(even, odd);
        cells[1] = Pick<2, 6, 3, 7>(even, odd);
      }
    }
  }
}

void ScatterAccumulators(OperandRows warp, const Operand* regs, const Element& element, int rows,
                         int n, const uint32_t* from) {
  const bool halves = element.bits == 16;
  for (int column = 0; column < n; column += 8) {
    for (int first = 0; first < rows; first += 8, regs += halves ? 1 : 2) {
      Quad *evens = QuadsOf(warp, regs[0]), *odds = QuadsOf(warp, regs[!halves]);
      for (int row = 0; row < 8; ++row) {
        const Quad* cells = reinterpret_cast<const Quad*>(from + (first + row) * n + column);
        const Quad even = Pick<0, 2, 4, 6>(cells[0], cells[1]);
        const Quad odd = Pick<1, 3, 5, 7>(cells[0], cells[1]);
        evens[row] = even;
        odds[row] = halves ? even | odd << 16 : odd;
      }
    }
  }
}

int Sparsity::TakeOperands(Decoder& d, const Element& a, int k) {
  d.Src(Type::kB32);
  const int64_t selector = d.Immediate();
  if (selector < 0 || selector >= Selectors(a, k)) {
    d.Refuse(Str("the sparsity selector must be in 0..", Selectors(a, k) - 1, ", got ", selector));
  }
  return selector;
}

Sparsity::Sparsity(const Agent& agent, const Operand& metadata, int selector, const Element& a,
                   int k, bool ordered) {
  const uint32_t* words = agent.warp.U32(metadata);
  const int stored = StoredPerCode(a), lanes = 4 / Selectors(a, k);
  for (int row = 0; row < kRows; ++row) {
    for (int index = 0, at = 0; at < k / 2; ++index, at += stored) {
      // A word has four codes of each of its two rows, or for narrow types eight codes of one.
      const int lower = row / 8, wide = a.bits > 8;
      const int lane = row % 8 * 4 + selector * lanes + (wide ? index / 4 : index / 8 * 2 + lower);
      const uint32_t code = words[lane] >> 4 * (wide ? lower * 4 + index % 4 : index % 8) & 15;
      const uint32_t places[2] = {code & 3, code >> 2};
      if (stored == 1 ? code != 0b0100 && code != 0b1110
                      : places[0] == places[1] || (ordered && places[0] > places[1])) {
        Fail(
            {agent.warp, lane, agent.inst}, "mma-metadata",
            Str("the sparsity metadata ", Hex{words[lane]}, " holds the invalid code ", Hex{code}));
      }
      for (int i = 0; i < stored; ++i) {
        const int offset = stored == 1   ? places[0] / 2
                           : stored == 2 ? places[i]
                                         : places[i / 2] * 2 + i % 2;
        rows_[row][at + i] = 2 * at + offset;
      }
    }
  }
}

}  // namespace sim
