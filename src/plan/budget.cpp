#include "plan/budget.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <unordered_map>
#include <unordered_set>

#include "allocate/registers.hpp"
#include "allocate/shared.hpp"
#include "cost/cost.hpp"
#include "ir/access.hpp"
#include "ir/rewrite.hpp"
#include "schedule/retry.hpp"
#include "schedule/stand_in.hpp"
#include "target/tensor_memory.hpp"

namespace hocket {
namespace {

// The loop in whose steps the put lets its role run ahead, if any. A role cannot run ahead of itself.
const Op* loop_ahead(const Op& put) {
  const auto gets_it = [&](const Op& op) { return op.is(Opcode::Get) && op.operands[0] == put.operands[0]; };
  if (!puts_items(put) || std::ranges::any_of(put.parent->ops, gets_it)) return nullptr;
  const Op* loop = put.parent->parent;
  while (loop != nullptr && !repeats(*loop)) loop = loop->parent->parent;
  return loop;
}

bool spans_other_rings(const Op& loop) {
  return std::ranges::any_of(all_ops(loop.body()), [](const Op* inner) {
    return repeats(*inner) && contains(*inner, [](const Op& op) { return op.is(Opcode::Put); });
  });
}

// The consumer's get is in the same branch as its products.
bool is_for_second_attempt(const Op& put) {
  const Uses uses(*role_of(put).parent);
  return std::ranges::all_of(uses.of(put.operands[0]), [](const Use& use) {
    return !use.op->is(Opcode::Get) || verdict_behind(*use.op) != nullptr;
  });
}

// How deep a put's ring is worth making: fully if it turns fastest, two slots if it only spans a loop that fills
// other rings or serves the long steps of a second attempt, and one if it is filled once, or with nothing.
int useful_depth(const Op& put, int max_depth) {
  const Op* loop = loop_ahead(put);
  if (loop == nullptr) return 1;
  return spans_other_rings(*loop) || is_for_second_attempt(put) ? std::min(2, max_depth) : max_depth;
}

std::vector<Op*> innermost_puts(const Kernel& scheduled) {
  std::vector<Op*> puts = all_ops(*scheduled.body, Opcode::Put);
  std::erase_if(puts, [](const Op* put) {
    const Op* loop = loop_ahead(*put);
    const bool is_read_at_once = role_of(*put).attributes.text("name") == kMultiplierName;
    return is_read_at_once || loop == nullptr || !Loop::matches(*loop) || spans_other_rings(*loop) ||
           is_for_second_attempt(*put);
  });
  return puts;
}

// Of shared memory and of tensor memory.
struct Room {
  std::int64_t bytes = 0;
  std::int64_t columns = 0;
};

// While one sum is read the next is made, and a third would wait for no less.
constexpr int kDepthOfSums = 2;

void deepen_rings(Kernel& kernel, const Schedule& schedule, const std::vector<Room>& slots, Room spare) {
  std::unordered_map<const Op*, int> useful;
  std::unordered_set<const Op*> urgent;  // they take long to fill a slot that has come free
  for (const Op* put : all_ops(*kernel.body, Opcode::Put)) {
    int& depth = useful[put->operands[0]->op];
    depth = std::max(depth, useful_depth(*put, schedule.max_depth));
    if (computes_items_late(*put)) urgent.insert(put->operands[0]->op);
  }
  const std::vector<Op*> channels = all_ops(*kernel.body, Opcode::Channel);

  std::vector<std::size_t> order(channels.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_partition(order, [&](std::size_t i) { return urgent.contains(channels[i]); });

  // A slot at a time for each ring, those that turn fastest first.
  for (int depth = 2; depth <= schedule.max_depth; ++depth) {
    for (const bool fastest : {true, false}) {
      for (const std::size_t i : order) {
        Attributes& ring = channels[i]->attributes;
        const int limit = useful[channels[i]];
        if ((limit == schedule.max_depth) != fastest || depth > limit || ring.integer("depth") != depth - 1) continue;
        if (slots[i].bytes > spare.bytes || slots[i].columns > spare.columns) continue;
        if (slots[i].columns > 0 && depth > kDepthOfSums) continue;
        spare = {spare.bytes - slots[i].bytes, spare.columns - slots[i].columns};
        ring.set("depth", depth);
      }
    }
  }
}

// By how many bytes the staging of stores is to shrink. A ring of wgmma's operands gains up to a tenth from its fourth
// slot, and less from its fifth. Stores lose next to nothing by leaving in smaller boxes, unless each step has some.
std::int64_t bytes_from_staging(const Kernel& kernel, const Kernel& trial, const std::vector<Room>& slots,
                                std::int64_t spare) {
  std::int64_t half = 0;
  std::unordered_set<const Op*> stagings;
  for (const Op* store : all_ops(*trial.body, Opcode::TmaStore)) {
    const Op* buffer = store->operands[1]->op->operands[0]->op;
    half += stagings.insert(buffer).second ? buffer->attributes.integer("slot_bytes") : 0;
  }
  if (all_ops(*trial.body, Opcode::Wgmma).empty() || stores_in_each_step(kernel)) return 0;
  if (spare < 0) return spare + half >= 0 ? half : 0;
  const std::vector<Op*> rings = innermost_rings(kernel);
  if (rings.size() != 1 || slots.empty()) return 0;
  const std::vector<Op*> channels = all_ops(*kernel.body, Opcode::Channel);
  const std::int64_t slot = slots[std::ranges::find(channels, rings[0]) - channels.begin()].bytes;
  const std::int64_t depth = rings[0]->attributes.integer("depth") + (spare / slot);
  return depth < cost::kAmpleSlots && (spare % slot) + half >= slot ? half : 0;
}

// Products in flight need registers that the count misses, so several warp groups of them keep all that they can get.
bool needs_no_trade(const Kernel& trial, const Schedule& schedule) {
  return schedule.warps == kWarpsPerGroup || all_ops(*trial.body, Opcode::Wgmma).empty();
}

// Whether each thread gets the registers that it needs, if roles of one thread keep only one warp.
bool has_lean_registers(const Kernel& trial, int blocks) {
  std::int64_t warps = 0;
  std::int64_t needed = 0;
  for (const Op* role : all_ops(*trial.body, Opcode::Role)) {
    warps += role->attributes.has("single_thread") ? 1 : role->attributes.integer("warps");
    needed = std::max(needed, registers_needed(*role).registers);
  }
  return needed <= entry_registers(static_cast<int>(warps), blocks);
}

bool has_lone_producer(const Kernel& trial) {
  const std::vector<Op*> roles = all_ops(*trial.body, Opcode::Role);
  return roles.size() == 2 && roles.back()->attributes.has("single_thread");
}

}  // namespace

std::vector<Op*> innermost_rings(const Kernel& scheduled) {
  std::vector<Op*> rings;
  for (const Op* put : innermost_puts(scheduled)) {
    if (std::ranges::count(rings, put->operands[0]->op) == 0) rings.push_back(put->operands[0]->op);
  }
  return rings;
}

bool stores_in_each_step(const Kernel& scheduled) {
  const auto writes_tile = [](const Op& op) {
    return Access::matches(op) && op.has(kWrites) && Access(op).tile().rank() > 0;
  };
  return std::ranges::any_of(all_ops(*scheduled.body), [&](const Op* loop) {
    const auto is_inner_loop = [&](const Op& op) { return &op != loop && Loop::matches(op); };
    return Loop::matches(*loop) && !contains(*loop, is_inner_loop) && contains(*loop, writes_tile);
  });
}

bool has_rings_in_several_loops(const Kernel& scheduled) {
  const std::vector<Op*> puts = innermost_puts(scheduled);
  return std::ranges::any_of(puts, [&](const Op* put) { return loop_ahead(*put) != loop_ahead(*puts[0]); });
}

void deal_shared_memory(Kernel& kernel, const Kernel& trial, const Schedule& schedule, const Target& target) {
  const auto spare = [&](int blocks) {
    const std::int64_t columns = kTensorColumns / std::bit_ceil(static_cast<unsigned>(blocks));
    return Room{target.shared_bytes_each(blocks) - trial.attributes.integer("shared_bytes"),
                columns - trial.attributes.integer("used_columns")};
  };
  std::vector<Room> slots;
  std::int64_t bytes = 0;
  for (const Op* ring : schedule.specialize ? ring_buffers(trial) : std::vector<Op*>{})
    bytes += slots.emplace_back(Room{bytes_for_slot(*ring), ring->attributes.integer("columns")}).bytes;
  const bool prefills = has_role(kernel, kPrefillerName);
  const bool has_third_role = schedule.specialize && all_ops(*kernel.body, Opcode::Role).size() > (prefills ? 3U : 2U);
  int blocks = has_third_role ? 1 : schedule.blocks_per_sm;
  while (!schedule.fills_sm && blocks > 1 && spare(blocks).bytes < bytes) --blocks;
  while (schedule.fills_sm && blocks > 1 && (spare(blocks).bytes < 0 || !has_lean_registers(trial, blocks))) --blocks;
  const bool is_crowded = schedule.crowds_sm && has_lone_producer(trial) && spare(blocks + 1).bytes >= bytes;
  if (is_crowded) ++blocks;
  while (spare(blocks).columns < 0) --blocks;
  kernel.attributes.set("blocks_per_sm", blocks);
  // Blocks that share an SM trade no registers, so two producers would take most of them.
  const bool is_lean = blocks > 1 || (schedule.is_lean && needs_no_trade(trial, schedule));
  kernel.attributes.set_flag("lean_producers", (prefills || schedule.fills_sm || is_crowded) && is_lean);
  Room room = spare(blocks);
  const std::int64_t gained = bytes_from_staging(kernel, trial, slots, room.bytes);
  kernel.attributes.set_flag("half_staging", gained > 0);
  room.bytes += gained;
  if (schedule.specialize) deepen_rings(kernel, schedule, slots, room);
}

}  // namespace hocket
