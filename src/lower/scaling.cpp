#include "lower/scaling.hpp"

#include <fmt/format.h>

namespace hocket {
namespace {

constexpr std::int64_t kLeastElementsForEachFactor = 64;

bool is_one(const Value* value) {
  const Op* constant = splat_constant(value);
  return constant != nullptr && constant->attributes.real("value") == 1;
}

// Which operand spreads such factors, if one does.
std::optional<int> side_of_factors(const Op& op) {
  if (!op.is(Opcode::Mul) || op.result()->dtype() != DType::F32 || !op.attributes.empty()) return {};
  for (int side = 0; side < 2; ++side) {
    const Op* spread = op.operands[side]->made_by(Opcode::Broadcast);
    const Op* choice = spread != nullptr ? spread->operands[0]->made_by(Opcode::Select) : nullptr;
    if (choice == nullptr || op.operands[1 - side]->type.rank() == 0) continue;
    const bool is_wide = choice->result()->type.size() * kLeastElementsForEachFactor <= op.result()->type.size();
    if (is_wide && (is_one(choice->operands[1]) || is_one(choice->operands[2]))) return side;
  }
  return {};
}

}  // namespace

bool often_scales_by_one(const Op& op) { return side_of_factors(op).has_value(); }

Scaling factors_unless_one(RoleContext& role, const Op& multiply, const Layout& layout) {
  Thread& thread = role.thread;
  const int side = side_of_factors(multiply).value_or(0);
  const Op& spread = *multiply.operands[side]->op;
  const Layout of_factors = operand_layout(spread, layout).value_or(Layout{});
  const Values& choice = spread.operands[0]->op->operands;
  Value* factors = role.get(spread.operands[0], of_factors);
  role.kernel.remarks.chose(multiply.location, fmt::format("a warp skips scaling {} when its factors are all 1",
                                                           quoted_name(multiply.operands[1 - side])));

  Value* chosen = role.get_all(choice[0], of_factors);
  Value* is_other = is_one(choice[2]) ? chosen : thread.apply(Opcode::Not, {chosen});
  return {thread.value(Opcode::Any, {is_other}, Type::scalar(DType::Bool)),
          [=, &thread] { return thread.pick(factors, of_factors, layout); }};
}

Value* scale_unless_by_one(RoleContext& role, const Op& multiply) {
  const Layout layout = role.layouts.at(multiply);
  Value* tile = role.get_all(multiply.operands[1 - side_of_factors(multiply).value_or(0)], layout);
  const Scaling scaling = factors_unless_one(role, multiply, layout);
  const auto scaled = [&] { return Values{role.thread.mul(tile, scaling.factors())}; };
  return role.thread.branch(scaling.is_needed, scaled, [&] { return Values{tile}; }).result();
}

}  // namespace hocket
