// What blocks that lie side by side in the grid have in common.
#pragma once

#include "analysis/memory.hpp"

namespace hocket {

// Whether two blocks of a block loop that differ only along `axis` of the grid surely find the same in these values.
// What comes through a channel, or from an array that is written, may differ.
bool neighbours_agree(const Values& values, std::int64_t axis, const Memory& memory);

}  // namespace hocket
