#include "allocate/shared.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "ir/rewrite.hpp"
#include "target/tensor_memory.hpp"

namespace hocket {
namespace {

std::int64_t bytes_of(const Op* buffer) {
  return buffer->attributes.integer("slots") * buffer->attributes.integer("slot_bytes");
}

std::int64_t alignment_of(const Op* ring) { return ring->attributes.integer("alignment", kBarrierBytes); }

}  // namespace

void place_buffers(Kernel& machine) {
  std::vector<Op*> rings = all_ops(*machine.body);
  std::erase_if(rings, [](const Op* op) { return !op->is(Opcode::Buffer) && !op->is(Opcode::Barriers); });
  std::ranges::stable_sort(rings, std::greater{}, alignment_of);
  std::int64_t bytes = 0;
  for (Op* ring : rings) {
    bytes = (bytes + alignment_of(ring) - 1) / alignment_of(ring) * alignment_of(ring);
    ring->attributes.set("offset", bytes);
    bytes += ring->attributes.integer("slots") * ring->attributes.integer("slot_bytes", kBarrierBytes);
  }
  machine.attributes.set("shared_bytes", bytes);
}

std::vector<Op*> ring_buffers(const Kernel& machine) {
  std::vector<Op*> buffers = all_ops(*machine.body);
  std::erase_if(buffers, [](const Op* buffer) { return !buffer->attributes.has("channel"); });
  return buffers;
}

std::int64_t bytes_for_slot(const Op& ring) {
  constexpr std::int64_t kRoomForFlag = 128;  // beside a slot of tensor memory
  return ring.attributes.integer("slot_bytes", kRoomForFlag) + (2 * kBarrierBytes);
}

void keep_out_waiting_blocks(Kernel& machine, const Target& target) {
  if (!machine.attributes.has("tensor_columns")) return;
  const auto blocks = static_cast<int>(kTensorColumns / machine.attributes.integer("tensor_columns"));
  const std::int64_t least = target.shared_bytes_each(blocks + 1) + 1;
  machine.attributes.set("shared_bytes", std::max(machine.attributes.integer("shared_bytes"), least));
}

void refuse_for_shared_memory(const Kernel& machine, const Target& target) {
  const std::vector<Op*> buffers = all_ops(*machine.body, Opcode::Buffer);
  const Op* largest = std::ranges::max(buffers, {}, bytes_of);
  const std::int64_t needed = machine.attributes.integer("shared_bytes");
  std::string help = "use smaller tiles";
  if (largest->attributes.has("channel")) {
    const std::int64_t slots = largest->attributes.integer("slots");
    const std::int64_t each = bytes_for_slot(*largest);
    const std::int64_t excess = (needed - target.shared_bytes + each - 1) / each;
    if (excess < slots)
      help = fmt::format("a depth of {} fits, in {} KiB", slots - excess, kib(needed - (excess * each)));
    help = fmt::format("each of this channel's {} slots takes {} KiB, and all else {} KiB; {}", slots,
                       kib(bytes_of(largest) / slots), kib(needed - (slots * each)), help);
  }
  throw Error(ErrorKind::SharedMemory, largest->location,
              fmt::format("this needs {} KiB of shared memory, but a block on {} can have {} KiB", kib(needed),
                          target.name, target.shared_bytes / 1024),
              help);
}

}  // namespace hocket
