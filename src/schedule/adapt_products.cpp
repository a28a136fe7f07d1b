#include "analysis/accumulators.hpp"
#include "ir/rewrite.hpp"
#include "schedule/adapt_scales.hpp"
#include "schedule/schedule.hpp"
#include "target/products.hpp"

namespace hocket {

void adapt_products(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks) {
  kernel.level = kTemporal;
  take_scales_as_loaded(kernel, target);
  ValueMap adapted;
  std::vector<Op*> replaced;
  int warps = schedule.warps;
  for (Op* op : all_ops(*kernel.body)) {
    op->operands = adapted(std::move(op->operands));
    if (op->is(Opcode::Role)) {
      const bool holds_no_sums = target.has_tensor_memory() && !sums_if_only_multiplying(op->body()).empty();
      warps = holds_no_sums ? kNoWarps : static_cast<int>(op->attributes.integer("warps"));
    }
    if (op->is(Opcode::MmaScaled)) adapt_scales(*op, target, warps, remarks);
    if (!op->is(Opcode::Mma) && !op->is(Opcode::MmaAsync)) continue;
    const ProductShape shape(*op);
    const bool is_fp8 = shape.dtype == DType::E4M3 || shape.dtype == DType::E5M2;
    const Fp8 fp8 = plan_product(target, shape, warps).unit->fp8;
    const bool widens = is_fp8 && fp8 == Fp8::Widened;
    // The running sum has to stay out of a unit that would truncate it.
    const bool keep_apart =
        is_fp8 && fp8 == Fp8::TruncatedSums && !op->attributes.has("fast") && !is_zero(op->operands[2]);
    if (!widens && !keep_apart && op->result()->dtype() != DType::F16) continue;

    // Arithmetic follows the product, so one that the user started asynchronously is complete at once.
    Inserter at = Inserter::before(*op);
    const auto operand = [&](int i) { return widens ? at.cast(op->operands[i], DType::F16) : op->operands[i]; };
    Value* acc = op->operands[2];
    if (acc->type.kind == Kind::Future) acc = at.value(Opcode::Wait, {acc}, acc->type.with(Kind::Tile));
    acc = at.cast(acc, DType::F32);
    Value* start = keep_apart ? at.broadcast(at.constant(DType::F32, 0), acc->shape()) : acc;
    Value* sum = at.value(Opcode::Mma, {operand(0), operand(1), start}, acc->type);
    sum->op->attributes.set_flag("fast", !widens && op->attributes.has("fast"));
    Value* result = at.cast(keep_apart ? at.add(acc, sum) : sum, op->result()->dtype());
    if (op->is(Opcode::MmaAsync)) result = at.value(Opcode::Ready, {result}, op->result()->type);
    result->name = op->result()->name;
    adapted.set(op->result(), result);
    replaced.push_back(op);
  }
  for (Op* op : replaced) op->erase();
  remove_dead_code(kernel);
}

}  // namespace hocket
