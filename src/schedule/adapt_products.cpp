#include "ir/rewrite.hpp"
#include "schedule/schedule.hpp"
#include "target/products.hpp"

namespace hocket {

void adapt_products(Kernel& kernel, const Schedule& schedule, const Target& target) {
  kernel.level = kTemporal;
  ValueMap adapted;
  for (Op* op : all_ops(*kernel.body)) {
    op->operands = adapted(std::move(op->operands));
    if (!op->is(Opcode::Mma)) continue;
    const ProductShape shape(*op);
    const bool is_fp8 = shape.dtype == DType::E4M3 || shape.dtype == DType::E5M2;
    if (!is_fp8 && op->result()->dtype() != DType::F16) continue;

    Inserter at = Inserter::before(*op);
    const bool on_wgmma = plan_product(target, shape, schedule.warps).unit == ProductUnit::WarpGroup;
    const auto operand = [&](int i) {
      return is_fp8 && !on_wgmma ? at.cast(op->operands[i], DType::F16) : op->operands[i];
    };
    Value* acc = at.cast(op->operands[2], DType::F32);
    // An fp8 wgmma cuts its accumulator to 13 bits of fraction, so the running sum has to stay out of it.
    const bool keep_apart = is_fp8 && on_wgmma && !op->attributes.has("fast") && !is_zero(op->operands[2]);
    Value* start = keep_apart ? at.broadcast(at.constant(DType::F32, 0), acc->shape()) : acc;
    Value* sum = at.value(Opcode::Mma, {operand(0), operand(1), start}, acc->type);
    Value* result = at.cast(keep_apart ? at.add(acc, sum) : sum, op->result()->dtype());
    result->name = op->result()->name;
    adapted.set(op->result(), result);
  }
  remove_dead_code(kernel);
}

}  // namespace hocket
