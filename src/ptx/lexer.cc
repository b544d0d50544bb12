#include "ptx/lexer.h"

#include <algorithm>

#include "base/base.h"
#include "base/finding.h"

namespace sim::ptx {
namespace {

bool IsDigit(char c) { return c >= '0' && c <= '9'; }
bool IsLetter(char c) { return (c | 32) >= 'a' && (c | 32) <= 'z'; }
bool IsWordChar(char c) { return IsLetter(c) || IsDigit(c) || c == '_' || c == '$'; }

}  // namespace

void Lexer::SkipBlanks() {
  for (;;) {
    size_t end = at_ + 1;
    if (Char() == '/' && Char(1) == '/') {
      end = std::min(text_.find('\n', at_), text_.size());
    } else if (Char() == '/' && Char(1) == '*') {
      end = text_.find("*/", at_ + 2);
      if (end == text_.npos) Error("a comment is never closed");
      end += 2;
    } else if (Char() != ' ' && (Char() < '\t' || Char() > '\r')) {
      return;
    }
    for (; at_ < end; ++at_) token_.line += text_[at_] == '\n';
  }
}

Token::Kind Lexer::Scan() {
  // Compilers end their output with a null.
  if (at_ + (Char() == 0) >= text_.size()) return Token::kEnd;
  const char first = text_[at_++];
  if (first == '"') {
    for (; Char() != '"'; at_ += Char() == '\\' ? 2 : 1) {
      if (Char() == 0 || Char() == '\n') Error("a string is never closed");
    }
    ++at_;
    return Token::kString;
  }
  if (IsDigit(first)) {
    const bool decimal = first != '0' || !IsLetter(Char());
    auto at_exponent_sign = [&] {
      return decimal && (Char() == '+' || Char() == '-') && (text_[at_ - 1] | 32) == 'e';
    };
    while (IsWordChar(Char()) || Char() == '.' || at_exponent_sign()) ++at_;
    return Token::kNumber;
  }
  if (IsWordChar(first) || ((first == '%' || first == '.') && IsWordChar(Char()))) {
    for (;;) {
      if (Char() == ':' && Char(1) == ':') {
        at_ += 2;
      } else if (IsWordChar(Char()) || (Char() == '.' && first != '.')) {
        ++at_;
      } else {
        return first == '.' ? Token::kDirective : Token::kName;
      }
    }
  }
  if (std::string_view("{}[]()<>,;:@!|+-*/%&^~=").find(first) == std::string_view::npos) {
    Error(Str("unexpected character ", Hex{static_cast<uint8_t>(first)}));
  }
  if ((first == '<' || first == '>') && Char() == first) ++at_;
  return Token::kPunctuation;
}

Token Lexer::Take() {
  const Token taken = token_;
  SkipBlanks();
  const size_t start = at_;
  token_.kind = Scan();
  const size_t quote = token_.kind == Token::kString;
  token_.text = text_.substr(start + quote, at_ - start - 2 * quote);
  return taken;
}

bool Lexer::Accept(std::string_view text) {
  if (!At(text)) return false;
  Take();
  return true;
}

void Lexer::Expect(std::string_view text) {
  if (!Accept(text)) Expected(Str("`", text, "`"));
}

std::string_view Lexer::Expect(Token::Kind kind, std::string_view what) {
  if (token_.kind != kind) Expected(what);
  return Take().text;
}

void Lexer::Error(const std::string& message) const {
  Reject("invalid-ptx", Str("PTX line ", token_.line, ": ", message));
}

void Lexer::Expected(std::string_view what) const {
  if (token_.kind == Token::kEnd) Error(Str("expected ", what, ", but the text ends"));
  Error(Str("expected ", what, ", got `", token_.text.substr(0, 80), "`"));
}

}  // namespace sim::ptx
