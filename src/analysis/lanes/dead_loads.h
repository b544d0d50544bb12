// A value that reaches nothing was not read.
//
// Compilers load in every lane and drop the value in some: NVCC before a selp, and Triton in the
// threads that hold replicas of an element, of which only one stores. Such a lane's load races with
// nothing. Predicates that are thread constants are followed through the whole kernel. Any other
// counts if it can be computed at the load, and every use of the value nearby needs it.
#pragma once

#include <memory>
#include <vector>

#include "analysis/lanes/lane_liveness.h"

namespace sim {

// For one kernel, on one machine.
class DeadLoads {
 public:
  // What becomes of the value of `inst`, which is about to run. Only a weak ld has dead lanes. A
  // volatile one reads whatever becomes of its value, so its lanes are at most unused.
  ResultUse UseOf(Warp& warp, const Inst& inst) {
    if (inst.traits.role != Role::kLoad) return {};
    if (inst.order.sem == Sem::kWeak) return Find(warp, inst);
    if (!inst.order.is_volatile) return {};
    const ResultUse use = Find(warp, inst);
    return {0, use.dead | use.unused};
  }
  Mask LanesOf(Warp& warp, const Inst& inst) { return UseOf(warp, inst).dead; }

 private:
  struct Analysis;
  struct Table {
    Dim3 block;
    const std::vector<ResultUse>* uses = nullptr;
  };

  ResultUse Find(Warp& warp, const Inst& load);

  std::shared_ptr<Analysis> analysis_;
  std::vector<Table> tables_;  // By the CTA's rank and the warp's index.
};

}  // namespace sim
