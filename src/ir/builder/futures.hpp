// The language's rules for futures.
//
// A tile can stand wherever a future can, as one that is already complete. So where paths meet, a tile and a future
// make a future: an accumulator starts as zeros, and its loop then carries products in flight. The builder learns that
// only at the end of the loop's body, and so the kinds of carried values are settled when the kernel is finished.
#pragma once

#include "ir/kernel.hpp"

namespace hocket {

inline bool is_future(const Value* value) { return value->type.kind == Kind::Future; }

// Throws if the op would read a future as if it were its tile.
void refuse_unawaited_operands(const Op& op);

// Settles which values are futures, and throws for a future that is read without its wait, dropped, or used after a
// product has taken it over.
//
// Needs:  dead code is still there, since a dropped load is dead.
// Leaves: a wait has a result only if that is used; reshapes and permutes of a load's future are folded into the load.
void settle_futures(Kernel& kernel);

}  // namespace hocket
