#include <algorithm>

#include "ir/access.hpp"
#include "ir/rewrite.hpp"
#include "schedule/futures.hpp"
#include "schedule/schedule.hpp"
#include "target/products.hpp"

namespace hocket {
namespace {

bool starts_product(const Op& op) { return op.is(Opcode::MmaAsync); }

// Whether the loop's steps have arithmetic on the result of a product, which leaves the tensor cores to others.
bool alternates(const Op& loop) {
  return std::ranges::any_of(loop.body().ops,
                             [](const Op& op) { return awaits(op, Opcode::MmaAsync) && op.results.size() == 1; });
}

// Warp groups that pass tiles to each other already run a little apart, and turns would only hold them up.
bool exchanges(const Op& loop) {
  return std::ranges::any_of(loop.body().ops, [](const Op& op) { return op.is(Opcode::Get); });
}

// Whether another product follows the wait so soon that those still in flight keep the tensor cores busy meanwhile.
bool is_brief(const Op& wait, const Schedule& schedule, const Target& target) {
  const Op& awaited = *wait.operands[0]->op;
  std::int64_t cycles = 0;
  for (auto op = std::next(awaited.position); awaited.parent == wait.parent && op != wait.position; ++op) {
    if (!starts_product(*op)) continue;
    const ProductShape shape(*op);
    cycles += product_cycles(*plan_product(target, shape, schedule.warps).unit, shape, schedule.warps);
  }
  for (auto op = std::next(wait.position); !starts_product(*op); ++op) {
    if (awaits(*op, Opcode::MmaAsync) || op->is(Opcode::Yield) || !op->regions.empty()) return false;
    cycles -= 2 * arithmetic_cycles(*op, schedule.warps);
  }
  return cycles > 0;
}

// A turn covers products that follow each other with no gap.
void take_turns(Region& step, const Schedule& schedule, const Target& target) {
  const auto ends_turn = [&](const Op& op) {
    return awaits(op, Opcode::MmaAsync) ? !is_brief(op, schedule, target) : op.is(Opcode::Yield) || !op.regions.empty();
  };
  for (auto next = step.ops.begin(); (next = std::find_if(next, step.ops.end(), starts_product)) != step.ops.end();) {
    Inserter::before(*next).op(Opcode::TakeTurn);
    Op* last = &*next;
    for (; !ends_turn(*next); ++next) {
      if (starts_product(*next)) last = &*next;
    }
    Inserter::after(*last).op(Opcode::PassTurn);
  }
}

}  // namespace

void add_turns(Kernel& kernel, const Schedule& schedule, const Target& target) {
  for (Op* loop : all_ops(*kernel.body)) {
    if (Loop::matches(*loop) && alternates(*loop) && !exchanges(*loop)) take_turns(loop->body(), schedule, target);
  }
}

}  // namespace hocket
