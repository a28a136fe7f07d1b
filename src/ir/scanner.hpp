// Reads the tokens of IR text for the parser. Spaces and comments are skipped; the ends of lines are tokens.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "ir/attributes.hpp"
#include "ir/diagnostic.hpp"

namespace hocket {

class Scanner {
 public:
  explicit Scanner(std::string_view text);

  [[nodiscard]] char peek() const { return at_end() ? '\n' : text_[position_]; }
  [[nodiscard]] bool at_end() const { return position_ == text_.size(); }
  [[nodiscard]] std::string_view peek_word() const;  // empty if there is none
  [[nodiscard]] bool at_attributes() const;          // at a `{` that does not end its line
  [[nodiscard]] Location here() const;

  // `accept` takes the token if it is next, and `expect` fails unless it is.
  bool accept(char symbol);
  bool accept(std::string_view word);
  void expect(char symbol);
  void expect(std::string_view word);
  void skip_blank_lines();
  void end_line();

  std::string word_or_string(std::string_view wanted);
  std::string string();
  Attribute number();  // an integer or a real
  std::int64_t integer();

  // Says what was `wanted` here, and what was found.
  [[noreturn]] void fail_expecting(std::string_view wanted) const;

 private:
  void advance(std::size_t count);
  char escaped();

  std::string_view text_;
  std::size_t position_ = 0;
  std::size_t line_start_ = 0;
  int line_ = 1;
};

[[noreturn]] void syntax_error(const Location& location, const std::string& message);

}  // namespace hocket
