// Control flow that is decided as the kernel runs. C++'s own `if` and loops are decided as the kernel is compiled.
//
//   ct::Tile total = 0;
//   for (ct::Tile k : ct::range(n)) {
//     ct::if_(k % 2 == 0, [&] { total += k; });
//   }
//
// C++ goes through each body once, to record it. Every Tile or Future that the body assigns is carried, and must keep
// its dtype and shape.
#pragma once

#include <array>
#include <functional>
#include <utility>

#include "hocket/tile.hpp"

namespace hocket::v1 {

namespace detail {

// The one pass of C++ through the body of a loop.
class Pass {
 public:
  struct End {};

  explicit Pass(Handle loop) : loop_(loop) {}
  void operator++();
  bool operator==(End /*end*/) const { return has_ended_; }

 protected:
  [[nodiscard]] Tile counter(int axis) const;

 private:
  Handle loop_;
  bool has_ended_ = false;
};

}  // namespace detail

using Block = std::array<Tile, 3>;  // a place in the grid

// What `range` and `blocks` give, for a range-based `for`. No `break` or `return` may leave its body.
template <class Counter>
class [[nodiscard]] Loop {
 public:
  struct Iterator : detail::Pass {
    Counter operator*() const {
      if constexpr (std::same_as<Counter, Tile>) {
        return counter(0);
      } else if constexpr (std::same_as<Counter, Block>) {
        return {counter(0), counter(1), counter(2)};
      } else {
        return {counter(3), Block{counter(0), counter(1), counter(2)}};
      }
    }
  };

  explicit Loop(std::function<detail::Pass()> enter) : enter_(std::move(enter)) {}
  [[nodiscard]] Iterator begin() const { return {enter_()}; }
  [[nodiscard]] detail::Pass::End end() const { return {}; }

 private:
  std::function<detail::Pass()> enter_;
};

using Body = std::function<void()>;

struct RangeOptions {
  std::optional<int> unroll{};  // a hint: how many steps the generated loop takes in each turn
};

// The counter is an int32, and the step is positive.
Loop<Tile> range(TileLike stop, const RangeOptions& options = {});
Loop<Tile> range(TileLike start, TileLike stop, const RangeOptions& options = {});
Loop<Tile> range(TileLike start, TileLike stop, TileLike step, const RangeOptions& options = {});

// A condition is a scalar, which holds unless it is 0.
void if_(TileLike condition, const Body& then, const Body& otherwise = {});
void while_(const std::function<Tile()>& condition, const Body& body, Here = Here::current());

}  // namespace hocket::v1
