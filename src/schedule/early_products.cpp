#include <algorithm>

#include "ir/access.hpp"
#include "ir/axes.hpp"
#include "ir/rewrite.hpp"
#include "schedule/futures.hpp"
#include "schedule/schedule.hpp"
#include "target/products.hpp"

namespace hocket {
namespace {

// Whether a wait may move down past the op: it neither needs the result, nor is control flow that may wait for
// anything but a load.
bool lets_pass(const Op& op, const Value* result) {
  const auto stops = [&](const Op& inner) {
    const bool may_wait =
        Loop::matches(inner) ? !is_scalar_loop(inner) : &inner != &op && must_run(inner) && !awaits_delivery(inner);
    return may_wait || std::ranges::count(inner.operands, result) > 0;
  };
  return !op.is(Opcode::Yield) && !contains(op, stops);
}

// Whether the op reads both a tile and a function of it, which would be alive side by side across a wait just before.
bool joins_two_tiles(const Op& op) {
  return op.has(kElementwise) && std::ranges::any_of(op.operands, [&](const Value* x) {
           const auto is_source = [&](const Value* y) {
             return y->type == x->type && std::ranges::count(x->op->operands, y) > 0;
           };
           return x->op != nullptr && x->type.rank() > 1 && std::ranges::any_of(op.operands, is_source);
         });
}

// Whether the op makes a tile from one that a later reduction reads. The two would be alive side by side after it.
bool forks_tile(const Op& op, const Uses& uses) {
  const auto is_reduced_later = [&](const Use& use) {
    const auto is_user = [&](const Op& later) { return &later == use.op; };
    return use.op->is(Opcode::Reduce) && std::any_of(op.position, op.parent->ops.end(), is_user);
  };
  return op.has(kElementwise) && std::ranges::any_of(op.operands, [&](const Value* x) {
           return x->type == op.result()->type && x->type.rank() > 1 &&
                  std::ranges::any_of(uses.of(x), is_reduced_later);
         });
}

// Moves a wait down to its first user, or removes it if that is a product which can take the future over.
//
// A product whose operand the loop carries holds that operand's registers. Its wait goes no further than where it is
// about done, so that the work which needs those registers can fill the gaps between the slow instructions. Nor does
// a product hold any while the warp groups wait for each other.
void sink(Op& wait, const Uses& uses, const Target& target, int warps) {
  const Op& product = *wait.operands[0]->op;
  const bool holds_registers = product.operands[0]->region == wait.parent;
  const Value* successor = holds_registers ? incoming(product.operands[0]).back() : nullptr;
  const ProductShape shape(product);
  const std::int64_t duration = product_cycles(*plan_product(target, shape, warps).unit, shape, warps);
  std::int64_t cycles = duration;
  auto next = std::next(wait.position);
  for (; lets_pass(*next, wait.result()); ++next) {
    if (next->is(Opcode::Get) && !is_streamed(product.operands[0])) break;
    const std::int64_t cost = arithmetic_cycles(*next, warps);
    const bool is_due = cost > 0 && cycles < cost / 2 && !joins_two_tiles(*next);
    if (holds_registers && (is_due || successor->op == &*next || forks_tile(*next, uses))) break;
    cycles = awaits(*next, Opcode::MmaAsync) ? duration : cycles - cost;
  }
  if (next->is(Opcode::MmaAsync) && uses.only_user(wait.result()) == &*next && next->operands[2] == wait.result()) {
    next->operands[2] = wait.operands[0];
    wait.erase();
  } else {
    const Op& before = *std::prev(next);  // a tile that is widened to meet the result stays narrow across the wait
    const bool widens = before.is(Opcode::Cast) && before.result()->type == wait.result()->type &&
                        before.operands[0]->type.bytes() < before.result()->type.bytes() &&
                        uses.only_user(before.result()) == &*next;
    move_before(wait, widens ? *std::prev(next) : *next);
  }
}

// Products finish in order, and ptxas follows only waits that come in that order too.
void order_waits(const std::vector<Op*>& products, const Uses& uses) {
  std::unordered_map<const Region*, Op*> next_wait;  // of a later product
  for (auto product = products.rbegin(); product != products.rend(); ++product) {
    Op* wait = uses.only_user((*product)->result());
    if (wait == nullptr || !wait->is(Opcode::Wait)) continue;
    Op* later = std::exchange(next_wait[wait->parent], wait);
    const auto is_later = [&](const Op& op) { return &op == later; };
    if (later != nullptr && std::any_of((*product)->position, wait->position, is_later)) move_before(*wait, *later);
  }
}

// Whether carried value i is only ever the accumulator of a chain of products on slots.
bool only_accumulates(const Loop& loop, int i, const Uses& uses) {
  const Op* wait = loop.next(i)->op;
  if (wait == nullptr || !awaits(*wait, Opcode::MmaAsync) || wait->parent != &loop.op.body() ||
      uses.of(loop.next(i)).size() != 1)
    return false;
  const Value* link = wait->operands[0];
  while (const Op* product = link->made_by(Opcode::MmaAsync)) {
    if (!is_streamed(product->operands[0]) || !is_streamed(product->operands[1])) return false;
    link = product->operands[2];
  }
  return link == loop.argument(i) && uses.of(link).size() == 1;
}

// Makes the loop carry the future of value i, which is waited for `after` it. Gives the wait within the step.
Op& carry_future(const Loop& loop, int i, Inserter& after, Uses& uses) {
  Value* result = loop.op.results[i];
  const Type tile = result->type;
  const Type future = tile.with(Kind::Future);
  loop.initial(i) = Inserter::before(loop.op).value(Opcode::Ready, {loop.initial(i)}, future);
  Op& wait = *loop.next(i)->op;
  loop.next(i) = wait.operands[0];
  loop.argument(i)->type = result->type = future;
  uses.replace(result, after.op(Opcode::Wait, {result}).add_result(tile, result->name));
  return wait;
}

// Of those carried futures, the one whose product a step issues last.
Value* last_of(const Loop& loop, const std::vector<int>& carried) {
  Value* last = nullptr;
  for (const Op& op : loop.op.body().ops) {
    for (const int i : carried) last = loop.next(i)->op == &op ? loop.argument(i) : last;
  }
  return last;
}

// The loop carries futures. Each step issues its first product, and only then waits for those of the step before.
void overlap_steps(const Loop& loop, Uses& uses) {
  std::vector<int> carried;
  for (int i = 0; i < loop.carried(); ++i) {
    if (only_accumulates(loop, i, uses)) carried.push_back(i);
  }
  if (carried.empty()) return;

  Inserter after = Inserter::after(loop.op);
  for (const int i : carried) carry_future(loop, i, after, uses).erase();
  Op& first = *std::ranges::find(loop.op.body().ops, Opcode::MmaAsync, &Op::opcode);
  Inserter::after(first).op(Opcode::Wait, {last_of(loop, carried)});
}

// Whether the product's slots can be returned in the next step. A ring from the role to itself has only one.
bool may_outlast_step(const Op& product) {
  const auto is_exchanged = [&](const Value* x) {
    return is_borrowed(x) && before_renaming(x)->scope() == product.parent;
  };
  return !is_exchanged(product.operands[0]) && !is_exchanged(product.operands[1]);
}

// A sum in tensor memory ties up no registers, so the loop carries the future of each that only the next step reads.
// That step waits for them before it reads one, or gives a product an operand of its own; or else after its first
// product. Without `overlaps`, each is complete by the end of its own step.
void keep_sums_in_place(const Loop& loop, Uses& uses, bool overlaps) {
  Region& step = loop.op.body();
  Inserter after = Inserter::after(loop.op);
  std::vector<int> carried;
  for (int i = 0; i < loop.carried(); ++i) {
    const Op* wait = loop.next(i)->op;
    if (wait != nullptr && awaits(*wait, Opcode::MmaAsync) && wait->parent == &step &&
        uses.of(loop.next(i)).size() == 1)
      carried.push_back(i);
  }
  std::vector<Op*> waits;
  for (const int i : carried) {
    Op& wait = *waits.emplace_back(&carry_future(loop, i, after, uses));
    wait.results.erase(0);
    Value* future = loop.argument(i);
    const std::vector<Use>& readers = uses.of(future);
    if (readers.empty() || (readers.size() == 1 && readers[0].op->is(Opcode::MmaAsync) && readers[0].operand == 2 &&
                            readers[0].op->parent == &step))
      continue;
    Op& read = Inserter::before(*ancestor_in(step, readers[0].op)).op(Opcode::Wait, {future});
    uses.replace(future, read.add_result(future->type.with(Kind::Tile), future->name));
  }

  const auto must_end = [&](const Op& op) { return op.is(Opcode::MmaAsync) && !(overlaps && may_outlast_step(op)); };
  if (carried.empty() || std::ranges::any_of(step.ops, must_end)) return;
  for (Op* wait : waits) wait->erase();
  Op& first = *std::ranges::find_if(step.ops, [&](const Op& op) {
    return op.is(Opcode::MmaAsync) || (op.is(Opcode::Wait) && op.operands[0]->region == &step);
  });
  const bool needs_nothing =
      first.is(Opcode::MmaAsync) && is_streamed(first.operands[0]) && is_streamed(first.operands[1]);
  (needs_nothing ? Inserter::after(first) : Inserter::before(first)).op(Opcode::Wait, {last_of(loop, carried)});
}

// A sum that one loop leaves and the next takes on stays where it is.
void hand_futures_on(Region& body) {
  Uses uses(body);
  for (Op* ready : all_ops(body, Opcode::Ready)) {
    Op* wait = ready->operands[0]->made_by(Opcode::Wait);
    if (wait == nullptr || wait->parent != ready->parent || uses.only_user(wait->result()) != ready) continue;
    const Op* source = wait->operands[0]->op;
    if (source == nullptr || !Loop::matches(*source) || !Loop::matches(*uses.of(ready->result()).at(0).op)) continue;
    uses.replace(ready->result(), wait->operands[0]);
    ready->erase();
    wait->results.erase(0);
  }
}

}  // namespace

void start_products_early(Kernel& kernel, const Schedule& schedule, const Target& target) {
  kernel.level = kTemporal;
  std::vector<Op*> waits = all_ops(*kernel.body, Opcode::Mma);
  const std::unordered_set<const Op*> delegated = delegated_products(kernel);
  std::erase_if(waits, [&](const Op* op) {
    return delegated.contains(op) || !plan_product(target, ProductShape(*op), schedule.warps).unit->is_asynchronous();
  });
  for (Op* op : waits) make_asynchronous(*op, Opcode::MmaAsync);
  const Uses before(*kernel.body);
  for (Op* wait : waits) sink(*wait, before, target, schedule.warps);
  order_waits(all_ops(*kernel.body, Opcode::MmaAsync), Uses(*kernel.body));
  if (!schedule.overlap_products && !target.has_tensor_memory()) return;

  // Inner loops first: the wait after one of them hides its result from the loop around it.
  std::vector<Op*> loops = all_ops(*kernel.body);
  std::erase_if(loops, [](const Op* op) { return !Loop::matches(*op); });
  for (auto loop = loops.rbegin(); loop != loops.rend(); ++loop) {
    if (std::ranges::none_of((*loop)->body().ops, [](const Op& op) { return op.is(Opcode::MmaAsync); })) continue;
    Uses uses(*(*loop)->parent);
    if (target.has_tensor_memory()) {
      keep_sums_in_place(Loop(**loop), uses, schedule.overlap_products);
    } else {
      overlap_steps(Loop(**loop), uses);
    }
  }
  if (target.has_tensor_memory()) hand_futures_on(*kernel.body);
}

}  // namespace hocket
