#include "machine/report.h"

#include "machine/machine.h"

namespace sim {
namespace {

Finding Blame(const Agent& agent, std::string rule, const std::string& message, std::string fix) {
  std::string text = Str(agent.inst.origin->opcode, " by ", Describe(agent), ": ", message);
  Finding finding = MakeFinding(agent.inst, std::move(rule), std::move(text), std::move(fix));
  const Warp& warp = agent.warp;
  finding.site = {warp.cta.launch.device, warp.cta.id, warp.index, warp.machine.steps};
  return finding;
}

}  // namespace

std::string Describe(const Cta& cta) {
  std::string text = Str("block ", cta.id);
  return cta.machine.config.devices > 1 ? Str(text, " on GPU ", cta.launch.device) : text;
}

std::string Describe(const Agent& agent) {
  const Cta& cta = agent.warp.cta;
  Dim3 thread = cta.launch.block.At(agent.warp.index * kWarpSize + agent.lane);
  return Str("thread ", thread, " of ", Describe(cta));
}

void Fail(const Agent& agent, std::string rule, const std::string& message, std::string fix) {
  throw Fault{Blame(agent, std::move(rule), message, std::move(fix))};
}

void Flag(const Agent& agent, std::string rule, const std::string& message, std::string fix) {
  Machine& machine = agent.warp.machine;
  if (!machine.FirstReport(rule, agent.inst)) return;
  machine.findings.push_back(Blame(agent, std::move(rule), message, std::move(fix)));
}

void Flag(const Agent& agent, const Idiom& idiom, const std::string& message, std::string fix) {
  Machine& machine = agent.warp.machine;
  if (!machine.FirstReport(idiom.rule, agent.inst, /*downgraded=*/true)) return;
  Downgrade(machine.findings.emplace_back(Blame(agent, idiom.rule, message, std::move(fix))),
            idiom);
}

void Downgrade(Finding& finding, const Idiom& idiom) {
  finding.downgraded = true;
  finding.message += Excuse(idiom);
}

}  // namespace sim
