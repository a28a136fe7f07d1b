#include "check/threads.hpp"

#include <algorithm>
#include <array>

#include "check/arithmetic.hpp"
#include "target/target.hpp"

namespace hocket::checker {
namespace {

// Fills in the numbers of `table`, whose extents are set, unless `number` fails for one of them.
template <class Number>
std::optional<PerThread> tabulate(PerThread table, const Number& number) {
  table.numbers.reserve(table.elements * table.warps * table.lanes);
  for (int warp = 0; warp < table.warps; ++warp) {
    for (int lane = 0; lane < table.lanes; ++lane) {
      for (std::int64_t element = 0; element < table.elements; ++element) {
        const std::optional<std::int64_t> found = number(warp, lane, element);
        if (!found) return {};
        table.numbers.push_back(*found);
      }
    }
  }
  return table;
}

}  // namespace

bool Footprint::meets(const Footprint& other) const {
  for (auto a = ranges.begin(), b = other.ranges.begin(); a != ranges.end() && b != other.ranges.end();) {
    if (a->first < b->second && b->first < a->second) return true;
    ++(a->second <= b->first ? a : b);
  }
  return false;
}

Lanes PerThread::nonzero_lanes(int warp) const {
  Lanes found = 0;
  for (int lane = 0; lane < kLanes; ++lane) found |= at(warp, lane) != 0 ? Lanes{1} << lane : 0;
  return found;
}

Footprint PerThread::footprint(int warp, Lanes acting, std::int64_t bytes) const {
  Ints starts;
  for (int lane = 0; lane < kLanes; ++lane) {
    for (std::int64_t i = 0; i < elements && (acting >> lane & 1) != 0; ++i) starts.push_back(at(warp, lane, i));
  }
  std::sort(starts.data(), starts.data() + starts.size());
  Footprint touched;
  for (const std::int64_t start : starts) {
    if (touched.ranges.empty() || touched.ranges.back().second < start) touched.ranges.emplace_back(start, start);
    touched.ranges.back().second = start + bytes;
  }
  return touched;
}

const PerThread* Threads::evaluate(const Value* value) {
  auto found = known_.find(value);
  if (found == known_.end()) {
    const bool may_be = value->op != nullptr && is_integral(value);
    found = known_.emplace(value, may_be ? derive(*value->op) : std::nullopt).first;
  }
  return found->second ? &*found->second : nullptr;
}

std::optional<PerThread> Threads::derive(const Op& op) {
  const Attributes& attributes = op.attributes;
  switch (op.opcode) {
    case Opcode::Constant: return PerThread{.numbers = {attributes.integer("value")}};
    case Opcode::Table: return PerThread{.elements = op.result()->type.size(), .numbers = attributes.ints("values")};
    case Opcode::Lane: return tabulate({.lanes = kLanes}, [](int, int lane, std::int64_t) { return lane; });
    case Opcode::Elect: return tabulate({.lanes = kLanes}, [](int, int lane, std::int64_t) { return lane == 0; });
    case Opcode::Warp:
      return tabulate({.warps = blocks_ * block_warps_},
                      [&](int warp, int, std::int64_t) { return (warp % block_warps_) - attributes.integer("first"); });
    case Opcode::ClusterRank:
      return tabulate({.warps = blocks_ * block_warps_},
                      [&](int warp, int, std::int64_t) { return warp / block_warps_ % attributes.integer("cluster"); });
    default: break;
  }
  const bool forwards = op.is(Opcode::Broadcast) || op.is(Opcode::Opaque);
  if (!forwards && !op.is(Opcode::Take) && !is_integral_arithmetic(op)) return {};

  std::vector<const PerThread*> operands;
  PerThread extents;
  for (const Value* operand : op.operands) {
    const PerThread* table = operands.emplace_back(evaluate(operand));
    if (table == nullptr) return {};
    extents = {std::max(extents.warps, table->warps), std::max(extents.lanes, table->lanes),
               op.is(Opcode::Take) ? table->elements : std::max(extents.elements, table->elements)};
  }
  if (forwards) return *operands[0];
  const bool takes = op.is(Opcode::Take);
  return tabulate(extents, [&](int warp, int lane, std::int64_t element) -> std::optional<std::int64_t> {
    if (takes) {  // another role's warps may have indices that make no sense
      const std::int64_t index = operands[1]->at(warp, lane, element);
      return operands[0]->at(warp, lane, std::clamp<std::int64_t>(index, 0, operands[0]->elements - 1));
    }
    std::array<std::int64_t, 3> numbers{};
    for (std::size_t i = 0; i < operands.size(); ++i) numbers[i] = operands[i]->at(warp, lane, element);
    return calculate(op, std::span(numbers).first(operands.size()));
  });
}

}  // namespace hocket::checker
