// How a warp's share of a tile is cut into the boxes of TMA stores, and how those lie in its staging buffers.
//
// Layouts divide a tile evenly, which leaves only small parts of an extent such as 136 or 240. TMA takes longer over
// many small boxes, and each has its own code, so neighbouring parts go as one.
#pragma once

#include "layout/layout.hpp"

namespace hocket {

inline constexpr std::int64_t kLongestSideOfBox = 256;

struct StagedBox {
  Ints origin;
  Layout within;
  std::int64_t offset = 0;  // in its buffer
};
using StagedBuffer = std::vector<StagedBox>;

struct Staging {
  // The largest even part that lies within one warp's share and fits a buffer, with rows of up to 128 bytes.
  [[nodiscard]] Shape part_of(const Layout& layout) const;

  // The boxes lie side by side, in as few buffers as will do.
  [[nodiscard]] std::vector<StagedBuffer> buffers(const Layout::Parts& parts) const;

  std::int64_t bytes;  // of one warp, in each of two buffers
  int inner;           // the axis that is contiguous in the array
  int element;         // bytes
  bool may_merge;
};

}  // namespace hocket
