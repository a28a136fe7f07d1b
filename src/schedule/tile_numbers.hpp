// Kernels that number their tiles themselves, and find a tile's row and column by dividing its number. Row by row,
// blocks that run together share little, so the compiler may deal the numbers out in another order.
#pragma once

#include <optional>
#include <set>

#include "ir/kernel.hpp"

namespace hocket {

// The number is `bid(0)`, or counts a loop from `bid(0)` in steps of `num_blocks(0)`, whose steps may run anywhere.
struct TileNumber {
  Op* source;  // the block_id or the loop
  Value* number;
  Value* row;  // its quotient, and its remainder
  Value* column;

  // 0 if the op's operands change with the row, and 1 if they do with the column.
  [[nodiscard]] std::set<std::int64_t> axes_of(const Op& op) const;
};

// Needs: blocks that do not communicate.
std::optional<TileNumber> find_tile_number(const Kernel& kernel);

// Makes the numbers of whole rows run down bands of this height.
void renumber_in_bands(const Kernel& kernel, const TileNumber& tiles, std::int64_t band);

}  // namespace hocket
