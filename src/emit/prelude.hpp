#pragma once

#include <string_view>

namespace hocket {

// The text of prelude/*.cuh, which every generated kernel starts with.
std::string_view prelude();

}  // namespace hocket
