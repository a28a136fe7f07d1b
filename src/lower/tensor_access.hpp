// The instructions that reach a tile in tensor memory: loads, stores and products.
//
// All are asynchronous. Loads and stores are waited for at once. A product is done only when a later commit of the same
// thread has arrived. What one warp knows to be done, another may rely on only across a fence on each side of a signal.
#pragma once

#include <optional>

#include "lower/shared_access.hpp"
#include "target/products.hpp"

namespace hocket {

struct TensorTile {
  Value* slot;
  std::int64_t column;  // the first, within the slot
};

// `layout` is that of the product's accumulator.
Value* load_sum(Thread& thread, const TensorTile& tile, const Op& product, const Layout& layout);
void store_sum(Thread& thread, const TensorTile& tile, const Op& product, const Layout& layout, Value* registers);
void store_left(Thread& thread, const TensorTile& tile, const Op& product, const Layout& layout, Value* registers);

struct TensorOperands {
  TensorTile sum;
  std::optional<TensorTile> left;  // or else it is in shared memory
  std::array<std::optional<SharedTile>, 2> shared;
  std::array<TensorTile, 2> scales{};  // of an mma_scaled
};

// For one thread. Unless `accumulate`, the sum starts from zero.
void issue_product(Thread& thread, const Op& product, const ProductPlan& plan, const TensorOperands& operands,
                   Value* accumulate);

inline void fence_before_signal(Thread& thread) { thread.op(Opcode::TensorFence); }
inline void fence_after_wait(Thread& thread) { thread.op(Opcode::TensorFence, {}, {}, {{"after", 1}}); }
void meet_across_fences(Thread& thread);

}  // namespace hocket
