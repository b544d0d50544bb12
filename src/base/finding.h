// How the simulator says that something is wrong.
#pragma once

#include <optional>
#include <string>

#include "base/base.h"

namespace sim {

struct Inst;

// Which warp a finding is about, and when, for the timeline.
struct Site {
  int gpu;
  Dim3 block;
  int warp;
  uint64_t step;
};

// `rule` names an entry of python/tirx_sync/rules.py, which holds its severity and its usual fix.
struct Finding {
  std::string rule;
  std::string message;
  std::string file = "";
  int line = 0;
  std::string fix = "";     // If there is a more specific one than the rule's.
  bool downgraded = false;  // To a warning, by base/policy.h.
  std::optional<Site> site = {};
  const Inst* inst = nullptr;  // Whose kernel may ask to ignore the rule.
};

// Thrown to stop the run, or to refuse a program or a launch.
struct Fault {
  Finding finding;
};

// Refuses a program or a launch, with no instruction to blame.
[[noreturn]] inline void Reject(std::string rule, std::string message, std::string fix = "") {
  throw Fault{{std::move(rule), std::move(message), "", 0, std::move(fix)}};
}

}  // namespace sim
