#include "program/instruction.h"

namespace sim {

std::string Where(const Inst& inst) {
  const Origin& origin = *inst.origin;
  if (origin.file.empty()) return Str("PTX line ", origin.ptx_line);
  return Str(origin.file.substr(origin.file.rfind('/') + 1), ":", origin.line);
}

Finding MakeFinding(const Inst& inst, std::string kind, Fields fields) {
  const Origin& origin = *inst.origin;
  if (origin.file.empty()) fields.emplace_back("ptx_line", origin.ptx_line);
  Finding finding{std::move(kind), std::move(fields), std::string(origin.file), origin.line};
  finding.inst = &inst;
  return finding;
}

}  // namespace sim
