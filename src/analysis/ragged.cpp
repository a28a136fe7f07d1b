#include "analysis/ragged.hpp"

#include <algorithm>

#include "analysis/dependence.hpp"
#include "ir/rewrite.hpp"

namespace hocket {
namespace {

bool has_effects(const Op& op) { return contains(op, must_run); }

void add_terms(Value* condition, bool passes, std::vector<RaggedGrid::Test>& tests) {
  if (const Op* negation = condition->made_by(Opcode::Not)) return add_terms(negation->operands[0], !passes, tests);
  if (const Op* both = condition->made_by(passes ? Opcode::And : Opcode::Or)) {
    for (Value* term : both->operands) add_terms(term, passes, tests);
  } else {
    tests.push_back({0, condition, passes});
  }
}

}  // namespace

std::list<Op>::iterator end_of_prologue(Region& body) {
  return std::ranges::find_if_not(body.ops, [](const Op& op) {
    return op.is(Opcode::Constant) || op.is(Opcode::Channel) || op.is(Opcode::AwaitPreviousGrid) ||
           op.is(Opcode::LaunchNextGrid);
  });
}

Region* guarded_work(Region& block) {
  const auto first = end_of_prologue(block);
  const auto branch = std::find_if(first, block.ops.end(), has_effects);
  if (branch == block.ops.end() || !branch->is(Opcode::If) ||
      std::any_of(std::next(branch), block.ops.end(), has_effects))
    return nullptr;
  const auto works = [&](int side) { return std::ranges::any_of(branch->regions[side]->ops, has_effects); };
  return works(0) == works(1) ? nullptr : branch->regions[works(0) ? 0 : 1].get();
}

std::optional<RaggedGrid> ragged_grid(Region& block) {
  Region* work = guarded_work(block);
  if (work == nullptr) return {};
  const Op& branch = *work->parent;
  std::set<std::int64_t> layers;
  for (const Op* op : backward_slice(branch.operands).ops) {
    if (op->is(Opcode::Blocks)) continue;
    if (!op->regions.empty() || must_run(*op) || (!op->is(Opcode::View) && op->result()->type.rank() > 0)) return {};
    if (op->has(kReads)) layers.merge(grid_axes_behind(op->operands));
  }
  if (layers.size() != 1) return {};

  RaggedGrid grid{work, *layers.begin(), {}};
  add_terms(branch.operands[0], work == branch.regions[0].get(), grid.tests);
  for (RaggedGrid::Test& test : grid.tests) {
    std::set<std::int64_t> axes = grid_axes_behind({test.condition});
    axes.erase(grid.layer_axis);
    if (axes.size() > 1) return {};
    test.axis = !axes.empty() ? *axes.begin() : grid.layer_axis == 0 ? 1 : 0;
  }
  return grid_axes_behind(branch.operands).size() > 1 ? std::optional(grid) : std::nullopt;
}

}  // namespace hocket
