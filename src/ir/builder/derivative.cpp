// Forward differentiation of elementwise code: each value that depends on x gets a slope, in program order.
#include <fmt/format.h>

#include <algorithm>
#include <numbers>
#include <unordered_map>
#include <unordered_set>

#include "ir/builder/operations.hpp"
#include "ir/builder/typing.hpp"
#include "ir/rewrite.hpp"

namespace hocket::language {
namespace {

class Slopes {
 public:
  Slopes(Builder& b, Value* x) : b_(b) { slopes_[x] = b.constant(1.0, x->dtype()); }

  void visit(const Op& op) {
    const auto varies = [&](const Value* value) { return slopes_.contains(value); };
    if (!contains(op, [&](const Op& inner) { return std::ranges::any_of(inner.operands, varies); })) return;
    const auto is_unknown = [&](const Value* value) { return varies(value) && slopes_.at(value) == nullptr; };
    for (const Value* result : op.results.all()) {
      if (!is_float(result->dtype())) continue;
      const bool known = op.has(kElementwise) && std::ranges::none_of(op.operands, is_unknown);
      Value* slope = known ? through(op) : nullptr;
      slopes_[result] = slope;
      if (slope == nullptr && obstacle == nullptr) obstacle = &op;
    }
  }

  Value* of(const Value* value) {
    const auto found = slopes_.find(value);
    return found != slopes_.end() ? found->second : b_.constant(0.0, value->dtype());
  }

  const Op* obstacle = nullptr;

 private:
  Value* add(const Operand& x, const Operand& y) { return binary(b_, Opcode::Add, x, y); }
  Value* sub(const Operand& x, const Operand& y) { return binary(b_, Opcode::Sub, x, y); }
  Value* mul(const Operand& x, const Operand& y) { return binary(b_, Opcode::Mul, x, y); }
  Value* div(const Operand& x, const Operand& y) { return binary(b_, Opcode::Div, x, y); }
  Value* call(Opcode opcode, const Operand& x) { return unary(b_, opcode, x); }

  // By the chain rule. An operand that does not vary adds nothing, even where its partial derivative is not finite.
  Value* through(const Op& op) {
    const Values& in = op.operands;
    if (op.is(Opcode::Select)) return where(b_, in[0], of(in[1]), of(in[2]));
    if (op.is(Opcode::Min) || op.is(Opcode::Max))
      return where(b_, binary(b_, Opcode::Eq, op.result(), in[0]), of(in[0]), of(in[1]));
    if (op.is(Opcode::Cast))
      return is_restricted(op.result()->dtype()) ? nullptr : astype(b_, of(in[0]), op.result()->dtype(), "");
    Value* sum = nullptr;
    for (int i = 0; i < std::ssize(in); ++i) {
      if (!slopes_.contains(in[i])) continue;
      const std::optional<Operand> factor = partial(op, i);
      if (!factor) return nullptr;
      Value* term = mul(of(in[i]), *factor);
      sum = sum != nullptr ? add(sum, term) : term;
    }
    return sum;
  }

  std::optional<Operand> partial(const Op& op, int i) {
    using enum Opcode;
    Value* x = op.operands[0];
    Value* y = op.operands.back();
    Value* result = op.result();
    switch (op.opcode) {
      case Add: return 1.0;
      case Sub: return i == 0 ? 1.0 : -1.0;
      case Neg: return -1.0;
      case Floor:
      case Ceil:
      case FloorDiv: return 0.0;
      case Mul: return i == 0 ? y : x;
      case Div: return div(i == 0 ? Operand(1.0) : call(Neg, result), y);
      case Mod: return i == 0 ? Operand(1.0) : call(Neg, binary(b_, FloorDiv, x, y));
      case Pow: return i == 0 ? mul(y, binary(b_, Pow, x, sub(y, 1.0))) : mul(result, call(Log, x));
      case Atan2: return div(i == 0 ? y : call(Neg, x), add(mul(x, x), mul(y, y)));
      case Abs: return where(b_, binary(b_, Eq, x, 0.0), 0.0, div(x, result));
      case Sqrt: return div(0.5, result);
      case Rsqrt: return div(mul(result, -0.5), x);
      case Exp: return result;
      case Exp2: return mul(result, std::numbers::ln2);
      case Log: return div(1.0, x);
      case Log2: return div(std::numbers::log2e, x);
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

  Builder& b_;
  std::unordered_map<const Value*, Value*> slopes_;  // null where no rule applies
};

}  // namespace

Value* derivative(Builder& b, Value* y, Value* x) {
  if (!is_float(x->dtype()) || is_restricted(x->dtype()) || x->type != y->type || x->type.kind != Kind::Tile) {
    b.type_error(fmt::format("a derivative needs two float tiles of one dtype and shape, not {} and {}", describe(y),
                             describe(x)));
  }
  if (splat_constant(x) != nullptr) b.type_error("a derivative cannot be taken with respect to a constant");

  // What has run so far, in the regions from x's inwards.
  std::vector<const Op*> ops;
  const Op* open = nullptr;
  for (Region* region = y->scope(); region != nullptr && x->scope()->encloses(region);) {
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
  Slopes slopes(b, x);
  for (const Op* op : ops) {
    if (is_needed(op)) slopes.visit(*op);
  }
  if (slopes.of(y) == nullptr) {
    b.type_error(fmt::format("the derivative cannot be taken through the {} at {}", slopes.obstacle->name(),
                             slopes.obstacle->location.brief()),
                 "use elementwise operations alone, and ct.where for choices");
  }
  return broadcast_to(b, slopes.of(y), y->shape());
}

}  // namespace hocket::language
