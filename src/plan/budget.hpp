// The one budget for shared memory.
//
// Scratch and the slots without which a ring would deadlock come first. Then come two slots for each ring of an
// innermost loop, then the staging of stores, then depth. Staging is part of the lowering, so it is the planner that
// gives it up where a ring is left with one slot.
#pragma once

#include "schedule/schedule.hpp"

namespace hocket {

// The channels that are filled ahead in each step of a loop, with no such loop inside.
std::vector<Op*> innermost_rings(const Kernel& scheduled);

bool has_rings_in_several_loops(const Kernel& scheduled);

// Settles how many blocks share an SM, as the kernel's `blocks_per_sm`, and deals what each has left to its rings.
// Only the lowering knows what else needs room, so `trial` is the kernel lowered as it stands, with its buffers placed.
void deal_shared_memory(Kernel& kernel, const Kernel& trial, const Schedule& schedule, const Target& target);

// Then staging is as busy as any ring.
bool stores_in_each_step(const Kernel& scheduled);

}  // namespace hocket
