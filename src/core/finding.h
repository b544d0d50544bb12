// How the simulator says that something is wrong.
#pragma once

#include <string>

namespace sim {

struct Agent;
struct Cta;
struct Inst;

enum class Severity { kError, kWarning };

// Mirrors `tirx_sync.Finding`.
struct Finding {
  std::string rule;
  Severity severity = Severity::kError;
  std::string message;
  std::string file;
  int line = 0;
  std::string fix;
};

// Thrown to stop the run, or to refuse a program or a launch.
struct Fault {
  Finding finding;
};

// "thread (3, 0, 0) of block (1, 0, 0)", with the GPU if there are several.
std::string Describe(const Agent& agent);
std::string Describe(const Cta& cta);

// A finding at `inst`, with the user's line if the PTX gives it.
Finding MakeFinding(const Inst& inst, std::string rule, Severity severity, std::string message,
                    std::string fix = "");

// Refuses a program or a launch, with no instruction to blame.
[[noreturn]] void Reject(std::string rule, std::string message, std::string fix = "");

// Stops the run. The message becomes "<opcode> by <agent>: <message>".
[[noreturn]] void Fail(const Agent& agent, std::string rule, const std::string& message,
                       std::string fix = "");

// Records a hazard, worded as by `Fail`, and lets the run go on. Each rule is reported once per
// source line. In a strict run, Python raises those of error severity when the run ends.
void Flag(const Agent& agent, std::string rule, Severity severity, const std::string& message,
          std::string fix = "");

}  // namespace sim
