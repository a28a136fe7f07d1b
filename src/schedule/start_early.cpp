#include <algorithm>

#include "ir/rewrite.hpp"
#include "schedule/schedule.hpp"

namespace hocket {

void start_early(Kernel& kernel) {
  const auto orders_grids = [](const Op* op) {
    return op->is(Opcode::AwaitPreviousGrid) || op->is(Opcode::LaunchNextGrid);
  };
  if (!kernel.attributes.has("may_start_early") || std::ranges::any_of(all_ops(*kernel.body), orders_grids)) return;
  // Loads after the wait cannot be read-only ones, and a loop of threads' own loads then needs more registers.
  const auto loops = [](const Op* op) { return Loop::matches(*op); };
  if (all_mmas(*kernel.body).empty() && std::ranges::any_of(all_ops(*kernel.body), loops)) return;
  Inserter::at_start(*kernel.body, kernel.location).op(Opcode::AwaitPreviousGrid);
  kernel.attributes.set_flag("starts_early");
}

}  // namespace hocket
