#include "plan/threads.hpp"

#include <algorithm>
#include <bit>
#include <map>

#include "analysis/contiguity.hpp"
#include "analysis/index.hpp"
#include "ir/rewrite.hpp"
#include "plan/hints.hpp"
#include "plan/plan.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kUsualElements = 16;  // of a thread, which then has a few wide loads in flight
constexpr std::int64_t kFewestElements = 4;
constexpr std::int64_t kUsualWarps = 8;
constexpr double kManyInstructions = 512;  // of a thread: half as many repay its start too
constexpr double kFewInstructions = 16;    // for each element
constexpr std::int64_t kLightRegisters = 48;
constexpr std::int64_t kWarpsOfIdleGpu = 1024;  // about an eighth of what a large one holds
constexpr std::int64_t kWordBytes = 4;
constexpr std::int64_t kTwoLoads = 32;  // bytes
constexpr int kBatched = 32;            // registers

bool is_function(const Op& op) {
  return (op.opcode >= Opcode::Sqrt && op.opcode <= Opcode::Libdevice) || op.is(Opcode::Div);
}

// Roughly, for each element.
double instructions_of(const Op& op, const Facts& facts) {
  if (Access::matches(op)) return 4.0 / static_cast<double>(contiguity_of(Access(op), facts).widest);
  if (!op.has(kElementwise) || op.is(Opcode::Cast) || op.is(Opcode::Bitcast) || op.is(Opcode::Assume)) return 0;
  if (op.is(Opcode::Sin) || op.is(Opcode::Cos) || op.is(Opcode::Tan) || op.is(Opcode::Pow)) return 24;
  if (is_function(op)) return op.attributes.empty() ? 8 : 2;
  const auto goes_in_runs = [](const Fact::Along& along) { return along.constant > 1 || along.ramp > 0; };
  const Fact& fact = facts.of(op.result());
  const bool is_shared = !is_float(op.result()->dtype()) && std::ranges::all_of(fact.axes, goes_in_runs);
  return is_shared ? 0 : is_division(op) ? 4 : 1;
}

bool crosses_threads(const Op& op) {
  if (op.is(Opcode::Reduce)) return op.operands[0]->type.size() > op.result()->type.size();
  return op.is(Opcode::Sort) || op.is(Opcode::TakeAlong) || is_mma(op);
}

bool runs_several_steps(const Op& op) {
  if (!op.is(Opcode::For)) return Loop::matches(op);
  const auto start = constant_integer(op.operands[0]);
  const auto stop = constant_integer(op.operands[1]);
  const auto step = constant_integer(op.operands[2]);
  return !start || !stop || !step || *stop - *start > 2 * *step;
}

// How many blocks along an axis of the grid have a live element under this mask, if a constant in it tells.
std::optional<std::int64_t> blocks_within(const Value* mask, std::int64_t axis, Indices& indices) {
  const Op* op = mask->op;
  if (op == nullptr) return {};
  if (is_rearrangement(*op) || op->is(Opcode::And)) {
    for (const Value* part : op->operands) {
      if (const auto blocks = blocks_within(part, axis, indices)) return blocks;
    }
  }
  if (!op->is(Opcode::Lt)) return {};
  const std::optional<Affine> index = indices.of(op->operands[0]);
  const std::optional<Affine> end = indices.of(op->operands[1]);
  if (!index || !end || !end->constant()) return {};
  for (const Monomial& term : index->start().terms) {
    const Op* block = term.factors.size() == 1 ? term.factors[0]->made_by(Opcode::BlockId) : nullptr;
    if (block != nullptr && block->attributes.integer("axis") == axis && term.coefficient > 0)
      return std::max<std::int64_t>((*end->constant() - 1) / term.coefficient, 0) + 1;
  }
  return {};
}

// The grid is no part of a specialization, so that it cannot change the order of a sum. But a kernel for constant
// sizes bounds its blocks in the masks of its stores.
std::optional<std::int64_t> busy_blocks(const Kernel& kernel) {
  constexpr std::int64_t kMany = 1 << 20;
  Indices indices([](const Value* x) { return x->made_by(Opcode::BlockId) != nullptr; });
  std::map<std::int64_t, std::int64_t> extents;
  for (const Op* block : all_ops(*kernel.body, Opcode::BlockId)) extents[block->attributes.integer("axis")] = 1;
  for (const Op* op : all_ops(*kernel.body)) {
    if (!Access::matches(*op) || !op->has(kWrites)) continue;
    for (auto& [axis, extent] : extents)
      extent = std::max(extent, blocks_within(Access(*op).mask(), axis, indices).value_or(kMany));
  }
  std::int64_t blocks = 1;
  for (const auto& [axis, extent] : extents) blocks *= std::min(extent, kMany);
  return !extents.empty() && blocks < kMany ? std::optional(blocks) : std::nullopt;
}

// What is done most often: the steps of loops if there are any, and else the whole kernel.
struct HotWork {
  HotWork(const Kernel& kernel, std::int64_t elements) {
    const Facts facts(kernel);
    std::vector<Region*> regions;
    for (const Op* op : all_ops(*kernel.body)) {
      if (runs_several_steps(*op)) regions.push_back(&op->body());
    }
    std::map<Shape, int> axes_in_memory;
    loops = !regions.empty();
    if (!loops) regions.push_back(kernel.body.get());
    for (Region* region : regions) {
      double sum = 0;
      std::int64_t loaded = 0;
      std::int64_t carried = 0;
      for (const Value* x : region->arguments.all()) carried += x->type.rank() > 0 ? x->type.bytes() : 0;
      for (const Op* op : all_ops(*region)) {
        exchanges |= crosses_threads(*op);
        if (Access::matches(*op) && Access(*op).tile().size() == elements) {
          if (const int axis = contiguity_of(Access(*op), facts).nearest; axis >= 0)
            transposes |= axes_in_memory.try_emplace(Access(*op).tile().shape, axis).first->second != axis;
        }
        scans |= op->is(Opcode::Scan);
        has_functions |= is_function(*op) && op->result()->type.size() == elements;
        if (op->is(Opcode::Load)) loaded += op->result()->type.bytes();
        if (op->results.size() == 0 && !op->is(Opcode::Store)) continue;
        const Type tile = Access::matches(*op) ? Access(*op).tile() : op->result()->type;
        sum += instructions_of(*op, facts) * static_cast<double>(tile.size()) / static_cast<double>(elements);
      }
      instructions = std::max(instructions, sum);
      carried_bytes = std::max(carried_bytes, carried);
      loaded_bytes = std::max(loaded_bytes, loaded);
      held_bytes = std::max(held_bytes, loaded + carried);
    }
  }

  double instructions = 0;  // for each element of the largest tile
  std::int64_t carried_bytes = 0;
  std::int64_t loaded_bytes = 0;
  std::int64_t held_bytes = 0;  // those, and what a loop carries
  bool transposes = false;      // the largest tiles lie along different axes in memory
  bool loops = false;
  bool scans = false;
  bool has_functions = false;  // or divisions, of the largest tiles
  bool exchanges = false;      // threads meet, which costs each of them the same however little it holds
};

std::int64_t elements_of_thread(const HotWork& work, std::int64_t elements) {
  // Steps that exchange go at least in pairs, if their loads leave room for that.
  const bool is_crowded = work.loops && work.loaded_bytes * kUsualElements > elements * kBatched * kWordBytes;
  if (work.exchanges) return is_crowded ? kUsualElements / 2 : kUsualElements;
  // A lone warp would take long over these, and an SM holds at most 32 blocks.
  if ((work.loops || work.scans) && elements <= kUsualElements * kLanes) return kFewestElements;
  std::int64_t held = work.transposes && !work.loops && !work.scans ? kUsualElements / 2 : kUsualElements;
  // A thread of fewer elements is through its functions sooner, and serves as well if it still has two wide loads.
  const bool has_loads_to_spare = work.loaded_bytes * (kUsualElements / 2) >= elements * kTwoLoads;
  const bool is_short = !work.loops && !work.scans && work.instructions < kFewInstructions;
  if (is_short && work.has_functions && has_loads_to_spare) held = kUsualElements / 2;
  const double most = (work.loops ? 2 : 1) * kManyInstructions;
  while (held > kFewestElements && static_cast<double>(held) * work.instructions >= most) held /= 2;
  return held;
}

// Left to itself, ptxas gives light loops so many registers that an SM holds only two blocks of this size.
int blocks_for(const HotWork& work, int warps) {
  const bool is_light =
      work.instructions < kFewInstructions && work.held_bytes <= warps * kLanes * kLightRegisters * kWordBytes;
  return work.loops && is_light && warps == kUsualWarps ? 4 : 1;
}

// Past the usual warps a thread holds up to twice the usual elements first, since smaller blocks let an SM overlap the
// loads of one with the arithmetic of another. A reduction that never asks which block it is has the GPU to itself.
int warps_for(const Kernel& kernel, const HotWork& work, std::int64_t elements) {
  const bool is_alone =
      all_ops(*kernel.body, Opcode::BlockId).empty() &&
      std::ranges::any_of(all_ops(*kernel.body), [](const Op* op) { return op->is(Opcode::Reduce); }) &&
      all_mmas(*kernel.body).empty();
  const std::int64_t held = is_alone ? kFewestElements : elements_of_thread(work, elements);
  const std::int64_t warps = std::max(std::min(elements / (held * kLanes), is_alone ? 2 * kUsualWarps : kUsualWarps),
                                      elements / (2 * kUsualElements * kLanes));
  return static_cast<int>(std::bit_floor(static_cast<std::uint64_t>(std::clamp<std::int64_t>(warps, 1, kMaxWarps))));
}

// Where blocks leave most of the GPU idle, a launch takes as long as one thread does. But each warp has to exchange
// every result of a reduction, which only much arithmetic repays.
int warps_for_few_blocks(const Kernel& kernel, const HotWork& work, std::int64_t blocks, int warps,
                         std::int64_t elements) {
  constexpr std::int64_t kFewResults = 8;
  const auto has_many_results = [](const Op* op) { return op->result()->type.size() > kFewResults; };
  const std::vector<Op*> reductions = all_ops(*kernel.body, Opcode::Reduce);
  if (std::ranges::any_of(reductions, has_many_results)) return warps;
  const std::int64_t enough = work.instructions >= 2 * kFewInstructions ? 6 * kWarpsOfIdleGpu
                              : reductions.empty()                      ? 4 * kWarpsOfIdleGpu
                                                                        : kWarpsOfIdleGpu;
  while (warps < kUsualWarps && blocks * warps < enough && elements >= kFewestElements * warps * kLanes) warps *= 2;
  return warps;
}

// Such a loop waits for memory. With the usual elements, its sums and its loads take so many registers that an SM holds
// few of these small blocks, each of which lasts long.
bool only_adds_up(const HotWork& work, int warps, std::int64_t elements) {
  const bool carries_sums = work.carried_bytes >= elements * kWordBytes;
  const bool is_plain = !work.exchanges && !work.scans && !work.has_functions;
  return carries_sums && is_plain && warps < kUsualWarps && elements >= warps * kLanes * kUsualElements;
}

}  // namespace

// While threads meet, only the loads that they have started are under way, so such a loop gets more of them.
// A hint of occupancy leaves no registers to spare.
Schedule threads_for(const Kernel& kernel) {
  const std::int64_t elements = largest_tile(kernel);
  const HotWork work(kernel, elements);
  int warps = warps_for(kernel, work, elements);
  if (!all_mmas(*kernel.body).empty() || hinted_blocks(kernel) > 1) return {.warps = warps};
  if (const std::optional<std::int64_t> blocks = busy_blocks(kernel)) {
    warps = warps_for_few_blocks(kernel, work, *blocks, warps, elements);
    const bool only_waits = work.loops && work.instructions < kFewInstructions;
    if (only_waits && *blocks * warps <= 2 * kWarpsOfIdleGpu) return {.warps = warps, .batched = 3 * kBatched};
  }
  if (only_adds_up(work, warps, elements)) return {.warps = 2 * warps, .batched = kBatched};
  const bool meets_in_steps = work.loops && work.exchanges && warps < kUsualWarps;
  return {
      .warps = warps, .blocks_per_sm = blocks_for(work, warps), .batched = meets_in_steps ? 2 * kBatched : kBatched};
}

}  // namespace hocket
