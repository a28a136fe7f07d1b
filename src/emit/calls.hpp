// The prelude's function for each machine op that is one call.
#pragma once

#include "emit/expressions.hpp"

namespace hocket {

// An expression, for an op that has no region, is not absorbed, and does not work in place. `grid` names the
// kernel's hk::Grid parameter.
std::string call_for(const Op& op, const Expressions& expressions, const std::string& grid);

}  // namespace hocket
