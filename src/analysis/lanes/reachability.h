// Which instructions some lanes of a warp can still come to.
#pragma once

#include <functional>

#include "machine/warp.h"

namespace sim {

using InstTest = std::function<bool(const Inst&)>;

// Whether `lanes` can come from `start` to an instruction that `is_goal`, past none that `blocks`.
bool Reaches(Warp& warp, Mask lanes, uint32_t start, const InstTest& is_goal,
             const InstTest& blocks);

}  // namespace sim
