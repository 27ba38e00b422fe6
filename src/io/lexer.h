// Tokens for every small language that is parsed: both IRs, and PyTorch's sizes and guards.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/limits.h"

namespace flambeau {

/// Splits text into names, numbers, quoted strings and operators. `#` starts a comment.
/// Every failure is a FormatError that gives the line and column.
class Lexer {
 public:
  enum class Token : uint8_t { End, Name, Integer, Real, String, Operator };

  explicit Lexer(std::string_view text);

  Token token() const { return token_; }
  std::string_view peek() const { return text_.substr(start_, end_ - start_); }
  /// Consumes the next token if its text is `spelling`.
  bool accept(std::string_view spelling);
  void expect(std::string_view spelling);
  void expect_end() const;

  std::string name();
  std::string string();
  /// These two accept a leading minus sign.
  int64_t integer();
  double real();

  /// Parses items between commas, up to and including `close`.
  template <class Parse>
  auto list(std::string_view close, Parse parse) {
    std::vector<decltype(parse())> items;
    while (!accept(close)) {
      items.push_back(parse());
      kItems.check(items.size());
      if (peek() != close) expect(",");
    }
    return items;
  }

  /// Held by a recursive parser for each level, so that deep nesting is an error and not a crash.
  class Nesting {
   public:
    explicit Nesting(Lexer& lexer);
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { --lexer_.depth_; }

   private:
    Lexer& lexer_;
  };

  /// Where the next token starts in the text.
  size_t offset() const { return start_; }
  /// "line 3, column 7"
  std::string position(size_t offset) const;
  [[noreturn]] void fail(std::string_view message) const;
  [[noreturn]] void fail_expecting(std::string_view wanted) const;

 private:
  void advance();
  void scan_number();
  void scan_string();
  char at(size_t offset) const { return offset < text_.size() ? text_[offset] : '\0'; }

  std::string_view text_;
  size_t start_ = 0, end_ = 0;
  Token token_ = Token::End;
  int depth_ = 0;
};

/// Quotes and escapes `text`, so that `Lexer::string` reads it back.
std::string quote(std::string_view text);

}  // namespace flambeau
