// Which logical block a resident block runs at each turn.
#pragma once

#include "ir/inserter.hpp"

namespace hocket {

// Writes the loop of a `blocks` op. `body` gets the block's x, y and z, and the round. Clusters of `cluster` blocks are
// dealt as single blocks are, from a grid that is so many times shorter if the op names a `cluster_axis`. `lowered`
// gives what a scalar of the op's region has become, once `body` has run.
void loop_over_blocks(Inserter& at, const Op& blocks, std::int64_t cluster,
                      const std::function<void(const Values&)>& body,
                      const std::function<Value*(const Value*)>& lowered);

}  // namespace hocket
