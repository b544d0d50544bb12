// Swizzled tiles in shared memory, as TMA and the tensor core see them.
#pragma once

#include <vector>

#include "machine/machine.h"

namespace sim {

// Tiles move in chunks of 16 bytes.

constexpr Order kAsyncProxy{.proxy = Proxy::kAsync};

// Permutes pieces of `atom` bytes within each `span`, by the number of the 128-byte line.
struct Swizzle {
  uint32_t span = kChunk;
  uint32_t atom = kChunk;
  uint32_t first_line = 0;  // The line on which the pattern starts.

  bool active() const { return span > kChunk; }
  SwizzleMode mode() const { return {uint8_t(span), uint8_t(atom)}; }
  uint32_t period() const { return 128 * (span / atom); }
  uint32_t operator()(uint32_t address) const {
    return address ^ (((address >> 7) - first_line) << std::countr_zero(atom) & (span - 1));
  }
  // Warns if a tile at `address` does not begin on the pattern's first line.
  void CheckStart(const Agent& agent, uint32_t address) const;
};

// The offsets of a tile's chunks, in the order of its elements.
struct SharedTile {
  std::vector<uint32_t> chunks;

  size_t bytes() const { return chunks.size() * kChunk; }
  void Read(const Agent& agent, const Cta& cta, uint8_t* to) const {
    ReadChunks(agent, cta, chunks, to, kAsyncProxy);
  }
  void Write(const Agent& agent, const Cta& cta, const uint8_t* from) const {
    WriteChunks(agent, cta, chunks, from, kAsyncProxy);
  }
};

// The shared-memory descriptor of wgmma, tcgen05.mma and tcgen05.cp.
class MatrixDescriptor {
 public:
  MatrixDescriptor() = default;
  // Faults on bits that no valid descriptor has.
  MatrixDescriptor(const Agent& agent, uint64_t bits);
  // Hopper's has fewer fields, and ignores the bits between them.
  static MatrixDescriptor OfWgmma(const Agent& agent, uint64_t bits);

  // `rows` of `chunks` each. A row runs along K in the first, and along M or N in the second.
  SharedTile KMajor(const Agent& agent, uint32_t first_row, uint32_t rows, uint32_t chunks) const;
  SharedTile MNMajor(uint32_t rows, uint32_t chunks, uint32_t first_chunk = 0) const;
  bool has_wide_atoms() const { return swizzle_.atom > kChunk; }

 private:
  uint32_t start_ = 0, leading_ = 0, stride_ = 0;
  bool absolute_leading_ = false;
  bool of_wgmma_ = false;
  Swizzle swizzle_;
};

// Spreads the 16 elements of 4 or 6 bits at the start of `chunk` into the low bits of its bytes.
void SpreadChunk(uint8_t* chunk, unsigned bits);

// The tensor core keeps a 4-bit float in bits 2 to 5 of a byte, and a 6-bit one in bits 0 to 5.
constexpr unsigned ContainerShift(unsigned bits) { return bits == 4 ? 2 : 0; }

}  // namespace sim
