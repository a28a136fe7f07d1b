// Ops that only rename the axes of a tile, and so move no data wherever the tile is kept.
#pragma once

#include <optional>

#include "ir/kernel.hpp"

namespace hocket {

// For a permute, or a reshape that only adds and drops axes of extent 1: the axis of the result that each axis of the
// operand becomes, or -1 if it is dropped. Likewise for one that `stacks`, whose rows keep their pitch. Nothing for any
// other op.
std::optional<Ints> renamed_axes(const Op& op);

}  // namespace hocket
