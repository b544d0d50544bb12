#include "base/base.h"

#include <charconv>

namespace sim {

void Append(std::string& out, std::string_view text) { out += text; }

void Append(std::string& out, Hex number) {
  char digits[16];
  out += "0x";
  out.append(digits, std::to_chars(digits, std::end(digits), number.value, 16).ptr);
}

void Append(std::string& out, Dim3 dim) { out += Str("(", dim.x, ", ", dim.y, ", ", dim.z, ")"); }

void AppendInteger(std::string& out, uint64_t bits, bool is_signed) {
  out += is_signed ? std::to_string(static_cast<int64_t>(bits)) : std::to_string(bits);
}

std::string RangeList(std::span<const uint32_t> numbers) {
  std::string out;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    out += Str(first ? ", " : "", numbers[first]);
    if (last > first) out += Str("-", numbers[last]);
  }
  return out;
}

std::string LaneList(Mask lanes) {
  uint32_t numbers[kWarpSize];
  size_t count = 0;
  for (int lane : Lanes(lanes)) numbers[count++] = lane;
  return RangeList({numbers, count});
}

}  // namespace sim
