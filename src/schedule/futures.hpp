// Splitting an op into its start and its end, and recognizing the halves.
#pragma once

#include <algorithm>

#include "ir/access.hpp"
#include "ir/axes.hpp"
#include "ir/rewrite.hpp"

namespace hocket {

// Puts the op's asynchronous form in front of it, and turns the op into the wait, which so keeps its users.
inline void make_asynchronous(Op& op, Opcode start) {
  Op& issue = Inserter::before(op).op(start, op.operands, {}, op.attributes);
  op.operands = {issue.add_result(op.result()->type.with(Kind::Future), op.result()->name)};
  op.opcode = Opcode::Wait;
  op.attributes = {};
}

inline bool awaits(const Op& op, Opcode start) {
  return op.is(Opcode::Wait) && op.operands[0]->made_by(start) != nullptr;
}

// Whether the op gives a tile that another role will make: a load that runs ahead, or a relayed operand.
inline bool awaits_delivery(const Op& op) { return awaits(op, Opcode::LoadAsync) || awaits(op, Opcode::Ready); }

// Whether the op is a loop that only works out scalars, as a search for the next step does.
inline bool is_scalar_loop(const Op& op) {
  const auto does_more = [](const Op& inner) {
    const auto is_tile = [](const Value* x) { return x->type.kind != Kind::View && x->type.rank() > 0; };
    return must_run(inner) || std::ranges::any_of(inner.results.all(), is_tile);
  };
  return Loop::matches(op) && !contains(op, does_more);
}

// Whether the tile will lie in a slot. A product that reads only slots ties up no register but its accumulator.
inline bool is_streamed(const Value* tile) {
  const Op* source = before_renaming(tile)->op;
  return source != nullptr && awaits_delivery(*source);
}

}  // namespace hocket
