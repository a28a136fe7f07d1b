// Spellings that the printer, the parser and the verifier share.
#pragma once

#include <string_view>

#include "ir/ops.hpp"

namespace hocket {

constexpr std::string_view level_name(Levels level) {
  if (level == kTile) return "tile";
  return level == kTemporal ? "temporal" : "machine";
}

constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }

// Every byte of a non-ASCII character counts as a letter.
constexpr bool is_word_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || is_digit(c) || (c & 0x80) != 0;
}

// Whether `word` is in a list of words with single spaces between them.
constexpr bool is_among(std::string_view word, std::string_view list) {
  while (true) {
    const std::size_t space = list.find(' ');
    if (list.substr(0, space) == word) return true;
    if (space == std::string_view::npos) return false;
    list.remove_prefix(space + 1);
  }
}

constexpr bool is_flag(std::string_view attribute) {
  return is_among(attribute,
                  "ftz propagate_nan reverse descending exact fast in_bounds undetermined no_tma single_thread "
                  "nonnegative settled");
}

}  // namespace hocket
