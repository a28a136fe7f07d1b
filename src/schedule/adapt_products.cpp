#include "analysis/accumulators.hpp"
#include "ir/nibbles.hpp"
#include "ir/rewrite.hpp"
#include "schedule/schedule.hpp"
#include "target/products.hpp"

namespace hocket {
namespace {

// An element and a scale have at most six significant bits between them, so bfloat16 holds their product.
Value* apply_scales(Inserter& at, Value* elements, Value* scales, int k_axis) {
  Shape blocks = scales->shape();
  blocks.insert(blocks.begin() + k_axis + 1, 1);
  Value* factors = at.reshape(at.cast(scales, DType::BF16), blocks);
  blocks[k_axis + 1] = elements->shape()[k_axis] / blocks[k_axis];
  factors = at.reshape(at.broadcast(factors, blocks), elements->shape());
  return at.mul(at.cast(elements, DType::BF16), factors);
}

void decode_operands(Op& product, Remarks& remarks) {
  remarks.chose(product.location, "no block-scaled instruction is used: the operands are decoded to bfloat16");
  Inserter at = Inserter::before(product);
  const Values given = product.operands;
  const int rank = product.result()->type.rank();
  product.opcode = Opcode::Mma;
  product.operands = {apply_scales(at, given[0], given[3], rank - 1), apply_scales(at, given[1], given[4], rank - 2),
                      given[2]};
}

// One instruction takes 32 bytes of each row, with one e8m0 for 32 elements or, if they are packed, one e4m3 for 16.
bool suits_scaling_unit(const Op& product, const Target& target) {
  const ProductShape shape(product);
  const DType dtype = product.operands[3]->dtype();
  const bool is_packed = has_packed_operands(product);
  const std::int64_t blocks = shape.k / (dtype == DType::E8M0 ? 32 : 16);
  return target.best_unit().takes_scales && suits_tensor_cores(shape) &&
         product.operands[0]->shape().back() % kProductStepBytes == 0 && product.operands[4]->dtype() == dtype &&
         (dtype == DType::E8M0 || (dtype == DType::E4M3 && is_packed)) &&
         product.operands[3]->shape().back() == blocks && product.operands[4]->shape().end()[-2] == blocks;
}

void adapt_scales(Op& product, const Target& target, Remarks& remarks) {
  product.attributes.erase("native");
  Inserter at = Inserter::before(product);
  if (has_packed_operands(product) && !suits_scaling_unit(product, target)) {
    const int rank = product.result()->type.rank();
    for (const int side : {0, 1}) product.operands[side] = unpack_nibbles(at, product.operands[side], rank - 1 - side);
  }
  if (!suits_scaling_unit(product, target)) return decode_operands(product, remarks);
  remarks.chose(product.location, "the tensor cores apply the scales");
  for (const int side : {0, 1}) {  // e4m3 holds every narrower float
    Value*& operand = product.operands[side];
    if (is_float(operand->dtype()) && operand->dtype() != DType::E5M2) operand = at.cast(operand, DType::E4M3);
  }
  product.attributes.set_flag("native", true);
}

}  // namespace

void adapt_products(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks) {
  kernel.level = kTemporal;
  for (Op* product : all_ops(*kernel.body, Opcode::MmaScaled)) adapt_scales(*product, target, remarks);
  ValueMap adapted;
  std::vector<Op*> replaced;
  int warps = schedule.warps;
  for (Op* op : all_ops(*kernel.body)) {
    op->operands = adapted(std::move(op->operands));
    if (op->is(Opcode::Role)) {
      const bool holds_no_sums = target.has_tensor_memory() && !sums_if_only_multiplying(op->body()).empty();
      warps = holds_no_sums ? kNoWarps : static_cast<int>(op->attributes.integer("warps"));
    }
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
