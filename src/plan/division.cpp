#include "plan/division.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "analysis/dependence.hpp"
#include "ir/rewrite.hpp"
#include "plan/hints.hpp"
#include "retile/divide.hpp"
#include "simplify/simplify.hpp"
#include "target/tensor_memory.hpp"

namespace hocket {
namespace {

constexpr std::string_view kKeptWhole = "kept_whole";
constexpr std::int64_t kLargestHeld = 32768;  // elements of a tile: in float32, half of an SM's registers

// One way to divide the kernel.
struct Division {
  std::int64_t work;
  Location location;
  std::string text;                            // for the report
  std::function<std::string(Kernel&)> divide;  // a copy; it gives any obstacle
};

// In elements, or for a product in multiplications.
std::int64_t weight_of(const Op* op) {
  if (is_mma(*op)) return op->result()->type.size() * ProductShape(*op).k;
  if (op->is(Opcode::Store)) return op->operands.back()->type.size();
  return op->is(Opcode::Load) || op->is(Opcode::Atomic) || op->has(kElementwise) ? op->result()->type.size() : 0;
}

std::int64_t weight_of(const std::vector<Op*>& ops) {
  std::int64_t sum = 0;
  for (const Op* op : ops) sum += weight_of(op);
  return sum;
}

std::vector<Division> heaviest_first(std::vector<Division> divisions) {
  std::ranges::stable_sort(divisions, std::greater{}, &Division::work);
  return divisions;
}

std::string describe_division(const AxisClass& axes, int ranks) {
  return fmt::format("an axis of {} is divided over a cluster of {} blocks{}", axes.extent, ranks,
                     axes.sums.empty() ? "" : ", which reduce along it together");
}

// Two blocks that share out the rows of a product can make it together, where sums lie in tensor memory.
bool leads_to_pair(const Axes& axes, int id, int ranks, const Target& target) {
  return ranks == 2 && target.has_tensor_memory() && axes.classes()[id].extent % (ranks * kTensorLanes) == 0 &&
         std::ranges::any_of(axes.classes()[id].ops,
                             [&](const Op* op) { return is_mma(*op) && axes.of(*op, 0).end()[-2] == id; });
}

std::vector<Division> divisions_of_classes(const Kernel& kernel, int ranks, const Target& target) {
  std::int64_t heaviest = 0;
  for (const Op* op : all_ops(*kernel.body)) heaviest = std::max(heaviest, weight_of(op));
  const Axes axes(kernel);
  std::vector<Division> divisions;
  for (int id = 0; id < std::ssize(axes.classes()); ++id) {
    const AxisClass& next = axes.classes()[id];
    if (std::ranges::none_of(next.ops, [&](const Op* op) { return weight_of(op) == heaviest; })) continue;
    divisions.push_back({weight_of(next.ops) * (leads_to_pair(axes, id, ranks, target) ? 2 : 1), next.ops[0]->location,
                         describe_division(next, ranks), [=](Kernel& copy) { return divide_class(copy, id, ranks); }});
  }
  return heaviest_first(std::move(divisions));
}

// The last axis of a sum goes first, since tensor cores leave every thread with places all along it.
std::vector<Division> divisions_of_steps(const Kernel& kernel, int ranks) {
  const std::vector<Op*> loops = all_ops(*kernel.body, Opcode::For);
  std::vector<Division> divisions;
  for (std::size_t i = 0; i < loops.size(); ++i) {
    const bool accumulates = only_accumulates(*loops[i]);
    if (!accumulates && !only_folds(*loops[i], ranks)) continue;
    const auto divide = accumulates ? divide_steps : divide_terms;
    const Values results = loops[i]->results.all();
    const Shape& shape = std::ranges::max(results, {}, [](const Value* x) { return x->type.size(); })->shape();
    for (int axis = static_cast<int>(shape.size()) - 1; axis >= 0; --axis) {
      if (shape[axis] == 1) continue;
      divisions.push_back(
          {weight_of(all_ops(loops[i]->body())), loops[i]->location,
           fmt::format("the loop's steps are divided over a cluster of {} blocks, and so is an axis of {} after it",
                       ranks, shape[axis]),
           [=](Kernel& copy) { return divide(copy, *all_ops(*copy.body, Opcode::For)[i], axis, ranks); }});
    }
  }
  return heaviest_first(std::move(divisions));
}

std::vector<Division> divisions_for_hints(const Kernel& kernel, const Target& target) {
  std::vector<Division> divisions;
  const auto add = [&](const std::vector<Division>& more) { std::ranges::copy(more, std::back_inserter(divisions)); };
  if (const auto ranks = static_cast<int>(kernel.attributes.integer("schedule_split_k")); ranks > 1)
    add(divisions_of_steps(kernel, ranks));
  for (auto ranks = static_cast<int>(kernel.attributes.integer("num_ctas")); ranks > 1; ranks /= 2) {
    add(divisions_of_classes(kernel, ranks, target));
    add(divisions_of_steps(kernel, ranks));
  }
  return divisions;
}

// How fast the best unit is that one or two warp groups could use.
std::int64_t speed_of(const Op* product, const Target& target) {
  const auto with = [&](int warps) {
    return plan_product(target, ProductShape(*product), warps).unit->bytes_per_cycle;
  };
  return std::max(with(kWarpsPerGroup), with(2 * kWarpsPerGroup));
}

bool keeps_units(const Kernel& whole, const Kernel& divided, const Target& target) {
  return std::ranges::equal(all_mmas(*whole.body), all_mmas(*divided.body),
                            [&](const Op* a, const Op* b) { return speed_of(b, target) >= speed_of(a, target); });
}

bool is_free_to_divide(const Kernel& kernel, const Target& target) {
  const auto has = [&](std::string_view attribute) { return kernel.attributes.has(attribute); };
  return target.features.largest_cluster > 1 && !has(kKeptWhole) && !has("num_ctas") && !has("ranks");
}

bool is_uneven_loop(const Op* op) {
  return op->is(Opcode::For) && contains(*op, is_mma) &&
         !grid_axes(backward_slice({op->operands[0], op->operands[1]})).empty();
}

}  // namespace

void divide_blocks(Kernel& kernel, const Target& target, Remarks& remarks) {
  const std::vector<Division> divisions = divisions_for_hints(kernel, target);
  if (divisions.empty()) return;
  if (target.features.largest_cluster == 1)
    return remarks.fell_back(kernel.location, fmt::format("not divided: Hocket has no clusters on {}", target.name));
  if (kernel.attributes.has(kKeptWhole))
    return remarks.fell_back(divisions[0].location,
                             "not divided: what the blocks exchange would not fit shared memory");
  std::string first_obstacle;
  for (const Division& division : divisions) {
    Kernel copy = clone(kernel);
    std::string obstacle = division.divide(copy);
    if (obstacle.empty() && !keeps_units(kernel, copy, target))
      obstacle = "a product would be too small for its tensor-core instruction";
    if (obstacle.empty()) {
      remarks.chose(division.location, division.text);
      kernel = std::move(copy);
      return simplify(kernel);
    }
    if (first_obstacle.empty()) first_obstacle = obstacle;
  }
  remarks.fell_back(divisions[0].location, "not divided: " + first_obstacle);
}

std::optional<Remedy> divide_long_rows(const Plan& plan, const Target& target) {
  const Kernel& kernel = *plan.program;
  if (!is_free_to_divide(kernel, target) || !all_mmas(*kernel.body).empty()) return std::nullopt;

  const Axes axes(kernel);
  for (int id = 0; id < std::ssize(axes.classes()); ++id) {
    const AxisClass& rows = axes.classes()[id];
    if (rows.sums.empty() || rows.extent <= kLargestHeld) continue;
    const std::int64_t elements = largest_tile(kernel);
    int ranks = 2;
    while (ranks < kLargestPortableCluster && elements > ranks * kLargestHeld / 2) ranks *= 2;
    Kernel copy = clone(kernel);
    if (elements > ranks * kLargestHeld || !divide_class(copy, id, ranks).empty()) continue;
    simplify(copy);
    return Remedy{.plan = first_plan(std::make_shared<const Kernel>(std::move(copy)), target),
                  .step = describe_division(rows, ranks),
                  .is_retreat = false};
  }
  return std::nullopt;
}

std::optional<std::string> divide_uneven_rounds(Kernel& kernel, const Retiling& cut, const Target& target) {
  constexpr int kRanks = 2;
  if (cut.kind != Retiling::Kind::Cut || !is_free_to_divide(kernel, target) || has_hints_for_blocks(kernel)) return {};
  const Axes axes(kernel);
  const AxisClass& whole = axes.classes()[cut.subject];
  const std::int64_t rounds = whole.extent / cut.extent;
  const std::vector<Op*> round = ops_of_round(whole);
  if (rounds % kRanks != 0 || rounds == kRanks || !whole.sums.empty() || round[0]->parent != kernel.body.get() ||
      std::ranges::none_of(round, is_uneven_loop))
    return {};
  Kernel copy = clone(kernel);
  if (!divide_class(copy, cut.subject, kRanks).empty()) return {};
  std::string text = describe_division(whole, kRanks);
  kernel = std::move(copy);
  simplify(kernel);
  return text;
}

Kernel kept_whole(Kernel kernel) {
  kernel.attributes.set_flag(kKeptWhole);
  return kernel;
}

}  // namespace hocket
