#include "isa/scalar/system_calls.h"

#include <cstdio>

#include "machine/machine.h"
#include "program/linker.h"

namespace sim {
namespace {

constexpr size_t kMaxOutput = 64 << 20;
constexpr int kMaxWidth = 4096;

template <class T>
T Argument(const Agent& agent, int index) {
  return Read<T>(agent, Space::kLocal, agent.warp.Get(agent.inst.ops[index], agent.lane));
}

std::string ReadString(const Agent& agent, uint64_t address) {
  if (address == 0) return "(null)";
  std::string text;
  while (const char c = Read<char>(agent, Space::kGeneric, address++)) text += c;
  return text;
}

template <class T>
std::string Format(const std::string& specifier, T value) {
  std::string text(std::snprintf(nullptr, 0, specifier.c_str(), value), ' ');
  std::snprintf(text.data(), text.size() + 1, specifier.c_str(), value);
  return text;
}

// The host's snprintf sees only specifiers that are rebuilt here from checked parts.
class Formatter {
 public:
  Formatter(const Agent& agent, std::string format, uint64_t arguments)
      : agent_(agent), format_(std::move(format)), next_(arguments) {}

  std::string Run() {
    std::string text;
    while (at_ < format_.size()) text += Accept("%") ? Conversion() : format_.substr(at_++, 1);
    return text;
  }

  int count = 0;  // Of the arguments taken.

 private:
  template <class T>
  T Next() {
    ++count;
    next_ = AlignUp(next_, sizeof(T)) + sizeof(T);
    return Read<T>(agent_, Space::kGeneric, next_ - sizeof(T));
  }

  // Takes the next character if it is among `choices`, and returns it; otherwise zero.
  char Accept(std::string_view choices) {
    return at_ < format_.size() && choices.find(format_[at_]) != choices.npos ? format_[at_++] : 0;
  }

  int Number() {
    int number = Accept("*") ? Next<int32_t>() : 0;
    for (char digit; number <= kMaxWidth && number >= 0 && (digit = Accept("0123456789"));) {
      number = 10 * number + digit - '0';
    }
    if (number > kMaxWidth || number < -kMaxWidth) Refuse();
    return number;
  }

  std::string Conversion() {
    if (Accept("%")) return "%";
    std::string specifier = "%";
    while (const char flag = Accept("-+ #0")) specifier += flag;
    if (const int width = Number()) specifier += Str(width);
    if (const int precision = Accept(".") ? Number() : -1; precision >= 0) {
      specifier += Str(".", precision);
    }
    std::string size;
    while (const char letter = size.size() < 2 ? Accept("hlzjt") : 0) size += letter;
    if (const char c = Accept("diuoxX")) {
      if (size.find_first_not_of('h') == size.npos)
        return Format(specifier + size + c, Next<int>());
      return Format(specifier + "ll" + c, Next<long long>());
    }
    if (const char c = Accept("fFeEgGaA")) return Format(specifier + c, Next<double>());
    if (Accept("c")) return Format(specifier + 'c', Next<int>());
    if (Accept("s")) return Format(specifier + 's', ReadString(agent_, Next<uint64_t>()).c_str());
    if (Accept("p")) return Format(specifier + 's', Str(Hex{Next<uint64_t>()}).c_str());
    Refuse();
  }

  [[noreturn]] void Refuse() const {
    Fail(agent_, "unsupported", Str("printf cannot follow the format \"", format_, "\""));
  }

  const Agent& agent_;
  const std::string format_;
  size_t at_ = 0;
  uint64_t next_;
};

void Print(Warp& warp, const Inst& inst, Mask lanes) {
  for (int lane : Lanes(lanes)) {
    const Agent agent{warp, lane, inst};
    Formatter formatter(agent, ReadString(agent, Argument<uint64_t>(agent, 0)),
                        Argument<uint64_t>(agent, 1));
    warp.machine.output += formatter.Run();
    if (warp.machine.output.size() > kMaxOutput) {
      Fail(agent, "memory-limit", Str("printf has written more than ", kMaxOutput, " bytes"));
    }
    if (inst.ops.size() == 2) continue;
    Write<int32_t>(agent, Space::kLocal, warp.Get(inst.ops[2], lane), formatter.count);
  }
}

void FailAssertion(Warp& warp, const Inst& inst, Mask lanes) {
  const Agent agent{warp, FirstLane(lanes), inst};
  Fail(agent, "assertion",
       Str("the assertion `", ReadString(agent, Argument<uint64_t>(agent, 0)), "` failed"));
}

}  // namespace

void DecodeSystemCall(Decoder& d, std::string_view name, const std::vector<ptx::Value>& results,
                      const std::vector<ptx::Value>& arguments) {
  if (name == "vprintf" && arguments.size() == 2 && results.size() <= 1) {
    d.inst.exec = Print;
  } else if (name == "__assertfail" && arguments.size() == 5) {
    d.inst.exec = FailAssertion;
  } else {
    d.Refuse(Str("the external function ", name, " is not modelled"));
  }
  // Each operand is the local address of a parameter.
  for (const auto* list : {&arguments, &results}) {
    for (const ptx::Value& value : *list) {
      const Linker::Symbol symbol = d.linker().Find(value.name);
      if (!symbol || symbol.variable->kind != ptx::Variable::kParam ||
          d.linker().SpaceOf(*symbol.variable) != Space::kLocal) {
        d.Refuse(Str(name, " is modelled only with .param variables as its operands"));
      }
      d.Bind(value, Type::kU64, Decoder::Fit::kExact, false);
    }
  }
}

}  // namespace sim
