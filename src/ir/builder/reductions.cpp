#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

#include "ir/builder/operations.hpp"
#include "ir/builder/typing.hpp"
#include "ir/rewrite.hpp"

namespace hocket::language {
namespace {

[[noreturn]] void refuse(const Op& op, const char* message, const char* help = "") {
  throw Error(ErrorKind::Syntax, op.location, message, help);
}

// Checks that a combining function only does scalar arithmetic, and gives the values that it takes from outside.
Values captured_by(Region& region) {
  Values captured;
  std::unordered_set<const Value*> seen;
  for (const Op& op : region.ops) {
    if (op.is(Opcode::If)) refuse(op, "a combining function cannot branch at run time", "use ct.where");
    if (!op.is(Opcode::Yield) && !(op.has(kElementwise) && op.result()->type.is_scalar())) {
      refuse(op, "a combining function can only do arithmetic on scalars");
    }
    for (Value* operand : op.operands) {
      if (operand->scope() != &region && seen.insert(operand).second) captured.push_back(operand);
    }
  }
  return captured;
}

// A reduce or a scan whose region has its arguments and nothing else.
Op& start_combining(Builder& b, Opcode opcode, const Values& tiles, int axis, bool reverse) {
  Types results = types_of(tiles);
  if (opcode == Opcode::Reduce) {
    for (Type& type : results) type.shape[axis] = 1;
  }
  Op& op = b.op(opcode, tiles, results, {{"axis", std::int64_t{axis}}});
  op.attributes.set_flag("reverse", reverse);
  Region& region = op.add_region();
  for (std::size_t i = 0; i < 2 * tiles.size(); ++i) {
    region.add_argument(Type::scalar(tiles[i % tiles.size()]->dtype()));
  }
  return op;
}

void fill_combiner(Builder& b, Op& op, const Combiner& combine) {
  const Values& tiles = op.operands;
  b.enter(op.body());
  const Operands combined = combine(op.body().arguments.all());
  if (combined.size() != tiles.size()) {
    b.type_error(fmt::format("the combining function must return {} values, not {}", tiles.size(), combined.size()));
  }
  for (std::size_t i = 0; i < tiles.size(); ++i) {
    if (!shape_of(combined[i]).empty()) {
      b.type_error(fmt::format("the combining function must return scalars, not {}", describe(combined[i])));
    }
    op.body().yield().operands.push_back(convert_implicitly(b, combined[i], tiles[i]->dtype(), "the combined value"));
  }
  b.leave();
}

// The region may use nothing from outside. So the function is first evaluated in a draft, which is left to die, and
// then copied with constants of its own. Any other scalar that it uses becomes one more tile, which passes unchanged.
Values combine_along(Builder& b, Opcode opcode, const Values& tiles, int axis, bool reverse, const Combiner& combine) {
  if (tiles[0]->shape()[axis] == 1) return tiles;
  Op& draft = start_combining(b, opcode, tiles, axis, reverse);
  fill_combiner(b, draft, combine);

  const Values captured = captured_by(draft.body());
  Values inputs = tiles;
  for (Value* scalar : captured) {
    if (!number_of(scalar)) inputs.push_back(stretch(b, scalar, tiles[0]->shape()));
  }
  Op& op = start_combining(b, opcode, inputs, axis, reverse);
  const OwnedValues& arguments = op.body().arguments;
  ValueMap copies;
  for (std::size_t i = 0; i < tiles.size(); ++i) {
    copies.set(draft.body().arguments[i], arguments[i]);
    copies.set(draft.body().arguments[tiles.size() + i], arguments[inputs.size() + i]);
  }
  Inserter at = Inserter::at_end(op.body(), op.location);
  Values passed;
  for (Value* scalar : captured) {
    if (number_of(scalar)) {
      clone(*scalar->op, at, copies);
    } else {
      passed.push_back(arguments[tiles.size() + passed.size()]);
      copies.set(scalar, passed.back());
    }
  }
  Values combined = clone_body(draft.body(), at, copies);
  combined.insert(combined.end(), passed.begin(), passed.end());
  at.op(Opcode::Yield, combined);

  Values results = op.results.all();
  results.resize(tiles.size());
  return results;
}

Shape broadcast_together(Builder& b, Values& tiles) {
  if (tiles.empty()) b.type_error("there must be at least one tile to combine");
  Shape shape;
  for (const Value* tile : tiles) shape = common_shape(b, shape, tile->shape());
  for (Value*& tile : tiles) tile = stretch(b, tile, shape);
  return shape;
}

Value* as_arithmetic(Builder& b, Value* x) {
  require_arithmetic(b, x->dtype());
  return x->dtype() == DType::Bool ? convert(b, x, DType::I32) : x;
}

Combiner combiner_of(Builder& b, Opcode opcode, DType dtype, const MathOptions& options) {
  return [&b, opcode, attributes = math_attributes(b, opcode, dtype, options)](const Values& pair) {
    return Operands{b.value(opcode, pair, pair[0]->type, attributes)};
  };
}

// Whether x comes strictly before y, in an order that puts the wanted extreme first, and NaN first or last.
Value* precedes(Builder& b, Opcode opcode, Value* x, Value* y, bool nan_first) {
  Value* better = opcode == Opcode::Min ? binary(b, Opcode::Lt, x, y) : binary(b, Opcode::Lt, y, x);
  if (!is_float(x->dtype())) return better;
  if (!nan_first) std::swap(x, y);
  Value* x_is_nan = is_nan(b, x);
  return binary(b, Opcode::Or, better, binary(b, Opcode::And, x_is_nan, binary(b, Opcode::Eq, y, y)));
}

}  // namespace

Values reduce(Builder& b, Values tiles, const Axes& axes, bool keep_dims, const Combiner& combine) {
  const Shape shape = broadcast_together(b, tiles);
  const int rank = static_cast<int>(shape.size());
  const Ints reduced = axes ? checked_axes(b, *axes, rank) : all_axes(rank);
  Shape kept;
  for (int axis = 0; axis < rank; ++axis) {
    if (std::count(reduced.begin(), reduced.end(), axis) == 0) {
      kept.push_back(shape[axis]);
    } else {
      tiles = combine_along(b, Opcode::Reduce, tiles, axis, false, combine);
    }
  }
  if (!keep_dims) {
    for (Value*& tile : tiles) tile = reshaped(b, tile, kept);
  }
  return tiles;
}

Values scan(Builder& b, Values tiles, std::int64_t axis, bool reverse, const Combiner& combine) {
  const int rank = static_cast<int>(broadcast_together(b, tiles).size());
  return combine_along(b, Opcode::Scan, tiles, checked_axis(b, axis, rank), reverse, combine);
}

Value* reduce_with(Builder& b, Opcode opcode, Value* x, const Axes& axes, bool keep_dims, const MathOptions& options) {
  x = as_arithmetic(b, x);
  return reduce(b, {x}, axes, keep_dims, combiner_of(b, opcode, x->dtype(), options))[0];
}

Value* scan_with(Builder& b, Opcode opcode, Value* x, std::int64_t axis, bool reverse, const MathOptions& options) {
  x = as_arithmetic(b, x);
  return scan(b, {x}, axis, reverse, combiner_of(b, opcode, x->dtype(), options))[0];
}

Value* index_of(Builder& b, Opcode opcode, Value* x, std::optional<std::int64_t> axis, bool keep_dims,
                bool propagate_nan) {
  x = as_arithmetic(b, x);
  Axes axes;
  Shape counted = x->shape();
  if (axis) {
    const int along = checked_axis(b, *axis, x->type.rank());
    axes = Ints{along};
    counted.assign(counted.size(), 1);
    counted[along] = x->shape()[along];
  }
  Value* indices = reshaped(b, arange(b, product(counted), DType::I32), counted);
  return reduce(b, {x, indices}, axes, keep_dims, [&](const Values& scalars) {
    Value* left = scalars[0];
    Value* right = scalars[2];
    Value* left_wins = precedes(b, opcode, left, right, propagate_nan);
    Value* left_holds = unary(b, Opcode::Not, precedes(b, opcode, right, left, propagate_nan));
    Value* left_is_first = binary(b, Opcode::Lt, scalars[1], scalars[3]);
    Value* keep = binary(b, Opcode::Or, left_wins, binary(b, Opcode::And, left_holds, left_is_first));
    return Operands{where(b, keep, left, right), where(b, keep, scalars[1], scalars[3])};
  })[1];
}

}  // namespace hocket::language
