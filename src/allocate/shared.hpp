// Where things lie in a block's shared memory.
#pragma once

#include "ir/kernel.hpp"
#include "target/target.hpp"

namespace hocket {

inline std::int64_t kib(std::int64_t bytes) { return (bytes + 1023) / 1024; }

// Gives each buffer and ring of barriers its offset, and the kernel its `shared_bytes`, whether or not they fit.
void place_buffers(Kernel& machine);

// The buffers of the channels, in their order.
std::vector<Op*> ring_buffers(const Kernel& machine);

// What one more slot of such a buffer takes, with its barriers.
std::int64_t bytes_for_slot(const Op& ring);

// A block that finds too few columns of tensor memory waits for them on its SM, and two clusters could so wait for each
// other. Asks for so much shared memory that no such block fits there.
void keep_out_waiting_blocks(Kernel& machine, const Target& target);

// Throws the error for a kernel that needs more shared memory than there is, with a depth that would fit.
[[noreturn]] void refuse_for_shared_memory(const Kernel& machine, const Target& target);

}  // namespace hocket
