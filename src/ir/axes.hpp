// Ops that only rename the axes of a tile, and so move no data wherever the tile is kept.
#pragma once

#include <optional>

#include "ir/kernel.hpp"

namespace hocket {

// For a permute, or a reshape that only adds and drops axes of extent 1: the axis of the result that each axis of the
// operand becomes, or -1 if it is dropped. Likewise for one that `stacks`, whose rows keep their pitch. Nothing for any
// other op.
std::optional<Ints> renamed_axes(const Op& op);

// The tile that has become this one by such ops alone.
const Value* before_renaming(const Value* tile);
inline bool is_borrowed(const Value* tile) {
  return tile->type.rank() > 0 && before_renaming(tile)->made_by(Opcode::Get) != nullptr;
}

}  // namespace hocket
