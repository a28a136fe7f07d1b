// Which loads the blocks of a cluster make together.
//
// Each block fetches its part of such a tile, and TMA writes that part into the same slot of every block, counting its
// bytes on the `full` barrier of each. The blocks' rings therefore turn as one: a slot is free only when the readers of
// all blocks have returned it, so each reader arrives at every block's `empty` barrier. And since those arrivals need
// a block to arrive at, a writer waits for the last of them before it ends.
#pragma once

#include "lower/channels.hpp"

namespace hocket {

// How many blocks the block loop or the kernel's `ranks` would have side by side, and along which axis.
std::pair<std::int64_t, std::int64_t> cluster_asked_for(const KernelContext& kernel);

// Chooses the ring's multicast loads, if the block loop asks for clusters or the kernel has `ranks`, and gives the
// machine kernel its `cluster` if there are any. Every put needs one: it is all that tells a block that its peer's ring
// has come as far.
void plan_multicast(KernelContext& kernel, const Op& channel, Ring& ring);

}  // namespace hocket
