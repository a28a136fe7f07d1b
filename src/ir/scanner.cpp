#include "ir/scanner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <charconv>

#include "ir/spelling.hpp"

namespace hocket {
namespace {

// Whether all of `text` is a number that T holds.
template <class T, class... Base>
bool read(std::string_view text, T& value, Base... base) {
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value, base...);
  return result.ec == std::errc() && result.ptr == end;
}

}  // namespace

void syntax_error(const Location& location, const std::string& message) {
  throw Error(ErrorKind::Syntax, location, message);
}

Scanner::Scanner(std::string_view text) : text_(text) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (text_.starts_with(kByteOrderMark)) text_.remove_prefix(kByteOrderMark.size());
  advance(0);
}

void Scanner::advance(std::size_t count) {
  position_ = std::min(text_.find_first_not_of(" \t\r", position_ + count), text_.size());
  if (text_.substr(position_).starts_with("//")) position_ = std::min(text_.find('\n', position_), text_.size());
}

std::string_view Scanner::peek_word() const {
  const std::string_view rest = text_.substr(position_);
  return {rest.begin(), std::ranges::find_if_not(rest, is_word_character)};
}

bool Scanner::at_attributes() const {
  Scanner ahead = *this;
  return ahead.accept('{') && ahead.peek() != '\n';
}

Location Scanner::here() const { return {"<ir>", line_, static_cast<int>(position_ - line_start_) + 1}; }

bool Scanner::accept(char symbol) {
  if (at_end() || peek() != symbol) return false;
  if (symbol == '\n') {
    ++line_;
    line_start_ = position_ + 1;
  }
  advance(1);
  return true;
}

bool Scanner::accept(std::string_view word) {
  if (peek_word() != word) return false;
  advance(word.size());
  return true;
}

void Scanner::expect(char symbol) {
  if (!accept(symbol)) fail_expecting(fmt::format("`{}`", symbol));
}

void Scanner::expect(std::string_view word) {
  if (!accept(word)) fail_expecting(fmt::format("`{}`", word));
}

void Scanner::skip_blank_lines() {
  while (accept('\n')) {
  }
}

void Scanner::end_line() {
  if (peek() != '\n') fail_expecting("the end of the line");
  skip_blank_lines();
}

std::string Scanner::word_or_string(std::string_view wanted) {
  if (peek() == '"') return string();
  const std::string_view word = peek_word();
  if (word.empty()) fail_expecting(wanted);
  advance(word.size());
  return std::string(word);
}

std::string Scanner::string() {
  if (peek() != '"') fail_expecting("a string");
  std::string value;
  for (++position_; peek() != '"'; ++position_) {
    if (peek() == '\n') fail_expecting("the string's closing quote");
    value += peek() == '\\' ? escaped() : peek();
  }
  advance(1);
  return value;
}

// Moves from a backslash to the last character of its escape.
char Scanner::escaped() {
  ++position_;
  if (peek() == '"' || peek() == '\\') return peek();
  if (peek() == 'n') return '\n';
  unsigned char code = 0;
  if (peek() != 'x' || position_ + 2 >= text_.size() || !read(text_.substr(position_ + 1, 2), code, 16)) {
    fail_expecting(R"(one of the escapes \", \\, \n and \xHH)");
  }
  position_ += 2;
  return static_cast<char>(code);
}

Attribute Scanner::number() {
  const std::string_view rest = text_.substr(position_);
  const auto belongs = [](char c) { return is_word_character(c) || c == '-' || c == '+' || c == '.'; };
  const std::string_view token(rest.begin(), std::ranges::find_if_not(rest, belongs));
  Attribute value;
  std::uint64_t bits = 0;
  bool valid = false;
  if (token.starts_with("0x")) {
    valid = read(token.substr(2), bits, 16);
    value = static_cast<std::int64_t>(bits);
  } else if (token.find_first_of(".en") == std::string_view::npos) {
    valid = read(token, value.emplace<std::int64_t>());
  } else {
    valid = read(token, value.emplace<double>());
  }
  if (!valid) fail_expecting("a number of at most 64 bits");
  advance(token.size());
  if (token != "nan" || !accept('(')) return value;
  if (!is_digit(peek())) fail_expecting("the bits of a NaN");
  value = std::bit_cast<double>(integer());
  expect(')');
  return value;
}

std::int64_t Scanner::integer() {
  const Scanner before = *this;
  const Attribute value = number();
  if (!std::holds_alternative<std::int64_t>(value)) before.fail_expecting("an integer");
  return std::get<std::int64_t>(value);
}

void Scanner::fail_expecting(std::string_view wanted) const {
  constexpr std::size_t kLongestQuote = 30;
  const std::string_view rest = text_.substr(position_, kLongestQuote);
  std::string found = fmt::format("`{}`", rest.substr(0, rest.find_first_of(" \r\n")));
  if (peek() == '\n') found = at_end() ? "the end of the text" : "the end of the line";
  syntax_error(here(), fmt::format("expected {}, but found {}", wanted, found));
}

}  // namespace hocket
