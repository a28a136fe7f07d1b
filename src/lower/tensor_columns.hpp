// Who gets which columns of tensor memory.
//
// The rings of sums come first. Each role that computes then takes what it needs of the rest, in which tiles that are
// never alive together share columns. Where that is too little, the role gives up overlap: futures are complete at once
// and wait in registers, those that no loop carries first. Then left operands go through shared memory. If even one sum
// at a time does not fit, the role's products go to the next unit.
#pragma once

#include <unordered_map>

#include "lower/context.hpp"

namespace hocket {

struct RoleColumns {
  struct Sum {
    std::int64_t column;
    const Op* product;  // the first of its accumulator
  };
  struct Left {
    std::int64_t column;
    const Op* first;     // of the products that read it there
    bool may_be_in_use;  // by those of the last step, for which nothing has waited
  };

  std::unordered_map<const Value*, Sum> futures;     // that stay in tensor memory
  std::unordered_map<const Op*, std::int64_t> sums;  // of all products
  std::unordered_map<const Op*, Left> lefts;
  std::unordered_map<const Op*, std::int64_t> scales;
  std::int64_t count = 0;
  bool is_crowded_out = false;
};

RoleColumns deal_columns(KernelContext& kernel, Region& role, int warps);

// If any columns have been declared, allocates them at the start of the kernel, and frees them once the roles that use
// them have ended. Sets the kernel's `tensor_columns`, of which it uses `used_columns`.
void allocate_columns(KernelContext& kernel, int warps);

}  // namespace hocket
