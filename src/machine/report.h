// Findings about a running thread.
#pragma once

#include "base/finding.h"
#include "base/policy.h"

namespace sim {

struct Agent;
struct Cta;

// "thread (3, 0, 0) of block (1, 0, 0)", with the GPU if there are several.
std::string Describe(const Agent& agent);
std::string Describe(const Cta& cta);

// Stops the run. The message becomes "<opcode> by <agent>: <message>".
[[noreturn]] void Fail(const Agent& agent, std::string rule, const std::string& message,
                       std::string fix = "");

// Records a hazard, worded as by `Fail`, and lets the run go on. Each rule is reported once per
// source line. In a strict run, Python raises those of error severity when the run ends.
void Flag(const Agent& agent, std::string rule, const std::string& message, std::string fix = "");
// The same, as a warning.
void Flag(const Agent& agent, const Idiom& idiom, const std::string& message, std::string fix = "");

// Makes `finding` a warning, and says who else does this.
void Downgrade(Finding& finding, const Idiom& idiom);

}  // namespace sim
