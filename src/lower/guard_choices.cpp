#include "lower/guard_choices.hpp"

#include <algorithm>
#include <unordered_set>

#include "allocate/registers.hpp"
#include "ir/rewrite.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kMostVotes = 4;       // of a thread
constexpr std::int64_t kLeastSkipped = 128;  // instructions

// The few bools that a choice's condition repeats. Null for any other op.
Value* votes_of(const Op& op) {
  if (!op.is(Opcode::Select)) return nullptr;
  Value* votes = op.operands[0];
  while (votes->made_by(Opcode::Take) != nullptr) votes = votes->op->operands[0];
  return votes->type.size() <= kMostVotes ? votes : nullptr;
}

// The choices by one condition, from the first up to where anything else needs the result of one.
class Choices {
 public:
  // `side` is the operand of theirs that is to be skipped.
  Choices(Op& first, int side, const Uses& uses) : votes_(votes_of(first)), side_(side) {
    std::unordered_set<const Op*> dependent;
    const auto depends = [&](const Op& op) {
      return std::ranges::any_of(op.operands, [&](const Value* x) { return dependent.contains(x->op); });
    };
    std::vector<Op*> choices;
    for (auto op = first.position; may_move(*op); ++op) {
      if (votes_of(*op) == votes_) choices.push_back(&*op);
      if (votes_of(*op) == votes_ || depends(*op)) dependent.insert(&*op);
    }
    for (; !choices.empty(); choices.pop_back()) {
      if (gather(*choices.back(), uses)) return;
    }
  }

  // A shuffle also shows that the whole warp comes this way, as a vote needs.
  [[nodiscard]] bool are_worth_a_branch() const {
    std::int64_t instructions = 0;
    for (const Op* op : guarded_) instructions += op->has(kElementwise) ? op->result()->type.size() : 0;
    return instructions >= kLeastSkipped &&
           std::ranges::any_of(guarded_, [](const Op* op) { return op->is(Opcode::Shuffle); });
  }

  void guard() const {
    std::vector<Op*> choices = guarded_;
    std::erase_if(choices, [&](const Op* op) { return votes_of(*op) != votes_; });
    Region& region = *choices[0]->parent;
    Inserter at = Inserter::after(*choices.back());
    Value* wanted = side_ == 1 ? votes_ : at.apply(Opcode::Not, {votes_});
    Value* vote = at.value(Opcode::Any, {wanted}, Type::scalar(DType::Bool));

    Values results;
    for (const Op* choice : choices) results.push_back(choice->result());
    const auto both = [&] {
      ValueMap copies;
      for (const Op* op : guarded_) clone(*op, at, copies);
      return copies(results);
    };
    const auto other = [&] {
      ValueMap taken;
      for (const Op* choice : choices)
        taken.set(choice->result(), at.broadcast(taken(choice->operands[3 - side_]), choice->result()->shape()));
      return taken(results);
    };
    const Op& branch = at.branch(vote, both, other);

    Uses uses(region);
    for (std::size_t i = 0; i < results.size(); ++i) {
      branch.results[i]->name = results[i]->name;
      uses.replace(results[i], branch.results[i]);
    }
    for (Op* op : guarded_) op->erase();
    for (auto op = std::next(branch.position); op != region.ops.end(); ++op) {
      if (op->is(Opcode::Any) && op->operands[0] == wanted) uses.replace(op->result(), vote);
    }
  }

 private:
  static bool may_move(const Op& op) { return op.results.size() == 1 && (is_arithmetic(op) || op.is(Opcode::Shuffle)); }

  // Finds what goes behind a branch at `last`. Says whether the choices' results are needed only there, or later.
  bool gather(Op& last, const Uses& uses) {
    std::unordered_set<const Op*> passed;
    std::unordered_set<const Op*> found;
    const auto is_skipped = [&](const Use& use) {
      return found.contains(use.op) && (votes_of(*use.op) != votes_ || use.operand != 3 - side_);
    };
    const auto stays_before = [&](const Use& use) { return passed.contains(use.op) && !found.contains(use.op); };
    std::vector<Op*> ops;
    const auto end = last.parent->ops.rend();
    for (auto op = std::make_reverse_iterator(std::next(last.position)); op != end && may_move(*op); ++op) {
      const std::vector<Use>& users = uses.of(op->result());
      const bool is_choice = votes_of(*op) == votes_;
      if (is_choice && std::ranges::any_of(users, stays_before)) return false;
      passed.insert(&*op);
      if (!is_choice && (op->result() == votes_ || !std::ranges::all_of(users, is_skipped))) continue;
      found.insert(&*op);
      ops.push_back(&*op);
    }
    guarded_.assign(ops.rbegin(), ops.rend());
    return true;
  }

  Value* votes_;
  int side_;
  std::vector<Op*> guarded_;  // the choices, and what only their skipped sides need
};

// Says whether it has found any.
bool guard_first_choices(Region& role, std::unordered_set<const Value*>& tried, Remarks& remarks) {
  const Uses uses(role);
  for (Op* op : all_ops(role, Opcode::Select)) {
    if (votes_of(*op) == nullptr || !tried.insert(votes_of(*op)).second) continue;
    for (const int side : {1, 2}) {
      const Choices choices(*op, side, uses);
      if (!choices.are_worth_a_branch()) continue;
      remarks.chose(op->location, "a warp skips a side of this `where` when none of its rows takes it");
      choices.guard();
      return true;
    }
  }
  return false;
}

}  // namespace

void guard_choices(Kernel& machine, Remarks& remarks) {
  for (const Op* role : all_ops(*machine.body, Opcode::Role)) {
    std::unordered_set<const Value*> tried;
    while (guard_first_choices(role->body(), tried, remarks)) {
    }
  }
}

}  // namespace hocket
