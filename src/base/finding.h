// How the simulator says that something is wrong. A finding is data: its words, its fix and its
// severity come from python/tirx_sync/sim/findings/catalogue.py.
#pragma once

#include <concepts>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "base/base.h"

namespace sim {

struct Idiom;
struct Inst;

// Which warp a finding is about, and when, for the timeline.
struct Site {
  int gpu;
  Dim3 block;
  int warp;
  uint64_t step;
};

// A value that the catalogue's text refers to as `{name}`.
struct Field {
  Field(std::string_view name, std::string_view text) : name(name), value(std::string(text)) {}
  Field(std::string_view name, std::integral auto number) : name(name), value(int64_t(number)) {}
  bool operator==(const Field&) const = default;

  std::string_view name;  // A literal.
  std::variant<int64_t, std::string> value;
};
using Fields = std::vector<Field>;

// A kind is "rule", or "rule/variant" where the words or the fix differ from the rule's own. The
// kinds "note/..." break no rule.
constexpr std::string_view RuleOf(std::string_view kind) { return kind.substr(0, kind.find('/')); }

struct Finding {
  std::string kind;
  Fields fields = {};
  std::string file = "";
  int line = 0;
  std::string kernel = "";       // The fix is worded in the language of this kernel's source.
  const Idiom* idiom = nullptr;  // Set if base/policy.h makes the finding a warning or a note.
  std::optional<Site> site = {};
  const Inst* inst = nullptr;  // Its kernel may ask to ignore the rule.
};

// Thrown to stop the run, or to refuse a program or a launch.
struct Fault {
  Finding finding;
};

// Refuses a program or a launch, with no instruction to blame. `detail` gives the values.
[[noreturn]] inline void Reject(std::string kind, const std::string& detail) {
  throw Fault{{std::move(kind), {{"detail", detail}}}};
}

}  // namespace sim
