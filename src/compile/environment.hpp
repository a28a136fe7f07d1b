// Reads the environment.
#pragma once

#include <cstdlib>
#include <string_view>

namespace hocket {

// Empty if it is not set.
inline std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace hocket
