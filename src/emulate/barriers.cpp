#include "emulate/barriers.hpp"

#include <fmt/format.h>

#include <cstring>

namespace hocket::emulate {
namespace {

constexpr uint32_t kMbarrierSize = 8;
constexpr int64_t kLargestCount = (1 << 20) - 1;
// A live mbarrier's bytes. Its state is kept apart; these show whether something has overwritten it.
constexpr uint64_t kLiveMbarrier = 0x7fff'ba55'7fff'ba55;

void try_to_complete(Block& block, NamedBarrier& barrier) {
  if (barrier.arrived == 0 || barrier.arrived < barrier.threads.value_or(block.live_warps * kLanes)) return;
  for (Warp* warp : barrier.waiting) {
    warp->clock.join(barrier.clock);
    warp->barrier_result = barrier.true_predicates;
    warp->wake();
  }
  barrier = {};
}

void try_to_complete(Cluster& cluster) {
  for (const Block& block : cluster.blocks) {
    for (const Warp& warp : block.warps) {
      if (!warp.has_exited() && warp.cluster_barrier_phase != cluster.barrier_phase) return;
    }
  }
  ++cluster.barrier_phase;
  cluster.barrier_released = cluster.barrier_arrived;
  for (Block& block : cluster.blocks) block.wake();
}

}  // namespace

MbarrierUse::MbarrierUse(Warp& warp, uint64_t generic, Purpose purpose)
    : warp_(&warp), instruction_(warp.pc), place_(find_shared(warp, generic, kMbarrierSize, kMbarrierSize)) {
  const auto found = place_.block->mbarriers.find(place_.offset);
  if (found == place_.block->mbarriers.end() || std::memcmp(place_.data(), &kLiveMbarrier, kMbarrierSize) != 0) {
    fail("is not initialized, or has been overwritten");
  }
  if (purpose == Purpose::Wait && place_.block != &warp.block) fail("only that block can wait on");
  barrier_ = &found->second;
  Access access = warp.access({.writes = purpose != Purpose::Wait, .atomic = true});
  // The copy touches the barrier, not its issuer: nothing need be ordered after this check.
  if (purpose == Purpose::CountCopy) access.time = 0;
  record_access(place_, kMbarrierSize, access, warp.clock);
}

void MbarrierUse::initialize(Warp& warp, uint64_t generic, uint32_t count) {
  const SharedPlace place = find_shared(warp, generic, kMbarrierSize, kMbarrierSize);
  if (count == 0 || count > kLargestCount) {
    warp.fail(FaultKind::BarrierMisuse, fmt::format("has a count of {}, not of 1 to {}", count, kLargestCount));
  }
  record_access(place, kMbarrierSize, warp.access({.writes = true}), warp.clock);
  std::memcpy(place.data(), &kLiveMbarrier, kMbarrierSize);
  const auto [entry, is_new] = place.block->mbarriers.try_emplace(place.offset);
  Mbarrier& barrier = entry->second;
  barrier = {.agent = is_new ? warp.cluster.agents++ : barrier.agent,
             .completed = barrier.completed,
             .count = count,
             .missing_arrivals = count};
}

void MbarrierUse::invalidate() const {
  record_access(place_, kMbarrierSize, warp_->access({.writes = true}), warp_->clock);
  std::memcpy(place_.data(), &kPoison, kMbarrierSize);
}

void MbarrierUse::require_last_phase_seen(const Clock& clock) const {
  if (barrier_->phase == 0 || clock.seen(barrier_->agent) >= barrier_->completed) return;
  fail(fmt::format("may still be in phase {}: no wait orders that phase's end before this arrival",
                   barrier_->phase - 1));
}

void MbarrierUse::expect(int64_t arrivals, int64_t bytes) const {
  Mbarrier& barrier = *barrier_;
  ++warp_->machine.signals;
  barrier.missing_arrivals += arrivals;
  barrier.missing_bytes += bytes;
  if (barrier.missing_arrivals < 0) {
    fail(fmt::format("gets more than its {} arrivals in phase {}", barrier.count, barrier.phase));
  }
  if (std::abs(barrier.missing_bytes) > kLargestCount)
    fail(fmt::format("cannot count {} bytes", barrier.missing_bytes));
  if (barrier.missing_arrivals > 0 || barrier.missing_bytes != 0) return;
  ++barrier.phase;
  barrier.missing_arrivals = barrier.count;
  barrier.arrived.learn(barrier.agent, ++barrier.completed);
  barrier.released = barrier.arrived;
  place_.block->wake();
}

void MbarrierUse::count_copy(int64_t bytes, const Clock& clock) const {
  record_access(place_, kMbarrierSize, access_until_phase_ends({.writes = true, .atomic = true}), clock);
  // A copy publishes none of its issuer's accesses, but it does come after the phases that its issuer saw end.
  for (const Block& block : warp_->cluster.blocks) {
    for (const auto& [offset, other] : block.mbarriers) barrier_->arrived.learn(other.agent, clock.seen(other.agent));
  }
  expect(0, -bytes);
}

void MbarrierUse::arrive_as(const Access& access, const Clock& clock) const {
  if (!warp_->machine.launch.follows_custom) record_access(place_, kMbarrierSize, access, clock);
  require_last_phase_seen(clock);
  release(clock);
  expect(-1, 0);
}

Access MbarrierUse::access_until_phase_ends(AccessKind kind) const {
  return {kind, barrier_->agent, barrier_->completed + 1, instruction_, warp_->agent};
}

void MbarrierUse::fail(std::string_view problem) const {
  warp_->machine.fail(
      FaultKind::BarrierMisuse, *warp_, instruction_,
      fmt::format("uses the mbarrier at {:#x} of {}, which {}", place_.offset, place_.block->describe(), problem));
}

void arrive_at_named_barrier(Warp& warp, uint32_t id, std::optional<uint32_t> threads, uint32_t true_predicates,
                             bool waits) {
  Block& block = warp.block;
  const uint32_t all = warp.cluster.warps_per_block * kLanes;
  const uint32_t count = threads.value_or(all);
  if (id >= block.named_barriers.size() || count == 0 || count % kLanes != 0) {
    warp.fail(FaultKind::BarrierMisuse,
              fmt::format("names barrier {} and {} threads, but needs one below 16 and whole warps", id, count));
  }
  NamedBarrier& barrier = block.named_barriers[id];
  if (barrier.arrived > 0 && barrier.threads.value_or(all) != count) {
    warp.fail(FaultKind::BarrierMisuse, fmt::format("expects {} threads at barrier {}, where others expect {}", count,
                                                    id, barrier.threads.value_or(all)));
  }
  barrier.threads = threads;
  barrier.arrived += kLanes;
  barrier.true_predicates += true_predicates;
  barrier.clock.join(warp.clock);
  warp.tick();
  if (waits) barrier.waiting.push_back(&warp);
  try_to_complete(block, barrier);
}

void arrive_at_cluster_barrier(Warp& warp, const Clock& released) {
  if (warp.cluster_barrier_phase) warp.fail(FaultKind::BarrierMisuse, "arrives twice with no wait between");
  warp.cluster_barrier_phase = warp.cluster.barrier_phase;
  warp.cluster.barrier_arrived.join(released);
  warp.tick();
  try_to_complete(warp.cluster);
}

void leave_barriers(Warp& warp) {
  for (NamedBarrier& barrier : warp.block.named_barriers) try_to_complete(warp.block, barrier);
  try_to_complete(warp.cluster);
}

}  // namespace hocket::emulate
