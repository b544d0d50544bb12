// Splits PTX text into tokens.
#pragma once

#include <string>
#include <string_view>

namespace sim::ptx {

struct Token {
  enum Kind {
    kEnd,
    kName,       // With any dotted suffixes: `ld.shared::cta.b32`, `%tid.x`.
    kDirective,  // One dotted word: `.reg`.
    kNumber,
    kString,  // Without its quotes.
    kPunctuation,
  };
  Kind kind = kEnd;
  std::string_view text;
  int line = 1;
};

class Lexer {
 public:
  explicit Lexer(std::string_view text) : text_(text) { Take(); }

  const Token& Peek() const { return token_; }
  bool At(std::string_view text) const {
    return token_.text == text && token_.kind != Token::kString;
  }
  Token Take();
  bool Accept(std::string_view text);
  void Expect(std::string_view text);
  // Takes a token of `kind`, which `what` names in the error.
  std::string_view Expect(Token::Kind kind, std::string_view what);

  [[noreturn]] void Error(const std::string& message) const;
  [[noreturn]] void Expected(std::string_view what) const;

 private:
  char Char(size_t ahead = 0) const { return at_ + ahead < text_.size() ? text_[at_ + ahead] : 0; }
  void SkipBlanks();
  Token::Kind Scan();

  std::string_view text_;
  size_t at_ = 0;
  Token token_;
};

}  // namespace sim::ptx
