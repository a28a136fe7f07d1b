// Skips multiplying a tile by factors that are all exactly 1.
//
// The test is a vote and a branch, which pay only if they often succeed. So the program has to say that they may, by
// choosing each factor between 1 and something else.
#pragma once

#include "lower/context.hpp"

namespace hocket {

bool often_scales_by_one(const Op& op);

struct Scaling {
  Value* is_needed;                 // each warp decides for itself
  std::function<Value*()> factors;  // in the tile's layout
};

Scaling factors_unless_one(RoleContext& role, const Op& multiply, const Layout& layout);
Value* scale_unless_by_one(RoleContext& role, const Op& multiply);

}  // namespace hocket
