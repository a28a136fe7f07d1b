#include "schedule/exponent_limits.hpp"

#include <algorithm>
#include <cmath>

#include "analysis/recompute.hpp"

namespace hocket {
namespace {

constexpr double kLargestExponent = 0x1p10;  // whose last bit is worth 2^-13
constexpr double kLargestExtreme = 0x1p20;   // any base serves that is within a few units of the exponents

bool is_defined_before(const Value* value, Op& op) {
  const Op* outer = ancestor_in(*value->scope(), &op);
  if (outer == nullptr || value->op == nullptr) return outer != nullptr;
  return std::any_of(outer->parent->ops.begin(), outer->position, [&](const Op& each) { return &each == value->op; });
}

bool can_be_had_before(const Value* value, Op& op, const Memory& memory) {
  if (is_defined_before(value, op)) return true;
  const Op* maker = value->op;
  return maker != nullptr && maker->regions.empty() && may_recompute(*maker, memory) &&
         (!maker->has(kReads) || maker->parent->encloses(op.parent)) &&
         std::ranges::all_of(maker->operands, [&](const Value* x) { return can_be_had_before(x, op, memory); });
}

Value* had_before(Value* value, Op& op, ValueMap& copies) {
  if (copies(value) == value && !is_defined_before(value, op)) {
    for (Value* operand : value->op->operands) had_before(operand, op, copies);
    Inserter at = Inserter::before(op);
    clone(*value->op, at, copies);
  }
  return copies(value);
}

}  // namespace

ExponentLimit::ExponentLimit(Op& product, const Uses& uses, const Memory& memory)
    : product_(product), memory_(memory), slopes_(slopes_of(product.result(), uses)) {}

bool ExponentLimit::is_testable() const {
  const auto can_be_had = [&](const Value* scalar) { return can_be_had_before(scalar, product_, memory_); };
  return !slopes_.has_unknown && std::ranges::all_of(slopes_.known, [&](const Slope& slope) {
    return std::ranges::all_of(slope.factors, can_be_had) && std::ranges::all_of(slope.divisors, can_be_had);
  });
}

Value* ExponentLimit::witness(Value* tile) const {
  Op& next = *std::next(tile->op->position);
  Inserter at = Inserter::before(next);
  ValueMap copies;
  const auto size_of = [&](Value* scalar) {
    return at.apply(Opcode::Abs, {at.cast(had_before(scalar, next, copies), DType::F32)});
  };
  Value* infinity = at.real(DType::F32, INFINITY);
  Value* least = infinity;
  for (const Slope& slope : slopes_.known) {
    Value* limit = at.real(DType::F32, slope.ends_in_extreme ? kLargestExtreme : kLargestExponent);
    for (Value* factor : slope.factors)
      limit = at.apply(Opcode::Div, {limit, size_of(factor)}, {{"rounding", "approx"}});
    for (Value* divisor : slope.divisors) limit = at.mul(limit, size_of(divisor));
    least = at.apply(Opcode::Min, {least, limit});
  }
  return at.apply(Opcode::Select, {at.apply(Opcode::Lt, {at.apply(Opcode::Abs, {tile}), least}), tile, infinity});
}

}  // namespace hocket
