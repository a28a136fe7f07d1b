#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "analysis/dependence.hpp"
#include "analysis/ragged.hpp"
#include "analysis/recompute.hpp"
#include "ir/rewrite.hpp"
#include "schedule/futures.hpp"
#include "schedule/schedule.hpp"
#include "schedule/tile_numbers.hpp"
#include "target/products.hpp"
#include "target/rates.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kLowBand = 4;

// traffic[p][q] is the size of the tiles whose address changes along grid axis p but not along q.
using Traffic = std::array<std::array<double, 3>, 3>;

Traffic traffic_of(Kernel& kernel, const std::function<std::set<std::int64_t>(const Op&)>& axes_of) {
  Traffic traffic{};
  for (const Op* load : all_ops(*kernel.body, Opcode::LoadAsync)) {
    const std::set<std::int64_t> moves = axes_of(*load);
    for (int p = 0; p < 3; ++p) {
      for (int q = 0; q < 3; ++q)
        traffic[p][q] +=
            moves.contains(p) && !moves.contains(q) ? static_cast<double>(load->result()->type.bytes()) : 0;
    }
  }
  return traffic;
}

// Where blocks load so much for their products that L2 is the limit, it serves an H100 fastest if very many of them ask
// for one tile. Low bands do that, but device memory must keep up with all the tiles that lie across them.
bool wants_low_bands(Kernel& kernel, const Schedule& schedule, const Target& target, double down, double across) {
  constexpr double kMostBytesPerCycle = 60;  // that L2 gives each SM in any order
  double cycles = 0;
  for (const Op* product : all_mmas(*kernel.body)) {
    const ProductShape shape(*product);
    const ProductUnit& unit = *plan_product(target, shape, schedule.warps).unit;
    if (!unit.is_asynchronous()) return false;
    cycles += static_cast<double>(product_cycles(unit, shape, kWarpsPerGroup));
  }
  const Rates& rates = rates_of(target);
  return schedule.cluster == 1 && down + across > kMostBytesPerCycle * cycles &&
         across * target.typical_sms / kLowBand < rates.streamed_bytes * cycles / rates.cycles;
}

// S blocks that lie h high and S / h wide read h * down + S / h * across, which is least where the two are equal.
std::int64_t band_height(Kernel& kernel, const Schedule& schedule, const Target& target, double down, double across) {
  const double ideal = std::sqrt(target.typical_sms * across / down);
  const std::int64_t height = std::int64_t{1} << std::clamp(std::lround(std::log2(ideal)), 0L, 6L);
  return wants_low_bands(kernel, schedule, target, down, across) ? std::min(height, kLowBand) : height;
}

Attributes band_order(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks) {
  const Traffic traffic = traffic_of(kernel, [](const Op& load) { return grid_axes(backward_slice(load.operands)); });
  for (int p = 0; p < 3; ++p) {
    for (int q = p + 1; q < 3; ++q) {
      if (traffic[p][q] == 0 || traffic[q][p] == 0) continue;
      const std::int64_t height = band_height(kernel, schedule, target, traffic[p][q], traffic[q][p]);
      remarks.chose({}, fmt::format("blocks run in bands of {} along grid axis {}, swept along axis {}", height, p, q));
      return {{"band", height}, {"band_axis", p}, {"sweep_axis", q}};
    }
  }
  return {};
}

// Says whether the kernel has any.
bool band_own_numbers(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks) {
  const std::optional<TileNumber> tiles = find_tile_number(kernel);
  if (!tiles) return false;
  const Traffic traffic = traffic_of(kernel, [&](const Op& load) { return tiles->axes_of(load); });
  if (traffic[0][1] == 0 || traffic[1][0] == 0) return false;
  const std::int64_t height = band_height(kernel, schedule, target, traffic[0][1], traffic[1][0]);
  remarks.chose(tiles->row->op->location, fmt::format("the tiles that are numbered here run in bands of {}", height));
  renumber_in_bands(kernel, *tiles, height);
  return true;
}

// The axes of the grid that pick the flags through which the loop searches for its next step.
std::set<std::int64_t> axes_of_search(const Op& search) {
  Values addresses;
  for (const Op* load : all_ops(search.body(), Opcode::Load))
    addresses.insert(addresses.end(), load->operands.begin(), load->operands.end());
  return grid_axes(backward_slice(addresses));
}

// A loop that stops later as a coordinate grows makes the work grow, and one that only starts later makes it shrink.
// One that skips steps is taken for the first kind. Guessing the direction wrongly costs little: it decides only which
// end of the axis comes last. Where one loop ends and another starts, as in a loop that was split, no work is gained.
Attributes work_order(Kernel& kernel, Remarks& remarks) {
  const auto is_arithmetic = [](const Op& op) { return op.has(kElementwise) || op.is(Opcode::BlockId); };
  std::array<std::set<std::int64_t>, 2> bounds;
  const std::vector<Op*> loops = all_ops(*kernel.body, Opcode::For);
  for (const Op* loop : loops) {
    for (int side = 0; side < 2; ++side) {
      Value* bound = loop->operands[side];
      const auto goes_on_there = [&](const Op* other) { return other->operands[1 - side] == bound; };
      if (std::ranges::none_of(loops, goes_on_there))
        bounds[side].merge(grid_axes(backward_slice({bound}, is_arithmetic)));
    }
  }
  for (const Op* loop : all_ops(*kernel.body, Opcode::While)) {
    if (is_scalar_loop(*loop)) bounds[1].merge(axes_of_search(*loop));
  }
  const bool grows = !bounds[1].empty();
  if (!grows && bounds[0].empty()) return {};
  const std::int64_t axis = *bounds[grows ? 1 : 0].begin();
  remarks.chose({}, fmt::format("work is uneven along grid axis {}, so long blocks alternate with short ones", axis));
  return {{grows ? "grows_along" : "shrinks_along", axis}};
}

// Roles must agree on which blocks there are, so none may write what tells them.
void leave_out_idle_blocks(const Kernel& kernel, Op& blocks, Remarks& remarks) {
  Attributes& order = blocks.attributes;
  const std::optional<RaggedGrid> grid = ragged_grid(blocks.body());
  if (!grid || order.has("grows_along") || order.has("shrinks_along")) return;
  const std::int64_t layers = grid->layer_axis;
  if (order.integer("band_axis", -1) == layers || order.integer("sweep_axis", -1) == layers) return;
  const Op& branch = *grid->work->parent;
  const Memory memory(kernel);
  const auto is_steady = [&](const Op* op) { return !op->has(kReads) || may_recompute(*op, memory); };
  if (!std::ranges::all_of(backward_slice(branch.operands).ops, is_steady)) return;
  order.set("layer_axis", layers);
  remarks.chose(branch.location, fmt::format("only blocks that may pass this test are dealt, a layer along grid axis "
                                             "{} at a time",
                                             layers));
}

}  // namespace

void add_block_loop(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks) {
  kernel.level = kTemporal;
  remarks.chose({}, "persistent: resident blocks loop over the grid");
  Region& body = *kernel.body;
  Attributes order = band_order(kernel, schedule, target, remarks);
  if (order.empty() && !band_own_numbers(kernel, schedule, target, remarks)) order = work_order(kernel, remarks);
  Inserter at = Inserter::before(*end_of_prologue(body));
  at.location = kernel.location;
  Op& loop = at.op(Opcode::Blocks, {}, {}, order);
  Region& inner = loop.add_region();
  for (const char* name : {"x", "y", "z"}) inner.add_argument(Type::scalar(DType::I32), std::string("block_") + name);
  inner.add_argument(Type::scalar(DType::I32), "number");
  Op& end = Inserter::at_end(inner).op(Opcode::Yield);
  while (!std::next(loop.position)->is(Opcode::Yield)) move_before(*std::next(loop.position), end);

  Uses uses(inner);
  for (const Op* id : all_ops(inner, Opcode::BlockId)) {
    Value* coordinate = inner.arguments[id->attributes.integer("axis")];
    if (!id->result()->name.empty()) coordinate->name = id->result()->name;
    uses.replace(id->result(), coordinate);
  }
  remove_dead_code(kernel);
  if (!schedule.ping_pong && schedule.cluster == 1 && !schedule.pair) leave_out_idle_blocks(kernel, loop, remarks);
}

}  // namespace hocket
