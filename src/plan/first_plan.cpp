#include <algorithm>
#include <map>

#include "allocate/registers.hpp"
#include "analysis/dependence.hpp"
#include "analysis/memory.hpp"
#include "analysis/ragged.hpp"
#include "analysis/recompute.hpp"
#include "ir/access.hpp"
#include "ir/rewrite.hpp"
#include "plan/hints.hpp"
#include "plan/plan.hpp"
#include "plan/threads.hpp"
#include "schedule/tile_numbers.hpp"
#include "target/products.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kMostAccumulators = 192;           // for each thread, with room for the rest of a step
constexpr std::int64_t kMostCrowdedResults = 96;          // of a thread that has 168 registers
constexpr std::int64_t kMostResultsOfThinStep = 64 * 64;  // which one warp group makes as soon as two
constexpr std::int64_t kMostResultsOfHalfSm = 64 * 128;

// A rank that waits for the others loads nothing. So an SM should hold as many elements as it can, in several blocks,
// and few threads leave most registers to them.
Schedule plain_schedule(const Kernel& kernel) {
  const std::int64_t elements = largest_tile(kernel);
  const bool exchanges =
      std::ranges::any_of(all_ops(*kernel.body), [](Op* op) { return exchanges_across_cluster(*op); });
  constexpr std::int64_t kHeldByWarp = 64 * kLanes;
  constexpr int kWarpsOfSm = 16;  // with 128 registers for each thread
  if (!exchanges || elements < kWarpsPerGroup * kHeldByWarp) return threads_for(kernel);
  int warps = kWarpsPerGroup;
  while (warps < kWarpsOfSm && warps * kHeldByWarp < elements) warps *= 2;
  return {.warps = warps, .blocks_per_sm = kWarpsOfSm / warps};
}

// Rows are split where they can be, and else columns, if one group would be too full.
int warp_groups_for(const ProductShape& shape, std::int64_t all_results, const Target& target) {
  const std::int64_t results = shape.batch * shape.m * shape.n;
  if (shape.is_wide) return results > 64 * 64 || all_results > 64 * 128 ? 2 : 1;
  if (target.best_unit().warps == 1 || shape.m % target.best_unit().m != 0) return results > 64 * 128 ? 2 : 1;
  if (shape.m % 128 == 0) return 2;
  if (shape.m % 192 == 0) return 3;
  const bool is_full = results >= 128 * 128 || all_results > kMostAccumulators * kWarpsPerGroup * kLanes;
  return is_full && plan_product(target, shape, 2 * kWarpsPerGroup).across > 1 ? 2 : 1;
}

// The registers of all threads that its sum takes.
std::int64_t words_of(const Op* product) {
  return product->result()->type.size() * (ProductShape(*product).is_wide ? 2 : 1);
}

const Op* largest_product(const Kernel& kernel) {
  const std::vector<Op*> products = tensor_core_products(kernel);
  if (products.empty()) return nullptr;
  return std::ranges::max(products, {}, [](const Op* op) { return op->result()->type.size(); });
}

// Whether threads have to find each element of a matrix, whichever of its indices tells them to.
bool gathers_matrix(const Access& load) {
  for (int axis = 0; axis < load.rank(); ++axis) {
    if (load.index(axis)->type.rank() > 1) return true;
  }
  return false;
}

// Small products wait for their own latencies, and not for any unit. Several small blocks on an SM hide each other's,
// and the hardware deals them out better than a loop over the grid does. So four share an SM if it has room for them.
// Threads that gather wait longer still, and there two are worth having too.
std::optional<int> blocks_for_short_steps(const Kernel& kernel, const Op& largest, const Target& target) {
  if (has_hints_for_blocks(kernel) || !is_in_loop(*largest.parent)) return {};
  std::int64_t loaded = 0;
  std::int64_t gathered = 0;
  for (const Op* load : all_ops(*largest.parent, Opcode::Load)) {
    loaded += load->result()->type.bytes();
    if (gathers_matrix(Access(*load))) gathered += load->result()->type.bytes();
  }
  const std::int64_t results = results_at_once(kernel);
  const std::int64_t needed = (results / (kWarpsPerGroup * kLanes)) + kRegistersBesideTiles + kSafetyRegisters;
  const auto has_registers = [&](int blocks) { return needed <= entry_registers(2 * kWarpsPerGroup, blocks); };
  const auto has_two_slots = [&](std::int64_t bytes, int blocks) {
    return (2 * bytes) + (results * byte_width(DType::F16)) <= target.shared_bytes_each(blocks);  // and staging
  };
  if (has_registers(4) && has_two_slots(loaded, 4)) return 4;
  const bool is_one_group =
      warp_groups_for(ProductShape(largest), results, target) == 1 || results <= kMostResultsOfThinStep;
  if (is_one_group && has_registers(2) && has_two_slots(loaded, 2) && !has_two_slots(gathered, 4)) return 2;
  return {};
}

// A warp group has nothing to do while it waits for a link of a long chain of products, but other blocks have. Where no
// loop needs the room for deep rings, they fill the SM.
bool waits_for_its_chain(const Kernel& kernel) {
  constexpr std::int64_t kLongChain = 3;
  const auto needs_ring = [](const Op* op) {
    return Loop::matches(*op) && contains(*op, is_product) && !all_ops(op->body(), Opcode::Load).empty();
  };
  const auto ends_chain = [](const Op* product) {
    const Slice feeding = backward_slice({product->operands[0], product->operands[1]});
    return std::ranges::count_if(feeding.ops, [](const Op* op) { return is_product(*op); }) + 1 >= kLongChain;
  };
  return !has_hints_for_blocks(kernel) && std::ranges::any_of(all_mmas(*kernel.body), ends_chain) &&
         std::ranges::none_of(all_ops(*kernel.body), needs_ring);
}

// Where a product's result comes back as its operand, steps cannot overlap, and each barrier of a lone warp group adds
// to their length. It has only one to await if three slots of all that a step loads fit, beside staging.
bool gains_from_one_ring(const Kernel& kernel, const Schedule& schedule, const Target& target) {
  if (schedule.warps != kWarpsPerGroup) return false;
  return std::ranges::any_of(tensor_core_products(kernel), [&](const Op* product) {
    if (std::ranges::count(backward_slice({product->operands[0], product->operands[1]}).ops, product) == 0)
      return false;
    std::int64_t loaded = 0;
    for (const Op* load : all_ops(*product->parent, Opcode::Load)) loaded += load->result()->type.bytes();
    return (3 * loaded) + product->result()->type.bytes() <= target.shared_bytes_each(schedule.blocks_per_sm);
  });
}

// A lone warp group leaves tensor cores idle during the arithmetic between two products of a step.
bool computes_between_products(const Kernel& kernel, const Target& target) {
  const auto is_fed = [](const Op* product) {
    const auto is_in_step = [&](const Op& op) { return product->parent->encloses(op.parent); };
    const Slice feeding = backward_slice({product->operands[0], product->operands[1]}, is_in_step);
    return is_in_loop(*product->parent) &&
           std::ranges::any_of(feeding.ops, [](const Op* op) { return is_product(*op); });
  };
  return !has_hints_for_blocks(kernel) && target.best_unit().completion == Completion::CommitGroup &&
         std::ranges::any_of(all_mmas(*kernel.body), is_fed);
}

// The test by which blocks skip their products, if memory decides it along several axes of the grid: a grid that is as
// tall as the tallest of some groups has one. No fixed order deals the other blocks evenly, but the GPU's own does.
const Op* ragged_test(const Region& region) {
  for (const Op& branch : region.ops) {
    if (!branch.is(Opcode::If) || !contains(branch, is_product)) continue;
    const auto multiplies = [](const auto& side) { return !all_mmas(*side).empty(); };
    const Slice test = backward_slice({branch.operands[0]});
    if (!std::ranges::all_of(branch.regions, multiplies) && grid_axes(test).size() > 1 &&
        std::ranges::any_of(test.ops, [](const Op* op) { return op->has(kReads); }))
      return &branch;
  }
  return nullptr;
}

// The same, unless a loop over the grid can leave out the idle blocks, and the others of a layer all take as long.
// Blocks that chain products are long, and so have more to lose by a fixed order than to gain. With tensor memory,
// blocks are paired instead.
const Op* uneven_test(const Kernel& kernel, const Target& target) {
  const std::optional<RaggedGrid> grid = ragged_grid(*kernel.body);
  const auto is_even = [&](const Op* op) {
    if (is_product(*op)) {
      const Slice feeding = backward_slice({op->operands[0], op->operands[1]});
      if (std::ranges::any_of(feeding.ops, [](const Op* source) { return is_product(*source); })) return false;
    }
    if (!op->is(Opcode::For)) return !op->is(Opcode::While);
    std::set<std::int64_t> axes = grid_axes_behind({op->operands[0], op->operands[1]});
    axes.erase(grid->layer_axis);
    return axes.empty();
  };
  const bool is_dealt_evenly = grid && !target.has_tensor_memory() && ragged_test(*grid->work) == nullptr &&
                               std::ranges::all_of(all_ops(*grid->work), is_even);
  return is_dealt_evenly ? nullptr : ragged_test(*kernel.body);
}

// An atomic add of a matrix in each step of a loop of products. The blocks that add to the same ones find them in L2 if
// they start together, which those of a loop over the grid soon cease to do.
const Op* shared_sum(const Kernel& kernel) {
  for (const Op* add : all_ops(*kernel.body, Opcode::Atomic)) {
    const bool is_in_step = is_in_loop(*add->parent) && !all_mmas(*add->parent).empty();
    const bool follows_loop = std::ranges::any_of(add->parent->ops, Loop::matches);
    if (is_in_step && !follows_loop && Access(*add).tile().rank() > 1) return add;
  }
  return nullptr;
}

bool has_hint_for_block_loop(const Kernel& kernel) {
  return kernel.attributes.has("schedule_persistent") || kernel.attributes.integer("schedule_ping_pong", 0) != 0 ||
         kernel.attributes.integer("schedule_cluster", 1) > 1;
}

// A lone block reads both operands from its own shared memory, which a large tile's steps would keep busy all the time.
bool gains_from_pairs(const Kernel& kernel) {
  constexpr std::int64_t kLargeTile = 128 * 128;
  const Op* largest = largest_product(kernel);
  return largest != nullptr && is_in_loop(*largest->parent) && largest->result()->type.size() >= kLargeTile;
}

// Where a kernel orders its own blocks, the compiler cannot put them in the low bands that a 128x128 tile needs of L2.
// Two consumers that take alternate blocks then keep tensor cores busier than two that share each.
// The region is that of one tile.
bool gains_from_ping_pong(const Kernel& kernel, const Region& region) {
  const std::vector<Op*> products = all_mmas(*kernel.body);
  if (has_hints_for_blocks(kernel) || products.size() != 1 || !products[0]->is(Opcode::Mma)) return false;
  const Op& product = *products[0];
  const Op* loop = product.parent->parent;
  if (loop == nullptr || !Loop::matches(*loop) || loop->parent != &region) return false;
  const auto axes_of = [&](int side) { return grid_axes(backward_slice({product.operands[side]})); };
  const auto is_loaded = [&](int side) {
    const Value* tile = product.operands[side];
    return (tile->made_by(Opcode::Permute) != nullptr ? tile->op->operands[0] : tile)->made_by(Opcode::Load) != nullptr;
  };
  const auto gathers = [](const Op& op) { return op.is(Opcode::Load) && gathers_matrix(Access(op)); };
  return product.result()->shape() == Shape{128, 128} && byte_width(product.operands[0]->dtype()) == 2 &&
         is_loaded(0) && is_loaded(1) && !contains(*loop, gathers) && !axes_of(0).empty() && axes_of(0) == axes_of(1);
}

// The same holds of a kernel's own loop over tiles in an order of its own. All that a step leaves must be its stores,
// which follow its products.
bool alternates_own_tiles(const Kernel& kernel) {
  const auto loop = std::ranges::find_if(kernel.body->ops, [](const Op& op) { return contains(op, is_product); });
  if (std::ranges::count_if(kernel.body->ops, [](const Op& op) { return contains(op, Loop::matches); }) > 1)
    return false;
  if (!loop->is(Opcode::For) || loop->results.size() > 0 || loop->operands[0]->dtype() != DType::I32 ||
      !gains_from_ping_pong(kernel, loop->body()) || !Facts(kernel).nonnegative(loop->operands[0]))
    return false;
  const Memory memory(kernel);
  bool has_multiplied = false;
  bool stores = false;
  for (const Op* op : all_ops(*kernel.body)) {
    has_multiplied |= is_product(*op);
    if (op->is(Opcode::Store) && Access(*op).is_weak() && has_multiplied && op->parent == &loop->body()) {
      stores = true;
    } else if (must_run(*op) || (op->is(Opcode::Load) && !may_recompute(*op, memory))) {
      return false;
    }
  }
  return stores && !find_tile_number(kernel);
}

// Whether the kernel is a link of a chain in which each fills its rings while the one before it runs.
bool overlaps_its_neighbours(const Kernel& kernel) {
  const Memory memory(kernel);
  const auto is_settled = [&](const Op* load) { return is_settled_load(kernel, *load, memory); };
  return !all_ops(*kernel.body, Opcode::LaunchNextGrid).empty() &&
         std::ranges::any_of(all_ops(*kernel.body, Opcode::Load), is_settled);
}

// Such a kernel leaves half of each SM to the next, if its products are small enough. A loop over the grid would take
// both halves.
bool leaves_room(const Kernel& kernel) {
  return overlaps_its_neighbours(kernel) && results_at_once(kernel) <= kMostResultsOfHalfSm;
}

// What a kernel can load while the previous one runs is what one loop's rings hold. So several loops should share them.
// So should what is loaded ahead for an epilogue, which would take a loop's slots away.
bool is_short_of_rings(const Kernel& kernel, const Schedule& schedule) {
  const auto asks = [](const Op& op) { return op.is(Opcode::Load) && asks_to_run_ahead(op); };
  if (std::ranges::any_of(kernel.body->ops, [&](const Op& op) { return contains(op, asks); })) return true;
  const auto multiplies = [](const Op& op) { return !op.regions.empty() && contains(op, is_product); };
  const bool overlaps = schedule.blocks_per_sm > 1 && !all_ops(*kernel.body, Opcode::LaunchNextGrid).empty();
  return (schedule.is_lean || overlaps) && std::ranges::count_if(kernel.body->ops, multiplies) > 1;
}

Schedule schedule_for(const Kernel& kernel, const Target& target) {
  const Schedule plain = plain_schedule(kernel);
  const Op* largest = largest_product(kernel);
  if (largest == nullptr) return plain;

  if (leaves_room(kernel)) return {.warps = kWarpsPerGroup, .specialize = true, .blocks_per_sm = 2, .is_lean = true};
  if (const std::optional<int> blocks = blocks_for_short_steps(kernel, *largest, target))
    return {.warps = kWarpsPerGroup, .specialize = true, .blocks_per_sm = *blocks};

  const bool is_chain = waits_for_its_chain(kernel);  // whose results are gone as it goes on
  const int groups = warp_groups_for(ProductShape(*largest), is_chain ? 0 : results_at_once(kernel), target);
  Schedule schedule{.warps = kWarpsPerGroup * groups};
  const std::int64_t threads = std::int64_t{schedule.warps} * kLanes;
  if (words_of(largest) / threads > kMostAccumulators) return plain;
  std::int64_t results = 0;
  for (const Op* product : tensor_core_products(kernel)) results += words_of(product);
  schedule.specialize = true;
  schedule.fills_sm = groups == 1 && is_chain;
  schedule.crowds_sm = groups == 1 && !is_chain && results_at_once(kernel) / threads <= kMostCrowdedResults &&
                       computes_between_products(kernel, target);
  schedule.blocks_per_sm = schedule.fills_sm ? 4 : groups == 1 && results / threads <= 64 ? 2 : 1;
  const bool is_better_dealt = uneven_test(kernel, target) != nullptr || shared_sum(kernel) != nullptr;
  schedule.persistent = Memory(kernel).waiting() == nullptr && (!is_better_dealt || has_hint_for_block_loop(kernel));
  schedule.ping_pong = schedule.persistent && gains_from_ping_pong(kernel, *kernel.body);
  if (target.best_unit().completion == Completion::CommitGroup && alternates_own_tiles(kernel)) {
    schedule.ping_pong = true;
    schedule.persistent = false;
  }
  return schedule;
}

}  // namespace

std::int64_t largest_tile(const Kernel& kernel) {
  std::int64_t elements = 1;
  for (const Op* op : all_ops(*kernel.body)) {
    for (const Value* result : op->results.all()) elements = std::max(elements, result->type.size());
  }
  return elements;
}

std::vector<Op*> tensor_core_products(const Kernel& kernel) {
  std::vector<Op*> products = all_mmas(*kernel.body);
  std::erase_if(products, [](const Op* op) { return !suits_tensor_cores(ProductShape(*op)); });
  return products;
}

std::int64_t results_at_once(const Kernel& kernel) {
  std::map<const Region*, std::int64_t> results;
  std::int64_t most = 0;
  for (const Op* product : tensor_core_products(kernel)) {
    const Op* before = product->operands[2]->made_by(Opcode::Mma);
    if (before == nullptr || before->parent != product->parent)
      most = std::max(most, results[product->parent] += words_of(product));
  }
  return most;
}

Plan first_plan(std::shared_ptr<const Kernel> program, const Target& target, WarpHints warp_hints) {
  const Kernel& kernel = *program;
  Schedule schedule =
      apply_hints(kernel, target, is_explicit(kernel) ? Schedule{} : schedule_for(kernel, target), warp_hints);
  // A delayed product would keep its operand's three parts, and two sums. One in float64 cannot be delayed.
  schedule.rotate &= std::ranges::none_of(
      all_mmas(*kernel.body), [](const Op* op) { return ProductShape(*op).is_split || ProductShape(*op).is_wide; });
  schedule.relay &= schedule.warps <= 2 * kWarpsPerGroup;
  schedule.share_rings = !is_explicit(kernel) && is_short_of_rings(kernel, schedule);
  schedule.one_ring = !is_explicit(kernel) && !schedule.share_rings && gains_from_one_ring(kernel, schedule, target);
  schedule.crowds_sm &= !schedule.one_ring;
  schedule.multiplier &= schedule.blocks_per_sm == 1;  // several blocks overlap each other, and have no warps to spare
  schedule.pair = target.has_tensor_memory() && !kernel.attributes.has("ranks") &&
                  kernel.attributes.integer("schedule_cluster", gains_from_pairs(kernel) ? 2 : 1) == 2;
  schedule.pair = schedule.pair && !draws_numbers(kernel, schedule);
  schedule.prefill &=
      schedule.warps <= 2 * kWarpsPerGroup && !schedule.ping_pong && schedule.cluster == 1 && !schedule.pair;
  schedule.retry_ahead &= schedule.specialize && !schedule.ping_pong && schedule.cluster == 1;
  schedule.turns &= schedule.warps > kWarpsPerGroup && !target.has_tensor_memory();
  return {std::move(program), schedule};
}

void explain_first_plan(const Kernel& kernel, const Target& target, Remarks& remarks) {
  const Op* product = largest_product(kernel);
  if (product == nullptr || is_explicit(kernel)) return;
  if (!schedule_for(kernel, target).specialize) {
    remarks.fell_back(product->location,
                      "no roles: the product's result would fill their registers; use a tile of at most 192x256");
  } else if (leaves_room(kernel)) {
    if (!has_hints_for_blocks(kernel))
      remarks.chose(product->location, "half of each SM is left for the next kernel to start in");
  } else if (const Op* access = Memory(kernel).waiting()) {
    remarks.fell_back(access->location, "not persistent: blocks may communicate through this access");
  } else if (const Op* test = uneven_test(kernel, target); test != nullptr && !has_hint_for_block_loop(kernel)) {
    remarks.chose(test->location, "not persistent: this test leaves blocks idle, so the GPU deals out the others");
  } else if (const Op* add = shared_sum(kernel); add != nullptr && !has_hint_for_block_loop(kernel)) {
    remarks.chose(add->location, "not persistent: the blocks that add to these tiles should start together");
  }
}

}  // namespace hocket
