// Reads the environment.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string_view>

namespace hocket {

// Empty if it is not set.
inline std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// Both throw std::invalid_argument, which shows what the variable holds and says what it must be.
[[noreturn]] void refuse_variable(const char* name, std::string_view expected);
std::uint64_t integer_variable(const char* name, std::uint64_t absent, std::uint64_t least, std::uint64_t most);

}  // namespace hocket
