#include <algorithm>

#include "ir/rewrite.hpp"
#include "lower/lower.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kMostRegisters = 240;

std::int64_t alignment_of(const Op* ring) { return ring->attributes.integer("alignment", kBarrierBytes); }

bool multiplies(const Op& role) {
  return contains(role, [](const Op& op) { return op.is(Opcode::GroupMma) || op.is(Opcode::WarpMma); });
}

}  // namespace

void plan_shared(Kernel& machine) {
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

void trade_registers(Kernel& machine, const Target& target) {
  const std::vector<Op*> roles = all_ops(*machine.body, Opcode::Role);
  const auto warps = static_cast<int>(machine.attributes.integer("warps"));
  const int entry = entry_registers(warps);
  if (!target.hopper || entry > kMostRegisters || machine.attributes.integer("blocks_per_sm", 1) > 1) return;

  std::int64_t pool = std::int64_t{entry} * warps;
  std::int64_t computing_warps = 0;
  for (Op* role : roles) {
    Attributes& own = role->attributes;
    if (!own.has("registers") && multiplies(*role)) {
      computing_warps += own.integer("warps");
      continue;
    }
    const std::int64_t frugal = own.has("single_thread") ? (entry > 128 ? 40 : 32) : (entry > 128 ? 88 : 56);
    own.set("registers", own.integer("registers", frugal));
    pool -= own.integer("registers") * own.integer("warps");
  }
  if (computing_warps == warps) return;

  machine.attributes.set("entry_registers", entry);
  for (Op* role : roles) {
    if (!role->attributes.has("registers")) {
      role->attributes.set("registers", std::min(pool / computing_warps / 8 * 8, kMostRegisters));
    }
    const std::int64_t count = role->attributes.integer("registers");
    Op& change = Inserter::at_start(role->body(), role->location).op(Opcode::SetRegisters, {}, {}, {{"count", count}});
    change.attributes.set_flag("grow", count > entry);
  }
}

}  // namespace hocket
