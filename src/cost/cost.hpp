// The one model of time. It sees no IR: the planner describes a kernel's work, and hocket.ops a launch's.
//
// A step of a block takes as long as the slowest of its products, its arithmetic, its loads, and the wait for a slot to
// be filled. Blocks run in waves. All the waves take at least as long as L2 needs to serve their loads, and device
// memory their footprint. Things that take about as long do not overlap perfectly.
#pragma once

#include <cstdint>
#include <vector>

#include "target/rates.hpp"

namespace hocket::cost {

// A ring with fewer may have half of the staging of stores, for one more.
inline constexpr int kAmpleSlots = 5;

inline constexpr int kLineBytes = 128;  // of the cache
inline constexpr int kTmaAlignment = 16;

struct Product {
  DType dtype;  // of the operands. A long sum of float32 is split, and a short one is made in float64.
  std::int64_t m, n, k;
  const ProductUnit* unit = nullptr;  // by default the best that takes the dtype
};

// A tile that moves between an SM and global memory.
struct Transfer {
  double rows;
  double row_bytes;            // that lie side by side
  int alignment = kLineBytes;  // rows start on multiples of so many bytes
  double live = 1;             // the share of it that lies within its array, in the mean over all blocks
  bool is_shared = false;      // the blocks of a pair load it once for both
};

// One step of a loop.
struct Step {
  std::vector<Product> products;
  std::vector<Transfer> loads;
  double instructions = 0;     // of plain arithmetic, counted for each element
  double transcendentals = 0;  // exponentials, reciprocals and the like
  double trips = 1;

  // Elements that take instructions besides.
  double decoded = 0;   // of an operand, from a narrower format
  double promoted = 0;  // of a product, which arithmetic adds to their sums
  double scaled = 0;    // the same, after it has multiplied them by the scales of their blocks
};

struct Work {
  // One block's.
  std::vector<Step> steps;
  std::vector<Transfer> stores;

  std::int64_t blocks = 1;
  double footprint = 0;  // the bytes that all blocks together read from device memory
  double rewritten = 0;  // and those that they write as they go, besides their stores

  // In each step, a warp group waits so often for a product whose result it needs for the next.
  int waits = 0;
  // Where loops differ in length: the trips of the longest, and of the longest that starts late, over the mean.
  double longest = 1;
  double latest = 1;
  bool is_in_order = false;  // blocks are not resident, so the GPU deals them

  int warp_groups = 1;  // that compute
  int blocks_per_sm = 1;
  bool is_paired = false;
  int ranks = 1;  // the SMs that share the steps of a block, and then add up the results of its products
};

// The cycles for which the unit of one SM is busy.
std::int64_t product_cycles(const ProductUnit& unit, std::int64_t m, std::int64_t n, std::int64_t k_bytes);

// Of a block that has the GPU's memory to itself.
double block_nanoseconds(const Work& work, const Target& target, const Rates& rates);

double nanoseconds(const Work& work, const Target& target, const Rates& rates, int sms);

}  // namespace hocket::cost
