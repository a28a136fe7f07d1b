#include "check/team_builder.hpp"

#include <algorithm>
#include <span>

#include "ir/access.hpp"
#include "ir/rewrite.hpp"

namespace hocket::checker {
namespace {

// Whether the steps stage TMA stores, and wait for no other team.
bool only_store(std::span<const Step> steps) {
  return std::ranges::count(steps, Queue::Stores, &Step::queue) > 0 &&
         std::ranges::none_of(steps, [](const Step& step) { return step.barrier.ring >= 0; });
}

bool concerns_other_roles(const Step& step) {
  return step.action == Action::Arrive || step.action == Action::Await || step.action == Action::Signal ||
         step.action == Action::Advance;
}

}  // namespace

TeamBuilder::TeamBuilder(Extraction& shared, std::vector<int> warps)
    : shared_(shared),
      terms_(shared.terms),
      protocol_(shared.protocol),
      block_(protocol_.block_of(warps[0])),
      team_{.warps = std::move(warps)} {}

Team TeamBuilder::build() {
  visit(*terms_.kernel.body, Acting(protocol_.warps, kEveryLane));
  for (Step& step : team_.steps)
    std::erase_if(step.parts, [&](const Step::Part& part) { return std::ranges::count(team_.warps, part.warp) == 0; });
  return std::move(team_);
}

void TeamBuilder::visit(const Region& region, Acting acting) {
  const bool is_run = std::ranges::any_of(team_.warps, [&](int warp) { return acting[warp] != 0; });
  acting_[&region] = std::move(acting);
  if (!is_run) return;
  for (const Op& op : region.ops) {
    switch (op.opcode) {
      case Opcode::Role: role(op); break;
      case Opcode::If: branch(op); break;
      case Opcode::For:
      case Opcode::While: loop(op); break;
      default: effect(op);
    }
  }
}

void TeamBuilder::role(const Op& op) {
  const std::int64_t first = (block_ * protocol_.block_warps()) + op.attributes.integer("first_warp");
  const auto is_inside = [&](int warp) { return warp >= first && warp < first + op.attributes.integer("warps"); };
  const bool runs = is_inside(team_.warps[0]);
  std::erase_if(team_.warps, [&](int warp) { return is_inside(warp) != runs; });
  if (!runs) return;
  team_.role = op.attributes.text("name");
  visit(op.body(), acting(op));
}

// Of those acting, the threads for which the condition may hold.
TeamBuilder::Acting TeamBuilder::narrowed(Acting acting, const Value* condition) {
  if (const PerThread* table = shared_.threads.evaluate(condition)) {
    for (const int warp : team_.warps) acting[warp] &= table->nonzero_lanes(warp);
  } else if (const Op* both = condition->made_by(Opcode::And)) {
    for (const Value* part : both->operands) acting = narrowed(std::move(acting), part);
  }
  return acting;
}

void TeamBuilder::branch(const Op& op) {
  const Value* condition = op.operands[0];
  if (const PerThread* table = shared_.threads.evaluate(condition)) return branch_on_thread(op, *table);
  if (!shared_.relevance.is_kept(op)) {
    visit_optional(op, *op.regions[0], narrowed(acting(op), condition));
    return visit_optional(op, *op.regions[1], acting(op));
  }
  Values slots = op.results.all();
  std::ranges::replace_if(slots, [](const Value* result) { return result->type.kind != Kind::Slot; }, nullptr);

  ++depth_;
  const int first = add_branch(op, terms_.claim_that(term(condition, op)), false);
  int leap = first;
  for (const auto& side : op.regions) {
    visit(*side, acting(op));
    assign(side->yield(), slots, side->yield().operands);
    add(Action::Jump, op).target = here() + 1;
    team_.steps[leap].target = here();
    leap = here() - 1;
  }
  --depth_;
  if (!only_store(std::span(team_.steps).subspan(first))) return;
  Step& choice = team_.steps[first];
  choice.shape = terms_.claim_that(opaque(condition, op));  // it is private, whatever other teams' look like
  if (shared_.effort == Effort::Quick) choice.term = choice.shape;
}

// The accesses of a side that is not followed are taken to happen. Its waits are not.
void TeamBuilder::visit_optional(const Op& branch, const Region& side, Acting acting) {
  const bool waits = contains(branch, [](const Op& op) { return op.is(Opcode::TensorWait); });
  if (waits) add(Action::Maybe, branch);
  visit(side, std::move(acting));
  if (waits) add(Action::Rejoin, branch);
}

// Both sides run, each on its own threads. Only if they hold a wait or a choice must the team's warps agree.
void TeamBuilder::branch_on_thread(const Op& op, const PerThread& condition) {
  if (std::ranges::any_of(op.results.all(), [](const Value* result) { return result->type.kind == Kind::Slot; }))
    throw BeyondReach{op.location, "which slot is used depends on the thread"};
  const auto steers = [&](const Op& inner) {
    if (!shared_.relevance.is_kept(inner)) return false;
    if (inner.is(Opcode::If)) return shared_.threads.evaluate(inner.operands[0]) == nullptr;
    return Loop::matches(inner) || inner.is(Opcode::AwaitBarrier) || inner.is(Opcode::Sync) ||
           inner.is(Opcode::AwaitSignal) || inner.is(Opcode::Signal) || inner.is(Opcode::Advance) ||
           inner.is(Opcode::LoadShared) || inner.is(Opcode::AwaitCluster) || inner.is(Opcode::AllocateTensor) ||
           inner.is(Opcode::FreeTensor);
  };
  for (const bool holds : {true, false}) {
    const Region& side = *op.regions[holds ? 0 : 1];
    Acting inside = acting(op);
    for (const int warp : team_.warps) inside[warp] &= condition.nonzero_lanes(warp) ^ (holds ? 0 : kEveryLane);
    if (std::ranges::any_of(side.ops, [&](const Op& inner) { return contains(inner, steers); })) {
      const bool enters = inside[team_.warps[0]] != 0;
      std::erase_if(team_.warps, [&](int warp) { return (inside[warp] != 0) != enters; });
    }
    visit(side, std::move(inside));
  }
}

// The test stands twice, before the first trip and after each, so that a trip's end still knows why the trip began:
//
//          assign the initial values;  branch to END
//   BODY:  ...;  branch to LAST
//          assign the next values;  jump to BODY
//   LAST:  assign the next values
//   END:
void TeamBuilder::loop(const Op& op) {
  const Region& body = op.body();
  if (!shared_.relevance.is_kept(op)) return visit(body, acting(op));
  const bool counts = op.is(Opcode::For);
  const Values carried = body.arguments.all(counts ? 1 : 0);
  const int trip = trips_[&op] = variable(counts ? body.arguments[0] : nullptr);
  const Term start = counts ? term(op.operands[0], op) : terms_.constant(0);
  const Term stop = counts ? term(op.operands[1], op) : nullptr;
  const auto as_unsigned = [&](const Value* x) {
    return terms_.wrap(term(x, op), Range::of(bit_width(x->dtype()) > 32 ? DType::U64 : DType::U32));
  };
  const Term step = counts ? as_unsigned(op.operands[2]) : terms_.constant(1);
  const Term next = terms_.add(protocol_.variables[trip].term, step);  // a counter stops before it would wrap
  if (counts) protocol_.counters.push_back({trip, start, stop, step});
  // The range of a remainder does not show that it fits its dtype, and hence that the counter's successor does.
  if (const Wide most = counts ? Range::of(op.operands[1]->dtype()).high : 0; counts && stop->range.high > most)
    add(Action::Assume, op).term = terms_.subtract(terms_.constant(most), stop);

  ++depth_;
  assign(op, carried, op.operands);
  const int entry =
      add_branch(op, counts ? terms_.claim_below(start, stop) : terms_.claim_that(term(op.operands[0], op)), false);
  add(Action::Assign, op).variables = {{trip, start}};
  const int first = here();
  visit(body, acting(op));

  const Op& end = body.yield();
  const int again =
      add_branch(op, counts ? terms_.claim_below(next, stop) : terms_.claim_that(term(end.operands[0], end)), true);
  assign(end, carried, end.operands);
  team_.steps.back().variables.emplace_back(trip, next);
  add(Action::Jump, op).target = first;
  team_.steps[again].target = here();
  assign(end, carried, end.operands);
  team_.steps[entry].target = here();
  --depth_;
  // A scalar that two roles work out in a loop is known to be equal only if they take its trips together.
  const auto steers = [&](const Value* x) { return x->type.kind != Kind::Slot && shared_.relevance.is_needed(x); };
  if (!counts || std::ranges::any_of(carried, steers) ||
      std::ranges::any_of(std::span(team_.steps).subspan(entry), concerns_other_roles))
    return;
  // Another role must not take a trip of its own for one of this loop, however alike their bounds are.
  team_.steps[entry].shape = team_.steps[again].shape = terms_.opaque(body.arguments[0], {}, 0);
}

// The last sources go to those targets that are needed.
void TeamBuilder::assign(const Op& op, const Values& targets, const Values& sources) {
  Step& step = add(Action::Assign, op);
  for (std::size_t i = 0; i < targets.size(); ++i) {
    if (!shared_.relevance.is_needed(targets[i])) continue;
    const Value* source = sources[sources.size() - targets.size() + i];
    if (targets[i]->type.kind == Kind::Slot) {
      step.places.push_back(shared_.moves.emplace_back(place(targets[i]), place(source)));
    } else {
      step.variables.emplace_back(variable(targets[i]), term(source, op));
      require_common(op, step.variables.back().second);
    }
  }
}

// A value that came through a shuffle is a reduction's, and is trusted to be the same in all the role's threads.
void TeamBuilder::require_common(const Op& op, Term value) {
  const auto is_reduced = [](Term part) { return part->is(Node::Kind::Opaque) && is_shuffled(part->value); };
  const auto is_own = [&](Term part) {
    return part->is(Node::Kind::Opaque) && (shared_.threads.evaluate(part->value) || part->value->made_by(Opcode::Any));
  };
  if (mentions(value, is_own) && !mentions(value, is_reduced))
    throw BeyondReach{op.location, "the threads of a role may part here, and then synchronize"};
}

int TeamBuilder::add_branch(const Op& op, Term claim, bool repeats) {
  require_common(op, claim);
  Step& step = add(Action::Branch, op);
  step.term = claim;
  step.repeats = repeats;
  step.depth = depth_;
  const Term blot = terms_.variable(0, Range::of(DType::I64));
  const auto is_sent_load = [&](Term part) {
    const auto sends_it = [&](const Step& each) { return each.action == Action::Send && each.term == part; };
    return part->is(Node::Kind::Function) && part->value->made_by(Opcode::LoadGlobal) != nullptr &&
           std::ranges::any_of(team_.steps, sends_it);
  };
  // What bounds a loop may be a formula in the role that sends it, and a variable in those that get it.
  if (op.is(Opcode::While)) claim = terms_.rewrite(claim, [&](Term part) { return is_sent_load(part) ? blot : part; });
  step.shape = terms_.rewrite(terms_.unwrapped(claim), [&](Term part) {
    if (op.is(Opcode::For) && part->is(Node::Kind::Choice) && !part->parts[0]->variables.empty())
      return terms_.choice(blot, part->parts[1], part->parts[2]);
    return part->is(Node::Kind::Variable) || part->is(Node::Kind::Opaque) ? blot : part;
  });
  return here() - 1;
}

Step& TeamBuilder::add(Action action, const Op& op) {
  Step& step = team_.steps.emplace_back(Step{.action = action, .op = &op});
  for (const int warp : team_.warps) {
    if (acting(op)[warp] != 0) step.parts.push_back({warp, acting(op)[warp]});
  }
  return step;
}

}  // namespace hocket::checker
