// The functions that the driver gives to every kernel: vprintf and __assertfail.
#pragma once

#include <string_view>
#include <vector>

#include "emulate/kernel.hpp"

namespace hocket::emulate {

// Empty unless this is a call of one of them.
Action system_call(std::string_view name, const std::vector<Parameter>& results,
                   const std::vector<Parameter>& arguments);

}  // namespace hocket::emulate
