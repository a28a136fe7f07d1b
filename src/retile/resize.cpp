#include <map>
#include <tuple>

#include "ir/access.hpp"
#include "ir/moved_index.hpp"
#include "ir/rewrite.hpp"
#include "retile/rewrites.hpp"

namespace hocket {
namespace {

class Resizer {
 public:
  Resizer(const Axes& axes, int id, std::int64_t extent, Value* first)
      : axes_(axes), id_(id), extent_(extent), first_(first) {}

  void visit(Op& op) {
    Inserter at = Inserter::before(op);
    for (int i = 0; i < std::ssize(op.operands); ++i) {
      const int axis = axis_with(axes_.of(op, i), id_);
      if (axis >= 0 && axes_.is_pattern(op.operands[i])) op.operands[i] = remake(at, op.operands[i], axis);
    }
    for (Value* result : op.results.all()) resize(*result);
    if (Loop::matches(op)) {
      for (Value* argument : op.body().arguments.all()) resize(*argument);
    }
    if (first_ != nullptr && Access::matches(op)) move_access(at, op);
  }

 private:
  void resize(Value& value) const {
    if (const int axis = axis_with(axes_.of(&value), id_); axis >= 0) value.type.shape[axis] = extent_;
  }

  // A copy of the pattern in which this axis is resized.
  Value* remake(Inserter& at, Value* pattern, int axis) {
    if (axis < 0 || pattern->type.rank() == 0) return pattern;
    Value*& made = remade_[{&at.region(), pattern, axis}];
    if (made != nullptr) return made;
    const Op& op = *pattern->op;
    Values operands = op.operands;
    for (Value*& operand : operands) operand = remake(at, operand, is_rearrangement(op) ? source_axis(op, axis) : axis);
    Type type = pattern->type;
    type.shape[axis] = extent_;
    made = at.value(op.opcode, operands, type, op.attributes);
    if (op.is(Opcode::Iota) && first_ != nullptr) made = at.add(made, first_);
    made->name = pattern->name;
    return made;
  }

  void move_access(Inserter& at, Op& op) const {
    const Access access(op);
    const int axis = axis_with(moved_classes(axes_, op), id_);
    for (int k = 0; k < access.rank(); ++k) {
      if (access.tile_axis(k) == axis) op.operands[1 + k] = moved_index(at, access, k, first_);
    }
  }

  const Axes& axes_;
  int id_;
  std::int64_t extent_;
  Value* first_;
  std::map<std::tuple<const Region*, const Value*, int>, Value*> remade_;
};

}  // namespace

const TileClasses& moved_classes(const Axes& axes, const Op& access) {
  return access.is(Opcode::Store) ? axes.of(access, static_cast<int>(access.operands.size()) - 1)
                                  : axes.of(access.result());
}

void resize_class(const Axes& axes, int id, std::int64_t extent, Value* first) {
  Resizer resizer(axes, id, extent, first);
  for (Op* op : axes.classes()[id].ops) resizer.visit(*op);
}

}  // namespace hocket
