// Forward differentiation of elementwise code: each value that depends on x gets a slope, in program order.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numbers>
#include <unordered_map>
#include <unordered_set>

#include "ir/access.hpp"
#include "ir/builder/operations.hpp"
#include "ir/builder/typing.hpp"
#include "ir/rewrite.hpp"

namespace hocket::language {
namespace {

// Whether a partial derivative of the op can be infinite where its operands are finite.
bool can_be_steep(Opcode opcode) {
  using enum Opcode;
  return std::ranges::count(std::array{Div, Pow, Sqrt, Rsqrt, Log, Log2, Log1p, Exp, Exp2, Expm1, Sinh, Cosh},
                            opcode) != 0;
}

// Whether the op levels off, so that once it has, nothing that its operand does can move it.
bool can_saturate(Opcode opcode) {
  using enum Opcode;
  return std::ranges::count(std::array{Div, Pow, Rsqrt, Exp, Exp2, Expm1, Tanh, Erf, Atan2}, opcode) != 0;
}

// Whether the op only repeats its operand, as NumPy's broadcasting does.
bool only_stretches(const Op& op) {
  if (!op.is(Opcode::Reshape)) return op.is(Opcode::Broadcast);
  const Shape& from = op.operands[0]->shape();
  const Shape& to = op.result()->shape();
  return from.size() <= to.size() && std::equal(from.rbegin(), from.rend(), to.rbegin());
}

// What has run so far that y depends on, in the regions from `outermost` inwards.
std::vector<const Op*> sources_within(const Region& outermost, const Value* y) {
  std::vector<const Op*> ops;
  const Op* open = nullptr;
  for (Region* region = y->scope(); region != nullptr && outermost.encloses(region);) {
    std::vector<const Op*> own;
    for (auto op = region->ops.begin(); op != region->ops.end() && &*op != open; ++op) own.push_back(&*op);
    ops.insert(ops.begin(), own.begin(), own.end());
    open = region->parent;
    region = open != nullptr ? open->parent : nullptr;
  }
  std::unordered_set<const Value*> needed{y};
  const auto note_operands = [&](const Op& op) {
    needed.insert(op.operands.begin(), op.operands.end());
    return false;
  };
  const auto is_needed = [&](const Op* op) {
    return std::ranges::any_of(op->results.all(), [&](const Value* result) { return needed.contains(result); });
  };
  for (auto op = ops.rbegin(); op != ops.rend(); ++op) {
    if (is_needed(*op)) contains(**op, note_operands);
  }
  std::erase_if(ops, std::not_fn(is_needed));
  return ops;
}

[[noreturn]] void refuse_to_differentiate(const Builder& b, const Op& obstacle) {
  b.type_error(
      fmt::format("the derivative cannot be taken through the {} at {}", obstacle.name(), obstacle.location.brief()),
      "use elementwise operations alone, and ct.where for choices");
}

class Slopes {
 public:
  Slopes(Builder& b, Value* x, bool may_stretch) : b_(b), x_(x), may_stretch_(may_stretch) {
    slopes_[x] = b.constant(1.0, x->dtype());
  }

  // That of y, which these ops lead to.
  Value* along(const std::vector<const Op*>& ops, const Value* y) {
    for (const Op* op : ops) visit(*op);
    if (of(y) == nullptr) refuse_to_differentiate(b_, *obstacle_);
    return of(y);
  }

 private:
  void visit(const Op& op) {
    const auto varies = [&](const Value* value) { return slopes_.contains(value); };
    if (!contains(op, [&](const Op& inner) { return std::ranges::any_of(inner.operands, varies); })) return;
    const auto is_unknown = [&](const Value* value) { return varies(value) && slopes_.at(value) == nullptr; };
    const bool has_rule = op.has(kElementwise) || (may_stretch_ && only_stretches(op));
    const bool known = has_rule && std::ranges::none_of(op.operands, is_unknown);
    for (const Value* result : op.results.all()) {
      if (!is_float(result->dtype())) {  // it moves in steps, unless it holds the bits of a float
        const auto holds_bits = [&](const Value* value) { return is_unknown(value) && !is_float(value->dtype()); };
        const bool is_bits = op.is(Opcode::Bitcast) || std::ranges::any_of(op.operands, holds_bits);
        if (is_bits && result->dtype() != DType::Bool) slopes_[result] = nullptr;
        continue;
      }
      if (op.is(Opcode::Cast) && !is_float(op.operands[0]->dtype())) continue;
      Value* slope = known ? through(op) : nullptr;
      slopes_[result] = slope;
      if (slope == nullptr && obstacle_ == nullptr) obstacle_ = &op;
    }
  }

  Value* of(const Value* value) {
    const auto found = slopes_.find(value);
    return found != slopes_.end() ? found->second : b_.constant(0.0, value->dtype());
  }

  Value* add(const Operand& x, const Operand& y) { return binary(b_, Opcode::Add, x, y); }
  Value* sub(const Operand& x, const Operand& y) { return binary(b_, Opcode::Sub, x, y); }
  Value* mul(const Operand& x, const Operand& y) { return binary(b_, Opcode::Mul, x, y); }
  Value* div(const Operand& x, const Operand& y) { return binary(b_, Opcode::Div, x, y); }
  Value* call(Opcode opcode, const Operand& x) { return unary(b_, opcode, x); }
  Value* zero_where_zero(const Operand& test, Value* x) { return where(b_, binary(b_, Opcode::Eq, test, 0.0), 0.0, x); }

  // By the chain rule. An operand that does not vary adds nothing, even where its partial derivative is not finite.
  Value* through(const Op& op) {
    const Values& in = op.operands;
    if (only_stretches(op)) return of(in[0]);
    if (op.is(Opcode::Select)) return where(b_, in[0], of(in[1]), of(in[2]));
    if (op.is(Opcode::Min) || op.is(Opcode::Max))
      return where(b_, binary(b_, Opcode::Eq, op.result(), in[0]), of(in[0]), of(in[1]));
    if (op.is(Opcode::Cast))
      return is_restricted(op.result()->dtype()) ? nullptr : astype(b_, of(in[0]), op.result()->dtype(), "");
    if (op.is(Opcode::Floor) || op.is(Opcode::Ceil) || op.is(Opcode::Round) || op.is(Opcode::FloorDiv))
      return b_.constant(0.0, op.result()->dtype());
    Value* sum = nullptr;
    for (int i = 0; i < std::ssize(in); ++i) {
      if (!slopes_.contains(in[i])) continue;
      const std::optional<Operand> factor = partial(op, i);
      if (!factor) return nullptr;
      Value* change = term(op, of(in[i]), *factor);
      sum = sum != nullptr ? add(sum, change) : change;
    }
    return sum;
  }

  // An operand's slope times its partial derivative. Where one is 0 and the other has overflowed, the result is flat:
  // as is sqrt(maximum(x, 0)) at -1, or 1 / (1 + exp(-x)) at -100.
  Value* term(const Op& op, Value* slope, const Operand& factor) {
    Value* product = mul(op.is(Opcode::Div) ? div(slope, op.operands[1]) : slope, factor);
    const bool is_uniform =
        slope->type.is_scalar() && !x_->type.is_scalar();  // so the operand is x, scaled and shifted
    if (can_saturate(op.opcode) && !is_loose(factor) && (!is_uniform || op.is(Opcode::Div)))
      product = zero_where_zero(factor, product);
    return can_be_steep(op.opcode) ? zero_where_zero(slope, product) : product;
  }

  // That of a quotient is still to be divided by y. Done last, that would underflow too early.
  std::optional<Operand> partial(const Op& op, int i) {
    using enum Opcode;
    Value* x = op.operands[0];
    Value* y = op.operands[op.operands.size() > 1 ? 1 : 0];
    Value* result = op.result();
    switch (op.opcode) {
      case Add: return 1.0;
      case Sub: return i == 0 ? 1.0 : -1.0;
      case Neg: return -1.0;
      case Mul: return i == 0 ? y : x;
      case Fma: return i == 2 ? Operand(1.0) : i == 0 ? y : x;
      case Div: return i == 0 ? Operand(1.0) : call(Neg, result);
      case Mod: return i == 0 ? Operand(1.0) : call(Neg, binary(b_, FloorDiv, x, y));
      case TruncMod: return i == 0 ? Operand(1.0) : call(Round, div(sub(result, x), y));
      case Pow:
        return i == 0 ? zero_where_zero(y, mul(y, binary(b_, Pow, x, sub(y, 1.0))))
                      : zero_where_zero(x, mul(result, call(Log, x)));
      case Atan2: return angular(i == 0 ? y : call(Neg, x), i == 0 ? x : y);
      case Abs: return where(b_, binary(b_, Lt, x, 0.0), -1.0, where(b_, binary(b_, Lt, 0.0, x), 1.0, x));
      case Sqrt: return div(0.5, result);
      case Rsqrt: return div(mul(result, -0.5), x);
      case Exp: return result;
      case Exp2: return mul(result, std::numbers::ln2);
      case Expm1: return call(Exp, x);
      case Log: return div(1.0, x);
      case Log2: return div(std::numbers::log2e, x);
      case Log1p: return div(1.0, add(x, 1.0));
      case Sin: return call(Cos, x);
      case Cos: return call(Neg, call(Sin, x));
      case Tan: return add(mul(result, result), 1.0);
      case Sinh: return call(Cosh, x);
      case Cosh: return call(Sinh, x);
      case Tanh: return sub(1.0, mul(result, result));
      case Erf: return mul(call(Exp, call(Neg, mul(x, x))), 2 * std::numbers::inv_sqrtpi);
      default: return std::nullopt;
    }
  }

  // x / (x^2 + y^2), with no square that could leave the range.
  Value* angular(Value* x, Value* y) { return zero_where_zero(x, div(1.0, add(x, mul(y, div(y, x))))); }

  Builder& b_;
  const Value* x_;
  bool may_stretch_;
  const Op* obstacle_ = nullptr;
  std::unordered_map<const Value*, Value*> slopes_;  // null where no rule applies
};

// Undoes broadcasting.
Value* summed_to(Builder& b, Value* x, const Shape& shape) {
  const int added = x->type.rank() - static_cast<int>(shape.size());
  Ints axes;
  for (int axis = 0; axis < x->type.rank(); ++axis) {
    if (x->shape()[axis] > 1 && (axis < added || shape[axis - added] == 1)) axes.push_back(axis);
  }
  return reshaped(b, axes.empty() ? x : reduce_with(b, Opcode::Add, x, axes, true), shape);
}

// The elements of `other` that stand where the load reads those of `array`.
Selection selection_like(const Builder& b, const Op& load, const Array& array, const Array& other) {
  const Access access(load);
  Selection selection{other, access.tile().shape, {}, load.attributes.ints("axes"), access.mask()};
  for (int axis = 0; axis < access.rank(); ++axis) {
    if (access.rank() != array.rank() || access.view.origin(axis) != array.origins[axis] ||
        access.view.extent(axis) != array.extents[axis] || access.view.stride(axis) != array.strides[axis]) {
      b.type_error(
          fmt::format("the load at {} reads another view of the array, and gets no gradient", load.location.brief()),
          "index the array itself");
    }
    selection.indices.push_back(access.index(axis));
  }
  return selection;
}

}  // namespace

Value* derivative(Builder& b, Value* y, Value* x) {
  if (!is_float(x->dtype()) || is_restricted(x->dtype()) || x->type != y->type || x->type.kind != Kind::Tile) {
    b.type_error(fmt::format("a derivative needs two float tiles of one dtype and shape, not {} and {}", describe(y),
                             describe(x)));
  }
  if (splat_constant(x) != nullptr) b.type_error("a derivative cannot be taken with respect to a constant");
  return broadcast_to(b, Slopes(b, x, false).along(sources_within(*x->scope(), y), y), y->shape());
}

void add_gradient(Builder& b, const Array& total, Value* y, Value* outer, const Array& array) {
  const auto is_real = [](DType dtype) { return is_float(dtype) && !is_restricted(dtype); };
  if (!is_real(y->dtype()) || y->type != outer->type || y->type.kind != Kind::Tile) {
    b.type_error(fmt::format("a gradient needs two float tiles of one dtype and shape, not {} and {}", describe(y),
                             describe(outer)));
  }
  if (!is_real(array.base->dtype()) || !is_real(total.base->dtype()) || total.rank() != array.rank())
    b.type_error("an array and the total of its gradient must hold floats of 16 bits or more, and have one rank");

  const auto reads_array = [&](const Op& op) { return op.is(Opcode::Load) && Access(op).view.base() == array.base; };
  const std::vector<const Op*> ops = sources_within(*array.base->scope(), y);
  for (const Op* op : ops) {
    if (!contains(*op, reads_array)) continue;
    if (!reads_array(*op)) refuse_to_differentiate(b, *op);
    Value* slope = Slopes(b, op->result(), true).along(ops, y);
    if (is_zero(slope)) continue;
    Value* is_flat = binary(b, Opcode::Or, binary(b, Opcode::Eq, outer, 0.0), binary(b, Opcode::Eq, slope, 0.0));
    Value* terms = astype(b, where(b, is_flat, 0.0, binary(b, Opcode::Mul, outer, slope)), total.base->dtype());
    atomic(b, "add", selection_like(b, *op, array, total), {summed_to(b, terms, op->result()->shape())},
           {.order = "relaxed", .scope = "device"});
  }
}

}  // namespace hocket::language
