// The instructions on mbarriers, named barriers and the cluster's barrier.
#include <utility>

#include "emulate/barriers.hpp"
#include "emulate/instructions/collective.hpp"
#include "emulate/instructions/ordering.hpp"

namespace hocket::emulate {
namespace {

uint32_t word(Warp& warp, Row row, int lane) { return static_cast<uint32_t>(warp[row][lane]); }

// ---- mbarriers

// The state that an arrival returns is the number of its phase.
Action arrive(Decoder& d, Space space) {
  const Ordering ordering = take_ordering(d, Ordering::Release);
  const bool expects = d.take("expect_tx");
  d.take("noComplete");
  const Row state = d.result();
  const Address address = d.address(space);
  const Row operand = d.peek() != nullptr ? d.source() : d.constant(1);
  return [=](Warp& warp) {
    for (const int lane : warp.active) {
      const MbarrierUse barrier(warp, generic_address(warp, address, lane));
      const int64_t amount = word(warp, operand, lane);
      warp[state][lane] = barrier.state().phase;
      barrier.require_last_phase_seen(warp.clock);
      barrier.release(released_by(warp, ordering));
      barrier.expect(expects ? -1 : -amount, expects ? amount : 0);
    }
    warp.tick();
  };
}

Action change_bytes(Decoder& d, Space space, int64_t sign) {
  take_ordering(d, Ordering::Relaxed);
  const Address address = d.address(space);
  return [=, bytes = d.source()](Warp& warp) {
    for (const int lane : warp.active) {
      MbarrierUse(warp, generic_address(warp, address, lane)).expect(0, sign * word(warp, bytes, lane));
    }
    warp.tick();
  };
}

// Passes if the barrier's current phase differs in parity from the operand, be that a parity or a state.
Action wait(Decoder& d, Space space) {
  const Ordering ordering = take_ordering(d, Ordering::Acquire);
  d.take("parity");
  const Row result = d.result();
  const Address address = d.address(space);
  const Row phase = d.source();
  if (d.peek() != nullptr) d.source();  // a time limit
  return [=](Warp& warp) {
    Lanes passed;
    std::optional<MbarrierUse> barrier;
    uint64_t opened = 0;
    for (const int lane : warp.active) {
      const uint64_t generic = generic_address(warp, address, lane);
      const bool is_new = !barrier || generic != opened;
      if (is_new) barrier.emplace(warp, opened = generic, MbarrierUse::Purpose::Wait);
      if ((barrier->state().phase ^ word(warp, phase, lane)) % 2 == 0) continue;
      if (is_new || passed.empty()) acquire(warp, ordering, barrier->state().released);
      passed |= Lanes::only(lane);
    }
    const bool gives_up = std::exchange(warp.times_out, false);
    if (barrier && passed.empty() && !gives_up) return warp.stall({Wait::Kind::Mbarrier, barrier->place().offset});
    warp.set_predicate(result, passed);
  };
}

Action mbarrier(Decoder& d) {
  const Space space = d.space();
  d.type();
  if (d.take("arrive")) return arrive(d, space);
  if (d.take_any({"try_wait", "test_wait"})) return wait(d, space);
  if (d.take("expect_tx")) return change_bytes(d, space, 1);
  if (d.take("complete_tx")) return change_bytes(d, space, -1);
  const bool initializes = d.choose({"init", "inval"}) == 0;
  const Address address = d.address(space);
  if (!initializes) {
    return [=](Warp& warp) {
      for (const int lane : warp.active) MbarrierUse(warp, generic_address(warp, address, lane)).invalidate();
    };
  }
  return [=, count = d.source()](Warp& warp) {
    for (const int lane : warp.active) {
      MbarrierUse::initialize(warp, generic_address(warp, address, lane), word(warp, count, lane));
    }
  };
}

// ---- The cluster's barrier

Action cluster_barrier(Decoder& d) {
  if (d.choose({"arrive", "wait"}) == 0) {
    return [ordering = take_ordering(d, Ordering::Release)](Warp& warp) {
      if (warp.gather()) arrive_at_cluster_barrier(warp, released_by(warp, ordering));
    };
  }
  d.take("acquire");
  return [](Warp& warp) {
    if (!warp.gather()) return;
    if (warp.cluster_barrier_phase.value_or(warp.cluster.barrier_phase) == warp.cluster.barrier_phase) {
      return warp.stall({Wait::Kind::ClusterBarrier});
    }
    warp.cluster_barrier_phase.reset();
    warp.clock.join(warp.cluster.barrier_released);
  };
}

// ---- Named barriers

class NamedBarrierInstruction {
 public:
  explicit NamedBarrierInstruction(Decoder& d) {
    const size_t form = d.choose({"sync", "arrive", "red"});
    waits_ = form != 1;
    if (form == 2) {
      vote_ = static_cast<Vote>(d.choose({"popc", "and", "or"}));
      d.type();
      result_ = d.result();
    }
    id_ = d.source();
    if (d.operands_left() > (vote_ ? 1 : 0)) threads_ = d.source();
    if (vote_) condition_ = d.condition();
    // All predicates hold if none of their negations does.
    if (vote_ == Vote::All) condition_.negated = !condition_.negated;
  }

  void operator()(Warp& warp) const {
    if (!warp.gather()) return;
    const int lane = warp.active.lowest();
    const uint32_t id = word(warp, id_, lane);
    if (!warp.at_named_barrier) {
      warp.at_named_barrier = waits_;
      arrive_at_named_barrier(warp, id, threads_ ? std::optional(word(warp, *threads_, lane)) : std::nullopt,
                              vote_ ? std::popcount(warp.where(condition_, warp.active).bits) : 0, waits_);
    }
    if (!waits_) return;
    if (!warp.barrier_result) return warp.stall({Wait::Kind::NamedBarrier, id});
    const uint32_t count = *warp.barrier_result;
    warp.barrier_result.reset();
    warp.at_named_barrier = false;
    if (!vote_) return;
    for (const int voter : warp.active) {
      warp[result_][voter] = vote_ == Vote::Count ? count : (count == 0) == (vote_ == Vote::All);
    }
  }

 private:
  enum class Vote : uint8_t { Count, All, Any };

  bool waits_ = true;
  std::optional<Vote> vote_;
  Row result_ = 0;
  Row id_ = 0;
  std::optional<Row> threads_;
  Condition condition_;
};

Action barrier(Decoder& d) {
  d.ignore({"cta", "aligned"});
  if (d.take("cluster")) return cluster_barrier(d);
  if (!d.take("warp")) return NamedBarrierInstruction(d);
  d.choose({"sync"});
  return [mask = d.source()](Warp& warp) { gather_members(warp, mask); };
}

}  // namespace

const Opcodes& barrier_opcodes() {
  static const Opcodes kOpcodes = {{"mbarrier", mbarrier}, {"bar", barrier}, {"barrier", barrier}};
  return kOpcodes;
}

}  // namespace hocket::emulate
