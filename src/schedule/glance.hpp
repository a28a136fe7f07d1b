// A split sum that fails its audit is time lost. A glance at the terms of one of its elements foresees most failures.
#pragma once

#include "analysis/memory.hpp"
#include "ir/kernel.hpp"

namespace hocket {

// Before a loop around the product: whether the first element of its sum has few terms of a size that can be audited,
// or few that come near their bound, which is the product of the largest elements in its row and its column. An operand
// that is not simply loaded counts as ones. Null if neither is.
//
// It only picks and counts, so every role would find the same.
Value* looks_hopeless(const Kernel& kernel, Op& loop, const Op& product, const Memory& memory);

}  // namespace hocket
