// Skips multiplying a tile by factors that are all exactly 1.
//
// The test is a vote and a branch, which pay only if they often succeed. So the program has to say that they may, by
// choosing each factor between 1 and something else.
#pragma once

#include "lower/context.hpp"

namespace hocket {

bool often_scales_by_one(const Op& op);

// Each warp decides for itself.
Value* scale_unless_by_one(RoleContext& role, const Op& multiply);

}  // namespace hocket
