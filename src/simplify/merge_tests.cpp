// `if a and b`, `if a: if b`, and two early returns all become `if a & b`. So b is also computed where a fails.
#include <algorithm>

#include "analysis/dependence.hpp"
#include "analysis/ragged.hpp"
#include "analysis/recompute.hpp"
#include "ir/access.hpp"
#include "ir/rewrite.hpp"
#include "simplify/simplify.hpp"

namespace hocket {
namespace {

class TestMerger {
 public:
  explicit TestMerger(Kernel& kernel) : kernel_(kernel), memory_(kernel) {}

  // Says whether anything has changed. It leaves constant branches, for `simplify`.
  bool run() && {
    const Region* work = guarded_work(*kernel_.body);
    Op& branch = *work->parent;
    flatten_all(*kernel_.body);
    for (Region* inner = guarded_work(*branch.regions[side_of(*work)]); inner != nullptr;
         inner = guarded_work(*inner)) {
      flatten_all(*inner->parent->parent);
      if (!raise(inner->parent->operands[0], branch)) break;
      Inserter at = Inserter::before(branch);
      const auto on_side = [&](Value* x, const Region& side) {
        return side_of(side) == 0 ? x : at.apply(Opcode::Not, {x});
      };
      Value*& own = inner->parent->operands[0];
      Value* both = at.apply(Opcode::And, {on_side(branch.operands[0], *work), on_side(own, *inner)});
      branch.operands[0] = on_side(both, *work);
      own = at.boolean(side_of(*inner) == 0);
      has_changed_ = true;
    }
    return has_changed_;
  }

 private:
  static int side_of(const Region& side) { return &side == side.parent->regions[0].get() ? 0 : 1; }

  // The bounds of a slice may hold only under the test.
  [[nodiscard]] bool is_whole_array(const ViewParts& view) const {
    bool is_whole = kernel_.is_parameter(view.base()) && !kernel_.promises[view.base()->index].has("with_gaps");
    for (int k = 0; k < view.rank(); ++k) {
      const Value* extent = view.extent(k);
      is_whole = is_whole && is_zero(view.origin(k)) && kernel_.is_parameter(extent) &&
                 extent->index == view.base()->index + 1 + k && kernel_.promises[extent->index].has("nonnegative");
    }
    return is_whole;
  }

  // Whether it is cheap, and harmless whatever its operands are.
  [[nodiscard]] bool may_run_anyway(const Op& op) const {
    using enum Opcode;
    if (op.is(View)) return is_whole_array(ViewParts(op.result()));
    if (op.results.size() != 1 || op.result()->type.rank() > 0) return false;
    if (op.is(Load))
      return !op.attributes.has("in_bounds") && is_whole_array(Access(op).view) && may_recompute(op, memory_);
    if (op.is(FloorDiv) || op.is(CeilDiv) || op.is(Mod) || op.is(TruncDiv) || op.is(TruncMod))
      return constant_integer(op.operands[1]).value_or(0) > 0;
    return op.is(Constant) || op.is(BlockId) || op.is(NumBlocks) ||
           (op.has(kElementwise) && !op.is(Assume) && !is_foreign(op.opcode) && !op.attributes.has("exact"));
  }

  // Moves what the value needs out in front of the branch, if all of that may run anyway.
  bool raise(Value* value, Op& branch) const {
    const auto is_inside = [&](const Op& op) {
      return std::ranges::any_of(branch.regions, [&](const auto& side) { return side->encloses(op.parent); });
    };
    std::vector<Op*> needed = all_ops(*branch.parent);
    const Slice slice = backward_slice({value}, is_inside);
    std::erase_if(needed, [&](const Op* op) { return !is_inside(*op) || std::ranges::count(slice.ops, op) == 0; });
    if (!std::ranges::all_of(needed, [&](const Op* op) { return may_run_anyway(*op); })) return false;
    for (Op* op : needed) move_before(*op, branch);
    return true;
  }

  // Each `and` and `or` of bools directly in the region.
  void flatten_all(Region& region) {
    for (Op& op : region.ops) {
      if (!op.is(Opcode::If) || op.results.size() != 1 || op.result()->type != Type::scalar(DType::Bool)) continue;
      for (const int side : {0, 1}) {
        flatten_all(*op.regions[side]);
        Value* second = op.regions[side]->yield().operands[0];
        if (constant_integer(op.regions[1 - side]->yield().operands[0]) != side || !raise(second, op)) continue;
        Value* flat = Inserter::before(op).apply(side == 0 ? Opcode::And : Opcode::Or, {op.operands[0], second});
        Uses(region).replace(op.result(), flat);
        has_changed_ = true;
        break;
      }
    }
  }

  Kernel& kernel_;
  Memory memory_;
  bool has_changed_ = false;
};

}  // namespace

void merge_tests(Kernel& kernel) {
  Region* work = guarded_work(*kernel.body);
  if (work == nullptr || all_mmas(*work).empty()) return;
  const auto orders_grids = [](const Op& op) {
    return op.is(Opcode::AwaitPreviousGrid) || op.is(Opcode::LaunchNextGrid);
  };
  if (contains(*work->parent, orders_grids)) return;  // which no load may pass
  Kernel merged = clone(kernel);
  if (!TestMerger(merged).run()) return;
  simplify(merged);
  if (ragged_grid(*merged.body)) kernel = std::move(merged);
}

}  // namespace hocket
