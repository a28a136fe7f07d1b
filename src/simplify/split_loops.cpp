#include <fmt/format.h>

#include <algorithm>

#include "ir/access.hpp"
#include "ir/rewrite.hpp"
#include "simplify/simplify.hpp"
#include "simplify/step_range.hpp"

namespace hocket {
namespace {

// Copies of a loop cost compile time, which only the innermost loops around products repay.
std::vector<Op*> hot_loops(Kernel& kernel) {
  std::vector<Op*> loops = all_ops(*kernel.body, Opcode::For);
  std::erase_if(loops, [](const Op* loop) {
    return !StepRange::suits(*loop) || !contains(*loop, is_product) ||
           std::ranges::any_of(loop->body().ops, [](const Op& op) { return contains(op, Loop::matches); });
  });
  return loops;
}

// The select becomes the branch, which so keeps its users.
void guard(Op& select, Op& loop) {
  const bool masks_if_false = splat_constant(select.operands[2]) != nullptr;
  if (masks_if_false == (splat_constant(select.operands[1]) != nullptr)) return;
  Value* unmasked = select.operands[masks_if_false ? 1 : 2];
  StepRange steps(loop);
  if (unmasked->type != select.result()->type || !steps.narrow(select.operands[0], masks_if_false)) return;

  const auto [first, end] = steps.bounds();
  Inserter at = Inserter::before(select);
  Value* counter = loop.body().arguments[0];
  Value* clear = at.boolean(true);
  if (first != loop.operands[0]) clear = at.apply(Opcode::Le, {first, counter});
  if (end != loop.operands[1]) clear = at.apply(Opcode::And, {at.apply(Opcode::Lt, {counter, end}), clear});
  at.fill(select.add_region(), [&](const Values&) { return Values{unmasked}; });
  at.fill(select.add_region(), [&](const Values&) { return Values{at.apply(Opcode::Select, select.operands)}; });
  select.opcode = Opcode::If;
  select.operands = {clear};
}

// A copy of the loop for the steps before `split`, which hands what it carries to the loop itself.
void split_off(const Loop& loop, Value* split, ValueMap& copies) {
  Inserter at = Inserter::before(loop.op);
  Op& early = clone(loop.op, at, copies);
  early.operands[1] = loop.op.operands[0] = split;
  for (int i = 0; i < loop.carried(); ++i) loop.initial(i) = early.results[i];
}

// Another copy of a step that takes several exponentials of the branch's tile would take a quarter longer to compile.
// That is too much for a test which long products hide.
bool is_better_kept(const Op& branch) {
  constexpr std::int64_t kHidingTerms = 256;  // for each element of that tile
  if (branch.results.size() != 1) return false;
  const Type& tile = branch.result()->type;
  std::int64_t exponentials = 0;
  std::int64_t terms = 0;
  for (const Op& op : branch.parent->ops) {
    if ((op.is(Opcode::Exp) || op.is(Opcode::Exp2)) && op.result()->type == tile) ++exponentials;
    if (is_mma(op)) terms += op.result()->type.size() * op.operands[0]->shape().back();
  }
  return exponentials > 1 && terms >= kHidingTerms * tile.size();
}

void split(Op& loop, Remarks& remarks) {
  StepRange steps(loop);
  std::vector<std::pair<Op*, bool>> decided;
  for (Op& op : loop.body().ops) {
    if (!op.is(Opcode::If) || is_better_kept(op)) continue;
    const bool lighter = op.regions[0]->ops.size() < op.regions[1]->ops.size();
    if (steps.narrow(op.operands[0], lighter)) decided.emplace_back(&op, lighter);
  }
  if (decided.empty()) return;
  remarks.chose(decided[0].first->location, "the loop is split, so that the steps which pass this test do not make it");

  const auto [first, end] = steps.bounds();
  ValueMap head;
  if (first != loop.operands[0]) split_off(Loop(loop), first, head);
  Op* middle = &loop;
  if (end != loop.operands[1]) {
    ValueMap copies;
    split_off(Loop(loop), end, copies);
    middle = &*std::prev(loop.position);
  }
  for (const auto& [branch, taken] : decided) {
    Op& own = *std::next(middle->body().ops.begin(), std::distance(loop.body().ops.begin(), branch->position));
    own.operands[0] = Inserter::before(*middle).boolean(taken);
  }
}

}  // namespace

void guard_masks(Kernel& kernel) {
  for (Op* loop : hot_loops(kernel)) {
    for (Op* select : all_ops(loop->body(), Opcode::Select)) {
      if (select->operands[0]->type.rank() > 1 && std::ranges::any_of(select->parent->ops, is_product))
        guard(*select, *loop);
    }
  }
  simplify(kernel);
}

void split_loops(Kernel& kernel, Remarks& remarks) {
  for (Op* loop : hot_loops(kernel)) {
    // Ranks might split at different steps, and each copy of an exchange has an inbox of its own.
    if (contains(*loop, exchanges_across_cluster)) continue;
    if (std::ranges::any_of(loop->body().ops, is_product)) split(*loop, remarks);
  }
  simplify(kernel);
}

}  // namespace hocket
