#include "lower/guard_runs.hpp"

#include <algorithm>
#include <numeric>
#include <unordered_set>

#include "allocate/registers.hpp"
#include "ir/rewrite.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kMostGuardedRuns = 8;

// Whether the op takes some ten instructions or more for each element.
bool is_routine(const Op& op) {
  const bool is_function = op.opcode >= Opcode::Sqrt && op.opcode <= Opcode::Erf;
  const bool is_instruction = op.is(Opcode::Rsqrt) || op.is(Opcode::Exp2) || op.attributes.text("rounding") == "approx";
  return (is_function || op.is(Opcode::Div) || op.is(Opcode::Pow) || op.is(Opcode::Atan2)) && !is_instruction;
}

// The elementwise ops on tiles that only the store's value needs, in their order.
std::vector<Op*> private_arithmetic(Op& store, const Uses& uses) {
  std::unordered_set<const Op*> found;
  const auto is_private = [&](const Use& use) { return use.op == &store ? use.operand == 3 : found.contains(use.op); };
  std::vector<Op*> ops;
  for (auto op = std::make_reverse_iterator(store.position); op != store.parent->ops.rend(); ++op) {
    if (!op->has(kElementwise) || op->result()->type.rank() == 0) continue;
    if (!std::ranges::all_of(uses.of(op->result()), is_private)) continue;
    found.insert(&*op);
    ops.push_back(&*op);
  }
  std::ranges::reverse(ops);
  return ops;
}

// Part `number` of a tile, in parts of `size` registers. A scalar stands for every part.
Value* part_of_tile(Inserter& at, Value* x, std::int64_t number, std::int64_t size) {
  if (x->type.rank() == 0 || x->type.size() == size) return x;
  Ints indices(size);
  std::iota(indices.begin(), indices.end(), number * size);
  Value* where = size == 1 ? at.i32(number) : at.table(DType::I32, std::move(indices));
  return at.value(Opcode::Take, {x, where}, where->type.with(x->dtype()));
}

void store_one_run(Op& store, const std::vector<Op*>& arithmetic, std::int64_t run) {
  const std::int64_t width = store.attributes.integer("width");
  Inserter at = Inserter::before(store);
  at.when(part_of_tile(at, store.operands[2], run, 1), [&] {
    ValueMap parts;
    for (const Op* op : arithmetic) {
      at.location = op->location;
      for (Value* x : op->operands) {
        if (parts(x) == x) parts.set(x, part_of_tile(at, x, run, width));
      }
      clone(*op, at, parts).result()->type.shape = {width};
    }
    at.location = store.location;
    const Values operands{store.operands[0], part_of_tile(at, store.operands[1], run, 1), at.boolean(true),
                          parts(store.operands[3])};
    at.op(Opcode::StoreGlobal, operands, {}, store.attributes).attributes.set("count", width);
  });
}

// Its mask has an element for each run, and they may differ.
bool stores_masked_runs(const Op& store) {
  const Attributes& how = store.attributes;
  const std::int64_t runs = how.integer("count") / how.integer("width");
  return how.integer("width") > 1 && runs <= kMostGuardedRuns && !how.has("checked") && !how.has("unroll") &&
         store.operands[2]->type.size() == runs && splat_constant(store.operands[2]) == nullptr;
}

}  // namespace

void guard_runs(Kernel& machine) {
  for (const Op* role : all_ops(*machine.body, Opcode::Role)) {
    if (contains(*role, holds_sums)) continue;
    for (Op* store : all_ops(role->body(), Opcode::StoreGlobal)) {
      if (!stores_masked_runs(*store)) continue;
      const std::vector<Op*> arithmetic = private_arithmetic(*store, Uses(*store->parent));
      if (std::ranges::none_of(arithmetic, [](const Op* op) { return is_routine(*op); })) continue;
      const std::int64_t runs = store->operands[2]->type.size();
      for (std::int64_t run = 0; run < runs; ++run) store_one_run(*store, arithmetic, run);
      store->erase();
      for (auto op = arithmetic.rbegin(); op != arithmetic.rend(); ++op) (*op)->erase();
    }
  }
}

}  // namespace hocket
