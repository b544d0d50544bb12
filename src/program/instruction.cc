#include "program/instruction.h"

namespace sim {

std::string Where(const Inst& inst) {
  const Origin& origin = *inst.origin;
  if (origin.file.empty()) return Str("PTX line ", origin.ptx_line);
  return Str(origin.file.substr(origin.file.rfind('/') + 1), ":", origin.line);
}

Finding MakeFinding(const Inst& inst, std::string rule, std::string message, std::string fix) {
  const Origin& origin = *inst.origin;
  if (origin.file.empty()) message = Str(Where(inst), ": ", message);
  Finding finding{std::move(rule), std::move(message), std::string(origin.file), origin.line,
                  std::move(fix)};
  finding.inst = &inst;
  return finding;
}

}  // namespace sim
