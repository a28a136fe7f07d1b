// The checker tries a cheap proof first, which is enough where roles share their loops.
#pragma once

#include <cstdint>

namespace hocket::checker {

enum class Effort : std::uint8_t {
  Quick,     // linear arithmetic alone; an access under a condition is taken to happen
  Thorough,  // follows those conditions, looks into choices and quotients, and compares counters with all loops' bounds
};

}  // namespace hocket::checker
