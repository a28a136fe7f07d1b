#include "analysis/contiguity.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "analysis/axes.hpp"
#include "analysis/dependence.hpp"
#include "ir/inserter.hpp"
#include "ir/rewrite.hpp"

namespace hocket {
namespace {

constexpr double kFar = 1 << 20;
constexpr double kFarthestNeighbour = 4;
constexpr double kLineApart = 32;

// How far a tile of integers moves with a step along an axis: in most places, or on average. It is a guess, for
// choosing layouts.
class UsualSteps {
 public:
  UsualSteps(const Facts& facts, bool on_average) : facts_(facts), rarity_(on_average ? 1 : kRarely) {}

  double of(const Value* tile, int axis) {
    if (axis < 0 || facts_.of(tile).along(axis).constant == kAnyDivisor) return 0;
    const auto [entry, is_new] = steps_.try_emplace({tile, axis}, kFar);
    return is_new ? entry->second = std::min(derive(tile, axis), kFar) : entry->second;
  }

 private:
  double derive(const Value* tile, int axis) {
    if (facts_.of(tile).along(axis).ramp > 0) return 1;
    if (const Values sources = incoming(tile); !sources.empty()) return of(sources[0], axis);
    const Op* op = tile->op;
    if (op == nullptr || (!op->has(kElementwise) && !is_rearrangement(*op))) return kFar;
    if (is_rearrangement(*op)) return source_axis(*op, axis) < 0 ? kFar : of(op->operands[0], source_axis(*op, axis));
    if (op->is(Opcode::Mod) || op->is(Opcode::TruncMod)) return of(op->operands[0], axis);
    if (op->is(Opcode::FloorDiv) || op->is(Opcode::TruncDiv))
      return of(op->operands[0], axis) / std::max(size_of(op->operands[1]), 1.0) / rarity_;
    if (op->is(Opcode::Mul)) {
      return (of(op->operands[0], axis) * size_of(op->operands[1])) +
             (of(op->operands[1], axis) * size_of(op->operands[0]));
    }
    const bool adds = op->is(Opcode::Add) || op->is(Opcode::Sub);
    double step = 0;
    for (const Value* operand : op->operands) {
      if (operand->dtype() != DType::Bool) step = adds ? step + of(operand, axis) : std::max(step, of(operand, axis));
    }
    return step;
  }

  [[nodiscard]] double size_of(const Value* x) const {
    return facts_.of(x).min == facts_.of(x).max ? std::abs(static_cast<double>(facts_.of(x).min)) : kFar;
  }

  static constexpr double kRarely = kFar * kFar;  // a quotient stays as it is, whatever it is then multiplied by

  const Facts& facts_;
  double rarity_;
  std::map<std::pair<const Value*, int>, double> steps_;
};

// How many elements lie from one address to the next, along each axis of the tile. 0 along one of extent 1.
std::vector<double> distances_of(const Access& access, const Facts& facts, bool on_average) {
  UsualSteps steps(facts, on_average);
  std::vector<double> distances(access.tile().rank());
  for (int axis = 0; axis < access.tile().rank(); ++axis) {
    for (int k = 0; k < access.rank() && access.tile().shape[axis] > 1; ++k) {
      const auto stride = static_cast<double>(constant_integer(access.view.stride(k)).value_or(kFar));
      distances[axis] += ((access.tile_axis(k) == axis ? 1 : 0) + steps.of(access.index(k), axis)) * std::abs(stride);
    }
  }
  return distances;
}

int nearest_axis(const std::vector<double>& distances) {
  int nearest = -1;
  double least = kFarthestNeighbour;
  for (int axis = 0; axis < std::ssize(distances); ++axis) {
    if (distances[axis] >= 0.5 && distances[axis] <= least) std::tie(nearest, least) = std::pair(axis, distances[axis]);
  }
  return nearest;
}

// Of an access that has no runs.
Contiguity scattering_of(const Access& access, const Facts& facts) {
  const std::vector<double> usual = distances_of(access, facts, false);
  Contiguity found{.nearest = nearest_axis(usual)};
  if (found.nearest < 0) found.nearest = nearest_axis(distances_of(access, facts, true));  // as `i // 2 * 2` is near
  found.is_strided =
      found.nearest < 0 && std::ranges::any_of(usual, [](double x) { return x >= kLineApart && x < kFar; });
  return found;
}

// The runs along the tile's `axis` in which the index along `view_axis` alone moves, and by one. Else no ramp.
Fact::Along ramp_of(const Access& access, const Facts& facts, int view_axis, int axis) {
  const Fact& index = facts.of(access.index(view_axis));
  Fact::Along found = index.along(axis);
  if (access.tile_axis(view_axis) == axis) {
    found = {.ramp = index.divisor, .rising = std::min(found.constant, kLongestRun)};
  } else if (access.tile_axis(view_axis) >= 0) {
    return {};
  }
  for (int k = 0; k < access.rank(); ++k) {
    if (k == view_axis) continue;
    if (access.tile_axis(k) == axis) return {};
    found.rising = std::min(found.rising, facts.of(access.index(k)).along(axis).constant);
  }
  return found.rising > 1 ? found : Fact::Along{};
}

bool is_step(const Region& region) { return region.parent != nullptr && Loop::matches(*region.parent); }

// The runs along the axis over which those terms of a mask are constant that no step of the loop changes.
std::int64_t runs_in_every_step(Value* mask, int axis, const Region& step, const Facts& facts) {
  const Slice sources = backward_slice({mask}, [&](const Op& op) { return step.encloses(op.parent); });
  if (std::ranges::none_of(step.arguments.all(), [&](const Value* x) { return sources.values.contains(x); }))
    return facts.of(mask).along(axis).constant;
  const Op* op = mask->op;
  std::int64_t run = kAnyDivisor;
  if (op == nullptr || !(op->is(Opcode::And) || op->is(Opcode::Broadcast))) return run;
  for (Value* term : op->operands) {
    if (term->type.rank() == mask->type.rank() && term->shape()[axis] > 1)
      run = std::min(run, runs_in_every_step(term, axis, step, facts));
  }
  return run;
}

}  // namespace

Contiguity contiguity_of(const Access& access, const Facts& facts) {
  const Type tile = access.tile();
  const ViewParts& view = access.view;
  for (int axis = tile.rank() - 1; axis >= 0; --axis) {
    for (int k = access.rank() - 1; k >= 0 && tile.shape[axis] > 1; --k) {
      const Fact::Along runs = constant_integer(view.stride(k)) == 1 ? ramp_of(access, facts, k, axis) : Fact::Along{};
      if (runs.ramp == 0) continue;

      Contiguity found{.axis = axis, .view_axis = k, .nearest = axis};
      const auto longest_in = [&](std::int64_t bytes) {
        return std::min({bytes / byte_width(tile.dtype), power_of_two_in(tile.shape[axis]), runs.rising});
      };
      found.widest = longest_in(std::min<std::int64_t>(facts.divisor(view.base()), 16));
      for (int other = 0; other < access.rank(); ++other) {
        if (other != k) found.widest = std::min(found.widest, facts.divisor(view.stride(other)));
      }
      found.aligned = std::min({found.widest, runs.ramp, facts.divisor(view.origin(k))});
      // Where rows are folded into one flat index, a start that is not known to be aligned seldom is.
      if (access.rank() == 1) found.widest = found.aligned;
      found.masked = facts.of(access.mask()).along(axis).constant;
      // A thread waits at once for a run that its mask divides. In every step, that would keep one block far behind.
      if (const Region& step = *access.op.parent;
          found.masked < found.widest && access.rank() == 1 && access.op.is(Opcode::Load) && is_step(step))
        found.widest = found.aligned = std::min(found.widest, runs_in_every_step(access.mask(), axis, step, facts));
      const Op* pointer = view.base()->made_by(Opcode::ToPointer);
      found.is_untested = pointer != nullptr && pointer->attributes.has("untested");
      if (found.is_untested) found.widest = longest_in(16);
      found.bounded =
          access.op.attributes.has("in_bounds") ? kAnyDivisor : std::min(runs.aligned(), facts.divisor(view.extent(k)));
      return found;
    }
  }
  return scattering_of(access, facts);
}

}  // namespace hocket
