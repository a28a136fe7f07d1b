#include "ir/axes.hpp"

#include <numeric>

namespace hocket {

std::optional<Ints> renamed_axes(const Op& op) {
  if (!op.is(Opcode::Permute) && !op.is(Opcode::Reshape)) return std::nullopt;
  const Shape& from = op.operands[0]->shape();
  const Shape& to = op.result()->shape();
  Ints renamed(from.size(), -1);
  if (op.is(Opcode::Permute)) {
    for (int axis = 0; axis < std::ssize(to); ++axis) renamed[op.attributes.ints("axes")[axis]] = axis;
    return renamed;
  }
  if (op.attributes.has("stacks")) {
    std::iota(renamed.end() - 2, renamed.end(), 0);
    return renamed;
  }
  int next = 0;
  for (int axis = 0; axis < std::ssize(from); ++axis) {
    if (from[axis] == 1) continue;
    while (to[next] == 1) ++next;
    if (to[next] != from[axis]) return std::nullopt;
    renamed[axis] = next++;
  }
  return renamed;
}

const Value* before_renaming(const Value* tile) {
  while (tile->op != nullptr && renamed_axes(*tile->op)) tile = tile->op->operands[0];
  return tile;
}

}  // namespace hocket
