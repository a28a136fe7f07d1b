// Makes a kernel record where each warp group spends its time.
//
// A probe costs about ten instructions, so they are few: one after each wait, and one where a role turns from one kind
// of work to another. Scalar bookkeeping gets no span of its own, and a loop that never waits is left whole. Probes
// touch neither shared memory nor barriers, so what the checker has proved still holds.
//
// Needs:  machine IR that is ready to emit, whose last parameter is a pointer to u64 that nothing uses.
// Leaves: a kernel that writes there as the returned plan says.
#pragma once

#include "ir/kernel.hpp"
#include "profile/probe_plan.hpp"

namespace hocket {

ProbePlan add_probes(Kernel& machine, std::int64_t events);

}  // namespace hocket
