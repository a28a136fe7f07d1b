#include "compile/environment.hpp"

#include <fmt/format.h>

#include <charconv>
#include <stdexcept>

namespace hocket {

void refuse_variable(const char* name, std::string_view expected) {
  throw std::invalid_argument(fmt::format("{} is {:?}, but must be {}", name, variable(name), expected));
}

std::uint64_t integer_variable(const char* name, std::uint64_t absent, std::uint64_t least, std::uint64_t most) {
  const std::string_view text = variable(name);
  if (text.empty()) return absent;
  std::uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || value < least || value > most)
    refuse_variable(name, fmt::format("an integer from {} to {}", least, most));
  return value;
}

}  // namespace hocket
