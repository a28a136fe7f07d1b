// Products that the two blocks of a cluster make together.
//
// Each block keeps its own left operand and its own sum, but loads only half the columns of the right operand. The
// multiplier of rank 0, the *leader*, issues all products, and each of its commits arrives in both blocks.
//
//   operands that come by TMA   Both blocks' bytes count on the leader's `full`
//   other operands              Each block fills its own. The *follower* waits for its `full`, and tells the leader
//   sums                        Each block empties its own. The follower waits for its `empty`, and tells the leader
//
// So the rings of the two turn as one. A writer of operands waits for its last slots, so that its block outlives the
// products that read them. The warps that free tensor memory meet first, since either may free that of both.
#pragma once

#include "lower/channels.hpp"

namespace hocket {

// Pairs the multiplier's products if the kernel asks for clusters of two, and nothing stands in the way. Then the
// machine kernel has its `cluster`, and the rings are marked.
void plan_pair(KernelContext& kernel, Rings& rings);

// Gives every tcgen05 op of such a kernel its `group`, and has the blocks meet around their tenure of tensor memory.
void join_pair(KernelContext& kernel);

Value* is_leader(Thread& thread);

}  // namespace hocket
