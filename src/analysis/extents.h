// Holds each access to the extents of the buffers that its source line names.
//
// PTX keeps no trace of a pooled buffer or of a view of a peer's memory, but it keeps each
// instruction's line. The check allows for the ways in which the compiler blurs that: it makes a
// vector of neighbouring accesses, merges those of two branches, and
// moves an access out of a loop, where it seems to belong to the line before. An access that
// one of these may explain gets a note in place of an error.
#pragma once

#include "machine/observer.h"
#include "machine/places.h"

namespace sim {

struct Kernel;

// A kernel's buffers as its source declares them.
struct SourceBuffers {
  struct Buffer {
    Region region;
    std::string variable;  // In shared memory. If empty, `region.start` counts from a parameter.
    size_t parameter = 0;
    uint32_t table_size = 0;  // If the parameter points to a table of addresses.
    bool is_view = false, may_move = false;
  };

  std::vector<Buffer> buffers;
  std::map<std::pair<std::string, int>, Annotations::Reach> lines;
};

// Finds the buffers and the lines in `kernel`. Whatever the compiler has reshaped is left out.
Annotations Place(const SourceBuffers& source, const Kernel& kernel);

std::unique_ptr<Observer> MakeExtentCheck();

}  // namespace sim
