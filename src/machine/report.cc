#include "machine/report.h"

#include "machine/machine.h"
#include "program/kernel.h"

namespace sim {
namespace {

Finding Blame(const Agent& agent, std::string kind, const std::string& detail, Fields fields) {
  fields.insert(
      fields.end(),
      {{"opcode", agent.inst.origin->opcode}, {"thread", Describe(agent)}, {"detail", detail}});
  Finding finding = MakeFinding(agent.inst, std::move(kind), std::move(fields));
  const Warp& warp = agent.warp;
  finding.kernel = warp.cta.launch.kernel->name();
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

void Fail(const Agent& agent, std::string kind, const std::string& detail, Fields fields) {
  throw Fault{Blame(agent, std::move(kind), detail, std::move(fields))};
}

void Flag(const Agent& agent, std::string kind, const std::string& detail, Fields fields) {
  Machine& machine = agent.warp.machine;
  if (!machine.FirstReport(kind, agent.inst)) return;
  machine.findings.push_back(Blame(agent, std::move(kind), detail, std::move(fields)));
}

void Flag(const Agent& agent, const Idiom& idiom, const std::string& detail, Fields fields) {
  Machine& machine = agent.warp.machine;
  if (!machine.FirstReport(idiom.rule, agent.inst, /*is_idiom=*/true)) return;
  machine.findings.push_back(Blame(agent, idiom.rule, detail, std::move(fields)));
  machine.findings.back().idiom = &idiom;
}

}  // namespace sim
