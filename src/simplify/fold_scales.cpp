#include <algorithm>
#include <limits>

#include "ir/rewrite.hpp"
#include "simplify/simplify.hpp"

namespace hocket {
namespace {

bool is_extreme(const Op& op) {
  if (!op.is(Opcode::Reduce) || op.operands.size() != 1 || op.body().ops.size() != 2) return false;
  const Op& combine = op.body().ops.front();
  return (combine.is(Opcode::Max) || combine.is(Opcode::Min)) && !combine.attributes.has("ftz");
}

bool can_fuse(const Use& use) {
  return (use.op->is(Opcode::Add) || use.op->is(Opcode::Sub)) && use.op->attributes.empty();
}

// Rounding is monotonic, so a positive and finite factor commutes with the reduction exactly.
Value* scale_afterwards(Op& reduction, Value* tile, Value* factor) {
  Inserter at = Inserter::before(reduction);
  const auto reduce = [&](Value* x) {
    ValueMap copies;
    copies.set(reduction.operands[0], x);
    return clone(reduction, at, copies).result();
  };
  Value* infinity = at.real(DType::F32, std::numeric_limits<double>::infinity());
  Value* commutes = at.apply(
      Opcode::And, {at.apply(Opcode::Lt, {at.real(DType::F32, 0), factor}), at.apply(Opcode::Lt, {factor, infinity})});
  if (const Op* constant = splat_constant(factor)) {
    const double value = constant->attributes.real("value");
    commutes = at.boolean(value > 0 && value < std::numeric_limits<double>::infinity());
  }
  const auto after = [&] { return Values{at.mul(reduce(tile), factor)}; };
  return at.branch(commutes, after, [&] { return Values{reduce(at.mul(tile, factor))}; }).result();
}

}  // namespace

void fold_scales(Kernel& kernel) {
  const Uses uses(*kernel.body);
  ValueMap folded;
  for (Op* op : all_ops(*kernel.body)) {
    op->operands = folded(std::move(op->operands));
    const Op* scaling = is_extreme(*op) ? op->operands[0]->made_by(Opcode::Mul) : nullptr;
    if (scaling == nullptr || scaling->result()->dtype() != DType::F32 || !scaling->attributes.empty()) continue;
    const int side = scaling->operands[0]->type.is_scalar() ? 0 : 1;
    const std::vector<Use>& users = uses.of(scaling->result());
    if (!scaling->operands[side]->type.is_scalar() || users.size() != 2) continue;
    if (!can_fuse(users[users[0].op == op ? 1 : 0])) continue;
    folded.set(op->result(), scale_afterwards(*op, scaling->operands[1 - side], scaling->operands[side]));
  }
  fuse_multiplies(kernel);
}

}  // namespace hocket
