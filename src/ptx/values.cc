#include "ptx/values.h"

#include <charconv>

namespace sim::ptx {
namespace {

template <class T, class... Format>
bool ReadAll(std::string_view text, T& number, Format... format) {
  auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number, format...);
  return error == std::errc() && end == text.data() + text.size();
}

Value ParseNumber(Lexer& lexer) {
  std::string_view text = lexer.Peek().text;
  const char prefix = text.size() > 2 && text[0] == '0' ? text[1] | 32 : 0;
  Value value;
  bool valid;
  if (prefix == 'f' || prefix == 'd') {
    value.kind = prefix == 'f' ? Value::kFloat32 : Value::kFloat64;
    valid = text.size() == (prefix == 'f' ? 10 : 18) && ReadAll(text.substr(2), value.bits, 16);
  } else if (prefix != 'x' && text.find_first_of(".eE") != text.npos) {
    double number = 0;
    valid = ReadAll(text, number);
    value.kind = Value::kFloat64;
    value.bits = std::bit_cast<uint64_t>(number);
  } else {
    if (text.back() == 'U') text.remove_suffix(1);
    if (prefix == 'x' || prefix == 'b') {
      valid = ReadAll(text.substr(2), value.bits, prefix == 'x' ? 16 : 2);
    } else {
      valid = ReadAll(text, value.bits, text[0] == '0' ? 8 : 10);
    }
  }
  if (!valid) lexer.Expected("a number");
  lexer.Take();
  return value;
}

uint64_t IntegerOf(const Lexer& lexer, const Value& value) {
  if (value.kind != Value::kInteger) lexer.Error("a constant expression takes only integers");
  return value.bits;
}

Value ParseExpression(Lexer& lexer, int depth, int above = 0);

Value ParseUnary(Lexer& lexer, int depth) {
  if (depth > kMaxNesting) lexer.Error("an operand is nested too deeply");
  if (lexer.Peek().kind == Token::kNumber) return ParseNumber(lexer);
  Value value;
  if (lexer.Peek().kind == Token::kName) {
    value.name = lexer.Take().text;
    if (value.name == "WARP_SZ") {
      value.bits = kWarpSize;
    } else if (value.name == "generic" && lexer.Accept("(")) {
      value.kind = Value::kGeneric;
      value.name = lexer.Expect(Token::kName, "a variable");
      lexer.Expect(")");
    } else {
      value.kind = value.name == "_" ? Value::kSink : Value::kName;
    }
  } else if (lexer.Accept("(")) {
    value = ParseExpression(lexer, depth + 1);
    lexer.Expect(")");
  } else if (lexer.Accept("+")) {
    value = ParseUnary(lexer, depth + 1);
  } else if (lexer.Accept("-")) {
    value = ParseUnary(lexer, depth + 1);
    if (value.kind == Value::kFloat32 || value.kind == Value::kFloat64) {
      value.bits ^= uint64_t{1} << (value.kind == Value::kFloat32 ? 31 : 63);
    } else {
      value.bits = -IntegerOf(lexer, value);
    }
  } else if (lexer.Accept("~")) {
    value.bits = ~IntegerOf(lexer, ParseUnary(lexer, depth + 1));
  } else if (lexer.Accept("!")) {
    value = ParseUnary(lexer, depth + 1);
    if (value.kind == Value::kName) {
      value.negated = !value.negated;
    } else {
      value.bits = !IntegerOf(lexer, value);
    }
  } else {
    lexer.Expected("an operand");
  }
  return value;
}

// C's, for the operators that PTX's compilers and inline assembly use. Zero for any other token.
int Precedence(const Token& token) {
  if (token.kind != Token::kPunctuation) return 0;
  if (token.text == "<<" || token.text == ">>") return 4;
  const size_t index = std::string_view("|^&+-*/%").find(token.text[0]);
  return index == std::string_view::npos ? 0 : "12355666"[index] - '0';
}

uint64_t Apply(const Lexer& lexer, char op, uint64_t a, uint64_t b) {
  const auto signed_a = static_cast<int64_t>(a), signed_b = static_cast<int64_t>(b);
  if ((op == '/' || op == '%') && b == 0) lexer.Error("a constant is divided by zero");
  // clang-format off
  switch (op) {
    case '|': return a | b;
    case '^': return a ^ b;
    case '&': return a & b;
    case '<': return b < 64 ? a << b : 0;
    case '>': return signed_a >> (b < 64 ? b : 63);
    case '+': return a + b;
    case '-': return a - b;
    case '*': return a * b;
    case '/': return signed_b == -1 ? -a : signed_a / signed_b;
    default: return a % b;
  }
  // clang-format on
}

Value ParseExpression(Lexer& lexer, int depth, int above) {
  Value left = ParseUnary(lexer, depth);
  while (const int precedence = Precedence(lexer.Peek())) {
    const char op = lexer.Peek().text[0];
    const bool named = left.kind == Value::kName || left.kind == Value::kGeneric;
    if (precedence <= above || (op == '|' && left.kind != Value::kInteger)) break;
    const uint64_t a = named && (op == '+' || op == '-') ? left.bits : IntegerOf(lexer, left);
    lexer.Take();
    left.bits = Apply(lexer, op, a, IntegerOf(lexer, ParseExpression(lexer, depth, precedence)));
  }
  return left;
}

}  // namespace

Value ParseValue(Lexer& lexer, int depth) {
  if (depth > kMaxNesting) lexer.Error("an operand is nested too deeply");
  Value value;
  if (lexer.Accept("{")) {
    value.kind = Value::kVector;
    value.items = ParseValues(lexer, "}", depth + 1);
  } else if (lexer.Accept("[")) {
    value.kind = Value::kAddress;
    value.items = ParseValues(lexer, "]", depth + 1);
  } else {
    value = ParseExpression(lexer, depth);
  }
  if (!lexer.Accept("|")) return value;
  Value pair;
  pair.kind = Value::kPair;
  pair.items = {std::move(value), ParseUnary(lexer, depth)};
  return pair;
}

std::vector<Value> ParseValues(Lexer& lexer, std::string_view close, int depth) {
  std::vector<Value> values;
  if (lexer.Accept(close)) return values;
  do {
    values.push_back(ParseValue(lexer, depth));
  } while (lexer.Accept(","));
  lexer.Expect(close);
  return values;
}

uint64_t ParseCount(Lexer& lexer, std::string_view what, uint64_t limit) {
  if (lexer.Peek().kind != Token::kNumber) lexer.Expected(what);
  const uint64_t count = IntegerOf(lexer, ParseNumber(lexer));
  if (count > limit) lexer.Error(Str(what, " must be at most ", limit, ", got ", count));
  return count;
}

std::optional<uint64_t> LiteralBits(const Value& literal, Type type) {
  const unsigned bits = Bits(type);
  if (literal.kind == Value::kInteger) {
    if (type == Type::kPred) return literal.bits ? kAllLanes : 0;
    if ((type == Type::kF32 || type == Type::kF64) && literal.bits) return std::nullopt;
    return literal.bits & LowBits(bits);
  }
  const bool single = literal.kind == Value::kFloat32;
  if (bits == (single ? 32 : 64)) return literal.bits;
  if (single && type == Type::kF64) {
    return std::bit_cast<uint64_t>(double{std::bit_cast<float>(uint32_t(literal.bits))});
  }
  if (!single && (type == Type::kF32 || type == Type::kB32)) {
    return std::bit_cast<uint32_t>(static_cast<float>(std::bit_cast<double>(literal.bits)));
  }
  return std::nullopt;
}

}  // namespace sim::ptx
