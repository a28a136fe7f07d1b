// The values that depend on nothing but which thread works them out: who acts, and on which bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

#include "ir/kernel.hpp"

namespace hocket::checker {

using Lanes = std::uint32_t;  // a bit for each
inline constexpr Lanes kEveryLane = ~Lanes{0};
inline constexpr Lanes kLeader = 1;  // lane 0, which is also the one that `elect` picks

// Disjoint ranges of bytes [begin, end), in order.
struct Footprint {
  [[nodiscard]] bool meets(const Footprint& other) const;
  auto operator<=>(const Footprint&) const = default;

  std::vector<std::pair<std::int64_t, std::int64_t>> ranges;
};

// An integer for each warp, lane and element. An axis along which nothing changes has extent 1.
struct PerThread {
  [[nodiscard]] std::int64_t at(int warp, int lane, std::int64_t element = 0) const {
    const int thread = ((warps == 1 ? 0 : warp) * lanes) + (lanes == 1 ? 0 : lane);
    return numbers[(thread * elements) + (elements == 1 ? 0 : element)];
  }
  [[nodiscard]] Lanes nonzero_lanes(int warp) const;

  // What these lanes touch, if each element is the offset of `bytes` bytes.
  [[nodiscard]] Footprint footprint(int warp, Lanes acting, std::int64_t bytes) const;

  int warps = 1;
  int lanes = 1;
  std::int64_t elements = 1;
  Ints numbers;
};

class Threads {
 public:
  Threads(int blocks, int block_warps) : blocks_(blocks), block_warps_(block_warps) {}

  // Null if the value depends on anything else.
  const PerThread* evaluate(const Value* value);

 private:
  std::optional<PerThread> derive(const Op& op);

  int blocks_;
  int block_warps_;
  std::unordered_map<const Value*, std::optional<PerThread>> known_;
};

}  // namespace hocket::checker
