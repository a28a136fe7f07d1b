#include "analysis/magnitude.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "ir/rewrite.hpp"

namespace hocket {
namespace {

constexpr int kDeepestMagnitude = 8;
constexpr double kLeastFloor = 0x1p-100;
constexpr double kUnbounded = std::numeric_limits<double>::infinity();

// Of the elements that are not NaN.
struct RealInterval {
  double low = -kUnbounded;
  double high = kUnbounded;
};

// Whether `larger` is the maximum of x and something else.
bool tops(const Value* larger, const Value* x) {
  const Op* max = larger->made_by(Opcode::Max);
  return max != nullptr && std::ranges::any_of(max->operands, [&](const Value* y) { return y == x || tops(y, x); });
}

// Only its sign, which rounding keeps.
RealInterval product_of(const RealInterval& x, const RealInterval& y) {
  const bool is_up = (x.low >= 0 && y.low >= 0) || (x.high <= 0 && y.high <= 0);
  const bool is_down = (x.low >= 0 && y.high <= 0) || (x.high <= 0 && y.low >= 0);
  return {is_up ? 0 : -kUnbounded, is_down ? 0 : kUnbounded};
}

RealInterval interval_of(const Value* value, int depth) {
  const Op* op = value->op;
  if (op == nullptr || depth == 0 || !is_float(value->dtype())) return {};
  const auto of = [&](int operand) { return interval_of(op->operands[operand], depth - 1); };
  if (is_rearrangement(*op)) return of(0);
  switch (op->opcode) {
    case Opcode::Constant: {
      const double constant = op->attributes.real("value");
      return std::isnan(constant) ? RealInterval{} : RealInterval{constant, constant};
    }
    case Opcode::Abs: return {0, kUnbounded};
    case Opcode::Neg: {
      const RealInterval x = of(0);
      return {-x.high, -x.low};
    }
    case Opcode::Exp:
    case Opcode::Exp2: return {0, of(0).high <= 0 ? 1 : kUnbounded};
    case Opcode::Sub: return {-kUnbounded, tops(op->operands[1], op->operands[0]) ? 0 : kUnbounded};
    case Opcode::Mul: return product_of(of(0), of(1));
    case Opcode::Select: {
      const RealInterval x = of(1);
      const RealInterval y = of(2);
      return {std::min(x.low, y.low), std::max(x.high, y.high)};
    }
    default: return {};
  }
}

// About the least that the elements of f32 can be, NaN apart, if that is at least kLeastFloor. Else 0.
double positive_floor(const Value* value, int depth) {
  const Op* op = value->op;
  if (op == nullptr || depth == 0 || value->dtype() != DType::F32) return 0;
  const auto of = [&](int operand) { return positive_floor(op->operands[operand], depth - 1); };
  const auto number = [&](int operand) { return splat_constant(op->operands[operand]) != nullptr ? of(operand) : 0; };
  const auto has_no_sign = [&](int operand) { return interval_of(op->operands[operand], depth - 1).low >= 0; };
  double floor = 0;
  if (is_rearrangement(*op)) floor = of(0);
  if (op->is(Opcode::Constant)) floor = op->attributes.real("value");
  if (op->is(Opcode::Add)) floor = std::max(has_no_sign(1) ? of(0) : 0, has_no_sign(0) ? of(1) : 0);
  if (op->is(Opcode::Max)) floor = std::max(number(0), number(1));  // any other operand may be a NaN, and lose
  if (op->is(Opcode::Mul)) floor = of(0) * of(1);
  if (op->is(Opcode::Div) && number(1) > 0) floor = of(0) / number(1);
  return floor >= kLeastFloor && floor <= 1 / kLeastFloor ? floor : 0;
}

}  // namespace

bool is_at_most_one(const Value* value) {
  const RealInterval interval = interval_of(value, kDeepestMagnitude);
  return interval.low >= -1 && interval.high <= 1;
}

bool is_far_from_zero(const Value* value) { return positive_floor(value, kDeepestMagnitude) > 0; }

bool is_from_integer(const Value* value) {
  while (value->op != nullptr && is_rearrangement(*value->op)) value = value->op->operands[0];
  return value->made_by(Opcode::Cast) != nullptr && is_integer(value->op->operands[0]->dtype());
}

}  // namespace hocket
