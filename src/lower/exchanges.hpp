// How the ranks of a divided block pass tiles to each other, through distributed shared memory.
//
// Each exchange has an *inbox* in every rank, with a `full` barrier. Threads send their registers by st.async, whose
// bytes that barrier counts, so nobody fences and no warps meet. A rank reads only its own inbox, and cannot end before
// that is full. An exchange that repeats also has an `empty` barrier, at which every warp of the cluster arrives once
// it has read.
//
// Nothing may be sent until every rank has initialized its barriers. A kernel with no channels only signals that at its
// start, and waits for the others just before its first exchange, when its loads are under way.
#pragma once

#include <functional>
#include <unordered_map>

#include "lower/context.hpp"

namespace hocket {

// Those of one role.
class Exchanges {
 public:
  explicit Exchanges(RoleContext& role) : role_(role), thread_(role.thread) {}

  // Joins the ranks' tiles along an axis, of which only warps may hold different positions. Each warp gets all of it.
  void all_gather(Values& tiles, Layout& layout, int axis, std::int64_t ranks);
  Value* reduce_scatter(const Op& op);
  Values all_to_all(const Op& op);  // those that follow it directly send at once, so that they all wait together
  void drain();                     // before the role ends

 private:
  struct Inbox {
    std::int64_t ranks;
    Value* slot;
    Value* full;
    Value* empty;  // null if it is used once
    Value* cursor;
  };

  // The parts of one tile, once they have been sent.
  struct Delivery {
    Inbox inbox;
    std::function<Value*(std::int64_t rank)> receive;  // what that rank has for this one
  };

  Delivery send_parts(const Op& op);
  Inbox open(std::int64_t size, std::int64_t bytes, std::int64_t ranks);  // `bytes` of its `size` are to come
  void send(const Inbox& inbox, Value* rank, Value* offsets, Value* registers, std::int64_t count, std::int64_t width);
  void await_full(const Inbox& inbox);
  void await_empty(const Inbox& inbox);
  void close(const Inbox& inbox);
  Value* own_rank(std::int64_t ranks);

  RoleContext& role_;
  Thread& thread_;
  std::vector<Inbox> inboxes_;
  std::unordered_map<const Op*, Delivery> sent_;
};

}  // namespace hocket
