// How far an error in a float moves the exponents that are computed from it.
#pragma once

#include <vector>

#include "ir/rewrite.hpp"

namespace hocket {

// Along one path of dataflow, an error is multiplied by these scalars, and divided by those.
struct Slope {
  Values factors;
  Values divisors;
  bool ends_in_extreme = false;  // at a maximum or a minimum, which may be the base of exponents elsewhere

  bool operator==(const Slope&) const = default;
};

struct Slopes {
  std::vector<Slope> known;
  bool has_unknown = false;  // a path to an exponential leads through something else
};

// An exponential that is only added to a constant, as in a sigmoid, cancels with nothing and does not count.
Slopes slopes_of(const Value* value, const Uses& uses);

}  // namespace hocket
