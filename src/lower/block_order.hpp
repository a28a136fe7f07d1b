// Which logical block a resident block runs at each turn.
#pragma once

#include "ir/inserter.hpp"

namespace hocket {

// Writes the loop of a `blocks` op. `body` gets the block's x, y and z.
void loop_over_blocks(Inserter& at, const Op& blocks, const std::function<void(const Values&)>& body);

}  // namespace hocket
