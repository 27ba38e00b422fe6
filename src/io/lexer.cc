#include "io/lexer.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <iomanip>
#include <utility>

#include "base/containers.h"
#include "base/error.h"

namespace flambeau {
namespace {

constexpr std::array<std::string_view, 11> kPairs{"==", "!=", "<=", ">=", "&&", "||",
                                                  "<<", ">>", "**", "//", ".."};

constexpr std::string_view kEscapes = "bfnrt\"\\", kEscaped = "\b\f\n\r\t\"\\";

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }
bool is_space(char c) { return c == ' ' || c == '\t' || c == '\n' || c == '\r'; }

template <class Number>
bool convert(std::string_view text, Number& number) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end();
}

/// Decodes the escapes that JSON and Python write for ASCII. Any other character stands for itself.
char take_character(std::string_view& text) {
  const auto take = [&](size_t count) {
    return std::exchange(text, text.substr(count)).substr(0, count);
  };
  if (text[0] != '\\') return take(1)[0];
  const char escape = take(2)[1];
  const size_t digits = escape == 'u' ? 4 : escape == 'x' ? 2 : 0;
  int8_t code = 0;
  if (digits != 0 && text.size() >= digits) {
    const auto [end, error] = std::from_chars(text.begin(), text.begin() + digits, code, 16);
    if (error == std::errc() && end == text.begin() + digits) {
      text.remove_prefix(digits);
      return static_cast<char>(code);
    }
  }
  return contains(kEscapes, escape) ? kEscaped[kEscapes.find(escape)] : escape;
}

}  // namespace

Lexer::Lexer(std::string_view text) : text_(text) {
  kProgramBytes.check(text.size());
  if (text_.starts_with("\xEF\xBB\xBF")) text_.remove_prefix(3);  // A byte-order mark.
  advance();
}

void Lexer::advance() {
  for (start_ = end_; is_space(at(start_)) || at(start_) == '#'; ++start_) {
    if (at(start_) == '#') start_ = std::min(text_.find('\n', start_), text_.size()) - 1;
  }
  end_ = start_;
  const char first = at(start_);
  if (start_ == text_.size()) {
    token_ = Token::End;
  } else if (is_letter(first)) {
    token_ = Token::Name;
    while (is_letter(at(end_)) || is_digit(at(end_))) ++end_;
  } else if (is_digit(first)) {
    scan_number();
  } else if (first == '"' || first == '\'') {
    scan_string();
  } else {
    token_ = Token::Operator;
    end_ += contains(kPairs, text_.substr(start_, 2)) ? 2 : 1;
  }
}

void Lexer::scan_number() {
  const auto digits_after = [&](size_t skipped) {
    for (end_ += skipped; is_digit(at(end_));) ++end_;
  };
  digits_after(0);
  const size_t whole_end = end_;
  if (at(end_) == '.' && at(end_ + 1) != '.') digits_after(1);
  if (at(end_) == 'e') digits_after(at(end_ + 1) == '-' || at(end_ + 1) == '+' ? 2 : 1);
  token_ = end_ == whole_end ? Token::Integer : Token::Real;
}

void Lexer::scan_string() {
  token_ = Token::String;
  for (++end_; at(end_) != at(start_); end_ += at(end_) == '\\' ? 2 : 1) {
    if (end_ >= text_.size()) fail("this string is never closed");
  }
  ++end_;
}

bool Lexer::accept(std::string_view spelling) {
  if (peek() != spelling) return false;
  advance();
  return true;
}

void Lexer::expect(std::string_view spelling) {
  if (!accept(spelling)) fail_expecting(cat("'", spelling, "'"));
}

void Lexer::expect_end() const {
  if (token_ != Token::End) fail_expecting("the end");
}

std::string Lexer::name() {
  if (token_ != Token::Name) fail_expecting("a name");
  std::string result(peek());
  advance();
  return result;
}

std::string Lexer::string() {
  if (token_ != Token::String) fail_expecting("a quoted string");
  std::string result;
  for (std::string_view rest = peek().substr(1, peek().size() - 2); !rest.empty();) {
    result += take_character(rest);
  }
  advance();
  return result;
}

int64_t Lexer::integer() {
  const std::string sign = accept("-") ? "-" : "";
  int64_t value = 0;
  if (!convert(sign + std::string(peek()), value)) fail_expecting("a 64-bit integer");
  advance();
  return value;
}

double Lexer::real() {
  const bool negative = accept("-");
  double value = 0;
  if (!convert(peek(), value)) fail_expecting("a number");
  advance();
  return negative ? -value : value;
}

Lexer::Nesting::Nesting(Lexer& lexer) : lexer_(lexer) { kTextNesting.check(++lexer_.depth_); }

std::string Lexer::position(size_t offset) const {
  const std::string_view before = text_.substr(0, offset);
  return cat("line ", std::ranges::count(before, '\n') + 1, ", column ",
             before.size() - (before.rfind('\n') + 1) + 1);
}

void Lexer::fail(std::string_view message) const {
  throw FormatError(cat(position(start_), ": ", message));
}

void Lexer::fail_expecting(std::string_view wanted) const {
  fail(cat("expected ", wanted, ", got ",
           token_ == Token::End ? "the end" : cat("'", peek().substr(0, 40), "'")));
}

std::string quote(std::string_view text) {
  std::string result = "\"";
  for (const char c : text) {
    if (contains(kEscaped, c)) {
      result += {'\\', kEscapes[kEscaped.find(c)]};
    } else {
      const int code = static_cast<unsigned char>(c);
      result += code < ' ' ? cat("\\u", std::hex, std::setw(4), std::setfill('0'), code)
                           : std::string(1, c);
    }
  }
  return result + '"';
}

}  // namespace flambeau
