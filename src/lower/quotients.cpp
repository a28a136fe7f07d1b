#include "lower/quotients.hpp"

#include "analysis/magnitude.hpp"
#include "ir/rewrite.hpp"

namespace hocket {

Value* divide_untested(Thread& thread, const Op& op, const Values& registers) {
  if (!op.is(Opcode::Div) || op.result()->dtype() != DType::F32 || op.attributes.text("rounding") != "full" ||
      op.attributes.has("ftz") || splat_constant(op.operands[1]) != nullptr)
    return nullptr;
  const auto reciprocal = [&](Value* y) {
    return thread.apply(Opcode::Div, {thread.real(DType::F32, 1), y}, {{"rounding", "approx"}, {"ftz", 1}});
  };
  if (is_from_integer(op.operands[1])) return thread.apply(Opcode::Mul, {registers[0], reciprocal(registers[1])});
  if (!is_far_from_zero(op.operands[1])) return nullptr;
  const auto quarter = [&](Value* y) { return thread.apply(Opcode::Mul, {y, thread.real(DType::F32, 0.25)}); };
  return thread.apply(Opcode::Mul, {registers[0], quarter(reciprocal(quarter(registers[1])))});
}

}  // namespace hocket
