#include <ranges>

#include "ir/access.hpp"
#include "ir/axes.hpp"
#include "ir/rewrite.hpp"
#include "simplify/simplify.hpp"

namespace hocket {
namespace {

bool is_sum(const Value* value) {
  if (value->op == nullptr) return false;
  return Loop::matches(*value->op) ? is_sum(Loop(*value->op).next(value->index)) : is_mma(*value->op);
}

void unwrap(const Loop& loop, int i) {
  Value* sum = loop.next(i)->op->operands[0];
  const Shape wrapped = loop.next(i)->shape();
  loop.next(i) = sum;
  loop.initial(i) = Inserter::before(loop.op).reshape(loop.initial(i), sum->shape());
  Uses uses(*loop.op.parent);
  const auto wrap = [&](Value* carried, Inserter at) {
    carried->type = sum->type;
    uses.replace(carried, at.reshape(carried, wrapped));
  };
  wrap(loop.argument(i), Inserter::at_start(loop.op.body(), loop.op.location));
  wrap(loop.op.results[i], Inserter::after(loop.op));
}

}  // namespace

// Inner loops first, since each leaves a reshape to the loop around it.
void unwrap_sums(Kernel& kernel) {
  const std::vector<Op*> ops = all_ops(*kernel.body);
  for (Op* op : std::views::reverse(ops)) {
    for (int i = 0; Loop::matches(*op) && i < Loop(*op).carried(); ++i) {
      const Op* reshape = Loop(*op).next(i)->made_by(Opcode::Reshape);
      if (reshape != nullptr && renamed_axes(*reshape) && is_sum(reshape->operands[0]) &&
          reshape->operands[0]->type != reshape->result()->type)
        unwrap(Loop(*op), i);
    }
  }
}

}  // namespace hocket
