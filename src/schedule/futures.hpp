// Splitting an op into its start and its end.
#pragma once

#include "ir/inserter.hpp"

namespace hocket {

// Puts the op's asynchronous form in front of it, and turns the op into the wait, which so keeps its users.
inline void make_asynchronous(Op& op, Opcode start) {
  Op& issue = Inserter::before(op).op(start, op.operands, {}, op.attributes);
  op.operands = {issue.add_result(op.result()->type.with(Kind::Future), op.result()->name)};
  op.opcode = Opcode::Wait;
  op.attributes = {};
}

}  // namespace hocket
