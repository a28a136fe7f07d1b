// What a second role may compute for itself, at its own pace, and be sure to get the same.
#pragma once

#include <string_view>

#include "analysis/memory.hpp"

namespace hocket {

// Why the load could give something else if it were made earlier, or twice. Empty if it could not.
std::string_view obstacle_to_rereading(const Op& load, const Memory& memory);

// Whether the op gives the same for the same operands in any role, with any number of warps and no tensor cores. Of a
// loop or a branch, this says nothing about the ops inside it.
bool may_recompute(const Op& op, const Memory& memory);

// Whether the op is a load that another role may make before the previous kernel has ended: the kernel promises that
// its array is settled.
bool is_settled_load(const Kernel& kernel, const Op& op, const Memory& memory);

}  // namespace hocket
