#include <algorithm>
#include <array>

#include "analysis/dependence.hpp"
#include "analysis/neighbours.hpp"
#include "analysis/pairs.hpp"
#include "ir/access.hpp"
#include "schedule/schedule.hpp"
#include "schedule/stand_in.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kSupposedTrips = 16;

// About how many bytes of a block's loads its neighbour along the axis makes too. None if the two may take different
// steps, or if no load follows the axis: the grid is then likely to be one block thick.
std::int64_t shared_along(Kernel& kernel, std::int64_t axis, const Memory& memory) {
  std::int64_t bytes = 0;
  bool moves = false;
  for (Op* load : all_ops(*kernel.body, Opcode::LoadAsync)) {
    if (!neighbours_agree(controls_of(*load), axis, memory)) return 0;
    std::int64_t own = load->result()->type.bytes();
    for (const Op* outer = load; outer != nullptr; outer = outer->parent->parent)
      own *= Loop::matches(*outer) ? kSupposedTrips : 1;
    const bool is_shared = neighbours_agree({load->result()}, axis, memory);
    bytes += is_shared ? own : 0;
    moves |= !is_shared;
  }
  return moves ? bytes : 0;
}

// The first along which neighbours share loads and can make their products together, or -1.
std::int64_t axis_for_pair(Kernel& kernel, const std::array<std::int64_t, 3>& shared_bytes, const Memory& memory) {
  for (const Op* role : all_ops(*kernel.body, Opcode::Role)) {
    for (int axis = 0; axis < 3 && role->attributes.text("name") == kMultiplierName; ++axis) {
      if (shared_bytes[axis] > 0 && pairing_of(kernel, *role, axis, memory).obstacle.empty()) return axis;
    }
  }
  return -1;
}

// Past the end of the grid, a role that only hands tiles on repeats the last block, and a consumer returns them unread.
void idle_past_the_end(Op& blocks, std::int64_t axis) {
  Region& body = blocks.body();
  Value* place = body.arguments[axis];
  Uses uses(body);
  Value* extent = Inserter::before(blocks).value(Opcode::NumBlocks, {}, place->type, {{"axis", axis}});
  Inserter at = Inserter::at_start(body, blocks.location);
  if (contains(blocks, puts_items)) {
    uses.replace(place, at.apply(Opcode::Min, {place, at.apply(Opcode::Sub, extent, 1)}));
  } else {
    add_stand_in(at.apply(Opcode::Lt, {place, extent}),
                 [](const Op& op) { return !op.operands.empty() && op.operands[0]->type.kind == Kind::Channel; });
  }
}

}  // namespace

void add_clusters(Kernel& kernel, const Schedule& schedule) {
  const Memory memory(kernel);
  std::array<std::int64_t, 3> bytes{};
  for (int axis = 0; axis < 3; ++axis) bytes[axis] = shared_along(kernel, axis, memory);
  std::int64_t axis = schedule.pair ? axis_for_pair(kernel, bytes, memory) : -1;
  if (axis < 0 && schedule.cluster > 1) axis = std::ranges::max_element(bytes) - bytes.begin();
  if (axis < 0 || bytes[axis] == 0) return;
  for (Op* blocks : all_ops(*kernel.body, Opcode::Blocks)) {
    blocks->attributes.set("cluster", 2);
    blocks->attributes.set("cluster_axis", axis);
    idle_past_the_end(*blocks, axis);
  }
}

}  // namespace hocket
