// Grids that are larger than their work.
//
// A product of groups is launched as tall as the tallest, and each block first asks whether its own group reaches so
// far: `if bid(0) * 128 < heights[bid(2)]`. The blocks of one group are a *layer* of the grid. Memory is read once for
// a layer, and arithmetic then tells how far along each other axis that layer has anything to do.
#pragma once

#include <optional>
#include <vector>

#include "ir/kernel.hpp"

namespace hocket {

struct RaggedGrid {
  // A block works only if the condition has this value. It follows no axis but this one and that of the layers.
  struct Test {
    std::int64_t axis;
    Value* condition;
    bool passes;
  };

  Region* work;  // the side of a branch that has all of the block's effects
  std::int64_t layer_axis;
  std::vector<Test> tests;  // of scalars, which are computed without control flow
};

// What a kernel does first about the kernels beside it, a resident block does once.
std::list<Op>::iterator end_of_prologue(Region& body);

// The side of the only op with effects, if that is a branch whose other side has none.
Region* guarded_work(Region& block);

// For the body of a kernel past its prologue, or for that of its loop over blocks.
std::optional<RaggedGrid> ragged_grid(Region& block);

}  // namespace hocket
