#include <algorithm>
#include <set>

#include "analysis/axes.hpp"
#include "analysis/dependence.hpp"
#include "analysis/recompute.hpp"
#include "ir/access.hpp"
#include "ir/rewrite.hpp"
#include "schedule/schedule.hpp"
#include "target/products.hpp"

namespace hocket {
namespace {

// Follows the rows of a sum from the product that its loop carries to the stores in which they end.
class RowsOfSum {
 public:
  RowsOfSum(Op& loop, const Uses& uses) : loop_(loop), uses_(uses) {}

  // Whether each position along this axis of the value reaches only the same position of stored tiles.
  bool follow(const Value* value, int axis) {
    if (!seen_.emplace(value, axis).second) return true;
    return std::ranges::all_of(uses_.of(value), [&](const Use& use) { return follow_use(use, axis); });
  }

  std::vector<std::pair<Value*, Value*>> ends;  // for each store, where the rows start in its view, and its extent

 private:
  bool follow_use(const Use& use, int axis) {
    using enum Opcode;
    const Op& op = *use.op;
    if (op.is(Store)) return use.operand + 1 == std::ssize(op.operands) && add_end(Access(op), axis);
    if (op.is(Yield)) {
      const Loop loop(loop_);
      return op.parent->parent == &loop_ && follow(loop.argument(use.operand - loop.first_next()), axis) &&
             follow(destination(use), axis);
    }
    if (is_rearrangement(op)) {
      for (int k = 0; k < op.result()->type.rank(); ++k) {
        if (source_axis(op, k) == axis) return follow(op.result(), k);
      }
      return false;
    }
    const bool works_across = (op.is(Slice) || op.is(Cat) || op.is(Reduce)) && op.attributes.integer("axis") != axis &&
                              !exchanges_across_cluster(op);
    const bool adds_to = op.is(MmaAsync) && use.operand == 2;
    return (op.has(kElementwise) || op.is(Wait) || works_across || adds_to) &&
           std::ranges::all_of(op.results.all(), [&](const Value* result) { return follow(result, axis); });
  }

  bool add_end(const Access& store, int axis) {
    for (int k = 0; k < store.rank(); ++k) {
      if (store.tile_axis(k) != axis || !store.index(k)->type.is_scalar()) continue;
      const std::pair end(store.index(k), store.view.extent(k));
      if (std::ranges::count(ends, end) == 0) ends.push_back(end);
      return true;
    }
    return false;
  }

  Op& loop_;
  const Uses& uses_;
  std::set<std::pair<const Value*, int>> seen_;
};

// The ops from the loop on that compute these scalars, in order, if all of them can move before it.
std::optional<std::vector<Op*>> ops_to_raise(const Values& scalars, Op& loop, const Memory& memory) {
  const Slice slice = backward_slice(scalars);
  std::vector<Op*> later;
  for (auto op = loop.position; op != loop.parent->ops.end(); ++op) {
    if (op->is(Opcode::AwaitPreviousGrid)) return {};
    if (std::ranges::count(slice.ops, &*op) == 0) continue;
    if (!op->regions.empty() || !may_recompute(*op, memory) || op->attributes.has("traps_past")) return {};
    later.push_back(&*op);
  }
  const auto is_around = [&](const Value* x) { return x->scope()->encloses(loop.parent); };
  return std::ranges::all_of(scalars, is_around) ? std::optional(later) : std::nullopt;
}

// Whether a block runs the loop for one tile after another.
bool is_one_of_many(const Op& loop) {
  const Op* outer = loop.parent->parent;
  return outer != nullptr && (repeats(*outer) || is_one_of_many(*outer));
}

// How many of its rows are stored, before its loop. Null unless memory decides that.
Value* count_stored_rows(const Op& product, const Uses& uses, const Memory& memory) {
  Op& loop = *product.parent->parent;
  RowsOfSum rows(loop, uses);
  if (!rows.follow(product.result(), product.result()->type.rank() - 2)) return nullptr;
  Values scalars;
  for (const auto& [start, extent] : rows.ends) {
    if (std::ranges::none_of(backward_slice({extent}).ops, [](const Op* op) { return op->has(kReads); }))
      return nullptr;
    scalars.insert(scalars.end(), {start, extent});
  }
  const std::optional<std::vector<Op*>> later = ops_to_raise(scalars, loop, memory);
  if (!later) return nullptr;
  for (Op* op : *later) move_before(*op, loop);
  Inserter at = Inserter::before(loop);
  Value* most = nullptr;
  for (const auto& [start, extent] : rows.ends) {
    Value* own = at.apply(Opcode::Sub, {at.cast(extent, DType::I64), at.cast(start, DType::I64)});
    most = most != nullptr ? at.apply(Opcode::Max, {most, own}) : own;
  }
  return most;
}

}  // namespace

void limit_rows(Kernel& kernel, const Target& target, Remarks& remarks) {
  std::vector<Op*> products = all_ops(*kernel.body, Opcode::MmaAsync);
  std::erase_if(products, [&](const Op* op) {
    const auto warps = static_cast<int>(role_of(*op).attributes.integer("warps"));
    const ProductPlan plan = plan_product(target, ProductShape(*op), warps);
    return plan.unit->completion != Completion::CommitGroup || plan.down == 1 || !Loop::matches(*op->parent->parent) ||
           op->operands[2]->type.kind != Kind::Future;
  });
  if (products.empty()) return;
  const Uses uses(*kernel.body);
  const Memory memory(kernel);
  for (Op* product : products) {
    if (is_one_of_many(*product->parent->parent) && memory.communication() == nullptr) continue;
    Value* rows = count_stored_rows(*product, uses, memory);
    if (rows == nullptr) continue;
    product->operands.push_back(rows);
    remarks.chose(product->location, "a warp group skips this product where none of its rows is stored");
  }
}

}  // namespace hocket
