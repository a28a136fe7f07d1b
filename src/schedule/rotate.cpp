// Rotating `for j: first(j); middle(j); last(j)` gives
//
//     first(0); middle(0)
//     for j from 1: first(j); last(j - 1); middle(j)
//     last(n - 1)
//
// `first` ends with the product that `middle` waits for. `last` is the step's last product, all that reads its result,
// and the loads that only it needs. What `last` takes from the rest of its step is carried into the next one.
#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

#include "analysis/dependence.hpp"
#include "analysis/memory.hpp"
#include "ir/access.hpp"
#include "ir/axes.hpp"
#include "ir/rewrite.hpp"
#include "schedule/schedule.hpp"
#include "target/products.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kRegistersBesideTiles = 30;

// What the op, or any op inside it, takes from outside it.
Values inputs_of(const Op& op) {
  Values inputs = op.operands;
  for (const auto& region : op.regions) {
    for (const Op* inner : all_ops(*region)) {
      for (Value* value : inner->operands) {
        if (!region->encloses(value->scope())) inputs.push_back(value);
      }
    }
  }
  return inputs;
}

bool is_loaded(const Value* value) {
  while (value->op != nullptr && renamed_axes(*value->op)) value = value->op->operands[0];
  return value->type.rank() > 0 && value->made_by(Opcode::Load) != nullptr;
}

class Rotation {
 public:
  explicit Rotation(Op& loop) : loop_(loop), body_(loop.body()) {
    for (Op& op : body_.ops) {
      if (op.is(Opcode::Mma)) products_.push_back(&op);
    }
    if (products_.size() < 2) return;
    const Op& last = *products_.back();
    const std::unordered_set<const Op*> feeding = sources_of({last.operands[0], last.operands[1]});
    for (const Op* product : products_) awaited_ = feeding.contains(product) ? product : awaited_;
    if (awaited_ != nullptr) choose_delayed(last);
  }

  // Whether one product feeds another, so that there is anything to gain.
  [[nodiscard]] bool is_chain() const { return awaited_ != nullptr; }

  [[nodiscard]] std::string obstacle(const Memory& memory, const Schedule& schedule, const Target& target) const {
    if (!loop_.op.is(Opcode::For) || constant_integer(loop_.op.operands[2]) != 1)
      return "it does not count in steps of 1";
    for (const Op* product : products_) {
      if (plan_product(target, ProductShape(*product), schedule.warps).unit != ProductUnit::WarpGroup)
        return "not all of its products run on wgmma";
    }
    bool in_first = true;
    for (const Op& op : body_.ops) {
      if (std::string reason = obstacle_in(op, memory); !reason.empty()) return reason;
      if (in_first && std::ranges::any_of(inputs_of(op), [&](const Value* x) { return is_late(x); }))
        return "each step starts from the last product of the step before";
      in_first = in_first && &op != awaited_;
    }
    if (std::ranges::any_of(handed_on_, [](const Value* x) { return x->type.kind != Kind::Tile || is_loaded(x); }))
      return "the last product shares a load with the rest of the step";
    const std::int64_t needed = (live_bytes() / (4 * kLanes * schedule.warps)) + kRegistersBesideTiles;
    const int budget = consumer_registers(schedule.warps, schedule.blocks_per_sm);
    if (needed > budget) return fmt::format("that takes about {} registers a thread, and there are {}", needed, budget);
    return {};
  }

  void apply(Uses& uses) {
    Inserter at = Inserter::before(loop_.op);
    const Values initial(loop_.op.operands.begin() + loop_.first_initial(), loop_.op.operands.end());
    Value* start = loop_.op.operands[0];
    Value* stop = loop_.op.operands[1];
    const auto rotated = [&] {
      Op& steady = at.for_loop(at.apply(Opcode::Add, start, 1), stop, loop_.op.operands[2], step(at, start, initial),
                               [&](const Values& in) { return step(at, in[0], Values(in.begin() + 1, in.end())); });
      steady.attributes = loop_.op.attributes;
      steady.body().arguments[0]->name = body_.arguments[0]->name;
      return finish(at, steady.results.all());
    };
    const Op& whole = at.branch(at.apply(Opcode::Lt, {start, stop}), rotated, [&] { return initial; });
    for (const Value* result : loop_.op.results.all()) {
      whole.results[result->index]->name = result->name;
      uses.replace(result, whole.results[result->index]);
    }
    loop_.op.erase();
  }

 private:
  [[nodiscard]] bool is_own(const Value* value) const { return value->scope() == &body_; }
  [[nodiscard]] bool is_delayed(const Value* value) const { return delayed_.contains(value->op); }
  // A carried value that the delayed ops make.
  [[nodiscard]] bool is_late(const Value* value) const {
    return value->region == &body_ && value->index > 0 && is_delayed(loop_.next(value->index - 1));
  }

  // The ops of the same step that these values are computed from.
  [[nodiscard]] std::unordered_set<const Op*> sources_of(Values pending) const {
    std::unordered_set<const Op*> sources;
    while (!pending.empty()) {
      const Value* value = pending.back();
      pending.pop_back();
      if (!is_own(value) || value->op == nullptr || !sources.insert(value->op).second) continue;
      for (Value* input : inputs_of(*value->op)) pending.push_back(input);
    }
    return sources;
  }

  void choose_delayed(const Op& last) {
    std::unordered_set<const Op*> computed;  // from a product or from a carried tile
    for (const Op& op : body_.ops) {
      const Values inputs = inputs_of(op);
      if (op.is(Opcode::Yield)) break;
      if (&op == &last || std::ranges::any_of(inputs, [&](const Value* x) { return is_delayed(x); }))
        delayed_.insert(&op);
      const auto is_computed = [&](const Value* x) {
        return computed.contains(x->op) || (x->region == &body_ && x->type.rank() > 0);
      };
      if (op.is(Opcode::Mma) || std::ranges::any_of(inputs, is_computed)) computed.insert(&op);
    }
    const Uses uses(body_);
    for (auto op = body_.ops.rbegin(); op != body_.ops.rend(); ++op) {
      if (op->results.size() != 1 || must_run(*op) || computed.contains(&*op)) continue;
      const auto is_for_last = [&](const Use& use) { return delayed_.contains(ancestor_in(body_, use.op)); };
      if (std::ranges::all_of(uses.of(op->result()), is_for_last)) delayed_.insert(&*op);
    }
    for (const Op& op : body_.ops) {
      for (Value* x : delayed_.contains(&op) ? inputs_of(op) : Values{}) {
        if (is_own(x) && !is_delayed(x) && !is_late(x) && std::ranges::count(handed_on_, x) == 0)
          handed_on_.push_back(x);
      }
    }
  }

  [[nodiscard]] std::string obstacle_in(const Op& op, const Memory& memory) const {
    const bool delayed = delayed_.contains(&op);
    const auto holds_it_back = [&](const Op& inner) {
      if (Loop::matches(inner) || (inner.is(Opcode::Mma) && &inner != &op)) return true;
      if (inner.is(Opcode::Load)) return !Access(inner).is_weak() || memory.may_be_written(inner);
      return must_run(inner) && (!delayed || memory.communication() != nullptr);
    };
    if (!contains(op, holds_it_back)) return {};
    return fmt::format("the {} at {} has to keep its place", op.name(), op.location.brief());
  }

  // While the two products are in flight. One that adds to the result of another takes over its registers.
  [[nodiscard]] std::int64_t live_bytes() const {
    std::int64_t bytes = 0;
    for (const Op* product : products_) {
      if (product->operands[2]->made_by(Opcode::Mma) == nullptr) bytes += product->result()->type.bytes();
    }
    for (const Value* x : handed_on_) bytes += x == products_.back()->operands[2] ? 0 : x->type.bytes();
    return bytes;
  }

  // The delayed ops of the step that left this state: the carried values, then those that it hands on. Gives the
  // carried values as that step would have left them.
  Values finish(Inserter& at, const Values& state) const {
    Values carried(state.begin(), state.begin() + loop_.carried());
    ValueMap copies;
    copies.set(body_.arguments.all(1), carried);
    copies.set(handed_on_, Values(state.begin() + loop_.carried(), state.end()));
    for (const Op& op : body_.ops) {
      if (delayed_.contains(&op)) clone(op, at, copies);
    }
    for (int i = 0; i < loop_.carried(); ++i)
      carried[i] = is_delayed(loop_.next(i)) ? copies(loop_.next(i)) : carried[i];
    return carried;
  }

  // One step without its delayed ops. It finishes the step before, unless the state is only the initial values.
  Values step(Inserter& at, Value* counter, const Values& state) const {
    Values carried(state.begin(), state.begin() + loop_.carried());
    ValueMap copies;
    copies.set(body_.arguments[0], counter);
    copies.set(body_.arguments.all(1), carried);
    for (const Op& op : body_.ops) {
      if (!delayed_.contains(&op) && !op.is(Opcode::Yield)) clone(op, at, copies);
      if (&op != awaited_ || state.size() == carried.size()) continue;
      carried = finish(at, state);
      copies.set(body_.arguments.all(1), carried);
    }
    for (int i = 0; i < loop_.carried(); ++i)
      carried[i] = is_delayed(loop_.next(i)) ? carried[i] : copies(loop_.next(i));
    for (Value* value : handed_on_) carried.push_back(copies(value));
    return carried;
  }

  Loop loop_;
  Region& body_;
  std::vector<const Op*> products_;
  const Op* awaited_ = nullptr;
  std::unordered_set<const Op*> delayed_;
  Values handed_on_;
};

}  // namespace

void rotate_loops(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks) {
  const Memory memory(kernel);
  std::vector<Op*> loops = all_ops(*kernel.body);
  std::erase_if(loops, [](const Op* op) { return !Loop::matches(*op); });
  for (Op* loop : loops) {
    Rotation rotation(*loop);
    if (!rotation.is_chain()) continue;
    if (const std::string reason = rotation.obstacle(memory, schedule, target); !reason.empty()) {
      remarks.fell_back(loop->location, "the loop is not rotated: " + reason);
      continue;
    }
    remarks.chose(loop->location,
                  "the loop is rotated: each step's last product runs under the next step's arithmetic");
    Uses uses(*loop->parent);
    rotation.apply(uses);
  }
  remove_dead_code(kernel);
}

}  // namespace hocket
