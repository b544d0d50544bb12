// A value that reaches nothing was not read.
//
// Compilers load in every lane and drop the value in some: NVCC before a selp, and Triton in the
// threads that hold replicas of an element, of which only one stores. Such a lane's load races with
// nothing. Predicates that are thread constants are followed through the whole kernel. Any other
// counts if it can be computed at the load, and every use of the value nearby needs it.
#pragma once

#include <memory>
#include <vector>

#include "machine/warp.h"

namespace sim {

// For one kernel, on one machine.
class DeadLoads {
 public:
  // The lanes of `warp` in which the value of `inst`, which is about to run, will reach nothing.
  // Zero unless it is a weak ld.
  Mask LanesOf(Warp& warp, const Inst& inst) {
    const bool weak_load = inst.traits.role == Role::kLoad && inst.order.sem == Sem::kWeak;
    return weak_load ? Find(warp, inst) : 0;
  }

 private:
  struct Analysis;
  struct Table {
    Dim3 block;
    const std::vector<Mask>* dead = nullptr;
  };

  Mask Find(Warp& warp, const Inst& load);

  std::shared_ptr<Analysis> analysis_;
  std::vector<Table> tables_;  // By the CTA's rank and the warp's index.
};

}  // namespace sim
