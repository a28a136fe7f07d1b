// Divides each block of a kernel over the blocks of a cluster, which are called its ranks.
//
// Every rank runs the whole program, with the same scalars, and so takes the same path. But each holds only its own
// part of some classes of axes. A reduction along such a class takes in all ranks. Whatever changes memory outside
// those classes is left to rank 0. No rank is ordered with another in global memory, so where the order of accesses to
// an array matters, each of its elements must fall to one rank.
//
// Needs: tile IR. Leaves: the kernel's attribute `ranks`, and dead code.
//
// Each function gives what stands in the way. If anything does, the kernel is spoiled.
#pragma once

#include <string>

#include "analysis/axes.hpp"

namespace hocket {

[[nodiscard]] std::string divide_class(Kernel& kernel, int id, int ranks);

// Whether the op is a `for` that carries only tiles to which each step adds, and has no other effect.
bool only_accumulates(Op& op);

// Each rank takes a run of the steps of such a loop. After it, each gets a part of the sums along their `axis`.
[[nodiscard]] std::string divide_steps(Kernel& kernel, Op& loop, int axis, int ranks);

// Whether the op is a `for` of so many steps and with no effect, each of which computes some tiles, its *terms*, from
// nothing that the loop carries, and then folds them in by elementwise ops.
bool only_folds(Op& op, int steps);

// Each rank computes the terms of one step of such a loop. It then folds all ranks' terms, in the loop's order, for its
// part of the largest result along `axis`. So the fold need not be associative, and the results keep their bits.
[[nodiscard]] std::string divide_terms(Kernel& kernel, Op& loop, int axis, int ranks);

}  // namespace hocket
