// The policy: what production kernels do although the PTX ISA does not allow it.
//
// Each idiom still gets a finding under its rule, as a warning. Every other breach of the ISA has
// its rule's own severity.
#pragma once

namespace sim {

struct Idiom {
  const char* rule;
  const char* shipped_by;
};

namespace idiom {

// tcgen05.ld and .st name lanes 0-31 in every warp, and the hardware supplies the warp's quarter.
inline constexpr Idiom kImpliedTmemQuarter{"tmem-lane", "TVM's tile primitives"};
// The lanes of a warp reach an .aligned barrier through different instructions.
inline constexpr Idiom kBarrierInBothBranches{"divergent-barrier", "CUDA C++ since sm_70"};

}  // namespace idiom
}  // namespace sim
