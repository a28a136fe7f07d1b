// What a value is computed from.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <unordered_set>

#include "ir/kernel.hpp"

namespace hocket {

struct Slice {
  std::unordered_set<const Value*> values;
  std::vector<const Op*> ops;  // each once, in an order that is the same on every run
};

// The roots and all that decides them: operands, what flows through loops and branches, and the bounds and conditions
// of those. With `follows`, it keeps to the ops of which that holds.
Slice backward_slice(const Values& roots, const std::function<bool(const Op&)>& follows = {});

std::optional<std::int64_t> grid_axis_of(const Value* value);  // whose coordinate it is, also in a loop over blocks

// The axes of the grid that the slice depends on, or that the values do.
std::set<std::int64_t> grid_axes(const Slice& slice);
std::set<std::int64_t> grid_axes_behind(const Values& values);

// The bounds and conditions that decide whether, and how often, the op runs.
Values controls_of(const Op& op);

bool is_in_loop(const Region& region);  // a `for` or a `while`, at any depth

}  // namespace hocket
