// What to divide over a cluster, so that several blocks run each one of the grid.
#pragma once

#include <optional>

#include "plan/plan.hpp"
#include "retile/retile.hpp"

namespace hocket {

inline constexpr int kLargestPortableCluster = 8;

// With `split_k`, it is the steps of the heaviest loop that only accumulates or folds. With `num_ctas`, it is the class
// of axes that has most work, among those of the heaviest op; failing that such a loop; and failing that the same over
// half as many ranks. No product may lose its unit by it.
void divide_blocks(Kernel& kernel, const Target& target, Remarks& remarks);

// With no hint and no products, an axis of reductions that is too long for one SM's registers. A cut would have to read
// it again after each reduction.
std::optional<Remedy> divide_long_rows(const Plan& plan, const Target& target);

// Each round of a cut reads again what a loop streams. If the loop's length differs from block to block, the blocks
// fall out of step, and L2 serves none of them for another. Two ranks keep in step, and halve both the rounds and the
// streams that are read at once. Divides the class so if that is the case, and gives the line for the report.
std::optional<std::string> divide_uneven_rounds(Kernel& kernel, const Retiling& cut, const Target& target);

// The kernel, marked so that it is not divided: that has failed to fit shared memory or a stream, or it is to be
// written out.
Kernel kept_whole(Kernel kernel);

}  // namespace hocket
