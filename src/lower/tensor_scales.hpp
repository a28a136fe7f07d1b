// How the scales of a product get to tensor memory.
//
// They first lie in shared memory in the order of `SharedLayout::scales`: a slot does, if its tile is only used so, and
// else threads write them there. The thread that issues the product copies them, and need not wait for that.
#pragma once

#include "lower/context.hpp"
#include "lower/tensor_access.hpp"

namespace hocket {

using SharedScales = std::array<SharedTile, 2>;

// The axis of a tile along which it has the blocks, if it gives a product in tensor memory its scales. Else -1.
int axis_of_blocks(const KernelContext& kernel, const Value* tile);

// Whether the scales of that side can be copied from where they lie.
bool suits_copy(int side, const SharedLayout& shared);

// Where the scales lie, once the role's warps have met. They must have seen the end of this product's last run.
SharedScales place_scales(RoleContext& role, const Op& product);

// For one thread. No product may still read those columns.
std::array<TensorTile, 2> copy_scales(Thread& thread, const SharedScales& scales, TensorTile to);

// The columns of a multiplier for one product's scales. A commit says when they may be filled again.
class ScaleRing {
 public:
  static constexpr std::int64_t kSlots = 2;

  ScaleRing(RoleContext& role, const Op& product);

  TensorTile acquire();
  void release();

 private:
  Thread& thread_;
  Value* cells_;
  Value* empty_;
  Value* cursor_;
};

}  // namespace hocket
