// A role that sits a block out must still keep its rings in step with the other roles.
#pragma once

#include <functional>

#include "ir/rewrite.hpp"

namespace hocket {

inline bool puts_items(const Op& op) { return op.is(Opcode::Put) && op.operands.size() > 1; }

// Puts the rest of the condition's region under a branch, which it returns. The other side is a stand-in: a copy that
// has only the `wanted` ops, and the loops and branches around them. So both sides count alike, whatever steers them.
inline Op& add_stand_in(Value* condition, const std::function<bool(const Op&)>& wanted) {
  const auto nothing = [] { return Values{}; };
  Op& branch = Inserter::after(*condition->op).branch(condition, nothing, nothing);
  Region& real = *branch.regions[0];
  while (!std::next(branch.position)->is(Opcode::Yield)) move_before(*std::next(branch.position), real.yield());

  Inserter at = Inserter::at_start(*branch.regions[1]);
  ValueMap copies;
  clone_body(real, at, copies);
  // What steers the stand-in may be loaded from what the previous grid writes.
  keep_only(*branch.regions[1], [&](const Op& op) { return wanted(op) || op.is(Opcode::AwaitPreviousGrid); });
  return branch;
}

}  // namespace hocket
