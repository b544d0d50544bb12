#include "core/finding.h"

#include "core/machine.h"

namespace sim {
namespace {

Finding Blame(const Agent& agent, std::string rule, Severity severity, const std::string& message,
              std::string fix) {
  std::string text = Str(agent.inst.origin->opcode, " by ", Describe(agent), ": ", message);
  return MakeFinding(agent.inst, std::move(rule), severity, std::move(text), std::move(fix));
}

}  // namespace

std::string Where(const Inst& inst) {
  const Origin& origin = *inst.origin;
  if (origin.file.empty()) return Str("PTX line ", origin.ptx_line);
  return Str(origin.file.substr(origin.file.rfind('/') + 1), ":", origin.line);
}

std::string Describe(const Cta& cta) {
  std::string text = Str("block ", cta.id);
  return cta.machine.config.devices > 1 ? Str(text, " on GPU ", cta.launch.device) : text;
}

std::string Describe(const Agent& agent) {
  const Cta& cta = agent.warp.cta;
  Dim3 thread = cta.launch.block.At(agent.warp.index * kWarpSize + agent.lane);
  return Str("thread ", thread, " of ", Describe(cta));
}

Finding MakeFinding(const Inst& inst, std::string rule, Severity severity, std::string message,
                    std::string fix) {
  const Origin& origin = *inst.origin;
  if (origin.file.empty()) message = Str(Where(inst), ": ", message);
  return {std::move(rule),          severity,    std::move(message),
          std::string(origin.file), origin.line, std::move(fix)};
}

void Reject(std::string rule, std::string message, std::string fix) {
  throw Fault{{std::move(rule), Severity::kError, std::move(message), "", 0, std::move(fix)}};
}

void Fail(const Agent& agent, std::string rule, const std::string& message, std::string fix) {
  throw Fault{Blame(agent, std::move(rule), Severity::kError, message, std::move(fix))};
}

void Flag(const Agent& agent, std::string rule, Severity severity, const std::string& message,
          std::string fix) {
  Machine& machine = agent.warp.machine;
  if (!machine.FirstReport(rule, agent.inst)) return;
  machine.findings.push_back(Blame(agent, std::move(rule), severity, message, std::move(fix)));
}

}  // namespace sim
