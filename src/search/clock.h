// The search's vector clocks. They are sparse and share their chunks, as a thread of a large grid
// mostly knows the steps of its own CTA alone.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

namespace sim::search {

// Steps are numbered from one. Zero stands for none, and precedes everything.
using Step = uint32_t;

// The latest known step in each column. A process has a column once it has taken a step.
class Clock {
 public:
  static constexpr uint32_t kChunkColumns = 64;

  Step At(uint32_t column) const;
  Step latest() const { return latest_; }
  // Whether it knows a step in any of the columns of that chunk.
  bool HasChunk(uint32_t index) const;
  void Raise(uint32_t column, Step step);
  void Merge(const Clock& other);

 private:
  using Steps = std::array<Step, kChunkColumns>;
  struct Chunk {
    uint32_t index;
    std::shared_ptr<Steps> steps;
    Steps& Mutable();
  };

  std::vector<Chunk> chunks_;  // By rising index.
  Step latest_ = 0;
};

}  // namespace sim::search
