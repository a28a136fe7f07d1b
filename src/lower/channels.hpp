// Channels as rings of shared memory, with two barriers for each slot.
//
// `full` completes a phase when the slot has been filled, and `empty` when every reading warp has returned it. Each
// side keeps its own cursor, whose lap says which phase to wait for. The writer waits for the lap before its own, which
// a fresh barrier has already completed.
//
// A tile gets into a slot by the best of three ways that its load allows: TMA, whose bytes the barrier counts;
// cp.async, where each thread arrives once its copies have landed; or through registers, where each warp arrives.
// A sum may instead be made in its slot, which then lies in tensor memory: see multiplier.hpp.
#pragma once

#include "lower/context.hpp"

namespace hocket {

struct Ring {
  enum class Way : std::uint8_t { Tma, Async, Registers };
  enum class InPair : std::uint8_t { No, Counted, Forwarded, Sums };  // the three of pairs.hpp
  struct Entry {
    SharedLayout layout;
    std::int64_t offset;
    int halved_axis = -1;  // along which each block of a pair has half of the tile
  };

  [[nodiscard]] bool is_filled_by(Way way) const { return (ways & (1U << static_cast<unsigned>(way))) != 0; }
  void add(Way way) { ways |= 1U << static_cast<unsigned>(way); }

  const Op* writer = nullptr;  // the role
  Value* buffer = nullptr;
  Value* full = nullptr;
  Value* empty = nullptr;
  std::vector<Entry> entries;
  std::unordered_map<const Op*, std::vector<Way>> puts;
  unsigned ways = 0;  // of all puts together: each put makes every sort of arrival, so that the count is fixed
  // wgmma sees what threads wrote only after a proxy fence. That is the readers' to make if the writer never sees its
  // data land, as with cp.async, or has products of its own to get on with.
  bool readers_fence = false;
  std::int64_t blocks = 1;                  // of a cluster, whose rings turn as one: see clusters.hpp
  std::unordered_set<const Op*> multicast;  // the loads that they make together
  const Op* product = nullptr;              // if the slots are sums in tensor memory, one that makes them
  Value* cells = nullptr;                   // and that ring
  InPair in_pair = InPair::No;
  Value* forwarded = nullptr;  // by which the follower forwards its slots
};

using Rings = std::unordered_map<const Value*, Ring>;  // by channel

// Lays out and declares the ring of every channel.
Rings plan_rings(KernelContext& kernel);

// Which proxy reads a ring is known only once every role is lowered. Removes the fences that then turn out to be idle.
void remove_idle_fences(KernelContext& kernel);

// Whether one thread can be the whole role, as it can if that only works out scalars and starts TMA loads.
bool needs_one_thread(const Rings& rings, Region& role);

// One role's ends of its channels.
class ChannelEnds {
 public:
  ChannelEnds(RoleContext& role, Region& body, const Rings& rings, bool one_thread);

  void put(const Op& op);
  void get(const Op& op);
  void skip(const Op& op);
  void consumed(const Op& op);
  void drain();  // before the role ends

  // Waits for the slot of the next put, so that products can fill it; and gives that slot.
  void reserve_sum(const Value* channel);
  Value* reserved_sum(const Value* channel);

 private:
  struct Ends {
    Value* put = nullptr;
    Value* get = nullptr;
    Value* consumed = nullptr;
  };

  void fence_if(const Ring& ring, bool read_by_wgmma);  // or if not, read by threads
  void await_empty(const Ring& ring, Value* cursor);
  void await_full(const Ring& ring, Value* cursor);
  void forward(const Ring& ring, Value* cursor);
  void commit(const Ring& ring, Value* barrier);
  void put_sum(const Ring& ring, Value* cursor, const Value* sum);
  void get_sum(const Ring& ring, Value* cursor, const Value* sum);

  RoleContext& role_;
  const Rings& rings_;
  bool one_thread_;
  bool copies_async_ = false;
  std::unordered_map<const Value*, Ends> ends_;
  Values multicast_;  // the channels into which this role multicasts
};

}  // namespace hocket
