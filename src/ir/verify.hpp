// Checks that a kernel is well-formed IR of its level, in time linear in its size.
//
// Every op is checked against the op table (level, operand count, attributes) and for dominance. Tile and temporal ops
// are also checked for the types and regions that ops.def gives them.
#pragma once

#include "ir/kernel.hpp"

namespace hocket {

// Throws an Internal error that names the first broken op and rule, at the op's location.
void verify(const Kernel& kernel);

}  // namespace hocket
