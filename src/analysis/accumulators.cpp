#include "analysis/accumulators.hpp"

#include <algorithm>
#include <unordered_set>

#include "ir/access.hpp"
#include "ir/axes.hpp"

namespace hocket {
namespace {

constexpr int kAccumulatorOperand = 2;

Op& op_that_defines(const Value* value) { return value->op != nullptr ? *value->op : *value->region->parent; }

// The values from which this one takes its sum over.
Values predecessors_of(const Value* value) {
  const Op* op = value->op;
  if (op != nullptr && is_product(*op)) return {op->operands[kAccumulatorOperand]};
  if (op != nullptr && (op->is(Opcode::Wait) || op->is(Opcode::Ready))) return op->operands;
  Values sources = incoming(value);
  if (op != nullptr && Loop::matches(*op)) sources.push_back(Loop(*value->op).argument(value->index));
  return sources;
}

// The value that takes the sum over at this use, if any.
Value* successor_at(const Use& use) {
  const Op& op = *use.op;
  const bool hands_on =
      is_product(op) ? use.operand == kAccumulatorOperand : op.is(Opcode::Wait) || op.is(Opcode::Ready);
  return hands_on && op.results.size() == 1 ? op.result() : destination(use);
}

bool only_orders(const Op& op, const Uses& uses) {
  return op.is(Opcode::Wait) && (op.results.size() == 0 || uses.of(op.result()).empty());
}

// The outermost loop around the op that is within the scope of the value.
const Op* loop_between(const Value* value, const Op& op) {
  const Op* loop = nullptr;
  for (const Op* inner = &op; inner->parent != value->scope();) {
    inner = inner->parent->parent;
    loop = repeats(*inner) ? inner : loop;
  }
  return loop;
}

bool are_on_opposite_sides(const Op& op, const Op& other) {
  const Region* side = op.parent;
  while (side->parent != nullptr && !side->parent->parent->encloses(other.parent)) side = side->parent->parent;
  const Op* branch = side->parent;
  if (branch == nullptr || !branch->is(Opcode::If)) return false;
  return branch->regions[side == branch->regions[0].get() ? 1 : 0]->encloses(other.parent);
}

}  // namespace

Accumulators::Accumulators(Region& region) : ops_(all_ops(region)), uses_(region) {
  for (int i = static_cast<int>(ops_.size()) - 1; i >= 0; --i) {
    const Op& op = *ops_[i];
    spans_[&op] = {i, op.regions.empty() ? i : spans_.at(&op.regions.back()->yield()).last};
  }
}

Span Accumulators::span_of(const Accumulator& accumulator) const {
  Span span = span_of(op_that_defines(accumulator.values[0]));
  const auto extend = [&](const Span& part) {
    span = {std::min(span.first, part.first), std::max(span.last, part.last)};
  };
  for (const Value* value : accumulator.values) {
    extend(span_of(op_that_defines(value)));
    for (const Use& use : uses_.of(value)) {
      const Op* loop = loop_between(value, *use.op);
      extend(span_of(loop != nullptr ? *loop : *use.op));
    }
  }
  return span;
}

std::optional<Accumulator> Accumulators::from_zero(Value* total) const {
  const Region& region = *total->scope();
  Values values{total};
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Values sources = predecessors_of(values[i]);
    if (sources.empty() || values[i]->region == &region || !region.encloses(values[i]->scope())) return {};
    for (Value* source : sources) {
      if (!is_zero(source) && std::ranges::count(values, source) == 0) values.push_back(source);
    }
  }
  const auto stays_within = [&](const Use& use) {
    return only_orders(*use.op, uses_) || std::ranges::count(values, successor_at(use)) > 0;
  };
  for (const Value* value : values) {
    if (value != total && !std::ranges::all_of(uses_.of(value), stays_within)) return {};
  }
  return in_place(std::move(values));
}

std::vector<Accumulator> Accumulators::of_futures() const {
  std::vector<Accumulator> found;
  std::unordered_set<const Value*> seen;
  for (const Op* op : ops_) {
    if (!op->is(Opcode::MmaAsync) || !seen.insert(op->result()).second) continue;
    Values values{op->result()};
    for (std::size_t i = 0; i < values.size(); ++i) {
      const Op& source = op_that_defines(values[i]);
      Values neighbours = source.is(Opcode::Select) ? source.operands : predecessors_of(values[i]);
      for (const Use& use : uses_.of(values[i]))
        neighbours.push_back(use.op->is(Opcode::Select) ? use.op->result() : successor_at(use));
      for (Value* other : neighbours) {
        if (other != nullptr && other->type.kind == Kind::Future && seen.insert(other).second) values.push_back(other);
      }
    }
    if (std::optional<Accumulator> accumulator = in_place(std::move(values))) found.push_back(std::move(*accumulator));
  }
  return found;
}

// Nothing if two of the values may be needed at once.
std::optional<Accumulator> Accumulators::in_place(Values values) const {
  std::vector<Op*> products;
  for (const Value* value : values) {
    Op& op = op_that_defines(value);
    if (!op.regions.empty()) continue;
    if (!is_product(op) && !op.is(Opcode::Ready) && !op.is(Opcode::Wait)) return {};
    if (std::ranges::any_of(values, [&](const Value* other) { return is_alive_after(other, op); })) return {};
    if (is_product(op)) products.push_back(&op);
  }
  if (products.empty()) return {};
  std::ranges::sort(products, {}, [&](const Op* op) { return span_of(*op).first; });
  return Accumulator{std::move(values), std::move(products)};
}

// Whether the value exists before the op, and may be read after it.
bool Accumulators::is_alive_after(const Value* value, const Op& op) const {
  const int place = span_of(op).first;
  if (!value->scope()->encloses(op.parent) || (value->op != nullptr && span_of(*value->op).last >= place)) return false;
  const Op* loop = loop_between(value, op);
  return std::ranges::any_of(uses_.of(value), [&](const Use& use) {
    if (only_orders(*use.op, uses_)) return false;
    if (loop != nullptr && loop->body().encloses(use.op->parent)) return true;
    return span_of(*use.op).first > place && !are_on_opposite_sides(op, *use.op);
  });
}

std::vector<DeliveredSum> sums_if_only_multiplying(Region& role) {
  const Accumulators accumulators(role);
  const Uses uses(role);
  std::vector<DeliveredSum> sums;
  std::unordered_set<const Value*> summed;
  for (Op* put : all_ops(role, Opcode::Put)) {
    if (put->operands.size() != 2 || put->operands[1]->scope() != put->parent) return {};
    std::optional<Accumulator> sum = accumulators.from_zero(put->operands[1]);
    if (!sum || uses.only_user(put->operands[1]) != put) return {};
    const auto holds_the_slot = [&](const DeliveredSum& other) {
      return other.put->operands[0] == put->operands[0] &&
             accumulators.span_of(other.accumulator).meets(accumulators.span_of(*sum));
    };
    if (std::ranges::any_of(sums, holds_the_slot)) return {};
    summed.insert(sum->values.begin(), sum->values.end());
    sums.push_back({put, std::move(*sum)});
  }

  const auto needs_no_registers = [&](const Value* value) {
    if (value->type.rank() == 0) return value->made_by(Opcode::Get) == nullptr;
    return summed.contains(value) || is_borrowed(value) || is_zero(value);
  };
  for (const Op* op : all_ops(role)) {
    using enum Opcode;
    const bool only_waits_or_signals =
        op->is(Put) || op->is(Get) || op->is(Consumed) || op->is(Wait) || op->is(Blocks) || op->is(AwaitPreviousGrid);
    const auto is_tile = [](const Value* value) { return value->type.rank() > 0; };
    if (!only_orders(*op, uses) && !std::ranges::all_of(op->results.all(), needs_no_registers)) return {};
    if (is_product(*op)) {
      if (!is_borrowed(op->operands[0]) || !is_borrowed(op->operands[1])) return {};
    } else if (!only_waits_or_signals) {
      const bool reads_tile = op->results.size() == 1 && !is_tile(op->result()) && op->regions.empty() &&
                              std::ranges::any_of(op->operands, is_tile);
      if (must_run(*op) || reads_tile) return {};
    }
  }
  return sums;
}

}  // namespace hocket
