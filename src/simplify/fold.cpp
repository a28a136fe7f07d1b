#include "simplify/fold.hpp"

#include <algorithm>

#include "ir/nibbles.hpp"

namespace hocket {
namespace {

std::optional<std::int64_t> evaluate(Opcode opcode, std::int64_t x, std::int64_t y) {
  const auto a = static_cast<std::uint64_t>(x);
  const auto b = static_cast<std::uint64_t>(y);
  switch (opcode) {
    case Opcode::Add: return a + b;
    case Opcode::Sub: return a - b;
    case Opcode::Mul: return a * b;
    case Opcode::And: return a & b;
    case Opcode::Or: return a | b;
    case Opcode::Xor: return a ^ b;
    case Opcode::Eq: return x == y;
    case Opcode::Ne: return x != y;
    default: break;
  }
  if (x < 0 || y < 0) return std::nullopt;  // the rest depend on the sign, and a large u64 looks negative
  switch (opcode) {
    case Opcode::Lt: return x < y;
    case Opcode::Le: return x <= y;
    case Opcode::Min: return std::min(x, y);
    case Opcode::Max: return std::max(x, y);
    case Opcode::FloorDiv: return y == 0 ? std::nullopt : std::optional(x / y);
    case Opcode::CeilDiv: return y == 0 ? std::nullopt : std::optional((x / y) + (x % y != 0 ? 1 : 0));
    case Opcode::Mod: return y == 0 ? std::nullopt : std::optional(x % y);
    default: return std::nullopt;
  }
}

bool commutes(Opcode opcode) {
  return opcode == Opcode::Add || opcode == Opcode::Mul || opcode == Opcode::And || opcode == Opcode::Or ||
         opcode == Opcode::Xor;
}

// The bool that an integer is nonzero by, as `c.to(int32)` and `where(c, 1, 0)` are by c. Null if there is none.
Value* truth_of(const Value* x) {
  if (x->made_by(Opcode::Cast) != nullptr && x->op->operands[0]->dtype() == DType::Bool) return x->op->operands[0];
  const Op* select = x->made_by(Opcode::Select);
  const bool is_flag = select != nullptr && constant_integer(select->operands[1]).value_or(0) != 0 &&
                       constant_integer(select->operands[2]) == 0;
  return is_flag ? select->operands[0] : nullptr;
}

// An integer that counts only where it wins a comparison with a rival, as x does in `x * (y < x)`.
struct Contender {
  Value* own;
  Value* rival;
  Opcode winner;  // Min or Max
  bool wins_ties;
};

bool is_same_integer(const Value* x, const Value* y) {
  return x == y || (constant_integer(x) && constant_integer(x) == constant_integer(y));
}

std::optional<Contender> contender_in(const Op* product) {
  if (product == nullptr || !product->is(Opcode::Mul) || !is_integer(product->result()->dtype())) return {};
  for (const int side : {0, 1}) {
    Value* own = product->operands[side];
    const Value* truth = truth_of(product->operands[1 - side]);
    const Op* test = truth != nullptr && product->operands[1 - side]->made_by(Opcode::Cast) ? truth->op : nullptr;
    if (test == nullptr || !(test->is(Opcode::Lt) || test->is(Opcode::Le))) continue;
    for (const int place : {0, 1}) {
      if (test->operands[place]->dtype() != own->dtype() || !is_same_integer(test->operands[place], own)) continue;
      return Contender{own, test->operands[1 - place], place == 0 ? Opcode::Min : Opcode::Max, test->is(Opcode::Le)};
    }
  }
  return {};
}

// Inductor spells a maximum as `x * (x >= y) + y * (y > x)`, of which one term is left if the other integer is 0.
Value* fold_extreme(const Op& op, Inserter& at) {
  if (const auto alone = contender_in(&op))
    return is_zero(alone->rival) ? at.apply(alone->winner, {alone->own, alone->rival}) : nullptr;
  if (!op.is(Opcode::Add)) return nullptr;
  const auto x = contender_in(op.operands[0]->op);
  const auto y = contender_in(op.operands[1]->op);
  const bool one_counts = x && y && x->winner == y->winner && x->wins_ties != y->wins_ties &&
                          is_same_integer(x->rival, y->own) && is_same_integer(y->rival, x->own);
  return one_counts ? at.apply(x->winner, {x->own, y->own}) : nullptr;
}

// Of integers and bools. The result may be a scalar that stands for a tile.
Value* fold_binary(Op& op, Inserter& at) {
  if (commutes(op.opcode) && constant_integer(op.operands[0])) std::swap(op.operands[0], op.operands[1]);
  if (Value* extreme = fold_extreme(op, at)) return extreme;
  Value* x = op.operands[0];
  Value* y = op.operands[1];
  const auto left = constant_integer(x);
  const auto right = constant_integer(y);
  const Op* greater = op.is(Opcode::Lt) && left && !is_unsigned(x->dtype()) ? y->made_by(Opcode::Max) : nullptr;
  if (greater != nullptr && constant_integer(greater->operands[1]) > left) return at.boolean(true);
  if (!right) return nullptr;
  if (const auto value = left ? evaluate(op.opcode, *left, *right) : std::nullopt) {
    return at.constant(op.result()->dtype(), *value);
  }
  const bool is_true = x->dtype() == DType::Bool && right == 1;
  switch (op.opcode) {
    case Opcode::Add:
    case Opcode::Sub:
    case Opcode::Shl:
    case Opcode::Shr: return right == 0 ? x : nullptr;
    case Opcode::Xor: return right == 0 ? x : is_true ? at.apply(Opcode::Not, {x}) : nullptr;
    case Opcode::Ne: return right == 0 ? truth_of(x) : nullptr;
    case Opcode::Or: return right == 0 ? x : is_true ? y : nullptr;
    case Opcode::And: return right == 0 ? y : is_true ? x : nullptr;
    case Opcode::Mul: return right == 0 ? y : right == 1 ? x : nullptr;
    case Opcode::FloorDiv:
    case Opcode::CeilDiv: return right == 1 ? x : nullptr;
    case Opcode::Mod: return right == 1 ? at.constant(x->dtype(), 0) : nullptr;
    default: return nullptr;
  }
}

Value* fold_comparison_of_floats(const Op& op, Inserter& at) {
  const Op* left = splat_constant(op.operands[0]);
  const Op* right = splat_constant(op.operands[1]);
  if (left == nullptr || right == nullptr) return nullptr;
  const auto x = static_cast<float>(left->attributes.real("value"));
  const auto y = static_cast<float>(right->attributes.real("value"));
  return at.boolean(op.is(Opcode::Eq) ? x == y : x < y);
}

Value* fold_cast(const Op& op, Inserter& at) {
  Value* x = op.operands[0];
  const DType to = op.result()->dtype();
  if (x->dtype() == to) return x;
  if (Value* wide = before_exact_cast(at, x); wide != x)
    return wide->dtype() == to ? wide : at.value(Opcode::Cast, {wide}, op.result()->type, op.attributes);
  if (is_zero(x) && to != DType::E8M0) return at.constant(to, 0);
  const auto value = constant_integer(x);
  return value && !is_float(to) ? at.constant(to, *value) : nullptr;
}

Value* fold_elementwise(Op& op, Inserter& at) {
  for (Value*& operand : op.operands) {  // a scalar serves for its own broadcast
    const Op* broadcast = operand->made_by(Opcode::Broadcast);
    if (broadcast != nullptr && broadcast->operands[0]->type.is_scalar()) operand = broadcast->operands[0];
  }
  const auto is_scalar = [](const Value* value) { return value->type.rank() == 0; };
  const bool only_scalars = !is_scalar(op.result()) && std::ranges::all_of(op.operands, is_scalar);

  Value* folded = nullptr;
  if (op.is(Opcode::Cast)) {
    folded = fold_cast(op, at);
  } else if (op.is(Opcode::Select)) {
    if (const auto condition = constant_integer(op.operands[0])) folded = op.operands[*condition != 0 ? 1 : 2];
  } else if (op.is(Opcode::Not)) {
    const auto value = constant_integer(op.operands[0]);
    if (value && op.result()->dtype() == DType::Bool) folded = at.boolean(*value == 0);
  } else if ((op.is(Opcode::Eq) || op.is(Opcode::Lt)) && op.operands[0]->dtype() == DType::F32) {
    folded = fold_comparison_of_floats(op, at);
  } else if (op.operands.size() == 2) {
    folded = fold_binary(op, at);
  }
  if (folded == nullptr && only_scalars) {
    folded = at.value(op.opcode, op.operands, Type::scalar(op.result()->dtype()), op.attributes);
  }
  return folded != nullptr ? at.broadcast(folded, op.result()->shape()) : nullptr;
}

Value* fold_rearrangement(Op& op, Inserter& at) {
  Value*& x = op.operands[0];
  if (const Op* inner = x->made_by(op.opcode)) {
    if (op.is(Opcode::Permute)) {
      Ints axes = op.attributes.ints("axes");
      for (std::int64_t& axis : axes) axis = inner->attributes.ints("axes")[axis];
      op.attributes.set("axes", axes);
    }
    x = inner->operands[0];
  }
  if (x->type == op.result()->type && std::ranges::is_sorted(op.attributes.ints("axes"))) return x;
  if (op.is(Opcode::Broadcast)) return nullptr;
  const Op* broadcast = x->made_by(Opcode::Broadcast);
  Value* source = broadcast != nullptr ? broadcast->operands[0] : x;
  return source->type.is_scalar() ? at.broadcast(source, op.result()->shape()) : nullptr;
}

}  // namespace

Value* fold(Op& op, Inserter& at) {
  if (op.has(kElementwise)) return fold_elementwise(op, at);
  if (op.is(Opcode::Broadcast) || op.is(Opcode::Reshape) || op.is(Opcode::Permute)) return fold_rearrangement(op, at);
  return nullptr;
}

}  // namespace hocket
