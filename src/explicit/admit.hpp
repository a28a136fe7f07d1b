// The way in for kernels whose roles, channels and futures the user has written out.
#pragma once

#include "ir/kernel.hpp"

namespace hocket {

// Brings such a kernel into the form that `partition` leaves, and throws, at the user's line, for each misuse that can
// be seen without counting trips. The checker takes care of the rest.
//
// The user may write roles anywhere, with common code around them. Each role gets its own copy of that code, which
// may therefore have no effect that would be wrong to repeat. A kernel without roles is one role.
//
// Needs:  what the Builder has finished.
// Leaves: nothing at the top but channels and roles; no `bid` in a kernel with a block loop; guards (loans.hpp).
void admit(Kernel& kernel);

}  // namespace hocket
