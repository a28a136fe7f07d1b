#include "emulate/tensor_order.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "emulate/machine.hpp"

namespace hocket::emulate {
namespace {

constexpr Agent kAgentsOfQueue = 3;

Agent ended_in(Agent queue) { return queue + 1; }
Agent issued_in(Agent queue) { return queue + 2; }

bool is_pipelined(const TensorAccess& earlier, const TensorAccess& later) {
  return later.op == TensorOp::Product &&
         (earlier.op == TensorOp::Copy || (earlier.op == TensorOp::Product && earlier.chain == later.chain));
}

std::string_view what_ends(TensorOp op) {
  switch (op) {
    case TensorOp::Load: return "tcgen05.wait::ld";
    case TensorOp::Store: return "tcgen05.wait::st";
    default: return "wait for a tcgen05.commit of that thread";
  }
}

}  // namespace

TensorOrder::Queue& TensorOrder::queue_for(TensorOp op, int lane) {
  Queue& queue = op == TensorOp::Load ? loads_ : op == TensorOp::Store ? stores_ : pipelines_[lane];
  if (!queue.agent) {
    Cluster& cluster = warp_.cluster;
    queue.agent = cluster.tensor_queues.emplace_back(cluster.agents);
    cluster.agents += kAgentsOfQueue;
  }
  return queue;
}

TensorAccess TensorOrder::issue(TensorOp op, int lane, uint64_t chain) {
  Queue& queue = queue_for(op, lane);
  view_.learn(issued_in(*queue.agent), ++queue.issued);
  return {op, op != TensorOp::Load, *queue.agent, warp_.agent, queue.issued, warp_.pc, chain};
}

void TensorOrder::wait(TensorOp op) {
  const Queue& queue = queue_for(op, 0);
  warp_.clock.learn(*queue.agent, queue.issued);
  view_.learn(ended_in(*queue.agent), queue.issued);
}

// The two fences also work through relaxed operations.
void TensorOrder::fence_before() {
  warp_.clock.join(view_);
  warp_.fenced.join(view_);
}

void TensorOrder::fence_after() {
  for (const Agent queue : warp_.cluster.tensor_queues) {
    for (const Agent agent : {ended_in(queue), issued_in(queue)})
      view_.learn(agent, std::max(warp_.clock.seen(agent), warp_.observed.seen(agent)));
  }
}

Clock TensorOrder::released_by(const TensorAccess& commit) const {
  Clock clock = warp_.clock;
  clock.join(view_);
  clock.learn(commit.queue, commit.time);
  clock.learn(ended_in(commit.queue), commit.time);
  return clock;
}

bool TensorOrder::may_follow(const TensorAccess& earlier, const TensorAccess& later) const {
  if (!earlier.writes && !later.writes) return true;
  if (warp_.machine.launch.follows_custom && later.op == TensorOp::Copy && earlier.queue == later.queue) return true;
  return earlier.time <= view_.seen(is_pipelined(earlier, later) ? issued_in(earlier.queue) : ended_in(earlier.queue));
}

bool TensorOrder::has_ended(const TensorAccess& access) const {
  return access.time <= std::max(warp_.clock.seen(access.queue), view_.seen(ended_in(access.queue)));
}

void TensorOrder::fail_after(const TensorAccess& earlier, std::string_view predicate) const {
  const std::string other =
      fmt::format("the {} by {} in {}", earlier.writes ? "write" : "read", warp_.machine.describe(earlier.instruction),
                  warp_.cluster.warp(earlier.warp).describe());
  const Agent ended = ended_in(earlier.queue);
  if (earlier.time <= std::max(warp_.clock.seen(ended), warp_.observed.seen(ended))) {
    warp_.fail(FaultKind::MissingFence,
               fmt::format("{}, with no tcgen05.fence::after_thread_sync since it learnt of {}", predicate, other));
  }
  if (has_ended(earlier)) {
    warp_.fail(FaultKind::MissingFence,
               fmt::format("{}, but no tcgen05.fence::before_thread_sync follows the wait for {}", predicate, other));
  }
  warp_.fail(FaultKind::Race, fmt::format("{}, and races with {}: no {} is ordered between them", predicate, other,
                                          what_ends(earlier.op)));
}

}  // namespace hocket::emulate
