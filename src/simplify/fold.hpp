// Local identities of pure ops.
#pragma once

#include "ir/inserter.hpp"

namespace hocket {

// A simpler value equal to the op's result, made at `at` if it is new; or null. May also simplify the op in place.
Value* fold(Op& op, Inserter& at);

}  // namespace hocket
