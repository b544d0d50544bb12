#include "search/clock.h"

#include <algorithm>

namespace sim::search {

Clock::Steps& Clock::Chunk::Mutable() {
  if (steps.use_count() > 1) steps = std::make_shared<Steps>(*steps);
  return *steps;
}

Step Clock::At(uint32_t column) const {
  const uint32_t index = column / kChunkColumns;
  const auto chunk = std::ranges::lower_bound(chunks_, index, {}, &Chunk::index);
  return chunk != chunks_.end() && chunk->index == index ? (*chunk->steps)[column % kChunkColumns]
                                                         : 0;
}

bool Clock::HasChunk(uint32_t index) const {
  return std::ranges::binary_search(chunks_, index, {}, &Chunk::index);
}

void Clock::Raise(uint32_t column, Step step) {
  const uint32_t index = column / kChunkColumns;
  auto chunk = std::ranges::lower_bound(chunks_, index, {}, &Chunk::index);
  if (chunk == chunks_.end() || chunk->index != index) {
    chunk = chunks_.insert(chunk, {index, std::make_shared<Steps>()});
  }
  if ((*chunk->steps)[column % kChunkColumns] < step)
    chunk->Mutable()[column % kChunkColumns] = step;
  latest_ = std::max(latest_, step);
}

void Clock::Merge(const Clock& other) {
  latest_ = std::max(latest_, other.latest_);
  auto own = chunks_.begin();
  for (const Chunk& chunk : other.chunks_) {
    if (own != chunks_.end() && own->index < chunk.index) {
      own = std::ranges::lower_bound(own, chunks_.end(), chunk.index, {}, &Chunk::index);
    }
    if (own == chunks_.end() || own->index != chunk.index) {
      own = chunks_.insert(own, chunk);
    } else if (own->steps != chunk.steps) {
      const Steps &ours = *own->steps, &theirs = *chunk.steps;
      Steps both;
      for (size_t i = 0; i < kChunkColumns; ++i) both[i] = std::max(ours[i], theirs[i]);
      if (both == theirs) {
        own->steps = chunk.steps;
      } else if (both != ours) {
        own->Mutable() = both;
      }
    }
    ++own;
  }
}

}  // namespace sim::search
