// Parses operands and constant expressions.
#pragma once

#include "ptx/lexer.h"
#include "ptx/syntax.h"

namespace sim::ptx {

// Bounds the recursion of the parser.
constexpr int kMaxNesting = 64;

Value ParseValue(Lexer& lexer, int depth = 0);

// Values separated by commas, up to and including `close`.
std::vector<Value> ParseValues(Lexer& lexer, std::string_view close, int depth = 0);

// An integer literal of at most `limit`. `what` names it in errors.
uint64_t ParseCount(Lexer& lexer, std::string_view what, uint64_t limit);

}  // namespace sim::ptx
