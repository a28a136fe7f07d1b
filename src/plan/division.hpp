// What to divide over a cluster, so that several blocks run each one of the grid.
#pragma once

#include <optional>

#include "plan/plan.hpp"

namespace hocket {

inline constexpr int kLargestPortableCluster = 8;

// With `split_k`, it is the steps of the heaviest loop that only accumulates or folds. With `num_ctas`, it is the class
// of axes that has most work, among those of the heaviest op; failing that such a loop; and failing that the same over
// half as many ranks. No product may lose its unit by it.
void divide_blocks(Kernel& kernel, const Target& target, Remarks& remarks);

// With no hint and no products, an axis of reductions that is too long for one SM's registers. A cut would have to read
// it again after each reduction.
std::optional<Remedy> divide_long_rows(const Plan& plan, const Target& target);

// The kernel, marked so that it is not divided: that has failed to fit shared memory or a stream, or it is to be
// written out.
Kernel kept_whole(Kernel kernel);

}  // namespace hocket
