#include "analysis/dependence.hpp"

#include "ir/access.hpp"
#include "ir/rewrite.hpp"

namespace hocket {
namespace {

// The operands of an op, without the values that a loop only carries.
void append_inputs(Op& op, Values& inputs) {
  const auto count = Loop::matches(op) ? Loop(op).first_initial() : std::ssize(op.operands);
  inputs.insert(inputs.end(), op.operands.begin(), op.operands.begin() + count);
  if (op.is(Opcode::While)) inputs.push_back(op.body().yield().operands[0]);
}

}  // namespace

Slice backward_slice(const Values& roots, const std::function<bool(const Op&)>& follows) {
  Slice slice;
  std::unordered_set<const Op*> seen;
  for (Values pending = roots; !pending.empty();) {
    const Value* value = pending.back();
    pending.pop_back();
    if (!slice.values.insert(value).second) continue;
    Op* op = value->op != nullptr ? value->op : value->region->parent;
    if (op == nullptr || (follows && !follows(*op))) continue;
    for (Value* source : incoming(value)) pending.push_back(source);
    if (!seen.insert(op).second) continue;
    slice.ops.push_back(op);
    append_inputs(*op, pending);
  }
  return slice;
}

std::set<std::int64_t> grid_axes(const Slice& slice) {
  std::set<std::int64_t> axes;
  for (const Value* value : slice.values) {
    if (const std::optional<std::int64_t> axis = grid_axis_of(value)) axes.insert(*axis);
  }
  return axes;
}

std::optional<std::int64_t> grid_axis_of(const Value* value) {
  if (const Op* id = value->made_by(Opcode::BlockId)) return id->attributes.integer("axis");
  const Op* loop = value->op == nullptr ? value->region->parent : nullptr;
  return loop != nullptr && loop->is(Opcode::Blocks) && value->index < 3 ? std::optional(value->index) : std::nullopt;
}

std::set<std::int64_t> grid_axes_behind(const Values& values) { return grid_axes(backward_slice(values)); }

Values controls_of(const Op& op) {
  Values controls;
  for (Op* outer = op.parent->parent; outer != nullptr; outer = outer->parent->parent) append_inputs(*outer, controls);
  return controls;
}

bool is_in_loop(const Region& region) {
  return region.parent != nullptr && (Loop::matches(*region.parent) || is_in_loop(*region.parent->parent));
}

}  // namespace hocket
