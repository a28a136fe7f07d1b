// What the user has asked of the schedule: the fields of ct.Schedule, and cuTile's hints.
//
// Both arrive as attributes of the kernel, the fields with the prefix `schedule_`. hocket/schedule.def and a table in
// hints.cpp say which member of Schedule each of them sets.
#pragma once

#include "plan/plan.hpp"

namespace hocket {

// The chosen schedule, with each hint that is legal. Whether its registers fit is for the planner to find out. A kernel
// with roles takes only `blocks_per_sm`.
Schedule apply_hints(const Kernel& kernel, const Target& target, const Schedule& chosen, WarpHints warp_hints);

// Whether any hint bears on the size of a block, or on how blocks share the SMs.
bool has_hints_for_blocks(const Kernel& kernel);

// How many blocks the hints want on an SM, which is at least 1.
int hinted_blocks(const Kernel& kernel);

// Says of each hint whether the scheduled kernel follows it, and if not, why.
void explain_hints(const Plan& plan, const Outcome& outcome, Remarks& remarks);

// Whether resident blocks draw from a counter. Each must do so once for each block, so none may stand in for another.
bool draws_numbers(const Kernel& kernel, const Schedule& schedule);

}  // namespace hocket
