// Spares a warp the side of a choice that none of its rows takes.
//
// `where(c, x, y)` needs both x and y. But where c has one element for each row, and x takes a reduction and much
// arithmetic that nothing else needs, a vote and a branch cost far less. All the choices by one condition share it.
//
// Needs: machine IR with no dead code.
#pragma once

#include "ir/kernel.hpp"
#include "ir/remarks.hpp"

namespace hocket {

void guard_choices(Kernel& machine, Remarks& remarks);

}  // namespace hocket
