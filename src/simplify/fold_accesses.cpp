#include <algorithm>

#include "ir/access.hpp"
#include "ir/axes.hpp"
#include "ir/rewrite.hpp"
#include "simplify/simplify.hpp"

namespace hocket {
namespace {

// A tile whose element x is the sum of some scalars, plus x[axis] unless the axis is -1.
struct Ramp {
  Values terms;
  std::int64_t axis = -1;
};

std::optional<Ramp> as_ramp(Value* value, int depth = 8) {
  if (value->type.is_scalar()) return Ramp{{value}, -1};
  const Op* op = value->op;
  if (op == nullptr || op->operands.size() > 2 || depth == 0) return std::nullopt;
  if (op->is(Opcode::Iota)) return Ramp{{}, value->type.size() > 1 ? 0 : -1};
  const std::optional<Ints> renamed = renamed_axes(*op);
  if (!renamed && !op->is(Opcode::Broadcast) && !op->is(Opcode::Add)) return std::nullopt;

  std::optional<Ramp> ramp = as_ramp(op->operands[0], depth - 1);
  if (ramp && renamed && ramp->axis >= 0) ramp->axis = (*renamed)[ramp->axis];
  if (!ramp || !op->is(Opcode::Add)) return ramp;
  const std::optional<Ramp> other = as_ramp(op->operands[1], depth - 1);
  if (!other || (ramp->axis >= 0 && other->axis >= 0)) return std::nullopt;
  ramp->terms.insert(ramp->terms.end(), other->terms.begin(), other->terms.end());
  ramp->axis = std::max(ramp->axis, other->axis);
  return ramp;
}

void fold_indices(Op& op) {
  const Access access(op);
  Inserter at = Inserter::before(op);
  Ints axes = op.attributes.ints("axes");
  for (int k = 0; k < access.rank(); ++k) {
    if (axes[k] >= 0 && access.tile().shape[axes[k]] == 1) axes[k] = -1;
    if (axes[k] >= 0 || access.index(k)->type.is_scalar()) continue;
    const std::optional<Ramp> ramp = as_ramp(access.index(k));
    if (!ramp || (ramp->axis >= 0 && std::ranges::count(axes, ramp->axis) > 0)) continue;
    Value* start = at.constant(access.index(k)->dtype(), 0);
    for (Value* term : ramp->terms) start = at.add(term, start);
    op.operands[1 + k] = start;
    axes[k] = ramp->axis;
  }
  op.attributes.set("axes", axes);
  for (int i = 1 + access.rank(); i <= (op.has(kWrites) ? 1 : 2) + access.rank(); ++i) {  // mask and padding
    const Op* broadcast = op.operands[i]->made_by(Opcode::Broadcast);
    if (broadcast != nullptr && broadcast->operands[0]->type.is_scalar()) op.operands[i] = broadcast->operands[0];
  }
}

bool has_scalars_up_to(const Op& op, std::size_t end) {
  return std::all_of(op.operands.begin(), op.operands.begin() + static_cast<std::ptrdiff_t>(end),
                     [](const Value* operand) { return operand->type.rank() == 0; });
}

void fold_into_load(Op& load, const Uses& uses, ValueMap& folded) {
  if (!has_scalars_up_to(load, load.operands.size())) return;
  Ints axes = load.attributes.ints("axes");
  Value* last = load.result();
  while (const Op* user = uses.only_user(last)) {
    const std::optional<Ints> renamed = renamed_axes(*user);
    if (!renamed) break;
    for (std::int64_t& axis : axes) axis = axis < 0 ? -1 : (*renamed)[axis];
    if (user->result()->name.empty()) user->result()->name = last->name;
    last = user->result();
  }
  if (last == load.result()) return;
  Op& direct = Inserter::before(load).op(Opcode::Load, load.operands, {}, load.attributes);
  direct.attributes.set("axes", axes);
  folded.set(last, direct.add_result(last->type, last->name));
}

void fold_into_store(Op& store) {
  Value*& value = store.operands.back();
  while (value->op != nullptr && has_scalars_up_to(store, store.operands.size() - 1)) {
    const std::optional<Ints> renamed = renamed_axes(*value->op);
    if (!renamed) return;
    Ints axes = store.attributes.ints("axes");
    for (std::int64_t& axis : axes) {
      const auto source = std::ranges::find(*renamed, axis);
      axis = axis < 0 || source == renamed->end() ? -1 : source - renamed->begin();
    }
    store.attributes.set("axes", axes);
    value = value->op->operands[0];
  }
}

// Casts before renaming axes, not after, so that the renaming can fold into the store.
void cast_first(Op& store) {
  Value*& value = store.operands.back();
  const Op* cast = value->made_by(Opcode::Cast);
  const Op* renaming = cast != nullptr ? cast->operands[0]->op : nullptr;
  if (renaming == nullptr || !renamed_axes(*renaming)) return;
  Inserter at = Inserter::before(store);
  Value* source = renaming->operands[0];
  Value* early = at.value(Opcode::Cast, {source}, source->type.with(value->dtype()), cast->attributes);
  value = at.value(renaming->opcode, {early}, value->type, renaming->attributes);
}

}  // namespace

void fold_accesses(Kernel& kernel) {
  for (Op* op : all_ops(*kernel.body)) {
    if (Access::matches(*op)) fold_indices(*op);
    if (!op->is(Opcode::Store)) continue;
    cast_first(*op);
    fold_into_store(*op);
  }
  remove_dead_code(kernel);

  const Uses uses(*kernel.body);
  ValueMap folded;
  for (Op* op : all_ops(*kernel.body)) {
    op->operands = folded(std::move(op->operands));
    if (op->is(Opcode::Load) && Access(*op).is_weak()) fold_into_load(*op, uses, folded);
  }
  simplify(kernel);
}

}  // namespace hocket
