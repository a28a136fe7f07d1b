#include <algorithm>

#include "ir/rewrite.hpp"
#include "schedule/futures.hpp"
#include "schedule/schedule.hpp"
#include "target/products.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kWidestStarved = 96;  // a wider instruction multiplies for much longer than it reads

// Whether the product's warp groups could each keep their own rows of its left operand.
bool can_hold_left(const Op& product, const Schedule& schedule, const Target& target) {
  const Value* left = product.operands[0];
  const ProductPlan plan = plan_product(target, ProductShape(product), schedule.warps);
  return plan.unit->left == Storage::RegistersOrShared && plan.down * kWarpsPerGroup == schedule.warps &&
         is_streamed(left) && left->type.rank() == 2 && byte_width(left->dtype()) == 2;
}

// A product that carries its sum on stays in flight from step to step, which it cannot with an operand in registers.
bool gains_from_holding(const Op& product, const Schedule& schedule, const Target& target) {
  const Op* loop = product.parent->parent;
  return loop != nullptr && Loop::matches(*loop) && !product.parent->encloses(product.operands[0]->scope()) &&
         product.operands[2]->made_by(Opcode::Broadcast) != nullptr &&
         plan_product(target, ProductShape(product), schedule.warps).instruction_n <= kWidestStarved;
}

}  // namespace

std::int64_t hold_operands(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks) {
  std::vector<Op*> products = all_ops(*kernel.body, Opcode::Mma);
  std::erase_if(products, [&](const Op* op) { return !can_hold_left(*op, schedule, target); });
  std::int64_t held = 0;
  for (const Op* product : products) {
    Value* left = product->operands[0];
    const std::int64_t registers = left->type.bytes() / (std::int64_t{4} * kLanes * schedule.warps);
    if (!is_streamed(left) || !gains_from_holding(*product, schedule, target) || held + registers > schedule.most_held)
      continue;
    held += registers;
    Value* copy = nullptr;
    for (Op* reader : products) {
      if (reader->operands[0] != left) continue;
      if (copy == nullptr) {
        Inserter at = Inserter::before(*ancestor_in(*left->scope(), reader));
        at.location = reader->location;
        copy = at.value(Opcode::Copy, {left}, left->type);
      }
      reader->operands[0] = copy;
    }
    remarks.chose(product->location, "the left operand of this product stays in registers");
  }
  return held;
}

}  // namespace hocket
