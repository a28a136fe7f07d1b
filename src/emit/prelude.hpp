#pragma once

#include <string_view>

namespace hocket {

// The text of prelude/*.cuh: what every generated kernel starts with, and what only one with tensor memory needs.
std::string_view prelude();
std::string_view tensor_memory_prelude();

}  // namespace hocket
