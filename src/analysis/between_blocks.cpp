#include "analysis/between_blocks.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "analysis/dependence.hpp"
#include "analysis/index.hpp"
#include "analysis/neighbours.hpp"
#include "ir/access.hpp"
#include "ir/rewrite.hpp"

namespace hocket {
namespace {

using GridAxes = std::set<std::int64_t>;
using Accesses = std::vector<const Op*>;

// The same for a counter of `range(bid(k), n, num_blocks(k))`, whose remainder by the step is that coordinate.
std::optional<std::int64_t> grid_axis_sharing_out(const Value* counter) {
  const Op* loop = counter->op == nullptr && counter->index == 0 ? counter->region->parent : nullptr;
  if (loop == nullptr || !loop->is(Opcode::For)) return std::nullopt;
  const std::optional<std::int64_t> axis = grid_axis_of(loop->operands[0]);
  const Op* step = loop->operands[2]->made_by(Opcode::NumBlocks);
  return step != nullptr && step->attributes.integer("axis") == axis ? axis : std::nullopt;
}

bool is_atomic_between_blocks(const Op* op) {
  return !Access(*op).is_weak() && op->attributes.text("scope") != "block";
}

std::string coordinates_text(const GridAxes& axes) {
  std::vector<std::string> names;
  for (const std::int64_t axis : axes) names.push_back(fmt::format("bid({})", axis));
  return fmt::format("{}", fmt::join(names, " or "));
}

Assumed nothing_wraps(const Kernel& kernel) {
  Assumed assumed;
  for (const Op* op : all_ops(*kernel.body)) {
    if ((op->is(Opcode::Add) || op->is(Opcode::Sub) || op->is(Opcode::Mul)) && op->result()->dtype() == DType::I32)
      assumed.exact.insert(op);
  }
  return assumed;
}

// Finds the scalars that have to be equal in two blocks which access the same element of one array.
class Agreement {
 public:
  Agreement(const Kernel& kernel, const Memory& memory, Indices& indices)
      : kernel_(kernel), memory_(memory), indices_(indices) {}

  GridAxes of(const Accesses& accesses) && {
    find(accesses);
    return axes_;
  }

  bool tells(const Accesses& accesses, const Value* scalar) && {
    find(accesses);
    return equal_.contains(scalar);
  }

 private:
  struct Place {
    Affine index;
    Shape shape;
  };

  void find(const Accesses& accesses) {
    const ViewParts view = Access(*accesses[0]).view;
    const auto all = [&](const auto& holds) {
      return std::ranges::all_of(accesses, [&](const Op* op) { return holds(Access(*op).view); });
    };
    if (!is_common(view.base()) || !all([&](const ViewParts& other) { return other.base() == view.base(); })) return;
    const auto strides = [](const ViewParts& of) { return std::span(of.op->operands).last(of.rank()); };
    const bool has_own_strides =
        kernel_.is_parameter(view.base()) && !kernel_.promises[view.base()->index].has("with_gaps") &&
        all([&](const ViewParts& other) { return std::ranges::equal(strides(other), strides(view)); });
    for (int axis = 0; has_own_strides && axis < view.rank(); ++axis) compare(accesses, axis);
    if (!has_own_strides) compare(accesses, std::nullopt);
    compare_conditions(accesses);
  }

  // Whether it is the same at all times in all blocks.
  bool is_common(Value* value) const {
    return std::ranges::none_of(backward_slice({value}).ops, [&](const Op* op) {
      return repeats(*op) || op->is(Opcode::BlockId) || op->is(Opcode::Get) ||
             (op->has(kReads) && (op->attributes.has("order") || memory_.may_be_written(*op)));
    });
  }

  // Along one axis of the view, or else in memory.
  std::optional<Affine> place_of(const Access& access, std::optional<int> axis) {
    Affine sum;
    for (int k = axis.value_or(0); k < (axis ? *axis + 1 : access.rank()); ++k) {
      std::optional<Affine> index = indices_.of(access.index(k));
      if (!index || index->may_wrap) return std::nullopt;
      if (access.tile_axis(k) >= 0) index = *index + Affine::coordinate(access.tile_axis(k));
      index = *index + *indices_.of(access.view.origin(k));
      sum = sum + (axis ? *index : *index * *indices_.of(access.view.stride(k)));
    }
    return sum;
  }

  void compare(const Accesses& accesses, std::optional<int> axis) {
    std::vector<Place> places;
    for (const Op* op : accesses) {
      const std::optional<Affine> index = place_of(Access(*op), axis);
      if (!index) return;
      places.push_back({*index, Access(*op).tile().shape});
    }
    compare(std::move(places));
  }

  // Of the terms that all places have, the largest is told by the sum if all the rest spans less. And so on down.
  void compare(std::vector<Place> places) {
    const auto take_away = [&](const Monomial& term) {
      for (Place& place : places) place.index = place.index - Affine{{term}};
    };
    std::vector<Monomial> digits;
    for (const Monomial& term : std::vector(places[0].index.terms)) {
      const auto has_term = [&](const Place& place) {
        return (place.index - Affine{{term}}).terms.size() < place.index.terms.size();
      };
      if (term.axis >= 0 || !std::ranges::all_of(places, has_term)) continue;
      if (std::ranges::all_of(term.factors, [&](Value* factor) { return is_common(factor); })) {
        take_away(term);
      } else if (term.factors.size() == 1) {
        digits.push_back(term);
      }
    }
    const auto weight = [](const Monomial& term) { return std::max(Wide{term.coefficient}, -Wide{term.coefficient}); };
    std::ranges::stable_sort(digits, std::greater{}, weight);
    for (const Monomial& digit : digits) {
      take_away(digit);
      if (span_of(places) >= weight(digit)) return;
      agree_on(digit.factors[0]);
    }
  }

  [[nodiscard]] Wide span_of(const std::vector<Place>& places) const {
    std::optional<Interval> all;
    for (const auto& [index, shape] : places) {
      Interval range = index.start().range(indices_.facts());
      for (const std::int64_t axis : index.axes()) {
        const Affine across = index.stride(static_cast<int>(axis)) * Affine::number(shape[axis] - 1);
        const Interval reach = across.range(indices_.facts());
        range = range + Interval{std::min<Wide>(reach.min, 0), std::max<Wide>(reach.max, 0)};
      }
      all = all ? Interval{std::min(all->min, range.min), std::max(all->max, range.max)} : range;
    }
    return all->max - all->min;
  }

  // As in `if bid(1) == 0`, around all the accesses.
  void compare_conditions(const Accesses& accesses) {
    for (const Region* region = accesses[0]->parent; region->parent != nullptr; region = region->parent->parent) {
      const Op& branch = *region->parent;
      if (!branch.is(Opcode::If) || region != branch.regions[0].get()) continue;
      const Op* test = branch.operands[0]->made_by(Opcode::Eq);
      const auto is_inside = [&](const Op* op) { return region->encloses(op->parent); };
      if (test == nullptr || !std::ranges::all_of(accesses, is_inside)) continue;
      for (const int side : {0, 1}) {
        if (is_index(test->operands[side]->dtype()) && is_common(test->operands[1 - side]))
          agree_on(test->operands[side]);
      }
    }
  }

  void agree_on(Value* scalar) {
    if (!equal_.insert(scalar).second) return;
    if (const std::optional<std::int64_t> axis = grid_axis_of(scalar)) axes_.insert(*axis);
    if (const std::optional<std::int64_t> axis = grid_axis_sharing_out(scalar)) axes_.insert(*axis);
    const Op* op = scalar->op;
    if (op == nullptr) return;
    if (op->is(Opcode::Assume)) agree_on(op->operands[0]);
    if (is_division(*op) && is_common(op->operands[1]) && has_other_half(*op)) agree_on(op->operands[0]);
    if (const std::optional<Affine> index = indices_.of(scalar)) compare(std::vector<Place>{{*index, {}}});
  }

  // A quotient and its remainder tell the dividend.
  [[nodiscard]] bool has_other_half(const Op& division) const {
    using enum Opcode;
    const Opcode other = division.is(FloorDiv)   ? Mod
                         : division.is(Mod)      ? FloorDiv
                         : division.is(TruncDiv) ? TruncMod
                                                 : TruncDiv;
    return std::ranges::any_of(
        equal_, [&](const Value* x) { return x->made_by(other) != nullptr && x->op->operands == division.operands; });
  }

  const Kernel& kernel_;
  const Memory& memory_;
  Indices& indices_;
  std::unordered_set<const Value*> equal_;
  GridAxes axes_;
};

// Those of the axes along which neighbours make this store to the same places, of values that depend on the block.
GridAxes collisions_of(const Op& store, GridAxes axes, const Memory& memory) {
  Values steering = controls_of(store);
  steering.insert(steering.end(), store.operands.begin(), store.operands.end() - 1);
  for (const std::int64_t axis : grid_axes_behind(steering)) axes.erase(axis);
  if (axes.empty()) return axes;
  const GridAxes of_value = grid_axes_behind({Access(store).value()});
  std::erase_if(
      axes, [&](std::int64_t axis) { return !of_value.contains(axis) || !neighbours_agree(steering, axis, memory); });
  return axes;
}

// By their alias classes.
std::map<std::int64_t, Accesses> written_arrays(const Kernel& kernel, const Memory& memory) {
  std::map<std::int64_t, Accesses> arrays;
  for (const Op* op : all_ops(*kernel.body)) {
    if (!Access::matches(*op) || !memory.may_be_written(*op)) continue;
    for (const std::int64_t id : alias_classes(kernel, Access(*op).view.base())) arrays[id].push_back(op);
  }
  return arrays;
}

}  // namespace

bool steps_are_disjoint(const Kernel& kernel, const Op& loop) {
  const Memory memory(kernel);
  const Facts facts(kernel, nothing_wraps(kernel));
  Indices indices(facts);
  return std::ranges::all_of(written_arrays(kernel, memory), [&](const auto& array) {
    const auto is_inside = [&](const Op* op) { return loop.body().encloses(op->parent); };
    return std::ranges::all_of(array.second, is_inside) &&
           Agreement(kernel, memory, indices).tells(array.second, loop.body().arguments[0]);
  });
}

BlocksVerdict judge_blocks(const Kernel& kernel) {
  const Memory memory(kernel);
  std::map<std::int64_t, Accesses> arrays = written_arrays(kernel, memory);
  GridAxes asked;
  bool may_order = false;
  for (const Op* op : all_ops(*kernel.body)) {
    may_order |= acquires(*op);
    for (const Value* operand : op->operands) {
      if (const std::optional<std::int64_t> axis = grid_axis_of(operand)) asked.insert(*axis);
    }
  }
  std::erase_if(arrays, [](const auto& array) { return std::ranges::all_of(array.second, is_atomic_between_blocks); });
  if (arrays.empty()) return {"disjoint", {0, 1, 2}, "no race: they write only by atomics, if at all"};

  if (asked.empty()) return {.text = "not proved: the kernel never asks for its block's number"};

  const Facts facts(kernel, nothing_wraps(kernel));
  Indices indices(facts);
  const Op* doubtful = nullptr;
  for (const auto& [id, accesses] : arrays) {
    if (std::ranges::includes(Agreement(kernel, memory, indices).of(accesses), asked)) continue;
    for (const Op* op : accesses) {
      if (doubtful == nullptr && op->has(kWrites)) doubtful = op;
      if (may_order || !op->is(Opcode::Store) || is_atomic_between_blocks(op)) continue;
      if (const GridAxes axes = collisions_of(*op, asked, memory); !axes.empty()) {
        return {"collide", axes,
                fmt::format("they collide: at {}, those that differ only in {} store their own values to the same "
                            "elements of {}, in no order",
                            op->location.brief(), coordinates_text(axes), array_name(kernel, *op))};
      }
    }
  }
  if (doubtful != nullptr) {
    return {.text =
                fmt::format("not proved: the indices do not show that one block alone accesses what {} writes to {}",
                            doubtful->location.brief(), array_name(kernel, *doubtful))};
  }
  return {"disjoint", asked,
          fmt::format("no race: those that differ in {} share no element that is written, except by atomics",
                      coordinates_text(asked))};
}

}  // namespace hocket
