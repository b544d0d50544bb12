// Shows that the setmaxnreg instructions of a CTA get their registers in any order.
//
// A request is safe if the returns that are sure to run cover both it and every other request that
// could come first. A return is sure to run if every request before it also precedes this request.
#pragma once

#include "search/trace.h"

namespace sim::search {

class RegisterPools {
 public:
  explicit RegisterPools(const Trace& trace) : trace_(trace) {}

  // The current step takes `count` registers from the pool of `cta`, or returns them if negative.
  void Take(Name cta, int32_t count, const Inst& inst);
  // For a CTA that has exited: a request that some order may leave waiting, or null.
  const Inst* Finish(Name cta);

 private:
  struct Transfer {
    Step step;
    int32_t count;
    const Inst* inst;
    std::vector<Step> requests_before;  // For a return: those of any CTA that it follows.
  };

  const Trace& trace_;
  std::vector<Step> requests_;
  std::unordered_map<Name, std::vector<Transfer>> transfers_;
};

}  // namespace sim::search
