#include "analysis/slopes.hpp"

#include <algorithm>
#include <optional>
#include <unordered_map>

#include "ir/access.hpp"

namespace hocket {
namespace {

bool exponentiates(const Op& op) {
  if (op.is(Opcode::Libdevice)) return op.attributes.text("name").find("exp") != std::string_view::npos;
  if (op.is(Opcode::InlinePtx)) return op.attributes.text("format").find("ex2") != std::string_view::npos;
  return op.is(Opcode::Exp) || op.is(Opcode::Exp2);
}

bool finds_extreme(const Op& op) {
  if (!op.is(Opcode::Reduce) || op.operands.size() != 1) return false;
  return op.body().ops.front().is(Opcode::Max) || op.body().ops.front().is(Opcode::Min);
}

// Whether the result moves no further than the operand does, but for rounding.
bool has_unit_slope(const Use& use) {
  using enum Opcode;
  switch (use.op->opcode) {
    case Add:
    case Sub:
    case Neg:
    case Abs:
    case Min:
    case Max:
    case Select:
    case Tanh:
    case Cast:
    case Cat:
    case Slice: return true;
    case Fma:
    case Mma: return use.operand == 2;
    default: return is_rearrangement(*use.op);
  }
}

// Scalars, of which each element of the tile is one.
std::optional<Values> scalars_in(Value* tile) {
  if (tile->type.is_scalar()) return Values{tile};
  if (tile->op != nullptr && is_rearrangement(*tile->op)) return scalars_in(tile->op->operands[0]);
  const Op* select = tile->made_by(Opcode::Select);
  auto some = select != nullptr ? scalars_in(select->operands[1]) : std::nullopt;
  const auto others = some ? scalars_in(select->operands[2]) : std::nullopt;
  if (!some || !others) return std::nullopt;
  some->insert(some->end(), others->begin(), others->end());
  return some;
}

// What an operand of a loop or of a yield becomes.
Values successors_of(const Use& use) {
  Op& owner = use.op->is(Opcode::Yield) ? *use.op->parent->parent : *use.op;
  Values candidates = owner.results.all();
  for (Value* argument : owner.body().arguments.all()) candidates.push_back(argument);
  std::erase_if(candidates,
                [&](const Value* x) { return std::ranges::count(incoming(x), use.op->operands[use.operand]) == 0; });
  return candidates;
}

class SlopeFinder {
 public:
  explicit SlopeFinder(const Uses& uses) : uses_(uses) {}

  // A path that comes round a loop finds nothing new.
  Slopes of(const Value* value) {
    if (!is_float(value->dtype())) return {};
    if (const auto [known, is_new] = found_.try_emplace(value); !is_new) return known->second;
    Slopes all;
    for (const Use& use : uses_.of(value)) merge(all, through(use));
    return found_[value] = all;
  }

 private:
  static constexpr std::size_t kMostPaths = 16;

  static void merge(Slopes& all, const Slopes& more) {
    all.has_unknown |= more.has_unknown;
    for (const Slope& slope : more.known) {
      if (std::ranges::count(all.known, slope) == 0) all.known.push_back(slope);
    }
    if (all.known.size() > kMostPaths) all = unknown(all);
  }

  static Slopes unknown(const Slopes& after) {
    return {{}, after.has_unknown || !std::ranges::all_of(after.known, &Slope::ends_in_extreme)};
  }

  static Slopes scaled(const Slopes& after, Value* by, Values Slope::* side) {
    const std::optional<Values> scalars = scalars_in(by);
    if (!scalars) return unknown(after);
    Slopes all{{}, after.has_unknown};
    for (Value* scalar : *scalars) {
      for (const Slope& slope : after.known) (all.known.emplace_back(slope).*side).push_back(scalar);
    }
    return all;
  }

  [[nodiscard]] bool saturates(const Op& exponential) const {
    return std::ranges::all_of(uses_.of(exponential.result()), [](const Use& use) {
      if (!use.op->is(Opcode::Add) && !use.op->is(Opcode::Sub)) return use.op->is(Opcode::Log1p);
      const Value* other = use.op->operands[1 - use.operand];
      return splat_constant(other) != nullptr && !is_zero(other);
    });
  }

  Slopes through(const Use& use) {
    const Op& op = *use.op;
    if (exponentiates(op)) return saturates(op) ? Slopes{} : Slopes{{Slope{}}};
    if (finds_extreme(op)) return {{Slope{.ends_in_extreme = true}}};
    const bool hands_on = op.is(Opcode::Yield) || Loop::matches(op);
    Slopes after;
    for (const Value* next : hands_on ? successors_of(use) : op.results.all()) merge(after, of(next));
    if (hands_on || has_unit_slope(use)) return after;
    if (op.is(Opcode::Mul) || op.is(Opcode::Fma)) return scaled(after, op.operands[1 - use.operand], &Slope::factors);
    if (op.is(Opcode::Div) && use.operand == 0) return scaled(after, op.operands[1], &Slope::divisors);
    return unknown(after);
  }

  const Uses& uses_;
  std::unordered_map<const Value*, Slopes> found_;
};

}  // namespace

Slopes slopes_of(const Value* value, const Uses& uses) { return SlopeFinder(uses).of(value); }

}  // namespace hocket
