#include "runtime/geometry.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <stdexcept>

namespace hocket {
namespace {

constexpr std::int64_t kMaxGridYZ = 65'535;

// The driver encodes extents up to 2^32, but the hardware faults on those above 2^31.
constexpr std::int64_t kMaxMapExtent = std::int64_t{1} << 31;
constexpr std::int64_t kMaxMapStride = (std::int64_t{1} << 40) - 1;

// A persistent kernel counts its logical blocks in 32 bits.
std::int64_t logical_blocks(const LaunchPlan& plan, const Grid& grid) {
  std::int64_t blocks = 1;
  for (int axis = 0; axis < 3; ++axis) {
    const std::int64_t unit = axis == plan.cluster_axis ? plan.cluster : 1;
    blocks *= (grid[axis] + unit - 1) / unit * unit;
    if (blocks > std::numeric_limits<std::int32_t>::max()) {
      throw std::invalid_argument(
          fmt::format("the grid ({}, {}, {}) has 2^31 blocks or more", grid[0], grid[1], grid[2]));
    }
  }
  return blocks;
}

std::uint64_t evaluate(const LaunchValue& value, std::span<const std::uint64_t> words, std::int64_t most,
                       const char* what) {
  const std::uint64_t result = value.offset + (value.parameter < 0 ? 0 : value.scale * words[value.parameter]);
  if (result <= static_cast<std::uint64_t>(most)) return result;
  throw Error(
      ErrorKind::UnsupportedFeature, {},
      fmt::format("an array has {} of {}, but TMA takes at most {}", what, static_cast<std::int64_t>(result), most),
      "pass allow_tma=False to the loads and stores of that array");
}

}  // namespace

void for_each_launch(const LaunchPlan& plan, const Grid& grid, std::int64_t resident,
                     const std::function<void(const HardwareGrid&, const BlockGrid&)>& launch) {
  if (plan.persistent) {
    resident = std::max<std::int64_t>(resident / plan.cluster, 1) * plan.cluster;
    launch({static_cast<std::uint32_t>(std::min(logical_blocks(plan, grid), resident)), 1, 1}, {grid, {}});
    return;
  }
  const auto part = [&](int axis, std::int64_t first) {
    return static_cast<std::uint32_t>(std::min(grid[axis] - first, kMaxGridYZ));
  };
  for (std::int64_t z = 0; z < grid[2]; z += kMaxGridYZ) {
    for (std::int64_t y = 0; y < grid[1]; y += kMaxGridYZ) {
      launch({static_cast<std::uint32_t>(grid[0]), part(1, y), part(2, z)},
             {grid, {0, static_cast<std::int32_t>(y), static_cast<std::int32_t>(z)}});
    }
  }
}

TensorMapShape shape_of(const TensorMapPlan& map, std::span<const std::uint64_t> words) {
  TensorMapShape shape{.base = words[map.base], .rank = static_cast<int>(map.axes.size())};
  if (shape.rank > TensorMapShape::kMaxRank) internal_error(fmt::format("a tensor map has rank {}", shape.rank));
  for (int axis = 0; axis < shape.rank; ++axis) {
    shape.extents[axis] = evaluate(map.axes[axis].extent, words, kMaxMapExtent, "an extent");
    shape.box[axis] = map.axes[axis].box;
    if (axis > 0) shape.strides[axis - 1] = evaluate(map.axes[axis].stride, words, kMaxMapStride, "a stride in bytes");
  }
  return shape;
}

}  // namespace hocket
