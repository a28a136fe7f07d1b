// Parts the proof of a block that is divided over a cluster. Side by side, the states of its ranks would multiply.
//
// If they share no load or product, ranks meet only in exchanges, whose inboxes and barriers serve nothing else. It is
// then enough that three smaller kernels are sound:
//
//   the exchanges alone, in all ranks    Each of these two has fewer waits than the whole, so what is ordered in it is
//   all else, in one block of any rank   ordered in the whole
//   the same, where the warps of the role that exchanges meet at each of its waits
//
// The last rules out deadlocks that span both. Take the first exchange at which a warp of the whole is stuck. Some warp
// has yet to come to it, and is not stuck in an exchange. But in its block, all come to it before any has to pass it.
#pragma once

#include <vector>

#include "ir/kernel.hpp"

namespace hocket::checker {

// None if the kernel is not of that kind. A fault in one need not be a fault of the whole.
std::vector<Kernel> projections_of(const Kernel& machine);

}  // namespace hocket::checker
