// A web is a set of tiles that take each other's place, by way of products, pins, loops and branches.
#pragma once

#include <vector>

#include "emit/expressions.hpp"

namespace hocket {

// The values whose place it takes.
Values predecessors(const Value* value);

// The result that takes the place of this operand, or null.
const Value* successor(const Op& op, int operand);

// Those that one set of registers can hold: no member is read once another has taken its place, or while a product
// may still write it.
std::vector<Values> webs_in(Region& body, const Expressions& expressions);

// The parts of webs in which a loop carries a sum from one product to the next, and does nothing else with it. Each
// starts with the loop's argument, and ends once the sum has been waited for.
std::vector<Values> carried_sums_in(Region& body);

bool has_product(const Values& web);

}  // namespace hocket
