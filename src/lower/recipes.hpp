// Roles that reduce the same tile to a loop's bound do so with different warps, and the checker could not tell from
// their machine IR that the results are equal. So such a scalar is labelled with how it was made.
#pragma once

#include "lower/context.hpp"

namespace hocket {

// `made` is this role's result of `op`. If that is a scalar taken out of a tile, and no layout or write could change
// it, gives it wrapped in a `same_as`. Otherwise gives it back.
Value* with_recipe(RoleContext& role, const Op& op, Value* made);

}  // namespace hocket
