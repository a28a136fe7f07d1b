// Whether two neighbouring blocks can make their products together. Each then needs only half of each right operand.
#pragma once

#include <map>
#include <string>

#include "analysis/memory.hpp"

namespace hocket {

struct Pairing {
  using Item = std::pair<const Value*, int>;  // a channel, and the number of a tile in its slots

  std::string obstacle;        // empty if there is none
  std::map<Item, int> halved;  // the right operands, each with the axis of its columns
};

// For blocks that differ along `axis`, as in neighbours.hpp, and a role that only multiplies what it borrows.
Pairing pairing_of(const Kernel& kernel, const Op& multiplier, std::int64_t axis, const Memory& memory);

}  // namespace hocket
