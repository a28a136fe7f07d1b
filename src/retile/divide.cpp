#include "retile/divide.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "analysis/dependence.hpp"
#include "analysis/memory.hpp"
#include "ir/access.hpp"
#include "ir/rewrite.hpp"
#include "retile/rewrites.hpp"

namespace hocket {
namespace {

Value* rank_among(Inserter& at, int ranks) {
  Value* rank = at.value(Opcode::ClusterRank, {}, Type::scalar(DType::I32), {{"cluster", ranks}});
  rank->name = "rank";
  return rank;
}

// The checker cannot follow a tile's values, and so could not see that all ranks come to an exchange.
std::string obstacle_to_exchange(const Op& op) {
  const auto is_tile = [](const Value* value) { return value->type.rank() > 0; };
  return std::ranges::any_of(backward_slice(controls_of(op)).values, is_tile) ? "a tile decides whether a sum is made"
                                                                              : "";
}

class Divider {
 public:
  Divider(Kernel& kernel, const Axes& axes, std::set<int> ids, int ranks)
      : kernel_(kernel), axes_(axes), facts_(kernel), ids_(std::move(ids)), ranks_(ranks) {}

  [[nodiscard]] std::string obstacle() const {
    if (Memory(kernel_).communication() != nullptr) return "blocks may communicate";
    for (const int id : ids_) {
      if (std::string found = obstacle_in(axes_.classes()[id]); !found.empty()) return found;
    }
    for (const auto& [array, accesses] : ordered_accesses(kernel_, *kernel_.body)) {
      const auto keeps_owners = [&](const Op* op) { return has_same_owners(*op, *accesses[0]); };
      if (!std::ranges::all_of(accesses, keeps_owners))
        return fmt::format("the order of the accesses to {} may matter", array_name(kernel_, *accesses[0]));
    }
    return {};
  }

  void divide() const {
    Inserter top = Inserter::at_start(*kernel_.body, kernel_.location);
    Value* rank = rank_among(top, ranks_);
    std::vector<Op*> effects = all_ops(*kernel_.body);
    std::erase_if(effects, [&](const Op* op) { return op->has(kWrites) ? axis_of(*op) >= 0 : !op->is(Opcode::Print); });
    for (const int id : ids_) {
      const std::int64_t part = axes_.classes()[id].extent / ranks_;
      resize_class(axes_, id, part, top.apply(Opcode::Mul, rank, part));
      for (Op* sum : axes_.classes()[id].sums) sum->attributes.set("cluster", ranks_);
    }
    for (Op* effect : effects) {
      Inserter at = Inserter::before(*effect);
      const auto nothing = [] { return Values{}; };
      move_before(*effect, at.branch(at.apply(Opcode::Eq, rank, 0), nothing, nothing).body().yield());
    }
    kernel_.attributes.set("ranks", ranks_);
  }

 private:
  [[nodiscard]] std::string obstacle_in(const AxisClass& axes) const {
    const std::string subject = fmt::format("an axis of {}", axes.extent);
    if (axes.kind == AxisClass::Kind::Opaque) return subject + " is regrouped, scanned or printed";
    if (axes.kind == AxisClass::Kind::Indexed) return subject + " is sliced, joined or indexed";
    if (axes.extent % ranks_ != 0) return fmt::format("{} has no {} equal parts", subject, ranks_);
    for (const Op* sum : axes.sums) {
      if (!sum->is(Opcode::Reduce)) return "a product sums along " + subject;
      if (std::string found = obstacle_to_exchange(*sum); !found.empty()) return found;
    }
    const auto meets_another = [&](const TileClasses& tile) {
      return std::ranges::count_if(tile, [&](int id) { return ids_.contains(id); }) > 1;
    };
    for (const Op* op : axes.ops) {
      if (is_mma(*op) && axes.extent == ranks_) return subject + " is too short for its product";
      bool meets = std::ranges::any_of(op->results.all(), [&](const Value* x) { return meets_another(axes_.of(x)); });
      for (int i = 0; i < std::ssize(op->operands); ++i) meets |= meets_another(axes_.of(*op, i));
      if (meets) return "a tile would be divided along two axes";
    }
    return {};
  }

  // The divided axis of the tile that an access moves, or -1.
  [[nodiscard]] int axis_of(const Op& access) const {
    const TileClasses& tile = moved_classes(axes_, access);
    const auto found = std::ranges::find_if(tile, [&](int id) { return ids_.contains(id); });
    return found == tile.end() ? -1 : static_cast<int>(found - tile.begin());
  }

  // Whether an element that both touch is touched by one rank alone, the same in both, however often they run.
  [[nodiscard]] bool has_same_owners(const Op& a, const Op& b) const {
    if (axis_of(a) < 0 || axis_of(b) < 0) return axis_of(a) == axis_of(b) && a.has(kWrites) && b.has(kWrites);
    const Access first(a);
    const Access second(b);
    const std::int64_t extent = first.tile().shape[axis_of(a)];
    if (a.operands[0] != b.operands[0] || second.tile().shape[axis_of(b)] != extent) return false;
    for (int k = 0; k < first.rank(); ++k) {
      if (first.tile_axis(k) != axis_of(a) || second.tile_axis(k) != axis_of(b)) continue;
      const Value* start = first.index(k);
      if (start == second.index(k) && start->type.is_scalar() && start->scope() == kernel_.body.get()) return true;
      return is_multiple(start, extent) && is_multiple(second.index(k), extent);
    }
    return false;
  }

  [[nodiscard]] bool is_multiple(const Value* x, std::int64_t unit) const {
    if (facts_.divisor(x) % unit == 0) return true;
    if (const auto number = constant_integer(x)) return *number % unit == 0;
    if (x->op == nullptr || facts_.of(x).may_wrap) return false;
    const auto holds = [&](const Value* operand) { return is_multiple(operand, unit); };
    return x->op->is(Opcode::Mul) ? std::ranges::any_of(x->op->operands, holds)
                                  : x->op->is(Opcode::Add) && std::ranges::all_of(x->op->operands, holds);
  }

  Kernel& kernel_;
  const Axes& axes_;
  Facts facts_;
  std::set<int> ids_;
  int ranks_;
};

// Whether the carried value goes to the end of the step through additions alone, and nothing else reads it.
bool is_running_sum(const Loop& loop, int i, const Uses& uses) {
  for (const Value* sum = loop.argument(i); sum->type.rank() > 0 && uses.of(sum).size() == 1;) {
    const auto [user, operand] = uses.of(sum)[0];
    if (user == &loop.op.body().yield()) return operand == i;
    const bool adds = user->is(Opcode::Add) ? user->attributes.empty() : is_mma(*user) && operand == 2;
    if (!adds) return false;
    sum = user->result();
  }
  return false;
}

// The runs differ by at most one step. Only rank 0 starts from the initial sums.
void take_run_of_steps(const Loop& loop, int ranks) {
  Inserter at = Inserter::before(loop.op);
  Values& bounds = loop.op.operands;
  Value* rank = rank_among(at, ranks);
  Value* span = at.apply(Opcode::Sub, {at.apply(Opcode::Max, {bounds[1], bounds[0]}), bounds[0]});
  Value* steps = constant_integer(bounds[2]) == 1 ? span : at.apply(Opcode::CeilDiv, {span, bounds[2]});
  const auto first_of = [&](Value* r) {
    r = at.cast(r, steps->dtype());
    Value* longer = at.apply(Opcode::Min, {r, at.apply(Opcode::Mod, steps, ranks)});
    return at.add(at.mul(r, at.apply(Opcode::FloorDiv, steps, ranks)), longer);
  };

  Uses uses(loop.op.body());
  Inserter inside = Inserter::at_start(loop.op.body(), loop.op.location);
  Value* counter = loop.op.body().arguments[0];
  uses.replace(counter, inside.add(bounds[0], inside.mul(counter, bounds[2])));
  bounds[0] = first_of(rank);
  bounds[1] = first_of(at.apply(Opcode::Add, rank, 1));
  bounds[2] = at.constant(steps->dtype(), 1);
  for (int i = 0; i < loop.carried(); ++i) {
    Value*& sum = loop.initial(i);
    if (!is_zero(sum))
      sum = at.apply(Opcode::Select, {at.apply(Opcode::Eq, rank, 0), sum, at.constant(sum->dtype(), 0)});
  }
}

// Tiles of the same types, whose axes are joined to nothing before them.
Values stand_ins_for(Inserter& at, const Values& originals) {
  const auto zeros = [&] {
    Values tiles;
    for (const Value* x : originals) tiles.push_back(at.broadcast(at.constant(x->dtype(), 0), x->shape()));
    return tiles;
  };
  return at.branch(at.boolean(true), zeros, zeros).results.all();
}

Values detach_results(Kernel& kernel, Op& loop) {
  Uses uses(*kernel.body);
  Inserter at = Inserter::after(loop);
  const Values stand_ins = stand_ins_for(at, loop.results.all());
  for (const Value* sum : loop.results.all()) uses.replace(sum, stand_ins[sum->index]);
  return stand_ins;
}

// A loop's body, as the ops that need nothing which it carries, and those that fold their terms in. Broadcasts and
// scalars cost less to make again than to send, so they may be of both kinds.
struct Fold {
  explicit Fold(const Loop& loop) {
    Region& body = loop.op.body();
    std::set<const Value*> running;
    for (int i = 0; i < loop.carried(); ++i) running.insert(loop.argument(i));
    const auto reads_running = [&](const Op& op) {
      return std::ranges::any_of(op.operands, [&](const Value* x) { return running.contains(x); });
    };
    for (Op& op : body.ops) {
      if (op.is(Opcode::Yield)) break;
      if (!contains(op, reads_running)) {
        independent.push_back(&op);
        continue;
      }
      for (const Value* result : op.results.all()) running.insert(result);
    }
    std::set<const Value*> needed(body.yield().operands.begin(), body.yield().operands.end());
    for (Op& op : std::views::reverse(body.ops)) {
      for (Value* result : op.results.all()) {
        if (!needed.contains(result)) continue;
        if (!running.contains(result) && !op.is(Opcode::Broadcast) && !result->type.is_scalar()) {
          terms.push_back(result);
        } else if (folding.empty() || folding.front() != &op) {
          folding.insert(folding.begin(), &op);
          needed.insert(op.operands.begin(), op.operands.end());
        }
      }
    }
  }

  std::vector<const Op*> independent;
  std::vector<const Op*> folding;
  Values terms;
};

}  // namespace

std::string divide_class(Kernel& kernel, int id, int ranks) {
  const Axes axes(kernel);
  const Divider divider(kernel, axes, {id}, ranks);
  std::string obstacle = divider.obstacle();
  if (obstacle.empty()) divider.divide();
  return obstacle;
}

bool only_accumulates(Op& op) {
  if (!op.is(Opcode::For) || op.results.size() == 0) return false;
  if (contains(op, [](const Op& inner) { return must_run(inner) && !inner.is(Opcode::Assert); })) return false;
  const Uses uses(op.body());
  return std::ranges::all_of(op.results.all(),
                             [&](const Value* x) { return is_running_sum(Loop(op), x->index, uses); });
}

std::string divide_steps(Kernel& kernel, Op& loop, int axis, int ranks) {
  if (!Facts(kernel).nonnegative(loop.operands[0])) return "the loop may start below 0";
  if (std::string found = obstacle_to_exchange(loop); !found.empty()) return found;
  const Values stand_ins = detach_results(kernel, loop);
  const Axes axes(kernel);
  std::set<int> ids;
  for (const Value* sum : stand_ins) {
    if (axis >= sum->type.rank() || axes.of(sum)[axis] == kNoClass) return "a sum has no axis to divide";
    const AxisClass& after = axes.classes()[*ids.insert(axes.of(sum)[axis]).first];
    if (std::ranges::any_of(after.ops, [&](const Op* op) { return op == &loop || loop.body().encloses(op->parent); }))
      return "a tile is used both in the loop and with its sums";
  }
  const Divider divider(kernel, axes, ids, ranks);
  if (std::string found = divider.obstacle(); !found.empty()) return found;
  divider.divide();

  take_run_of_steps(Loop(loop), ranks);
  Uses uses(*kernel.body);
  Inserter at = Inserter::after(loop);
  for (Value* sum : loop.results.all()) {
    const Value* part = stand_ins[sum->index];
    uses.replace(part, at.value(Opcode::ReduceScatter, {sum}, part->type, {{"axis", axis}, {"cluster", ranks}}));
  }
  return {};
}

bool only_folds(Op& op, int steps) {
  if (!op.is(Opcode::For) || op.results.size() == 0 || constant_integer(op.operands[0]) != 0 ||
      constant_integer(op.operands[1]) != steps || constant_integer(op.operands[2]) != 1)
    return false;
  if (contains(op, [](const Op& inner) { return must_run(inner) && !inner.is(Opcode::Assert); })) return false;
  const Fold fold{Loop(op)};
  return !fold.terms.empty() && std::ranges::all_of(fold.folding, [](const Op* inner) {
    return inner->has(kElementwise) || is_rearrangement(*inner) || inner->is(Opcode::Constant);
  });
}

std::string divide_terms(Kernel& kernel, Op& op, int axis, int ranks) {
  if (std::string found = obstacle_to_exchange(op); !found.empty()) return found;
  const Loop loop(op);
  const Fold fold(loop);
  const Value* counter = op.body().arguments[0];
  Inserter at = Inserter::before(op);
  ValueMap own;
  own.set(counter, rank_among(at, ranks));
  std::set<const Op*> before;
  for (const Op* each : fold.independent) before.insert(&clone(*each, at, own));
  const Values terms = own(fold.terms);

  std::vector<Values> received(ranks);
  for (Values& from_rank : received) from_rank = stand_ins_for(at, terms);
  Values carried(op.operands.begin() + loop.first_initial(), op.operands.end());
  for (int rank = 0; rank < ranks; ++rank) {
    ValueMap step;
    step.set(counter, at.i32(rank));
    step.set(fold.terms, received[rank]);
    for (int i = 0; i < loop.carried(); ++i) step.set(loop.argument(i), carried[i]);
    for (const Op* each : fold.folding) clone(*each, at, step);
    carried = step(op.body().yield().operands);
  }
  Uses results(*kernel.body);
  for (const Value* result : op.results.all()) results.replace(result, carried[result->index]);
  op.erase();

  const Axes axes(kernel);
  const TileClasses& largest = axes.of(std::ranges::max(carried, {}, [](const Value* x) { return x->type.size(); }));
  if (axis >= std::ssize(largest) || largest[axis] == kNoClass) return "a result has no axis to divide";
  const int id = largest[axis];
  const auto makes_term = [&](Op* user) { return before.contains(ancestor_in(at.region(), user)); };
  if (std::ranges::any_of(axes.classes()[id].ops, makes_term))
    return "a tile is used both in the loop and with its results";
  const Divider divider(kernel, axes, {id}, ranks);
  if (std::string found = divider.obstacle(); !found.empty()) return found;
  divider.divide();

  Uses uses(*kernel.body);
  at = Inserter::after(*received.back()[0]->op);
  for (std::size_t i = 0; i < terms.size(); ++i) {
    Attributes attributes{{"cluster", ranks}};
    if (const int cut = axis_with(axes.of(received[0][i]), id); cut >= 0) attributes.set("axis", cut);
    const Op& exchange = at.op(Opcode::AllToAll, {terms[i]}, Types(ranks, received[0][i]->type), attributes);
    for (int rank = 0; rank < ranks; ++rank) uses.replace(received[rank][i], exchange.results[rank]);
  }
  return {};
}

}  // namespace hocket
