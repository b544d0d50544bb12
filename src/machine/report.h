// Findings about a running thread.
//
// `detail` says which values break the rule. Each of these functions adds the fields `opcode` and
// `thread`, and the catalogue's usual message is "<opcode> by <thread>: <detail>".
#pragma once

#include <string>

#include "base/finding.h"
#include "base/policy.h"

namespace sim {

struct Agent;
struct Cta;

// "thread (3, 0, 0) of block (1, 0, 0)", with the GPU if there are several.
std::string Describe(const Agent& agent);
std::string Describe(const Cta& cta);

// Stops the run.
[[noreturn]] void Fail(const Agent& agent, std::string kind, const std::string& detail,
                       Fields fields = {});

// Records a hazard and lets the run go on. Each rule is reported once per source line. In a strict
// run, Python raises those of error severity when the run ends.
void Flag(const Agent& agent, std::string kind, const std::string& detail, Fields fields = {});
// Records a hazard with the grade that the policy gives `idiom`.
void Flag(const Agent& agent, const Idiom& idiom, const std::string& detail, Fields fields = {});

}  // namespace sim
